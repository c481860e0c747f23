"""`TensorProto`: one ONNX tensor, to read, change and write back."""

import functools
import os
from pathlib import Path
from typing import Any, Self

import numpy as np
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from loader.interop.arrays import as_numpy
from loader.writing.staging import Staging
from workers.columns.column import Array, Column
from workers.common.errors import ConfigError, DataError, FileError, NoSuchAttributeError, RowError, suggest
from workers.decoders import DECODERS
from workers.decoders.base import Program, decode_strings
from workers.decoders.descriptors import message_class
from workers.decoders.tensor import stored_type
from workers.decoders.tensor_types import BY_NAME, EXTERNAL, STRING, TYPED_FIELDS, raw_data
from workers.io.files import open_file

_DATA_FIELDS = ("raw_data", "string_data", "external_data", "data_location", *TYPED_FIELDS)
_MOST_BYTES = 2**31 - 2**16  # protobuf's limit, less room for the other fields


class TensorProto:
    """An ONNX tensor. Its attributes are the message's fields, which can be read and assigned.

    dims, data_type, name, doc_string, raw_data, float_data and the other typed fields, external_data,
    data_location and metadata_props are as in ONNX. `segment` is None or (begin, end). Assigning None
    clears a field. That the fields agree is checked when the tensor is converted or written.
    """

    _message: Any
    _path: str | None

    def __init__(self, **fields: Any) -> None:
        vars(self).update(_message=message_class("TensorProto")(), _path=None)
        for name, value in fields.items():
            setattr(self, name, value)

    @classmethod
    def from_numpy(cls, array: Any, name: str | None = None) -> Self:
        """From numbers of any of ONNX's types, text or bytes."""
        tensor = cls(name=name or None)
        tensor.set_values(array)
        return tensor

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """From a serialised message, which is copied."""
        return cls._parse(data, None)

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        """From a `.pb` file of one tensor. Any external data is read when it is needed."""
        with open_file(str(Path(path).expanduser().absolute())) as file:
            return cls._parse(file.map().tobytes(), file.path)

    def to_numpy(self) -> Array:
        """A new array. Strings are `str` objects, and a segment is flat."""
        column, dims = self._values()
        if column.string_offsets is None:
            return np.array(column.values).reshape(dims)
        try:
            return np.fromiter(column.strings(0, 1, as_text=True), object).reshape(dims)
        except UnicodeDecodeError:
            raise DataError("has strings that aren't UTF-8. Use string_data.", path=self._path) from None

    def set_values(self, array: Any) -> None:
        """Replace the values, dims and type, and keep the name, doc string and metadata."""
        try:
            values = as_numpy([array]).reshape(()) if isinstance(array, str | bytes) else as_numpy(array)
        except ValueError as error:
            raise ConfigError(f"The values can't be made one array. {error}") from None
        kind = BY_NAME.get(values.dtype.name)
        if kind is None:
            strings = [s.encode() if isinstance(s, str) else s for s in values.reshape(-1).tolist()]
            if values.dtype.kind not in "OSUT" or not all(isinstance(s, bytes) for s in strings):
                raise ConfigError(
                    f"ONNX has no type for these values of {values.dtype}. Give numbers or text."
                )
            new = {"data_type": STRING, "string_data": strings}
        elif values.size * kind.bits > 8 * _MOST_BYTES:
            raise ConfigError(
                f"A TensorProto holds under 2 GiB, and the array has {values.nbytes:,} bytes. Split it."
            )
        else:
            new = {"data_type": kind.code, "raw_data": raw_data(values, kind.bits)}
        for name, value in (dict.fromkeys(_DATA_FIELDS) | new).items():
            setattr(self, name, value)
        self.dims, self.segment = values.shape, None

    def to_bytes(self) -> bytes:
        """The message, with any external data inside it."""
        if self.data_location != EXTERNAL:
            self._values()
            return self._serialised()
        inline = self._parse(self._serialised(), self._path)
        inline.set_values(self.to_numpy())
        inline.dims, inline.segment = tuple(self.dims), self.segment
        return inline._serialised()

    def write(self, path: str | os.PathLike[str]) -> None:
        """Write or replace a `.pb` file atomically. External data stays so if the folder is the same."""
        with Staging(path, overwrite=True) as staging:
            is_at_home = self._path is not None and staging.target.parent.samefile(Path(self._path).parent)
            if is_at_home:
                self._values()
            staging.open(staging.target.name).write(self._serialised() if is_at_home else self.to_bytes())
            staging.publish_files()

    def __getattr__(self, name: str) -> Any:
        self._describe(name)
        if name == "segment":
            segment = self._message.segment
            return (segment.begin, segment.end) if self._message.HasField(name) else None
        return getattr(self._message, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_list = self._describe(name).is_repeated
        given = value.reshape(-1).tolist() if is_list and isinstance(value, np.ndarray) else value
        try:
            if name == "segment" and value is not None:
                given = dict(zip(("begin", "end"), value, strict=True))
            changed = type(self._message)(**{name: given})  # first, so that a bad value changes nothing
        except (TypeError, ValueError) as error:
            raise ConfigError(
                f"{name} can't be {value!r:.60}: {error}. Give it the type that ONNX does."
            ) from None
        self._message.ClearField(name)
        self._message.MergeFrom(changed)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._message.DESCRIPTOR.fields_by_name]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorProto) and bool(self._message == other._message)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._parse, (self._serialised(), self._path)

    def __repr__(self) -> str:
        return f"<TensorProto {self.name!r} data_type={self.data_type} dims={list(self.dims)}>"

    @classmethod
    def _parse(cls, data: bytes, path: str | None) -> Self:
        tensor = cls()
        vars(tensor)["_path"] = path
        try:
            tensor._message.ParseFromString(data)
            # A sequence's tensors are where a tensor's segment is, and would parse as one.
            is_tensor = not len(UnknownFieldSet(tensor._message.segment))
        except (DecodeError, TypeError):
            is_tensor = False
        if not is_tensor:
            problem = (
                "this is not a whole TensorProto. For a SequenceProto or a file of records, use Dataset."
            )
            raise DataError(problem, path=path)
        return tensor

    @staticmethod
    def _describe(name: str) -> Any:
        fields = message_class("TensorProto").DESCRIPTOR.fields_by_name
        if name not in fields:
            raise NoSuchAttributeError(f"A TensorProto has no field {name!r}. {suggest(name, fields)}")
        return fields[name]

    def _serialised(self) -> bytes:
        return bytes(self._message.SerializeToString(deterministic=True))

    def _values(self) -> tuple[Column, list[int]]:
        """By the decoder that datasets use, so that the two never differ."""
        data = np.frombuffer(self._serialised(), np.uint8)
        program = _program(self.data_type)
        folder = self._path and os.path.dirname(self._path)
        try:
            columns = decode_strings(program.kernel, Column(data, np.arange(2), np.array([0, len(data)])))
            stored = program.extract(columns, lambda row: folder)["tensor"]
        except FileError as error:
            raise error.cause from None
        except RowError as error:
            raise DataError(error.problem, path=self._path, field=self.name or "tensor") from None
        assert stored.dims is not None
        return stored.column, stored.dims.values.tolist()


@functools.lru_cache
def _program(data_type: int) -> Program:
    return DECODERS["tensor"].program({"tensor": stored_type(data_type)}, takes_all=False)
