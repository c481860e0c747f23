"""`Storage`: a flat buffer of numbers of one type."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import DTypeLike

from loader.interop.arrays import as_numbers
from workers.columns.column import Array
from workers.common.arguments import is_integer, whole_number
from workers.common.dtypes import bit_patterns, is_narrow
from workers.common.errors import ConfigError, RangeError
from workers.native import kernels
from workers.schema.casts import cast_into
from workers.schema.field import number_type

if TYPE_CHECKING:
    import pyarrow

# DLPack's codes for the types that NumPy can't export. It packs those under 8 bits, which we don't.
_DLPACK_CODES = {
    "bfloat16": 4,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
}


class Storage:
    """A flat buffer of numbers. Places count from 0, and any outside it raises an IndexError.

    source: a size, for that many zeros; or an array or CPU tensor, whose memory is shared; or a list.
    dtype: by default the source's, or float32 for a size.

    Views keep the memory that they were made from, whatever becomes of the storage. A value that the
    type can't hold raises and changes nothing; only floats are rounded.
    """

    def __init__(self, source: Any = 0, dtype: DTypeLike | None = None) -> None:
        wanted = None if dtype is None else number_type(dtype)
        if is_integer(source):
            self._array: Array = _zeros(source, np.dtype("float32") if wanted is None else wanted)
        elif isinstance(source, list | tuple | range):
            given = _numbers(source)
            self._array = _converted(given.reshape(-1), given.dtype if wanted is None else wanted)
        else:
            self._array = _shared(source, wanted)

    @property
    def dtype(self) -> np.dtype[Any]:
        """Its values' type, which never changes."""
        return self._array.dtype

    def __len__(self) -> int:
        return len(self._array)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._array)

    def __getitem__(self, index: int) -> Any:
        return self._array[self._place(index)]

    def __setitem__(self, index: int, value: Any) -> None:
        self.fill(value, self._place(index), 1)

    def __repr__(self) -> str:
        return f"<Storage of {len(self):,} {self.dtype}: {np.array2string(self._array, threshold=8)}>"

    def fill(self, value: Any, offset: int = 0, length: int | None = None) -> Self:
        """Write `value` to `length` places from `offset`; by default to all the rest."""
        number = _numbers(value)
        if number.ndim:
            raise ConfigError(f"The value has shape {number.shape}. Give one number, or use copy.")
        self._writable(offset, length)[:] = _converted(number.reshape(1), self.dtype)
        return self

    def copy(self, source: Any, offset: int = 0, source_offset: int = 0, length: int | None = None) -> Self:
        """Copy into this storage from another, or an array, of any type. The two ranges may overlap.

        By default it fills this storage from `offset` to its end, so a shorter source raises.
        """
        target = self._writable(offset, length)
        values = _checked_slice(_numbers(source).reshape(-1), source_offset, len(target), "The source")
        # NumPy copies overlapping ranges as if through a buffer.
        target[:] = values if values.dtype == self.dtype else _converted(values, self.dtype)
        return self

    def resize(self, size: int, keep: bool = False) -> Self:
        """Move to new memory that is all zeros or, with `keep`, begins with the old values."""
        old, self._array = self._array, _zeros(size, self.dtype)
        if keep:
            self._array[: len(old)] = old[:size]
        return self

    def set(self, other: "Storage") -> Self:
        """Share another's memory, and so take its length, until either is resized or set."""
        if not isinstance(other, Storage) or other.dtype != self.dtype:
            raise ConfigError(
                f"Can't share {other!r:.80}. Give a Storage of {self.dtype}, or convert with copy."
            )
        self._array = other._array
        return self

    def array(self) -> Array:
        """A flat NumPy view, which keeps this memory alive."""
        return self._array.view()

    def to_arrow(self) -> "pyarrow.Array":
        """An Arrow view. Booleans and narrow types are unsigned integers there, and complex numbers pairs."""
        from loader.interop import arrow

        return arrow.array(bit_patterns(self._array) if self.dtype == bool else self._array)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        view = self.array()
        return np.asarray(view, dtype) if copy is None else np.array(view, dtype, copy=copy)

    def __arrow_c_array__(self, requested_schema: object = None) -> Any:
        return self.to_arrow().__arrow_c_array__(requested_schema)

    def __dlpack__(self, **options: Any) -> Any:
        if not is_narrow(self.dtype):
            return self._array.__dlpack__(**options)
        if self.dtype.name not in _DLPACK_CODES:
            raise BufferError(
                f"DLPack packs {self.dtype}, so it can't be shared. Copy it to a wider Storage."
            )
        if not self._array.flags.writeable and not options.get("copy"):
            raise BufferError(f"A read-only Storage of {self.dtype} can't be shared. Ask for a copy.")
        memory = (self._array.copy() if options.get("copy") else self._array).view(np.uint8)
        return kernels.dlpack_capsule(memory, _DLPACK_CODES[self.dtype.name], self.dtype.itemsize)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()

    def _place(self, index: object) -> int:
        if not is_integer(index):
            raise ConfigError(f"A Storage is indexed by one whole number, not {index!r}. Slice its array().")
        if not 0 <= index < len(self):
            raise RangeError(f"There is no place {index}: the storage has {len(self):,}, numbered from 0.")
        return int(index)

    def _writable(self, offset: int, length: int | None) -> Array:
        if not self._array.flags.writeable:
            raise ConfigError("This Storage shares read-only memory. Copy it to a new one to change it.")
        return _checked_slice(self._array, offset, length, "The storage")


def _zeros(size: object, dtype: np.dtype[Any]) -> Array:
    count = whole_number("size", size)
    try:
        return np.zeros(count, dtype)
    except (MemoryError, ValueError):
        raise ConfigError(
            f"size is {count:,}, and that many {dtype} don't fit in memory. Lower it."
        ) from None


def _checked_slice(array: Array, offset: object, length: object, owner: str) -> Array:
    if not is_integer(offset) or not (length is None or is_integer(length)):
        raise ConfigError(f"The offset is {offset!r} and the length {length!r}. Give whole numbers.")
    start = int(offset)
    stop = len(array) if length is None else start + int(length)
    if not 0 <= start <= stop <= len(array):
        asked = f"offset {start}" + ("" if length is None else f" with length {length}")
        raise RangeError(f"{owner} has {len(array):,} places, numbered from 0, so {asked} is out of range.")
    return array[start:stop]


def _numbers(source: Any) -> Array:
    array = np.frombuffer(source, np.uint8) if isinstance(source, bytes) else as_numbers(source)
    if array is None:
        raise ConfigError(f"A Storage holds numbers of up to 64 bits, not {source!r:.60}.")
    return array


def _shared(source: Any, wanted: np.dtype[Any] | None) -> Array:
    array = _numbers(source)
    if array.ndim == 0:
        raise ConfigError(f"The source is {source!r}. Give a whole number for a size, or an array.")
    if wanted is not None and wanted != array.dtype:
        raise ConfigError(
            f"The source has {array.dtype}, so it can't be shared as {wanted}. Convert with copy."
        )
    if not array.flags.c_contiguous or not array.dtype.isnative:
        raise ConfigError(
            "The source's values aren't side by side in this machine's byte order, so they can't be shared. "
            "Make a Storage of its size, and use copy."
        )
    return array.reshape(-1)


def _converted(values: Array, dtype: np.dtype[Any]) -> Array:
    out = np.empty(len(values), dtype)
    if (place := cast_into(out, values)) is not None:
        raise ConfigError(f"{values[place]} does not fit in {dtype}. Round it first, or use a wider type.")
    return out
