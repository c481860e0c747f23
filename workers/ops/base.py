"""The seam for dataset operations. A dataset is a tree of ops, each an immutable description.

An op passes through three stages, each of which makes a new copy of it:

1. As the user built it, it has only its arguments.
2. `resolve` calls `counted` and then `described`, after which it has its count, layout and schema.
3. `for_workers` gives the tree that is sent to the workers, where `pin`, `read` and `error_at` are called.
"""

import hashlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Protocol, TypeAlias

import numpy as np

from workers.columns.buffers import Allocate, Counted
from workers.columns.column import Array, Numbers
from workers.columns.random import Rows
from workers.common.errors import DataError, FileError, RowError
from workers.functions.base import UserFunction
from workers.functions.code import Code
from workers.indexing.indexer import Indexer
from workers.orders.layout import Layout
from workers.orders.mix import Mixture
from workers.orders.shuffle import Order, Ordering
from workers.pickling.classes import IN_USE
from workers.pickling.values import with_own_classes
from workers.protocol.catalog import Catalog, Opening
from workers.protocol.location import Location, location_in
from workers.protocol.messages import Request, Result
from workers.protocol.status import Usage, storage_reads
from workers.readers.base import Reader
from workers.readers.shard_cache import Pin
from workers.schema.python_values import records_in
from workers.schema.schema import Schema

Names: TypeAlias = Collection[str] | None  # of some fields; None stands for all

Read: TypeAlias = Callable[[Rows, Allocate], Result]

# In place of the names of fields, it asks an op that `has_items` for those.
ITEMS: Names = frozenset()

NO_SCHEMA = Schema((), 0.0)

# Marks a field that is worked out from the others, and so is left out of a dataset's pickle.
DERIVED = {"is_derived": True}


class Resolver(Protocol):
    """Does the reading that an op needs in order to be resolved."""

    def index(self, paths: tuple[str, ...], opening: Opening, bad: dict[str, str] | None = None) -> Catalog:
        """Given `bad`, it leaves out the files that can't be indexed, and notes each one's problem there."""

    def describe(self, files: "Op") -> Schema:
        """From a sample of the records of a `Files` op."""

    def read(self, op: "Op", records: Numbers) -> Result:
        """Bad records are skipped."""

    def scan(self, op: "Op", skips_bad: bool) -> Array:
        """The op's only field, a whole number, for every record. It is -1 for one that was skipped."""

    def error_at(self, op: "Op", record: int, field: str, problem: str) -> DataError:
        """An error that names the record's file and its place there."""


@dataclass(frozen=True)
class Context:
    """What a worker lends to the ops while they read one request.

    `keep(key, make)` gives the worker's one object for a key, kept while a tree that uses it is open.
    `scratch` is memory for values that don't go to the trainer. It has the request's budget.
    """

    request: Request
    reader: Callable[[Catalog], Reader]
    function: Callable[[Code], UserFunction]
    keep: Callable[[Hashable, Callable[[], Any]], Any]
    scratch: Counted
    indexer: Indexer
    usage: Usage = field(default_factory=Usage)
    item_classes: dict[str, type] = field(default_factory=dict)  # that the items which were read may have

    def read(self, op: "Op", rows: Rows, allocate: Allocate) -> Result:
        """The op's `read`, with its own time charged to its phase."""
        if op.phase is None:
            return op.read(rows, allocate, self)
        with self.timing(op.phase):
            return op.read(rows, allocate, self)

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """Charges the time that nothing within it has charged."""
        usage, reads = self.usage, storage_reads()
        charged, cpu, started = usage.busy_seconds, time.thread_time(), time.perf_counter()
        yield
        own = time.perf_counter() - started - (usage.busy_seconds - charged)
        # A mapped file is read in the middle of decoding it, and that shows only as time off the CPU.
        is_reading = phase == "decode" and storage_reads() > reads
        waited = max(own - (time.thread_time() - cpu), 0.0) if is_reading else 0.0
        usage.charge("read", waited)
        usage.charge(phase, own - waited)


