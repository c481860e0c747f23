"""What a decoder offers a reader."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np

from workers.columns.buffers import fresh
from workers.columns.column import Column, strings_column, substituted, value_offsets
from workers.common.errors import RowError
from workers.native import kernels
from workers.schema.conform import Stored
from workers.schema.field import ItemType

# The container's key for each record comes after the kernel's own columns.
KEY_COLUMN = -1

# The folder of a row's file, for values that lie in another.
FolderOf: TypeAlias = Callable[[int], str | None]


@dataclass(frozen=True)
class Program:
    """A kernel set up to decode some values, and the way from its columns to those values.

    `extract` raises a RowError for a record that contradicts the types. `value_columns` says which
    of the kernel's columns holds each value's bulk, so that it can be decoded into shared memory.
    """

    kernel: kernels.Decoder
    extract: Callable[[list[Column], FolderOf], dict[str, Stored]]
    value_columns: Mapping[str, int]


# Runs a kernel over the sample's records, less any that it can't parse.
Sampler: TypeAlias = Callable[[kernels.Decoder], list[Column]]


class Decoder(Protocol):
    @property
    def has_free_names(self) -> bool:
        """Whether records name their own values, so that a sample may miss some."""

    def discover(self, sample: Sampler, wanted: Collection[str]) -> dict[str, ItemType | None]:
        """The values in the sample, and their types as stored; None where no record shows it.

        With nothing `wanted` they are the default fields. Some are found only if asked for.
        """

    def program(self, types: Mapping[str, ItemType], takes_all: bool) -> Program: ...


def typed(column: Column, item_type: ItemType) -> Column:
    """Kernels return plain bytes; give numbers their type."""
    if not isinstance(item_type, np.dtype):
        return column
    offsets = column.offsets if column.string_offsets is None else value_offsets(column) // item_type.itemsize
    return Column(column.values.view(item_type), offsets)


def or_default(column: Column, default: Any) -> Column:
    """For a field that has one item or none, as protobuf reads it: with `default` where it has none."""
    is_given = column.counts > 0
    if is_given.all():
        return column
    if column.string_offsets is None:
        row = Column(np.array([default], column.values.dtype), np.arange(2))
    else:
        row = strings_column([default])
    return substituted(column, is_given, row, fresh)


def shape_sizes(dims: Column) -> np.typing.NDArray[np.float64]:
    """Each shape's product: a float, so that it can't wrap round. NaN if empty or negative."""
    sizes = np.full(len(dims), np.nan)
    stated = dims.counts > 0
    with np.errstate(over="ignore", invalid="ignore"):
        factors = np.where(dims.values < 0, np.nan, dims.values)
        sizes[stated] = np.multiply.reduceat(factors, dims.offsets[:-1][stated])
    return sizes


def decode_strings(kernel: kernels.Decoder, messages: Column) -> list[Column]:
    """The kernel's columns, with a row for each string. A RowError gives the row that has the string."""
    assert messages.string_offsets is not None
    try:
        columns = kernels.decode_strings(kernel, messages.values, messages.string_offsets, fresh(0))
    except kernels.Fault as bad_row:
        problem = "the record holds a message that is not well formed. Write it again."
        raise RowError(messages.row_of(bad_row.args[1]), problem) from None
    return [Column(*arrays) for arrays in columns]
