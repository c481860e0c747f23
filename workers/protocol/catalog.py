"""What is known of indexed files: each one's index and summary, and a dataset's catalog of them."""

import weakref
from dataclasses import dataclass, field
from typing import Any, Self

from workers.columns.buffers import Memory, fresh
from workers.columns.column import Numbers
from workers.common.limits import Limits

MANIFEST_MAGIC = b"SLMANIF1"


@dataclass(frozen=True)
class Opening:
    """How to index a file. With no container, its bytes tell. Only the container knows what `options` say."""

    container: str | None
    limits: Limits
    options: str = ""


@dataclass(frozen=True, eq=False)
class Index:
    """What a container found in a file. Only it knows what `numbers` and `blob` mean."""

    numbers: Numbers
    shards: Numbers  # a row of records and bytes for each
    blob: Memory = field(default_factory=lambda: fresh(0))
    is_random: bool = True  # whether a record can be read without its neighbours
    largest: int = 0  # record, in bytes
    note: str = ""  # to warn the user of
    companion: tuple[str, str] | None = None  # the name and digest of a file beside it that it depends on

    @property
    def count(self) -> int:
        return int(self.shards[:, 0].sum())


@dataclass(frozen=True)
class FileSummary:
    """All that a trainer knows of an indexed file. An empty file has no container.

    `version`, unless it is 0, changes with the file and is the same from every node.
    """

    path: str
    size: int
    digest: bytes  # of sampled bytes
    count: int
    container: str
    shards: bytes = b""  # as the index has them
    compression: str = ""
    is_cached: bool = False  # see `Layout`
    version: int = field(default=0, compare=False)
    note: str = field(default="", compare=False)
    options: str = ""  # that it was opened with
    # The path of a manifest that has its index, the index's offset and size there, and whether the file has
    # moved since.
    listed_in: tuple[str, int, int, bool] | None = field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, path: str, size: int, digest: bytes, container: str, index: Index) -> Self:
        return cls(path, size, digest, index.count, container, index.shards.tobytes(), note=index.note)


@dataclass(frozen=True, eq=False)
class Catalog:
    """A dataset's files in order. `key` is the same for equal catalogs in any process."""

    files: tuple[FileSummary, ...]
    container: str
    count: int
    fingerprint: str
    key: str
    limits: Limits
    is_cached: bool

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (vars(self),)


_RECEIVED: weakref.WeakValueDictionary[str, Catalog] = weakref.WeakValueDictionary()


def _received(fields: dict[str, Any]) -> Catalog:
    """A worker keeps one copy of a catalog, however many ranks send it."""
    return _RECEIVED.setdefault(fields["key"], Catalog(**fields))
