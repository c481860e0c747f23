"""The seam for codecs: a stored value in, an array and some extra outputs out."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from workers.codecs.cache import DecodedCache
from workers.codecs.file import File
from workers.columns.buffers import Allocate
from workers.columns.column import Column, Numbers
from workers.columns.random import Rows
from workers.common.limits import Limits
from workers.protocol.status import Usage
from workers.schema.field import Field
from workers.schema.schema import Extra, FieldSpec, Schema


class Declaration(Protocol):
    """What a user puts among a dataset's fields, such as an `Image`. It takes `source, *ops` first."""

    @property
    def source(self) -> str | Field | File | None: ...


class CachedRows(NamedTuple):
    """The node's cache of decoded values, each row's slot in it, and where to count hits and misses."""

    cache: DecodedCache
    slots: Numbers
    usage: Usage


class Codec(ABC):
    """Decodes one field. It is made in the trainer and sent to the workers. Cache keys hold its repr."""

    phase: ClassVar[str] = "decode"  # of `Usage`, that its time counts under
    reads_ranges: ClassVar[bool] = False  # so for a `File` it is given a `FilePart`, and not the bytes
    may_crash: ClassVar[bool] = False  # as for `Op`
    is_cached: ClassVar[bool] = False  # in the node's cache of decoded values
    config_keys: ClassVar[frozenset[str]]  # any of which marks a field in a config as this codec's
    ops: ClassVar[Mapping[str, type]] = {}  # that a config may list, by name

    spec: FieldSpec  # of what it gives
    row_bytes: float
    is_random: bool
    extras: tuple[Extra, ...] = ()

    @abstractmethod
    def __init__(
        self, name: str, declared: Mapping[str, Declaration], stored: Schema, limits: Limits
    ) -> None:
        """For `declared[name]`, whose stored values are `stored[name]`."""

    @classmethod  # noqa: B027
    def check(cls, name: str, declared: Mapping[str, Declaration]) -> None:
        """Raise for what is wrong with a declaration among the others, before any file is read."""

    @abstractmethod
    def decode(
        self, columns: Mapping[str, Column], rows: Rows, allocate: Allocate, cached: CachedRows | None
    ) -> tuple[Column, dict[str, Column]]:
        """The values, and each of `extras` by name, from all fields. Raises a RowError for a bad row."""


def has_same_length(pairs: Sequence[tuple[Any, Any]]) -> bool:
    """For an `Extra` that describes a value for as long as a map keeps its first axis."""
    return all(np.shape(before)[:1] == np.shape(after)[:1] for before, after in pairs)
