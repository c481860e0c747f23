"""ONNX's data types, and how a TensorProto lays out the values of each."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from workers.columns.buffers import Memory, fresh
from workers.columns.column import Array, Numbers
from workers.common.dtypes import is_narrow, parse_dtype
from workers.native import kernels

STRING = 8
EXTERNAL = 1  # as a `data_location`

TYPED_FIELDS: dict[str, np.dtype[Any]] = {
    "float_data": np.dtype("float32"),
    "int32_data": np.dtype("int32"),
    "int64_data": np.dtype("int64"),
    "double_data": np.dtype("float64"),
    "uint64_data": np.dtype("uint64"),
}

_PACKED_BITS = {21: 4, 22: 4, 23: 4, 25: 2, 26: 2, 27: 6, 28: 6}


@dataclass(frozen=True)
class NumberType:
    """`field` is where the values are if not in `raw_data`."""

    code: int
    name: str
    field: str

    @property
    def dtype(self) -> np.dtype[Any]:
        return parse_dtype(self.name)

    @property
    def bits(self) -> int:
        """That each value takes in `raw_data`."""
        return _PACKED_BITS.get(self.code, 8 * self.dtype.itemsize)

    @property
    def field_type(self) -> np.dtype[Any]:
        return TYPED_FIELDS[self.field]

    @property
    def entry_type(self) -> np.dtype[Any]:
        """What each entry of `field` narrows to: a value, half a complex one, a bit pattern or a byte."""
        if is_narrow(self.dtype) or self.dtype in (np.float16, np.bool_):
            return np.dtype(f"u{self.dtype.itemsize}")
        return np.empty(0, self.dtype).real.dtype

    @property
    def entry_bits(self) -> int:
        """The bits that a value takes once entries are narrowed. Those of 6 are packed only in raw_data."""
        return 8 if self.bits == 6 else self.bits


def _number_types() -> dict[int, NumberType]:
    names = (
        "- float32 uint8 int8 uint16 int16 int32 int64 - bool float16 float64 uint32 uint64 complex64 "
        "complex128 bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz uint4 int4 "
        "float4_e2m1fn float8_e8m0fnu uint2 int2 float6_e2m3fn float6_e3m2fn"
    )
    homes = {1: "float", 14: "float", 7: "int64", 11: "double", 15: "double", 12: "uint64", 13: "uint64"}
    return {
        code: NumberType(code, name, f"{homes.get(code, 'int32')}_data")
        for code, name in enumerate(names.split())
        if name != "-"
    }


BY_CODE = _number_types()
BY_NAME = {kind.name: kind for kind in BY_CODE.values()}


def unpacked(data: Memory, starts: Numbers, counts: Numbers, bits: int) -> Memory:
    """A byte for each value of under 8 bits. Row i has counts[i] from byte starts[i], lowest bits first."""
    stream, used = np.unpackbits(data, bitorder="little"), fresh(int(counts.sum()) * bits)
    kernels.gather([stream], np.zeros_like(starts), 8 * starts, bits * counts, used)
    return np.packbits(used.reshape(-1, bits), axis=1, bitorder="little").reshape(-1)


def raw_data(array: Array, bits: int) -> bytes:
    flat = np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).view(np.uint8)
    if bits < 8:
        stream = np.unpackbits(flat[:, None], axis=1, count=bits, bitorder="little")
        flat = np.packbits(stream, bitorder="little")
    return flat.tobytes()
