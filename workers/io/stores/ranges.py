"""Reads a file by HTTP's byte ranges, whatever a server makes of them, and only ever one version of it."""

import functools
import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import NamedTuple, TypeAlias

from workers.io.stores.base import Remote, version_of
from workers.io.stores.errors import LastingError, replaced
from workers.io.stores.spool import PIECE_BYTES, spooled

_CONTENT_RANGE = re.compile(r"bytes[ =]\s*(?:([0-9]+)-([0-9]+)|\*)/([0-9]+|\*)", re.IGNORECASE)
# The other codings are told by their bytes, as any compressed file is. Uploaders also write words that
# mean nothing here, such as "utf-8".
_UNREADABLE_CODINGS = {"br", "compress", "x-compress", "dcb", "dcz", "aes128gcm", "exi"}


class Reply(NamedTuple):
    """With status 200, 203, 206 or 416. `read` gives the body as it was sent, and not decoded."""

    status: int
    headers: Mapping[str, str]  # by lower-case names
    read: Callable[[int], bytes]

    @property
    def length(self) -> int | None:
        """Of the body. Proxies may repeat the header, and a Transfer-Encoding overrides it."""
        lengths = {each.strip() for each in self.headers.get("content-length", "").split(",")}
        is_stated = len(lengths) == 1 and "transfer-encoding" not in self.headers
        return int(text) if is_stated and (text := lengths.pop()).isdecimal() else None

    @property
    def span(self) -> range | None:
        """The bytes of the file that it has, if it says."""
        stated = self._content_range
        span = range(int(stated[1]), int(stated[2]) + 1) if stated and stated[1] else None
        # Some servers send a part with status 200, where the header otherwise means nothing.
        return span if span and (self.status == 206 or len(span) == self.length) else None

    @property
    def is_whole(self) -> bool:
        return self.status in (200, 203) and self.span is None

    @property
    def size(self) -> int | None:
        """Of the whole file, if it says."""
        if self.is_whole:
            return self.length
        stated = self._content_range
        return int(stated[3]) if stated and stated[3] != "*" else None

    @property
    def codings(self) -> list[str]:
        named = self.headers.get("content-encoding", "").lower().replace(",", " ").split()
        return [coding for coding in named if coding != "identity"]

    @property
    def modified(self) -> str | None:
        """A server that makes its files up as they are asked for may give the present time."""
        time = self.headers.get("last-modified")
        return time if "etag" in self.headers or time != self.headers.get("date") else None

    @property
    def _content_range(self) -> re.Match[str] | None:
        return _CONTENT_RANGE.fullmatch(self.headers.get("content-range", "").strip())


# Given a Range header, or None for the whole file.
Get: TypeAlias = Callable[[str | None], AbstractContextManager[Reply]]


def _version(reply: Reply) -> int:
    return version_of(reply.headers.get("etag"), reply.modified)


def stated_size(get: Get) -> int:
    """0 if the server doesn't say."""
    with get("bytes=0-0") as reply:
        _finish(reply)
        return reply.size or 0


def open_by_ranges(get: Get, ahead: int, version: Callable[[Reply], int] = _version) -> Remote:
    # Not HEAD, which a URL that was signed for GET refuses, and whose errors have no text.
    with get(f"bytes=0-{max(ahead - 1, 0)}") as first:
        _check_codings(first)
        if first.size and first.size <= ahead and (first.is_whole or first.span == range(first.size)):
            data = _exactly(first, first.size)
            return Remote(first.size, version(first), lambda start, size: data[start : start + size])
        if first.size is not None and (first.status != 416 or first.size == 0):
            _finish(first)
            return Remote(first.size, version(first), functools.partial(_read, get, first))
        if first.is_whole:
            return spooled(first.read, version(first))
    with get(None) as whole:
        _check_codings(whole)
        if not whole.is_whole:
            raise OSError(f"the server answered with status {whole.status} when asked for all of it")
        if first.span and whole.size is not None:
            return Remote(whole.size, version(whole), functools.partial(_read, get, whole))
        remote = spooled(whole.read, version(whole))
        if whole.size not in (None, remote.size):
            raise OSError(f"the server sent {remote.size:,} of its {whole.size:,} bytes")
        return remote


def _read(get: Get, opened: Reply, start: int, size: int) -> bytes:
    """A server may send more than was asked for, or less. One that knows no ranges sends all of the file."""
    pieces, stop = [], start + size
    while start < stop:
        with get(f"bytes={start}-{stop - 1}") as reply:
            _check_same_file(opened, reply)
            span = range(stop) if reply.is_whole else reply.span
            if span is None or start not in span:
                raise OSError(f"the server's answer, with status {reply.status}, lacks byte {start:,}")
            for at in range(span.start, start, PIECE_BYTES):
                _exactly(reply, min(start - at, PIECE_BYTES))
            pieces.append(_exactly(reply, min(stop, span.stop) - start))
            start += len(pieces[-1])
    return b"".join(pieces)


def _exactly(reply: Reply, size: int) -> bytes:
    if len(data := reply.read(size)) != size:
        raise OSError("the server's answer was cut off")
    return data


def _finish(reply: Reply) -> None:
    """So that the connection can be used again."""
    if not reply.is_whole:
        reply.read(PIECE_BYTES)


def _check_codings(reply: Reply) -> None:
    transfer = set(reply.headers.get("transfer-encoding", "").lower().replace(",", " ").split())
    if unknown := _UNREADABLE_CODINGS.intersection(reply.codings) or transfer - {"chunked", "identity"}:
        raise LastingError(
            f"the server sends it in the encoding {min(unknown)!r}, which isn't supported",
            "Store it as it is, or compressed with gzip or zstd.",
        )


def _check_same_file(opened: Reply, reply: Reply) -> None:
    """By the reply and not by If-Match, which many servers ignore, and which no weak ETag satisfies."""
    tags = [each.headers.get("etag", "").removeprefix("W/") for each in (opened, reply)]
    marks = tags if all(tags) else [opened.modified, reply.headers.get("last-modified")]
    if (all(marks) and marks[0] != marks[1]) or reply.size not in (None, opened.size):
        raise replaced()
    if reply.status != 416 and reply.codings != opened.codings:
        raise OSError("the server changed its Content-Encoding from one answer to the next")
