"""What a store offers, and the name of a file in one."""

import hashlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol, Self

from workers.io.stores.urls import without_credentials


class Remote(NamedTuple):
    """An opened object. `version` changes when it is written, and is 0 if the store can't tell."""

    size: int
    version: int
    read: Callable[[int, int], bytes]  # given a start and a size; for several threads at once


class Entry(NamedTuple):
    key: str
    size: int | None  # None for a folder
    version: int = 0  # if the listing tells. It may be of another kind than the one that opening gives.


class Store(Protocol):
    """Picklable. Each method makes one attempt, and `with_retries` goes by the type of its error."""

    @property
    def secrets(self) -> Iterable[str]:
        """Text to remove from its library's error messages."""

    @property
    def advice(self) -> str:
        """What to tell the user when access is denied."""

    def open(self, key: str, ahead: int = 0) -> Remote:
        """A file of up to `ahead` bytes is about to be read whole, so it may come with the same request."""

    def look(self, key: str) -> Entry | None:
        """None if there is no such file or folder."""

    def entries(self, folder: str) -> list[Entry]:
        """The folder's direct children, from every page of the listing."""


class Url(str):
    """A remote file's name as it may be shown. Its `store` has the credentials.

    `size` and `version` are as listed.
    """

    store: Store
    key: str
    size: int | None
    version = 0  # which isn't pickled, since it holds only just after the listing

    def __new__(cls, shown: str, store: Store, key: str, size: int | None = None) -> Self:
        url = super().__new__(cls, shown)
        url.store, url.key, url.size = store, key, size
        return url

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.store, self.key, self.size)

    def at(self, key: str, size: int | None = None) -> "Url":
        """Another file of the same store."""
        if self.key not in self:  # it is a whole URL, with credentials
            return Url(without_credentials(key), self.store, key, size)
        before, _, after = self.rpartition(self.key) if self.key else (str(self), "", "")
        return Url(before + key + after, self.store, key, size)


def version_of(*marks: object) -> int:
    """From an ETag, a time or the like."""
    if not any(marks):
        return 0
    return int.from_bytes(hashlib.blake2b(repr(marks).encode(), digest_size=7).digest(), "little") + 1
