"""What audio and video share: each row is a file, which another library reads."""

import importlib.util
import io
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from workers.columns.buffers import Allocate, budget_of
from workers.columns.column import Array, Column, offsets_of
from workers.common.errors import ConfigError, DataError, RowError
from workers.io.files import threads_for
from workers.io.named_files import first_error
from workers.io.part_reader import part_reader
from workers.schema.objects import objects_in
from workers.schema.schema import FieldSpec

MediaFile: TypeAlias = io.BufferedIOBase


class MediaError(Exception):
    """Its text goes on from the name of the file or field, and ends with a remedy."""


def check_installed(extra: str, *modules: str) -> None:
    for module in (module for module in modules if not importlib.util.find_spec(module)):
        raise ConfigError(
            f"{extra.title()} needs the package {module}. Run: pip install 'shardloader[{extra}]'"
        )


def check_is_file(kind: str, spec: FieldSpec) -> None:
    if spec.dtype is str and not spec.shape:
        raise ConfigError(
            f"{kind} {spec.name!r} is read from text. If that is a path, use "
            f"data.decode({spec.name}={kind}(File({spec.source!r}), ...))."
        )
    if not spec.is_file_part and (spec.dtype is not bytes or spec.shape):
        raise ConfigError(
            f"{kind} {spec.name!r} is read from {spec.field}. It takes one file's bytes, or a File."
        )


def decode_each(
    stored: Column, spec: FieldSpec, decode: Callable[[MediaFile, int], Array], allocate: Allocate
) -> list[Array]:
    """`decode` is given a file and its row. Remote files are read many at a time."""
    sources: Sequence[Any] = objects_in(stored, 0, len(stored)) if spec.is_file_part else ()
    decoded, budget = dict[int, Array](), budget_of(allocate)

    def decode_row(row: int) -> None:
        try:
            if sources:
                with part_reader(sources[row]) as file:
                    decoded[row] = decode(file, row)
            else:
                decoded[row] = decode(io.BytesIO(b"".join(stored.strings(row, row + 1))), row)  # type: ignore[arg-type]
        except MediaError as error:
            raise (
                DataError(str(error), path=sources[row].path) if sources else RowError(row, str(error))
            ) from None
        budget.spend(decoded[row].nbytes)  # so that too large a request stops early

    spent = budget.spent
    try:
        if error := first_error(decode_row, len(stored), threads_for(each.path for each in sources)):
            raise error
    finally:
        budget.spent = spent
    return [decoded[row] for row in range(len(stored))]


def column_of(arrays: list[Array], spec: FieldSpec, allocate: Allocate) -> Column:
    offsets, dtype = offsets_of([array.size for array in arrays]), np.dtype(spec.dtype)
    values = allocate(int(offsets[-1]) * dtype.itemsize).view(dtype)
    for array, start in zip(arrays, offsets.tolist(), strict=False):
        values[start : start + array.size].reshape(array.shape)[...] = array
    column = Column(values, offsets)
    if not spec.varies:
        return column
    return replace(
        column, shapes=np.array([array.shape for array in arrays], np.int64).reshape(-1, len(spec.shape))
    )
