"""What a sample of a dataset's records is like, and the fields that would read them all."""

import dataclasses
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from loader import DataError, Dataset, Field
from loader.dataset import tree_of
from loader.datasets.resolve import resolve
from workers.columns.column import Numbers, offsets_of
from workers.common.errors import UnreadableError
from workers.orders.layout import Layout
from workers.schema.infer import golden_places, spread

_MOST_FETCHED = 128 << 20


@dataclass
class FieldSurvey:
    """`lengths` are each value's size along its first varying axis, or its bytes if it is one string."""

    field: Field
    missing: int = 0
    has_gaps: bool = False  # nulls within its lists
    lengths: list[int] = dataclasses.field(default_factory=list)

    def add(self, value: Any) -> None:
        shape = self.field.shape or ()
        if value is None or (isinstance(value, list) and None in np.array(value, object)):
            self.missing += 1
            self.has_gaps |= value is not None
        elif isinstance(value, str | bytes):
            self.lengths.append(len(value.encode() if isinstance(value, str) else value))
        elif None in shape:
            sizes = np.shape(np.array(value, object) if isinstance(value, list) else value)
            self.lengths.append((*sizes, *[0] * len(shape))[shape.index(None)])

    @property
    def tolerant(self) -> Field:
        """With a default if one is needed. A stated axis that varies reads an absent value as empty."""
        if not self.missing or (None in (self.field.shape or ()) and not self.has_gaps):
            return self.field
        return replace(self.field, default=0 if isinstance(self.field.dtype, np.dtype) else "")


@dataclass
class Survey:
    sampled: int
    fields: dict[str, FieldSurvey]
    errors: list[DataError]


def _sampled(layout: Layout) -> Numbers:
    """Where a record costs its whole shard, they come from a few shards."""
    if not layout.is_cached or layout.nbytes <= _MOST_FETCHED:
        return spread(layout.count, layout.nbytes)
    shards = sorted(
        golden_places(len(layout.sizes), max(_MOST_FETCHED * len(layout.sizes) // layout.nbytes, 1))
    )
    firsts, line = layout.bounds[shards], offsets_of(np.diff(layout.bounds)[shards])
    places = spread(int(line[-1]), int(layout.sizes[shards].sum()))
    slots = np.searchsorted(line, places, side="right") - 1
    return layout.records_at(firsts[slots] + places - line[slots])


def survey(data: Dataset) -> Survey:
    layout, damaged = resolve(tree_of(data)).layout, set[int]()
    numbers = _sampled(layout)
    found = Survey(len(numbers), {name: FieldSurvey(each) for name, each in data.schema.items()}, [])
    for number, shard in zip(numbers.tolist(), layout.shards_of(numbers).tolist(), strict=True):
        if shard in damaged:
            continue
        try:
            record = data[number]
        except DataError as error:
            if isinstance(error, UnreadableError):
                raise
            if error.record is None:  # its shard is damaged, and would be loaded again for each record
                damaged.add(shard)
            found.errors.append(error)
            continue
        for name, value in record.items():
            found.fields[name].add(value)
    return found
