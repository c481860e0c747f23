"""`Dataset.from_indexable`: records that are the items of a user's object."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from workers.columns.buffers import Allocate
from workers.columns.column import Array, Numbers
from workers.columns.random import Rows
from workers.common.errors import DataError, RowError
from workers.functions.items import ItemSource
from workers.ops.base import DERIVED, ITEMS, Context, Names, Op, Resolver, digest_of
from workers.ops.function_op import FunctionOp
from workers.ops.leaf import Leaf
from workers.orders.layout import Layout, cut_evenly
from workers.protocol.messages import Result
from workers.readers.shard_cache import Pin
from workers.schema.returned import Returned

_ITEM_BYTES = 1024  # a guess, which says only where a shuffle window would cut the items


@dataclass(frozen=True, eq=False, kw_only=True)
class Indexable(FunctionOp, Leaf):
    """`code` is an `ItemSource`.

    indices: what it is indexed by, if not by the records' numbers. The version has to tell them apart.
    part: gives it draws of its own, where each rank has other indices under the same numbers.
    """

    length: int
    indices: Array | None = None
    part: int = 0
    gives_items: bool = field(default=False, metadata=DERIVED)

    def __str__(self) -> str:
        return self.code.name

    @property
    def has_items(self) -> bool:
        return True

    def described(self, resolver: Resolver) -> Op:
        probe, schema = self.probe(resolver)
        return replace(self, schema=schema, probed_shapes=probe.shapes_digest())

    @property
    def count(self) -> int:
        return self.length

    @functools.cached_property
    def layout(self) -> Layout:
        return Layout.of(cut_evenly(self.count, _ITEM_BYTES))

    @property
    def fingerprint(self) -> str:
        return digest_of(f"items {self.length} {self.version!a}")

    def contents_key(self) -> str:
        """With its pickle, since two objects may well have one length and version."""
        return f"{self.fingerprint} {self.code.key}"

    def draws(self) -> list[str]:
        return ["items"]

    def for_workers(self, names: Names) -> Op:
        return replace(self, gives_items=names is ITEMS)

    def pin(self, records: Numbers, upcoming: Numbers, context: Context) -> list[Pin]:
        return []

    def read(self, rows: Rows, allocate: Allocate, context: Context) -> Result:
        if not self.gives_items:
            return super().read(rows, allocate, context)
        items: list[Any] = []
        error = self._get(rows, None, items.extend, context)
        return Result({}, len(items), error, items=items)

    def call(self, rows: Rows, returned: Returned, context: Context) -> Result:
        error = self._get(
            rows, lambda item: returned.copy_of_record(_fields(item)), returned.add_records, context
        )
        return Result({}, returned.rows, error)

    def error_at(self, record: int, problem: str, context: Context) -> DataError:
        index = record if self.indices is None else self.indices[record : record + 1].tolist()[0]
        if isinstance(index, int):
            return DataError(problem, record=index)
        return DataError(f"for index {index!r:.80}, {problem}", record=record)

    def _get(
        self,
        rows: Rows,
        copy: Callable[[Any], Any] | None,
        add: Callable[[list[Any]], None],
        context: Context,
    ) -> DataError | None:
        indices = (rows.records if self.indices is None else self.indices[rows.records]).tolist()
        calls = self.calls(rows, f"items {self.length} {self.part}", context)
        with calls.running(context.request.epoch) as instance:
            source: ItemSource = instance.function
            get = source.getter()
            context.item_classes.update(instance.classes)

            def get_many(some: list[Any], keys: list[int]) -> list[Any]:
                items = source.get_many(some)
                if isinstance(items, Mapping) or len(items) != len(keys):
                    raise RowError(0, f"{self} gave no list of {len(keys)} items from its __getitems__.")
                return list(map(copy, items) if copy else items)

            def arguments(span: range) -> list[Any]:
                return indices[span.start : span.stop]  # type: ignore[no-any-return]

            if source.gets_many:
                groups: Iterator[list[Any]] = calls.together(arguments, get_many)
            else:
                groups = calls.each(arguments, (lambda index, key: copy(get(index, key))) if copy else get)
            for items in groups:
                add(items)
        return calls.error


def _fields(item: Any) -> Mapping[str, Any]:
    if isinstance(item, Mapping):
        return item if all(isinstance(key, str) for key in item) else {"data": item}
    if isinstance(item, tuple):
        return dict(zip(getattr(item, "_fields", None) or map(str, range(len(item))), item, strict=True))
    return {"data": item}
