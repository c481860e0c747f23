"""Arrow's types by kind, and arrays in the plain encodings that all of pyarrow's kernels take."""

from typing import Any

from workers.schema.units import Unit

TENSOR = "arrow.fixed_shape_tensor"


def compute() -> Any:
    import pyarrow.compute

    return pyarrow.compute


def is_list(kind: Any) -> bool:
    return str(kind).startswith(("list", "large_list", "fixed_size_list", "map"))


def is_string(kind: Any) -> bool:
    return not kind.num_fields and ("string" in str(kind) or "binary" in str(kind))


def is_encoded(kind: Any) -> bool:
    import pyarrow as pa

    return bool(pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind))


def unit_of(kind: Any) -> Unit | None:
    import pyarrow as pa

    if pa.types.is_date(kind):
        return Unit("dates", "D" if pa.types.is_date32(kind) else "ms")
    if pa.types.is_timestamp(kind):
        return Unit("dates", kind.unit)
    if pa.types.is_time(kind):
        return Unit("times of day", kind.unit)
    if pa.types.is_duration(kind):
        return Unit("durations", kind.unit)
    return Unit("durations", "M") if str(kind) == "month_interval" else None


def widened(array: Any) -> Any:
    """Strings with 64-bit offsets, and anything else as it is."""
    return array.cast(_wide_type(array.type))


def decoded(array: Any) -> Any:
    """The values of an array that `is_encoded`."""
    import pyarrow as pa

    if pa.types.is_dictionary(array.type):
        return widened(array.dictionary).take(array.indices)
    ends = array.run_ends.cast(pa.int64())
    runs = pa.RunEndEncodedArray.from_arrays(ends, widened(array.values)).slice(array.offset, len(array))
    return compute().run_end_decode(runs)


def joined(column: Any) -> Any:
    """A chunked array as one array."""
    import pyarrow as pa

    if column.num_chunks <= 1:
        return column.chunk(0) if column.num_chunks else pa.nulls(0, column.type)
    if "dictionary<" in str(
        column.type
    ):  # which can't be merged if they have nulls, or outgrow their indices
        column = column.cast(_with_dictionaries(column.type, True)).cast(
            _with_dictionaries(column.type, False)
        )
    return column.combine_chunks()


def _wide_type(kind: Any) -> Any:
    import pyarrow as pa

    if isinstance(kind, pa.BaseExtensionType) or is_encoded(kind) or not is_string(kind):
        return kind
    return pa.large_string() if "string" in str(kind) else pa.large_binary()


def _with_dictionaries(kind: Any, are_kept: bool) -> Any:
    """The type with wide strings in its dictionaries, or in place of them."""
    import pyarrow as pa

    if pa.types.is_dictionary(kind):
        values = _wide_type(kind.value_type)
        return pa.dictionary(kind.index_type, values) if are_kept else values
    fields = [kind.field(number) for number in range(kind.num_fields)]
    fields = [field.with_type(_with_dictionaries(field.type, are_kept)) for field in fields]
    if pa.types.is_struct(kind):
        return pa.struct(fields)
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(fields[0], kind.list_size)
    return pa.large_list(fields[0]) if pa.types.is_list(kind) or pa.types.is_large_list(kind) else kind
