"""Runs a user's function on a few records, for its schema and for what else their results show."""

import pickle
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from workers.columns.column import Array, Numbers
from workers.common.errors import DataError
from workers.common.terminal import warn
from workers.ops.base import Op, Resolver, digest_of
from workers.orders.layout import Layout
from workers.protocol.messages import Result
from workers.schema.field import Field
from workers.schema.infer import golden_places
from workers.schema.python_values import value_of
from workers.schema.sampled import Record, Value, is_settled
from workers.schema.schema import FieldSpec, Schema

_RECORDS_PROBED, _SHARDS_PROBED = 32, 2
_RECORDS_TRIED = 2  # which show whether every field is declared
_WHERE_TO_MIX = "Mix rows, as MixUp and CutMix do, in the training loop."

# Before its schema is known, an op gives what the function returned, pickled.
PROBE_SCHEMA = Schema((FieldSpec("returned", Field(), "returned", bytes, bytes, ()),), 0.0)


class Probed(NamedTuple):
    """One record. `is_alone` if a function of many rows was given only this one, because it draws."""

    record: Record
    is_alone: bool


class Probe:
    """`op` has only one field, with a pickled `Probed`.

    The records are read like any others, so one that crashes the function is passed over.
    """

    def __init__(self, op: Op, resolver: Resolver, declared: Mapping[str, Field]) -> None:
        self._op = op
        self._resolver = resolver
        self._probed: dict[int, Probed] = {}  # by record, without the bad ones
        records, errors = probed_records(op.layout), []
        if declared and all(field.dtype is not None for field in declared.values()):
            errors, records = self._run(records[:_RECORDS_TRIED]), records[_RECORDS_TRIED:]
        if not is_settled(self.records, declared):
            errors += self._run(records)
        if errors and not self._probed:
            raise errors[0]

    @property
    def records(self) -> list[Record]:
        return [each.record for each in self._probed.values()]

    def shapes_digest(self) -> str:
        shapes = [
            {name: value.array.shape for name, value in each.items() if value.array is not None}
            for each in self.records
        ]
        return digest_of(ascii(shapes))

    def check_rows_apart(self, name: str) -> None:
        """Warns of a function of many rows that may treat a row by the others that come with it."""
        if len(self._probed) < 2:
            return
        if any(each.is_alone for each in self._probed.values()):
            warn(
                f"map_batches calls {name} with one row at a time, because it draws from a global generator. "
                f"So it can't mix rows. {_WHERE_TO_MIX} Otherwise draw from a second argument, as in "
                "fn(rows, rngs), which is also quicker.",
                stacklevel=2,
            )
        elif field := self._field_that_differs_alone():
            warn(
                f"{name} gave a row another {field!r} alone than among other rows. map_batches groups rows "
                f"as suits the workers, so that would differ from run to run. {_WHERE_TO_MIX} Leave padding "
                "to fields=.",
                stacklevel=2,
            )

    def with_kept_outputs(self, schema: Schema) -> Schema:
        """With the units and the codecs' extra outputs that still describe the fields of the same names."""
        (child,) = self._op.children
        kept = child.schema.only([spec.name for spec in schema.fields])
        units = {spec.name: spec.unit for spec in kept.fields if spec.unit}
        if not ((units or kept.decoded) and self._probed):
            return replace(schema, decoded=kept.decoded)
        given = self._resolver.read(child, np.array(list(self._probed)))

        def pairs(name: str) -> list[tuple[Any, Any]]:
            after = [each.get(name, Value()).array for each in self.records]
            rows = [row for row in range(given.rows) if row not in given.skipped and after[row] is not None]
            return [(value_of(given.columns[name], child.schema[name], row), after[row]) for row in rows]

        decoded = {}
        for name, extras in kept.decoded.items():
            verdicts = {test: test(pairs(name)) for test in {extra.still_holds for extra in extras}}
            if lasting := tuple(extra for extra in extras if verdicts[extra.still_holds]):
                decoded[name] = lasting
        same = {name for name in units if all(np.array_equal(*pair) for pair in pairs(name))}
        specs = (
            replace(spec, unit=units[spec.name]) if spec.name in same else spec for spec in schema.fields
        )
        return replace(schema, fields=tuple(specs), decoded=decoded)

    def _run(self, records: Numbers) -> list[DataError]:
        """Returns the errors of the bad ones."""
        if len(records) == 0:
            return []
        result = self._resolver.read(self._op, records)
        if result.error:
            raise result.error
        pairs = zip(records.tolist(), _unpickled(result), strict=True)
        self._probed |= {record: each for record, each in pairs if each}
        return list(result.skipped.values())

    def _field_that_differs_alone(self) -> str | None:
        record = list(self._probed)[len(self._probed) // 2]
        for alone in filter(None, _unpickled(self._resolver.read(self._op, np.array([record])))):
            for field, value in self._probed[record].record.items():
                if not _are_close(value.array, alone.record.get(field, Value()).array):
                    return field
        return None


def probed_records(layout: Layout) -> Numbers:
    """Where each costs its whole shard, they come from the first few."""
    count = int(layout.bounds[: _SHARDS_PROBED + 1][-1]) if layout.is_cached else layout.count
    return layout.records_at(np.sort(np.array(golden_places(count, _RECORDS_PROBED), np.int64)))


def _unpickled(result: Result) -> list[Probed | None]:
    return [pickle.loads(each) if each else None for each in result.columns["returned"].byte_strings()]


def _are_close(one: Array | None, other: Array | None) -> bool:
    if one is None or other is None or one.shape != other.shape:
        return one is other
    if one.dtype.kind in "fcV":  # whose rounding may depend on the size of a product
        ours, theirs = one.astype(complex), other.astype(complex)
        return bool(np.allclose(ours, theirs, 1e-2, 1e-3 * abs(np.nan_to_num(ours)).max(initial=0), True))
    return bool(np.array_equal(one, other))
