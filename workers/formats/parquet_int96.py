"""Parquet's legacy INT96 timestamps, which Spark, Hive and Impala write.

pyarrow reads them as nanoseconds, which wrap round silently outside the years 1677 to 2262. So they are also
read as microseconds, and the two are compared.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from workers.columns.column import Array, Flags
from workers.common.errors import DataError
from workers.decoders.arrow_numbers import numbers
from workers.io.content import Content


def unwrapped(content: Content, writer: str, nanos: Any, micros: Any) -> Any:
    """The batch `nanos`, with the column of `micros` in place of each that has wrapped round."""
    for number, (fine, coarse) in enumerate(zip(nanos.columns, micros.columns, strict=True)):
        pairs = list(_times(fine, coarse))
        if all(_agree(ns, us).all() for ns, us in pairs):
            continue
        if not all(np.array_equal(ns, us * 1000) for ns, us in pairs):
            # Older releases of Arrow give a time before 1970 a negative time of day. In microseconds, that
            # is read as unsigned.
            if writer.startswith("parquet-cpp") and all(
                (_agree(ns, us) | _agree(ns, us - 2**64 // 1000)).all() for ns, us in pairs
            ):
                continue
            raise DataError(
                "has INT96 times outside the years 1677 to 2262 along with fractions of a microsecond, and "
                "no unit counts both in int64. Name the other columns in fields=.",
                path=content.path,
                field=nanos.schema.names[number],
            )
        nanos = nanos.set_column(number, micros.schema.field(number), coarse)
    return nanos


def _agree(nanos: Array, micros: Array) -> Flags:
    agree: Flags = abs(nanos // 1000 - micros) <= 1
    return agree


def _times(fine: Any, coarse: Any) -> Iterator[tuple[Array, Array]]:
    """The leaves that differ in type."""
    import pyarrow as pa

    if fine.type == coarse.type:
        return
    if pa.types.is_timestamp(fine.type):
        yield numbers(fine), numbers(coarse)
    elif pa.types.is_struct(fine.type):
        for pair in zip(fine.flatten(), coarse.flatten(), strict=True):
            yield from _times(*pair)
    else:
        inner = (
            each.storage if isinstance(each, pa.ExtensionArray) else each.values for each in (fine, coarse)
        )
        yield from _times(*inner)
