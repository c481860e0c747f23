"""Stores that are pyarrow's or fsspec's filesystems."""

import functools
import io
import os
import pickle
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from workers.io.stores.base import Entry, Remote, version_of
from workers.io.stores.errors import BusyError, DeniedError, LastingError, error_of, replaced
from workers.io.stores.metadata import CLIENTS_LOCK, making_client
from workers.io.stores.spool import spooled

Value = TypeVar("Value")

_SETTLING_SECONDS = 60
_SECRET_NAME = re.compile(r"key|secret|token|pass|credential|auth|sas|connection_string", re.IGNORECASE)
_VERSION_MARKS = ("etag", "generation", "last-modified", "lastmodified", "last_modified", "mtime", "updated")
_OTHER_MARKS = ("blob_id", "sha", "md5", "created", "modificationtime")
_DENIED = re.compile(
    r"ACCESS_DENIED|PERMISSION_DENIED|UNAUTHENTICATED|SIGNATURE_DOES_NOT|INVALID_ACCESS_KEY|status 40[13]"
    r"|^Forbidden"
)
_EXPIRED = re.compile(r"ExpiredToken|EXPIRED_TOKEN|token has expired")
_BUSY = re.compile(
    r"SLOW_DOWN|SlowDown|reduce your request rate|THROTTLING|SERVICE_UNAVAILABLE|RESOURCE_EXHAUSTED"
    r"|ServerBusy|(status|code):? (429|503)\b"
)


@contextmanager
def typed_errors() -> Iterator[None]:
    """pyarrow raises a plain OSError whatever went wrong, and only its text says what did."""
    try:
        yield
    except (FileNotFoundError, BusyError, LastingError):
        raise
    except Exception as error:
        text, reply = str(error), getattr(error, "response", None)
        # As requests and httpx have it, or else aiohttp, or gcsfs.
        status = getattr(reply, "status_code", 0) or getattr(error, "status", 0) or getattr(error, "code", 0)
        headers = getattr(reply, "headers", None) or getattr(error, "headers", None) or {}
        if isinstance(status, int) and status >= 400:
            raise error_of(status, headers, text) from None
        if _EXPIRED.search(text):
            raise DeniedError(
                text, "Its token has expired. Make the filesystem again, with a new one."
            ) from None
        if _DENIED.search(text):
            raise PermissionError(text) from None
        if _BUSY.search(text):
            raise BusyError(text) from None
        raise


@dataclass(frozen=True)
class _Filesystem:
    """`recipe` is a pickled callable that makes the filesystem, which each process calls on first use."""

    recipe: bytes = field(repr=False)  # as users' pickles name it
    secrets: tuple[str, ...] = field(repr=False)
    may_ask_metadata: bool
    advice: str = "Check the credentials that the filesystem was given."

    @property
    def filesystem(self) -> Any:
        with CLIENTS_LOCK:
            return _cached_filesystem(self.recipe, self.may_ask_metadata, os.getpid())


class ArrowStore(_Filesystem):
    @typed_errors()
    def open(self, key: str, ahead: int = 0) -> Remote:
        file, details, state = self._opened(key)
        if _is_encoded(details):
            with self.filesystem.open_input_stream(key, compression=None) as stream:
                return _unless_changed(spooled(stream.read, state[1]), state, lambda: self._opened(key)[2])
        remote = Remote(*state, typed_errors()(lambda start, size: file.read_at(size, start)))
        # The client for GCS asks for the generation that it opened.
        return _checked(remote, lambda: self._opened(key)[2], is_pinned="generation" in details)

    @typed_errors()
    def _opened(self, key: str) -> tuple[Any, Mapping[str, Any], tuple[int, int]]:
        file = self.filesystem.open_input_file(key)
        details = file.metadata()
        version = _version_in(details) or version_of(self.filesystem.get_file_info(key).mtime_ns)
        return file, details, (file.size(), version)

    @typed_errors()
    def look(self, key: str) -> Entry | None:
        info = self.filesystem.get_file_info(key)
        return None if info.type.name == "NotFound" else Entry(key, info.size if info.is_file else None)

    @typed_errors()
    def entries(self, folder: str) -> list[Entry]:
        from pyarrow.fs import FileSelector

        found = self.filesystem.get_file_info(FileSelector(folder, allow_not_found=True))
        # A file that is being replaced may get the same time again, since some stores count in seconds.
        settled = time.time_ns() - _SETTLING_SECONDS * 10**9
        return [
            Entry(
                info.path,
                info.size if info.is_file else None,
                version_of(info.mtime_ns) if (info.mtime_ns or settled) < settled else 0,
            )
            for info in found
        ]