@dataclass(frozen=True, eq=False, kw_only=True)
class Op(ABC):
    phase: ClassVar[str | None] = None  # of `Usage`, that its own reading time counts under
    runs_user_code: ClassVar[bool] = False
    has_weights: ClassVar[bool] = False
    joins_records: ClassVar[bool] = False  # so several of its child's may make one of its own
    always_shuffles: ClassVar[bool] = False  # so it has an order of its own, which is random

    children: tuple["Op", ...] = ()
    schema: Schema = field(default=NO_SCHEMA, metadata=DERIVED)

    def __getstate__(self) -> dict[str, Any]:
        """Without its cached properties."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def walk(self) -> Iterator["Op"]:
        """Itself, and all below it."""
        yield self
        for child in self.children:
            yield from child.walk()

    @property
    def has_user_code(self) -> bool:
        return any(op.runs_user_code for op in self.walk())

    @property
    def may_crash(self) -> bool:
        """Whether a damaged record could end the process that reads it, within another library's decoder."""
        return any(child.may_crash for child in self.children)

    @property
    def is_mixed(self) -> bool:
        """Whether its order draws on several sources by their weights."""
        return any(op.has_weights for op in self.walk())

    @property
    def is_sampled(self) -> bool:
        """Whether its order draws records by their weights, and so is always random."""
        return any(op.always_shuffles for op in self.walk())

    @property
    def is_stream(self) -> bool:
        """Whether it has no count and no end. loader/streams/ then takes it apart, in place of `resolve`."""
        return any(child.is_stream for child in self.children)

    @property
    def has_items(self) -> bool:
        """Whether its records are a user's own objects, which it can give as they are, with no schema."""
        return False

    @property
    def threads(self) -> int:
        """How many records it works on side by side, and so the fewest that a request should have."""
        return 1

    # Resolving

    @property
    def counts_by_schema(self) -> bool:
        """Whether `counted` needs its children's schemas."""
        return False

    def counted(self, resolver: Resolver) -> "Op":
        """With all that its count and layout need. Its children are counted already."""
        return self

    def needs_schema_of(self, child: "Op") -> bool:
        return True

    @abstractmethod
    def described(self, resolver: Resolver) -> "Op":
        """With its schema. Its children have theirs already."""

    # Once it is counted

    @property
    @abstractmethod
    def count(self) -> int: ...

    @property
    @abstractmethod
    def layout(self) -> Layout: ...

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Identifies the records, wherever they lie and whichever fields are read. States hold it."""

    @property
    def mixture(self) -> Mixture | None:
        return None

    def order(self, shuffle: bool, seed: int, window: int, lanes: int = 1) -> Ordering:
        """The sequence that the lanes are cut from."""
        if self.mixture:
            return self.mixture.order(shuffle, seed, window)
        return Order(self.count, shuffle, seed, window, self.layout, lanes)

    def child_records(self, records: Numbers) -> Iterator[tuple["Op", Numbers, Numbers]]:
        """Each child that some of these records come from, with which those are, and its numbers for them."""
        return ((child, np.arange(len(records)), records) for child in self.children)

    def sources_of(self, records: Numbers) -> Numbers | None:
        """For `Batch.source`."""
        return None

    def classes(self) -> list[str]:
        """What its labels stand for, if they number class folders and no function may have changed them."""
        return next(filter(None, (child.classes() for child in self.children)), [])

    # Once it has its schema

    def folders_of(self, name: str, records: Numbers) -> Array:
        """For each record, the folder of the file that this field comes from, or None."""
        folders = np.empty(len(records), object)
        for child, rows, own in self.child_records(records):
            folders[rows] = child.folders_of(name, own)
        return folders

    def draws(self) -> list[str]:
        """What it makes random draws for, and from which stored fields. Ops that give the same draw alike."""
        return []

    def parts(self) -> list["Op"]:
        """Ops that have its records between them, in order. Each is scanned and cached on its own."""
        return [self]

    def for_workers(self, names: Names) -> "Op":
        """The tree that reads at least these fields, and as few others as it can."""
        children = tuple(child.for_workers(names) for child in self.children)
        return replace(self, children=children, schema=self.schema.only(names))

    def for_records(self, names: Names = None) -> "Op":
        """As `for_workers`, for a reader that takes its records one by one from `records_in`."""
        return self.for_workers(ITEMS if self.has_items and names is None else names)

    def records_in(self, result: Result, rows: range, context: Context) -> list[Any]:
        """Each as `data[i]` gives it, but for arrays being views of the result."""
        if result.items is None:
            return records_in(result.columns, self.schema.fields, rows)
        items, theirs = result.items[rows.start : rows.stop], context.item_classes
        # Each function has its own copies of the user's classes, and may well ask `isinstance`.
        differs = any(theirs.get(name, kind) is not kind for name, kind in (IN_USE.get() or {}).items())
        return list(map(with_own_classes, items)) if differs else items

    def source_of(self, name: str) -> "Op | None":
        """The tree that gives a field with the least of the user's code. None if there is no such field."""
        return self if any(spec.name == name for spec in self.schema.fields) else None

    def cache_terms(self) -> object:
        """What its values depend on besides its schema and children. Cache keys hold its repr."""
        return None

    def lineage_terms(self) -> object:
        """As `cache_terms`, less what only says which records there are."""
        return self.cache_terms()

    # In a worker

    @abstractmethod
    def pin(self, records: Numbers, upcoming: Numbers, context: Context) -> list[Pin]:
        """On the cached shards that hold these records, and the `upcoming` spans of stored records."""

    @abstractmethod
    def read(self, rows: Rows, allocate: Allocate, context: Context) -> Result:
        """Up to the first bad record. It reads its children through `context.read`."""

    def has_drawn(self, context: Context) -> bool:
        """Whether its own values so far may have depended on the epoch or on random draws."""
        return False

    def answer(self, read: Read, rows: Rows, allocate: Allocate, context: Context) -> Result:
        """For the root of a tree. `read` is its own, with bad records dealt with as the request says."""
        return read(rows, allocate)

    @abstractmethod
    def error_at(self, record: int, problem: str, context: Context) -> DataError:
        """An error that names the record's file and its place there."""

    def locate(self, record: int, context: Context) -> list[Location]:
        """Of the stored records that it is made of."""
        if not self.children:
            return [location_in(self.error_at(record, "", context))]
        parts = self.child_records(np.array([record]))
        return [each for child, _, own in parts for n in own.tolist() for each in child.locate(n, context)]

    def located(self, bad_row: RowError, rows: Rows, context: Context) -> DataError:
        if isinstance(bad_row, FileError):
            return bad_row.cause
        error = self.error_at(int(rows.records[bad_row.row]), bad_row.problem, context)
        error.field = bad_row.field
        return error


