"""The source of `Dataset.map`, whose schema is found by trying the function on a few records."""

import pickle
import secrets
import threading
from dataclasses import replace
from typing import Any

import numpy as np

from loader.datasets.base import GetExecutor, Source
from loader.datasets.derived import DerivedSource
from loader.executors.base import Executor
from workers.columns.buffers import fresh
from workers.columns.column import Numbers
from workers.common.errors import ConfigError, RowError
from workers.ops.map import PROBED, Returned
from workers.ops.recipes import Mapped
from workers.ops.user_code import Code
from workers.orders.layout import Layout
from workers.protocol.messages import Request
from workers.protocol.results import join
from workers.schema.field import Field, ItemType
from workers.schema.infer import golden_places, infer_schema
from workers.schema.python_values import stored_of, type_of
from workers.schema.schema import FieldSpec, Schema

_RECORDS_PROBED, _SHARDS_PROBED = 32, 2
_PROBE_CAPACITY = 1 << 20


class MappedSource(DerivedSource):
    version: str | None = None  # which those pickled by earlier releases lack

    def __init__(
        self, inner: Source, code: Code, is_batched: bool, fields: dict[str, Field], version: str | None
    ) -> None:
        super().__init__(inner)
        self.version = version
        self._code = code
        self._is_batched = is_batched
        self._fields = fields

    def classes(self) -> list[str]:
        return []

    def attachments(self) -> dict[str, Any]:
        return super().attachments() | {self._code.key: self._code}

    def _derived_schema(self, inner: Schema, get_executor: GetExecutor) -> Schema:
        depth = sum(isinstance(source, MappedSource) for source in self._inner.family())
        version = self.version and f"{self._code.name} {self.version}"
        recipe = Mapped(self._inner.origin(), self._code.key, self._is_batched, depth, version=version)
        results = self._probe(get_executor() if get_executor else self._local, recipe)
        fields = {name: Field(name) for result in results for name in result} | self._fields
        sample, varying = {}, set()
        for name, field in fields.items():
            given = [result.get(name, (None, False)) for result in results]
            arrays = [array for array, _ in given]
            rank = max((array.ndim for array in arrays if array is not None), default=len(field.shape or ()))
            try:
                sample[name] = stored_of(arrays, _type_for(field, arrays), rank, fresh)
            except RowError as bad_row:
                raise ConfigError(f"From {self._code.name}, {name!r} {bad_row.problem}") from None
            if field.shape is None and rank == 1 and any(is_list for _, is_list in given):
                varying.add(name)  # a few results can't show that a list's length never changes
        fields |= {name: replace(fields[name], shape=(None,)) for name in varying}
        schema = infer_schema("map", fields, sample, takes_all=True)
        specs = tuple(
            replace(spec, empty_if_absent=False) if spec.name in varying else spec for spec in schema.fields
        )
        return replace(
            schema, fields=specs, recipe=recipe, pictures=tuple(n for n in inner.pictures if n in fields)
        )

    def _probe(self, executor: Executor, recipe: Mapped) -> list[Returned]:
        """As any read, so that a record which crashes the function is found and passed over."""
        records = _probed_records(self.layout())
        if len(records) == 0:
            return []
        spec = FieldSpec(PROBED, Field(PROBED), PROBED, bytes, bytes, ())
        schema = Schema("probe", (spec,), False, 0.0, secrets.token_hex(8), replace(recipe, is_probe=True))
        self.open_on(executor)
        request = Request("", schema, records, self.attachments(), skips_bad=True)
        results = executor.submit(request, _PROBE_CAPACITY, 1, None).result(threading.Event())
        result = join(results, fresh)
        if result.error or len(result.skipped) == len(records):
            raise result.error or result.skipped[0]
        return [pickle.loads(result) for result in result.columns[PROBED].byte_strings() if result]


def _probed_records(layout: Layout) -> Numbers:
    """Where each costs its whole shard, they come from the first few."""
    count = int(layout.bounds[: _SHARDS_PROBED + 1][-1]) if layout.is_cached else layout.count
    return layout.records_at(np.sort(np.array(golden_places(count, _RECORDS_PROBED), np.int64)))


def _type_for(field: Field, arrays: list[Any]) -> ItemType:
    types = [type_of(array) for array in arrays if array is not None and array.size]
    if types and not isinstance(types[0], np.dtype):
        return bytes if isinstance(field.dtype, np.dtype) else types[0]
    if field.dtype is not None:
        return field.dtype.newbyteorder("=") if isinstance(field.dtype, np.dtype) else field.dtype
    return np.result_type(*([each for each in types if isinstance(each, np.dtype)] or [np.dtype(np.int64)]))
