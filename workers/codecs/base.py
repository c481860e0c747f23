"""The seam for codecs: a stored value in, an array and some extra outputs out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeAlias

import numpy as np

from workers.codecs.cache import DecodedCache
from workers.codecs.file import File
from workers.columns.buffers import Allocate
from workers.columns.column import Column, Numbers
from workers.columns.random import Rows
from workers.common.limits import Limits
from workers.functions.code import Code
from workers.protocol.status import Usage
from workers.schema.field import Field
from workers.schema.schema import Extra, FieldSpec, Schema

Decoded: TypeAlias = tuple[Column, dict[str, Column]]  # the values, and each of `extras` by name


class Declaration(Protocol):
    """What a user puts among a dataset's fields, such as an `Image`. It takes `source, *ops` first."""

    @property
    def source(self) -> str | Field | File | None: ...


class CachedRows(NamedTuple):
    """The node's cache of decoded values, each row's slot in it, and where to count hits and misses."""

    cache: DecodedCache
    slots: Numbers
    usage: Usage


class DecodeContext(Protocol):
    """What a worker lends to the codecs while they decode some rows."""

    @property
    def dataset(self) -> str:
        """Names the stored records, for a cache on disk."""

    def cached(self, name: str) -> CachedRows | None:
        """For this field's decoded values."""

    def call(
        self,
        code: Code,
        rows: Rows,
        purpose: str,
        argument: Callable[[int], Any],
        check: Callable[[Any], Any],
    ) -> list[Any]:
        """What `check` makes of a user's function's result for each row. Raises a RowError for a failure."""


class Codec(ABC):
    """Decodes one field. It is made in the trainer and sent to the workers. Cache keys hold its repr."""

    phase: ClassVar[str] = "decode"  # of `Usage`, that its time counts under
    reads_ranges: ClassVar[bool] = False  # so for a `File` it is given a `FilePart`, and not the bytes
    may_crash: ClassVar[bool] = False  # as for `Op`
    config_keys: ClassVar[frozenset[str]]  # any of which marks a field in a config as this codec's
    ops: ClassVar[Mapping[str, type]] = {}  # that a config may list, by name

    spec: FieldSpec  # of what it gives
    row_bytes: float
    is_random: bool
    extras: tuple[Extra, ...] = ()
    shares: str | None = None  # codecs that have the same are decoded together

    @abstractmethod
    def __init__(
        self, name: str, declared: Mapping[str, Declaration], stored: Schema, limits: Limits
    ) -> None:
        """For `declared[name]`, whose stored values are `stored[name]`."""

    @classmethod  # noqa: B027
    def check(cls, name: str, declared: Mapping[str, Declaration]) -> None:
        """Raise for what is wrong with a declaration among the others, before any file is read."""

    @classmethod
    def runs_user_code(cls, declaration: Any) -> bool:
        return False

    @abstractmethod
    def decode(
        self, columns: Mapping[str, Column], rows: Rows, allocate: Allocate, context: DecodeContext
    ) -> Decoded:
        """From all fields. Raises a RowError for a bad row."""

    @classmethod
    def decode_together(
        cls,
        codecs: Sequence[Self],
        columns: Mapping[str, Column],
        rows: Rows,
        allocate: Allocate,
        context: DecodeContext,
    ) -> list[Decoded]:
        """Each one's, for codecs that can share their work."""
        return [codec.decode(columns, rows, allocate, context) for codec in codecs]


def has_same_length(pairs: Sequence[tuple[Any, Any]]) -> bool:
    """For an `Extra` that describes a value for as long as a map keeps its first axis."""
    return all(np.shape(before)[:1] == np.shape(after)[:1] for before, after in pairs)
