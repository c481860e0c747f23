"""What a decoder offers a reader."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import numpy as np

from workers.columns import Column
from workers.conform import Stored
from workers.fields import ItemType
from workers.native import kernels

# The container's key for each record comes after the kernel's own columns.
KEY_COLUMN = -1


@dataclass(frozen=True)
class Program:
    """A kernel set up to decode some values, and the way from its columns to those values.

    `extract` raises a RowError for a record that contradicts the types. `value_columns` says which
    of the kernel's columns holds each value's bulk, so that it can be decoded into shared memory.
    """

    kernel: kernels.Decoder
    extract: Callable[[list[Column]], dict[str, Stored]]
    value_columns: Mapping[str, int]


# Runs a kernel over the sample's records, less any that it can't parse.
Sampler: TypeAlias = Callable[[kernels.Decoder], list[Column]]


class Decoder(Protocol):
    @property
    def has_free_names(self) -> bool:
        """Whether records name their own values, so that a sample may miss some."""

    def discover(self, sample: Sampler) -> dict[str, ItemType | None]:
        """The values in the sample, and their types as stored; None where no record shows it."""

    def program(self, types: Mapping[str, ItemType], takes_all: bool) -> Program: ...


def typed(column: Column, item_type: ItemType) -> Column:
    """Kernels return plain bytes; give numbers their type."""
    if not isinstance(item_type, np.dtype):
        return column
    if column.string_offsets is not None:
        return Column(
            column.values.view(item_type), column.string_offsets[column.offsets] // item_type.itemsize
        )
    return Column(column.values.view(item_type), column.offsets)