class FsspecStore(_Filesystem):
    @typed_errors()
    def open(self, key: str, ahead: int = 0) -> Remote:
        filesystem = self.filesystem
        info = self._info(key)
        if info["type"] == "directory":
            raise IsADirectoryError("it is a folder")
        state = info["size"], _version_in(info)

        @typed_errors()
        def present_state() -> tuple[int, int]:
            info = self._info(key)
            return info["size"], _version_in(info)

        if info["size"] is None or _is_encoded(info):
            whole = spooled(io.BytesIO(filesystem.cat_file(key)).read, state[1])
            return _unless_changed(whole, state, present_state)
        read = typed_errors()(lambda start, size: filesystem.cat_file(key, start=start, end=start + size))
        return _checked(Remote(*state, read), present_state)

    @typed_errors()
    def look(self, key: str) -> Entry | None:
        try:
            return _entry(self._info(key))._replace(key=key)
        except FileNotFoundError:
            return None

    @typed_errors()
    def entries(self, folder: str) -> list[Entry]:
        self.filesystem.invalidate_cache(folder)
        try:
            return list(map(_entry, self.filesystem.ls(folder, detail=True)))
        except FileNotFoundError:
            return []

    def _info(self, key: str) -> Any:
        self.filesystem.invalidate_cache(key)  # or a change would go unseen
        return self.filesystem.info(key)


def secrets_in(options: object, is_secret: bool = False) -> Iterator[str]:
    """The texts under names such as `secret_key`, at any depth of a filesystem's arguments."""
    if isinstance(options, Mapping):
        for name, value in options.items():
            yield from secrets_in(value, is_secret or bool(_SECRET_NAME.search(str(name))))
    elif isinstance(options, list | tuple):
        for value in options:
            yield from secrets_in(value, is_secret)
    elif is_secret and isinstance(options, str) and options:
        yield options


def _entry(info: Mapping[str, Any]) -> Entry:
    return Entry(
        info["name"].rstrip("/"),
        None if info["type"] == "directory" else info["size"] or 0,
        _version_in(info),
    )


def _version_in(details: Mapping[str, Any]) -> int:
    def marks(names: tuple[str, ...]) -> list[str]:
        return [str(value) for name, value in sorted(details.items()) if name.lower() in names]

    return version_of(*(marks(_VERSION_MARKS) or marks(_OTHER_MARKS)))


def _is_encoded(details: Mapping[str, Any]) -> bool:
    """GCS decompresses such an object as it sends it, but gives the stored size."""
    codings = (value for name, value in details.items() if name.lower().replace("-", "") == "contentencoding")
    return any("gzip" in str(coding).lower() for coding in codings)


def _checked(remote: Remote, present_state: Callable[[], tuple[int, int]], is_pinned: bool = False) -> Remote:
    """Few filesystems can ask for one version, so after a read the file must still be as it was opened."""
    state = remote.size, remote.version

    def read(start: int, size: int) -> bytes:
        try:
            data = remote.read(start, size)
        except FileNotFoundError:  # perhaps only that version has gone
            _unless_changed(None, state, present_state)
            raise
        return data if is_pinned else _unless_changed(data, state, present_state)

    return remote._replace(read=read)


def _unless_changed(
    value: Value, state: tuple[int, int], present_state: Callable[[], tuple[int, int]]
) -> Value:
    if present_state() != state:
        raise replaced()
    return value


@functools.lru_cache(maxsize=64)  # counted, since each keeps sockets open
def _cached_filesystem(pickled: bytes, may_ask_metadata: bool, process: int) -> Any:
    with making_client(may_ask_metadata):
        return pickle.loads(pickled)()
