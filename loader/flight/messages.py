"""A message: JSON, and a record batch whose rows are the bytes that the JSON refers to.

A step's arrays have shapes and row counts of their own, so no one Arrow schema would fit a stream of steps.
A value that JSON lacks is an object with the key "$", such as {"$": "bytes", "row": 3}.
"""

import json
import math
import struct
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from loader.interop.arrays import as_numpy
from loader.ragged import Ragged
from workers.columns.buffers import Allocate, Memory
from workers.columns.column import Array
from workers.common.dtypes import is_number_type, parse_dtype
from workers.common.errors import DataError

VERSION = 1
SCHEMA = pa.schema([("data", pa.binary_view())])  # whose rows may lie in several buffers, and so need no copy

# A smaller row is copied on both sides, since it would keep its whole message in memory.
_LARGE_BYTES = 1 << 17
_VIEW = struct.Struct("<i4sii")
_LEAST_ROW_BYTES = 16  # so that none lies within its view, as those of up to 12 bytes do


class Message(NamedTuple):
    data: pa.RecordBatch
    metadata: bytes


class MessageWriter:
    """Gathers the values of one message."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._small, self._large = bytearray(), list[Memory]()
        self._views = bytearray()  # each row's size, first bytes, buffer and offset

    def array(self, array: Array, kind: str = "array") -> dict[str, Any]:
        dtype, row = array.dtype, self._row(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        name = _NAMES.get(dtype) or (dtype.name if is_number_type(dtype) and dtype.isnative else dtype.str)
        return {"$": kind, "row": row, "dtype": name, "shape": array.shape}

    def value(self, value: Any, field: str | None = None) -> Any:
        """For `json.dumps`. Only exact types are taken, since a subclass wouldn't come back as itself."""
        kind = type(value)
        if kind is np.ndarray and not (value.dtype.hasobject or value.dtype.names):
            return self.array(value)
        if kind in (str, int, bool, type(None)):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"$": "float", "text": repr(value)}
        if kind is bytes:
            return {"$": "bytes", "row": self._row(np.frombuffer(value, np.uint8)), "size": len(value)}
        if kind in (list, tuple, Ragged):
            items = [self.value(each, field) for each in value]
            return items if kind is list else {"$": kind.__name__.lower(), "items": items}
        if kind is dict:
            if "$" not in value and all(type(key) is str for key in value):
                return {key: self.value(each, field) for key, each in value.items()}
            return {"$": "dict", "items": [self.value(list(pair), field) for pair in value.items()]}
        if isinstance(value, np.generic) and not isinstance(value, np.void):
            return self.array(np.asarray(value), "scalar")
        if (torch := sys.modules.get("torch")) and kind is torch.Tensor and value.layout == torch.strided:
            return self.array(as_numpy(value), "tensor")
        raise DataError(
            f"{'has' if field else 'collate gave'} a {kind.__name__}, which can't be sent outside the "
            "cluster, since nothing is pickled there. Give numbers, text, bytes, arrays or tensors, in plain "
            "lists, tuples or dicts. For a class that is like a dict, return dict(value).",
            field=field,
        )

    def message(self, content: dict[str, Any]) -> Message:
        buffers = [pa.py_buffer(each) for each in (self._views, self._small, *self._large)]
        column = pa.Array.from_buffers(pa.binary_view(), len(self._views) // _VIEW.size, [None, *buffers])
        metadata = _aligning(as_json(content), sum(each.size + -each.size % 8 for each in buffers))
        return Message(pa.RecordBatch.from_arrays([column], schema=SCHEMA), metadata)

    def _row(self, data: Memory) -> int:
        size, first_bytes = len(data), data[:4].tobytes()
        if size >= _LARGE_BYTES:
            self._large.append(data)
            self._views += _VIEW.pack(size, first_bytes, len(self._large), 0)
        else:
            size += -size % _LEAST_ROW_BYTES
            self._views += _VIEW.pack(size, first_bytes, 0, len(self._small) if size else 0)
            self._small += data.data
            self._small += bytes(size - len(data))
        self.nbytes += size
        return len(self._views) // _VIEW.size - 1


def _aligning(metadata: bytes, body_size: int) -> bytes:
    """With spaces, so that the body after it begins at a multiple of 8, and its arrays can be used in place.

    Flight's protobuf has a tag and a length before each of Arrow's header, the metadata and the body.
    """
    lengths = sum(-(-size.bit_length() // 7) for size in (len(metadata), body_size))
    return metadata + b" " * (-(6 + lengths + len(metadata)) % 8)


_NAMES = {np.dtype(code): np.dtype(code).name for code in "?bBhHiIlLefd"}  # which NumPy is slow to give


def as_json(content: object) -> bytes:
    return json.dumps(content, separators=(",", ":"), check_circular=False).encode()


def content_of(data: pa.RecordBatch, metadata: bytes, allocate: Allocate) -> dict[str, Any]:
    """Its arrays are writable. The message must be one that was received, and that nothing else has."""
    _, views, *buffers = data.column(0).buffers()
    places = list(_VIEW.iter_unpack(views)) if len(data) else []
    memories = [np.asarray(_Writable(each)) if each else np.empty(0, np.uint8) for each in buffers]

    def row_of(sent: dict[str, Any], size: int) -> Memory:
        _, _, buffer, start = places[sent["row"]]
        return memories[buffer][start : start + size] if size else np.empty(0, np.uint8)

    def array(sent: dict[str, Any]) -> Array:
        dtype = parse_dtype(sent["dtype"])
        row = row_of(sent, math.prod(sent["shape"]) * dtype.itemsize)
        if len(row) < _LARGE_BYTES or not row.view(dtype).flags.aligned:
            copy = allocate(len(row))
            copy[:], row = row, copy
        return row.view(dtype).reshape(sent["shape"])

    def tensor(sent: dict[str, Any]) -> Any:
        from loader.interop.torch import as_tensor

        return as_tensor(array(sent))

    makers: dict[str, Callable[[dict[str, Any]], Any]] = {
        "array": array,
        "tensor": tensor,
        "scalar": lambda sent: array(sent)[()],
        "bytes": lambda sent: row_of(sent, sent["size"]).tobytes(),
        "float": lambda sent: float(sent["text"]),
        "tuple": lambda sent: tuple(sent["items"]),
        "ragged": lambda sent: Ragged(*sent["items"]),
        "dict": lambda sent: dict(sent["items"]),
    }
    content: dict[str, Any] = json.loads(
        metadata, object_hook=lambda sent: makers[sent["$"]](sent) if "$" in sent else sent
    )
    return content


class _Writable:
    """Arrow marks all that it receives as read-only, and a copy would cost as much as receiving did."""

    def __init__(self, buffer: pa.Buffer) -> None:
        self._buffer = buffer
        self.__array_interface__ = {
            "data": (buffer.address, False),
            "shape": (buffer.size,),
            "typestr": "|u1",
        }
