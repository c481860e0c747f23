"""A message: JSON, and a record batch whose rows are the bytes that the JSON refers to.

A step's arrays have shapes and row counts of their own, so no one Arrow schema would fit a stream of steps.
A value that JSON lacks is an object with the key "$", such as {"$": "bytes", "row": 3}.
"""

import json
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from loader.interop.arrays import as_numpy
from loader.ragged import Ragged
from workers.columns.buffers import ALIGNMENT, Allocate, Memory
from workers.columns.column import Array
from workers.common.dtypes import is_number_type, parse_dtype
from workers.common.errors import DataError

VERSION = 1
SCHEMA = pa.schema([("data", pa.large_binary())])

_LEAST_KEPT_IN_PLACE = 1 << 18  # a smaller array is copied out, or it would keep its whole message in memory


class Message(NamedTuple):
    data: pa.RecordBatch
    metadata: bytes


class MessageWriter:
    """Gathers the values of one message."""

    def __init__(self, allocate: Allocate = lambda size: np.empty(size, np.uint8)) -> None:
        self.nbytes = 0
        self._allocate = allocate
        self._rows: list[tuple[int, Memory]] = []  # each with its offset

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
            "lists, tuples or dicts.",
            field=field,
        )

    def message(self, content: dict[str, Any]) -> Message:
        data = self._allocate(self.nbytes)
        offsets = [*(start for start, _ in self._rows), self.nbytes]
        for (start, row), stop in zip(self._rows, offsets[1:], strict=True):
            data[start : start + len(row)] = row
            data[start + len(row) : stop] = 0  # the memory may have held another trainer's batch
        buffers = [None, pa.py_buffer(np.array(offsets, np.int64)), pa.py_buffer(data)]
        column = pa.Array.from_buffers(pa.large_binary(), len(self._rows), buffers)
        return Message(pa.RecordBatch.from_arrays([column], schema=SCHEMA), as_json(content))

    def _row(self, data: Memory) -> int:
        self._rows.append((self.nbytes, data))
        self.nbytes += len(data) + -len(data) % ALIGNMENT
        return len(self._rows) - 1


_NAMES = {np.dtype(code): np.dtype(code).name for code in "?bBhHiIlLefd"}  # which NumPy is slow to give


def as_json(content: object) -> bytes:
    return json.dumps(content, separators=(",", ":")).encode()


def content_of(data: pa.RecordBatch, metadata: bytes, allocate: Allocate) -> dict[str, Any]:
    """Its arrays are writable. The message must be one that was received, and that nothing else has."""
    _, bounds, values = data.column(0).buffers()
    offsets = np.frombuffer(bounds, np.int64).tolist() if len(data) else []
    memory = np.asarray(_Writable(values)) if values else np.empty(0, np.uint8)

    def array(sent: dict[str, Any]) -> Array:
        dtype, start = parse_dtype(sent["dtype"]), offsets[sent["row"]]
        row = memory[start : start + math.prod(sent["shape"]) * dtype.itemsize]
        if len(row) < _LEAST_KEPT_IN_PLACE or (values.address + start) % dtype.itemsize:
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
        "bytes": lambda sent: memory[offsets[sent["row"]] :][: sent["size"]].tobytes(),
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
