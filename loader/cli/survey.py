"""What a sample of a dataset's records is like, and the fields that would read them all."""

import dataclasses
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from loader import DataError, Dataset, Field
from workers.inference import spread


@dataclass
class FieldSurvey:
    """`lengths` are each value's size along its first varying axis, or its bytes if it is one string."""

    field: Field
    missing: int = 0
    lengths: list[int] = dataclasses.field(default_factory=list)

    def add(self, value: Any) -> None:
        shape = self.field.shape or ()
        if value is None:
            self.missing += 1
        elif isinstance(value, str | bytes):
            self.lengths.append(len(value.encode() if isinstance(value, str) else value))
        elif None in shape:
            sizes = np.shape(np.array(value, object) if isinstance(value, list) else value)
            self.lengths.append((*sizes, *[0] * len(shape))[shape.index(None)])

    @property
    def tolerant(self) -> Field:
        """With a default if one is needed. A stated axis that varies reads an absent value as empty."""
        if not self.missing or None in (self.field.shape or ()):
            return self.field
        return replace(self.field, default=0 if isinstance(self.field.dtype, np.dtype) else "")


@dataclass
class Survey:
    sampled: int
    fields: dict[str, FieldSurvey]
    errors: list[DataError]


def survey(data: Dataset, total_bytes: int) -> Survey:
    numbers = spread(len(data), total_bytes).tolist()
    found = Survey(len(numbers), {name: FieldSurvey(each) for name, each in data.schema.items()}, [])
    for number in numbers:
        try:
            record = data[number]
        except DataError as error:
            if error.record is None:
                raise
            found.errors.append(error)
            continue
        for name, value in record.items():
            found.fields[name].add(value)
    return found