class Transform(Op):
    """An op with one child, whose records it changes but doesn't renumber."""

    def __str__(self) -> str:
        return str(self.child)

    @property
    def child(self) -> Op:
        return self.children[0]

    def passes_on(self, names: Collection[str]) -> bool:
        """Whether these fields are surely the child's, and it would do the same with fewer records."""
        return False

    @property
    def count(self) -> int:
        return self.child.count

    @property
    def layout(self) -> Layout:
        return self.child.layout

    @property
    def fingerprint(self) -> str:
        return self.child.fingerprint

    @property
    def mixture(self) -> Mixture | None:
        return self.child.mixture

    def order(self, shuffle: bool, seed: int, window: int, lanes: int = 1) -> Ordering:
        return self.child.order(shuffle, seed, window, lanes)

    def sources_of(self, records: Numbers) -> Numbers | None:
        return self.child.sources_of(records)

    def pin(self, records: Numbers, upcoming: Numbers, context: Context) -> list[Pin]:
        return self.child.pin(records, upcoming, context)

    def error_at(self, record: int, problem: str, context: Context) -> DataError:
        return self.child.error_at(record, problem, context)


def same_records_from(op: Op, name: str) -> Op | None:
    """The `source_of` a field, for an op that only chooses among its children's records."""
    sources = [child.source_of(name) if child.count else child for child in op.children]
    schemas = [each.schema.only([name]) for each in sources if each and each.count]
    types = {str(schema[name].dtype) for schema in schemas}
    if None in sources or len(types) != 1:
        return Op.source_of(op, name)
    return replace(op, children=tuple(filter(None, sources)), schema=schemas[0])


def digest_of(identity: str) -> str:
    """Saved states and cache entries hold these, so it never changes."""
    return hashlib.blake2b(identity.encode(), digest_size=16).hexdigest()
