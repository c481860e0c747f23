"""Files on a web server."""

import functools
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.parse import unquote

import requests

from workers.common.errors import ConfigError
from workers.io.stores.base import Entry, Remote
from workers.io.stores.errors import error_of
from workers.io.stores.ranges import Reply, open_by_ranges, stated_size

_CONNECT_SECONDS, _SILENT_SECONDS = 5.0, 60.0
_CONNECTIONS = 64


@dataclass(frozen=True)
class HttpStore:
    scheme: str
    user: str = field(repr=False)
    query: str = field(repr=False)
    advice = "Check the URL's user and password, or whether its signature has expired."

    @property
    def secrets(self) -> list[str]:
        return [self.user.partition(":")[2], self.query]

    def open(self, key: str, ahead: int = 0) -> Remote:
        return open_by_ranges(functools.partial(self._get, key), ahead)

    def look(self, key: str) -> Entry | None:
        try:
            return Entry(key, None if key.endswith("/") else stated_size(functools.partial(self._get, key)))
        except FileNotFoundError:
            return None

    def entries(self, folder: str) -> list[Entry]:
        raise ConfigError(
            f"files asks for a listing of {self.scheme}://{folder}, and HTTP has none. Give a list of URLs, "
            "or a brace range such as part-{000..127}.tar."
        )

    @contextmanager
    def _get(self, key: str, span: str | None) -> Iterator[Reply]:
        name, _, password = self.user.partition(":")
        url = f"{self.scheme}://{key}" + (f"?{self.query}" if self.query else "")
        with fetch(url, span, {}, (unquote(name), unquote(password)) if self.user else None) as response:
            yield Reply(response.status_code, response.headers, response.raw.read)


@contextmanager
def fetch(
    url: str, span: str | None, headers: Mapping[str, str], auth: tuple[str, str] | None = None
) -> Iterator[requests.Response]:
    with _session(os.getpid()).get(
        url,
        headers={**headers, "Accept-Encoding": "identity"} | ({"Range": span} if span else {}),
        auth=auth,
        timeout=(_CONNECT_SECONDS, _SILENT_SECONDS),
        stream=True,
    ) as response:
        if (status := response.status_code) not in (200, 203, 206, 416):
            raise error_of(status, response.headers, f"the server answered with status {status}")
        yield response


@functools.cache
def _session(process: int) -> requests.Session:
    """One for each process, since a fork must not share connections."""
    session = requests.Session()
    for prefix in ("http://", "https://"):
        session.mount(prefix, requests.adapters.HTTPAdapter(pool_maxsize=_CONNECTIONS))
    return session
