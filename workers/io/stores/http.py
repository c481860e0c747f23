"""Files on a web server, read by byte ranges."""

import functools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

import requests

from workers.common.errors import ConfigError
from workers.io.stores.base import Entry, Remote, version_of

_CONNECT_SECONDS, _SILENT_SECONDS = 5.0, 60.0
_CONNECTIONS = 64
_PIECE_BYTES = 1 << 20
_ERRORS = {401: PermissionError, 403: PermissionError, 404: FileNotFoundError, 410: FileNotFoundError}


@dataclass(frozen=True)
class HttpStore:
    scheme: str
    user: str = field(repr=False)
    query: str = field(repr=False)
    advice = "Check the URL's user and password, or whether its signature has expired."

    @property
    def secrets(self) -> list[str]:
        return [self.user.partition(":")[2], self.query]

    def open(self, key: str) -> Remote:
        # Not HEAD, which a URL that was signed for GET refuses.
        with self._get(key, 0, 1) as response:
            headers = response.headers
            if response.status_code == 206:
                response.content  # noqa: B018 (so that the connection can be used again)
            size = headers.get("Content-Range", "").rpartition("/")[2] or headers.get("Content-Length", "")
            if response.status_code == 416:
                size = "0"
            elif not size.isdigit():
                size = str(sum(map(len, response.raw.stream(_PIECE_BYTES, decode_content=False))))
        version = version_of(headers.get("ETag"), headers.get("Last-Modified"))
        return Remote(int(size), version, lambda start, size: self._read(key, start, size))

    def look(self, key: str) -> Entry | None:
        try:
            return Entry(key, None if key.endswith("/") else self.open(key).size)
        except FileNotFoundError:
            return None

    def entries(self, folder: str) -> list[Entry]:
        raise ConfigError(
            f"files asks for a listing of {self.scheme}://{folder}, and HTTP has none. Give a list of URLs, "
            "or a brace range such as part-{000..127}.tar."
        )

    def _read(self, key: str, start: int, size: int) -> bytes:
        with self._get(key, start, size) as response:
            # A server that knows no ranges sends all of the file.
            sent_from = re.match(r"bytes ([0-9]+)", response.headers.get("Content-Range", ""))
            unwanted = start - (int(sent_from[1]) if sent_from else 0)
            while unwanted > 0 and (piece := response.raw.read(min(unwanted, _PIECE_BYTES))):
                unwanted -= len(piece)
            return b"" if unwanted or response.status_code == 416 else bytes(response.raw.read(size))

    @contextmanager
    def _get(self, key: str, start: int, size: int) -> Iterator[Any]:
        name, _, password = self.user.partition(":")
        with _session(os.getpid()).get(
            f"{self.scheme}://{key}" + (f"?{self.query}" if self.query else ""),
            headers={"Range": f"bytes={start}-{start + size - 1}", "Accept-Encoding": "identity"},
            auth=(unquote(name), unquote(password)) if self.user else None,
            timeout=(_CONNECT_SECONDS, _SILENT_SECONDS),
            stream=True,
        ) as response:
            if (status := response.status_code) not in (200, 206, 416):
                raise _ERRORS.get(status, OSError)(f"the server answered with status {status}")
            yield response


@functools.cache
def _session(process: int) -> requests.Session:
    """One for each process, since a fork must not share connections."""
    session = requests.Session()
    for prefix in ("http://", "https://"):
        session.mount(prefix, requests.adapters.HTTPAdapter(pool_maxsize=_CONNECTIONS))
    return session
