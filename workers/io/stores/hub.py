"""Hugging Face's Hub, which allows few calls of its API. Its filesystem lists a folder to open one file."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cachetools import TTLCache

from workers.io.stores.base import Entry, Remote
from workers.io.stores.filesystems import FsspecStore, typed_errors
from workers.io.stores.http import fetch
from workers.io.stores.ranges import Reply, open_by_ranges

# Long enough for the names of one dataset to share a listing.
_listings: TTLCache[tuple["HubStore", str], dict[str, Entry]] = TTLCache(64, ttl=10)
# Or every thread would make the call whose answer the first is about to cache.
_asking = threading.RLock()


class HubStore(FsspecStore):
    """Opening and reading use only the files' download URLs."""

    def open(self, key: str, ahead: int = 0) -> Remote:
        return open_by_ranges(functools.partial(self._get, self._url(key)), ahead)

    def look(self, key: str) -> Entry | None:
        with _asking:
            if (place := self._place(key)) is None:
                return None
            if not place.path:
                return Entry(key, None)
            folder, _, name = key.rstrip("/").rpartition("/")
            listed = _listings.get((self, folder))
            entry = (self._listing(folder) if listed is None else listed).get(name)
        return entry and entry._replace(key=key)

    def entries(self, folder: str) -> list[Entry]:
        return list(self._listing(folder.rstrip("/")).values())

    def _listing(self, folder: str) -> dict[str, Entry]:
        listed = {entry.key.rpartition("/")[2]: entry for entry in super().entries(folder)}
        with _asking:
            _listings[self, folder] = listed
        return listed

    @typed_errors()
    def _place(self, key: str) -> Any:
        """The repository, revision and path. None if the key is in no repository."""
        try:
            with _asking:
                return self.filesystem.resolve_path(key)
        except (FileNotFoundError, ValueError, NotImplementedError):
            return None

    @typed_errors()
    def _url(self, key: str) -> str:
        from huggingface_hub import hf_hub_url

        if (place := self._place(key)) is None:
            raise FileNotFoundError(key)
        if not hasattr(place, "repo_id"):  # it is in a bucket
            return str(self.filesystem.url(key))
        options = {"repo_type": place.repo_type, "revision": place.revision}
        return str(hf_hub_url(place.repo_id, place.path, endpoint=self.filesystem.endpoint, **options))

    @contextmanager
    def _get(self, url: str, span: str | None) -> Iterator[Reply]:
        from huggingface_hub.utils import build_hf_headers

        with fetch(url, span, build_hf_headers(token=self.filesystem.token)) as response:
            # The Hub's own tag is a hash of the content, whichever server it then redirects to.
            headers = response.headers.copy()
            headers.pop("last-modified", None)
            for earlier in response.history:
                if tag := earlier.headers.get("x-linked-etag"):
                    headers["etag"] = tag
            yield Reply(response.status_code, headers, response.raw.read)
