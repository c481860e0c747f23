"""The source of `select`, `split` and `filter`: some of another's records, in a given order."""

import hashlib
import math
import numbers
import secrets
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from loader.datasets.base import GetExecutor, Source, digest_of
from loader.datasets.derived import DerivedSource
from loader.datasets.mapped import MappedSource
from loader.datasets.narrowing import NarrowedSource
from loader.datasets.scan import count_up
from loader.interop.arrays import as_numpy
from workers.columns.column import Array, Numbers
from workers.common.arguments import is_integer
from workers.common.errors import ConfigError, RangeError
from workers.ops.recipes import Picks, Selected
from workers.ops.user_code import KEPT, Code
from workers.orders.layout import Layout
from workers.orders.shuffle import permuted
from workers.orders.subset_layout import subset_layout
from workers.schema.field import Field
from workers.schema.schema import Schema

# Gives the numbers of the records to keep. It is called once, when they are first needed.
Choice: TypeAlias = Callable[[Source, GetExecutor], Numbers]


class SubsetSource(DerivedSource):
    def __init__(self, inner: Source, choice: Choice) -> None:
        super().__init__(inner)
        self._choice: Choice | None = choice
        self._picks: Picks | None = None
        self._layout: Layout | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_layout": None}

    def __str__(self) -> str:
        return f"part of {self._inner}"

    def picks(self, get_executor: GetExecutor = None) -> Picks:
        if self._picks is None:
            assert self._choice is not None
            records = np.ascontiguousarray(self._choice(self._inner, get_executor), "<i8")
            self._picks = Picks(hashlib.blake2b(records.data, digest_size=16).hexdigest(), records)
            self._choice = None
        return self._picks

    def count(self, get_executor: GetExecutor = None) -> int:
        self._inner.count(get_executor)
        return len(self.picks(get_executor).records)

    def fingerprint(self) -> str:
        return digest_of(f"subset {self._inner.fingerprint()} {self.picks().key}")

    def layout(self) -> Layout:
        if self._layout is None:
            self._layout = subset_layout(self._inner.layout(), self.picks().records)
        return self._layout

    order = Source.order

    def sources_of(self, records: Numbers) -> Numbers | None:
        return self._inner.sources_of(self.picks().records[records])

    def attachments(self) -> dict[str, Any]:
        return super().attachments() | {self.picks().key: self.picks()}

    def _derived_schema(self, inner: Schema, get_executor: GetExecutor) -> Schema:
        recipe = Selected(self._inner.origin(), self.picks(get_executor).key)
        return replace(inner, key=secrets.token_hex(8), recipe=recipe)


class Listed:
    """Record numbers, a slice, or a boolean for each record."""

    def __init__(self, given: Any) -> None:
        self._given: slice | Array = given if isinstance(given, slice) else _as_indices(given)

    def __call__(self, source: Source, get_executor: GetExecutor) -> Numbers:
        given, count = self._given, source.count(get_executor)
        if isinstance(given, slice):
            try:
                return np.arange(*given.indices(count))
            except (TypeError, ValueError) as error:
                raise ConfigError(f"select was given {given}: {error}.") from None
        if given.dtype == bool:
            if len(given) != count:
                raise ConfigError(
                    f"select was given {len(given):,} booleans for {count:,} records. Give one for each."
                )
            return np.flatnonzero(given)
        for extreme in (int(given.min()), int(given.max())) if len(given) else ():
            if not -count <= extreme < count:
                raise RangeError(f"select was given {extreme}, but {source} has {count:,} records, from 0.")
        records: Numbers = given.astype(np.int64) % max(count, 1)
        return records


def _as_indices(given: Any) -> Array:
    try:
        indices = np.array(as_numpy(list(given) if hasattr(given, "__next__") else given))
    except ValueError:
        indices = np.array(None)
    if indices.ndim != 1 or (len(indices) and indices.dtype.kind not in "biu"):
        raise ConfigError(
            f"select was given {given!r:.60}. Give a list or array of record numbers, a slice, or a boolean "
            "for each record."
        )
    return indices


@dataclass(frozen=True)
class Share:
    """One part of a split. Saved states depend on which records it gets, so that never changes."""

    sizes: tuple[float | None, ...]
    seed: int
    part: int

    def __call__(self, source: Source, get_executor: GetExecutor) -> Numbers:
        count = source.count(get_executor)
        given = [size if is_integer(size) else count * (size or 0.0) for size in self.sizes]
        rest = count - sum(given)
        slack = 0 if all(size is None or is_integer(size) for size in self.sizes) else 1e-6 * count
        if rest < -slack or (rest > slack and None not in self.sizes):
            raise ConfigError(
                f"split's sizes {list(self.sizes)} come to {sum(given):,.0f} records, but there are "
                f"{count:,}. Make them add up, or give None for the part that takes the rest."
            )
        ends = np.cumsum(
            [0, *(max(rest, 0) if s is None else n for s, n in zip(self.sizes, given, strict=True))]
        )
        start, stop = [*np.minimum(np.floor(ends[:-1] + 0.5), count), count][self.part : self.part + 2]
        is_kept = np.zeros(count, bool)
        is_kept[permuted(np.arange(int(start), int(stop)), count, f"split {self.seed}")] = True
        return np.flatnonzero(is_kept)


def shares(sizes: Any, seed: int) -> list[Share]:
    def is_size(size: object) -> bool:
        most = math.inf if is_integer(size) else 1
        return isinstance(size, numbers.Real) and not isinstance(size, bool) and 0 <= float(size) <= most

    listed = sizes.tolist() if isinstance(sizes, np.ndarray) else sizes
    is_list = isinstance(listed, list | tuple) and len(listed) > 0
    if not is_list or listed.count(None) > 1 or not all(size is None or is_size(size) for size in listed):
        raise ConfigError(
            f"split was given {sizes!r:.60}. Give a share or a number of records for each part, as in "
            "[0.9, 0.1]. One may be None, for the rest."
        )
    if not is_integer(seed):
        raise ConfigError(f"seed is {seed!r}. Give a whole number, the same on all ranks.")
    return [Share(tuple(listed), int(seed), part) for part in range(len(listed))]


@dataclass(frozen=True)
class Passing:
    """The records that a user's test accepts. `code` is a `Sieve`."""

    code: Code
    fields: Sequence[str] | None
    version: str | None
    skips_bad: bool

    def __call__(self, source: Source, get_executor: GetExecutor) -> Numbers:
        schema = source.schema(get_executor)
        if source.count() == 0:
            return np.arange(0)
        names = self.fields or [spec.name for spec in schema.fields if spec.name not in schema.pictures]
        # A wrong verdict would go unnoticed, so tests that share a version must not share their verdicts.
        version = self.version and f"{self.version} {self.code.key}"
        read = NarrowedSource(source, names or schema.pictures)
        judged = MappedSource(read, self.code, True, {KEPT: Field(KEPT, dtype=bool, shape=())}, version)
        verdicts = count_up(judged, get_executor, self.skips_bad)
        if len(bad := np.flatnonzero(verdicts < 0)):
            warnings.warn(
                f"filter left out {len(bad):,} records of {source} that it could not read or test. The first "
                f"is data[{bad[0]}].",
                stacklevel=2,
            )
        return np.flatnonzero(verdicts > 0)
