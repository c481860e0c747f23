"""Stores that are pyarrow's or fsspec's filesystems."""

import functools
import os
import pickle
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from workers.io.stores.base import Entry, Remote, version_of

_SECRET_NAME = re.compile(r"key|secret|token|pass|credential|auth|sas|connection_string", re.IGNORECASE)
_VERSION_MARKS = ("etag", "generation", "last-modified", "lastmodified", "last_modified", "mtime", "updated")
_NO_METADATA = "AWS_EC2_METADATA_DISABLED"
_DENIED = re.compile(
    r"ACCESS_DENIED|PERMISSION_DENIED|UNAUTHENTICATED|SIGNATURE_DOES_NOT|INVALID_ACCESS_KEY|status 40[13]"
)

_creation_lock = threading.Lock()


@contextmanager
def _typed_errors() -> Iterator[None]:
    """pyarrow raises a plain OSError when access is denied, and only its text says so."""
    try:
        yield
    except Exception as error:
        if _DENIED.search(str(error)) and not isinstance(error, FileNotFoundError):
            raise PermissionError(str(error)) from None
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
        with _creation_lock:
            return _cached_filesystem(self.recipe, self.may_ask_metadata, os.getpid())


class ArrowStore(_Filesystem):
    @_typed_errors()
    def open(self, key: str) -> Remote:
        file = self.filesystem.open_input_file(key)
        version = _version_in(file.metadata()) or version_of(self.filesystem.get_file_info(key).mtime_ns)
        return Remote(file.size(), version, _typed_errors()(lambda start, size: file.read_at(size, start)))

    @_typed_errors()
    def look(self, key: str) -> Entry | None:
        info = self.filesystem.get_file_info(key)
        return None if info.type.name == "NotFound" else Entry(key, info.size if info.is_file else None)

    @_typed_errors()
    def entries(self, folder: str) -> list[Entry]:
        from pyarrow.fs import FileSelector

        found = self.filesystem.get_file_info(FileSelector(folder, allow_not_found=True))
        return [Entry(info.path, info.size if info.is_file else None) for info in found]


class FsspecStore(_Filesystem):
    @_typed_errors()
    def open(self, key: str) -> Remote:
        filesystem = self.filesystem
        info = self._info(key)
        if info["type"] == "directory":
            raise IsADirectoryError("it is a folder")
        read = _typed_errors()(lambda start, size: filesystem.cat_file(key, start=start, end=start + size))
        return Remote(info["size"], _version_in(info), read)

    @_typed_errors()
    def look(self, key: str) -> Entry | None:
        try:
            return _entry(self._info(key))._replace(key=key)
        except FileNotFoundError:
            return None

    @_typed_errors()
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
    return Entry(info["name"].rstrip("/"), None if info["type"] == "directory" else info["size"] or 0)


def _version_in(details: Mapping[str, Any]) -> int:
    marks = [str(value) for name, value in sorted(details.items()) if name.lower() in _VERSION_MARKS]
    return version_of(*marks)


@functools.lru_cache(maxsize=64)  # counted, since each keeps sockets open
def _cached_filesystem(pickled: bytes, may_ask_metadata: bool, process: int) -> Any:
    """The AWS library has no other switch for the metadata service, and reads it while a client is made."""
    with ExitStack() as undo:
        if not may_ask_metadata and _NO_METADATA not in os.environ:
            os.environ[_NO_METADATA] = "true"
            undo.callback(os.environ.pop, _NO_METADATA)
        return pickle.loads(pickled)()
