"""Turns a record's values into each kind of payload. A value is stored as it is, or refused."""

import functools
import struct
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from loader.interop.arrays import as_numbers
from loader.writing.tensor_proto import TensorProto
from workers.columns.column import Array
from workers.common.dtypes import wide_type, widened
from workers.common.errors import ConfigError, DataError, suggest
from workers.decoders import singa
from workers.decoders.descriptors import message_class
from workers.schema.casts import cast_into

# From the record's values and its number in the whole write.
Encode: TypeAlias = Callable[[Mapping[str, Any], int], bytes]


def _example(kinds: dict[str, str], record: Mapping[str, Any], number: int) -> bytes:
    """`kinds` has each feature's kind of list in the records so far."""
    example = message_class("Example")()
    example.features.SetInParent()
    for name, value in record.items():
        feature = example.features.feature[name]
        if isinstance(value, list | tuple) and not value:  # which shows no type
            feature.SetInParent()
        elif (strings := _strings(name, value)) is not None:
            feature.bytes_list.value.extend(strings)
            feature.bytes_list.SetInParent()
        else:
            numbers = _array(name, value)
            is_whole = wide_type(numbers.dtype).kind in "biu"
            items = feature.int64_list if is_whole else feature.float_list
            items.value.extend(_cast(name, numbers, "int64" if is_whole else "float32").reshape(-1).tolist())
            items.SetInParent()
    features = example.features.feature
    found = {name: kind for name, each in features.items() if (kind := each.WhichOneof("kind"))}
    for name, kind in found.items():
        if kinds.get(name, kind) != kind:
            raise DataError(
                f"would be a {kind}, but earlier records have a {kinds[name]}, and a dataset can't read "
                "both. Give it one type throughout, as 1.0 for 1.",
                field=name,
            )
    kinds.update(found)
    return bytes(example.SerializeToString(deterministic=True))


def _image_header(record: Mapping[str, Any], number: int) -> bytes:
    _check_names(record, "data", "label", "id", "id2")
    label = _cast("label", record.get("label", 0), "float32")
    first_id = _scalar("id", record.get("id", number), "uint64")
    second_id = _scalar("id2", record.get("id2", 0), "uint64")
    if label.size == 0:
        raise DataError("is empty, which the header can't tell from 0. Give a number.", field="label")
    flag, scalar, listed = (label.size, 0, label.tobytes()) if label.ndim else (0, float(label), b"")
    return struct.pack("<IfQQ", flag, scalar, first_id, second_id) + listed + _bytes("data", record["data"])


def _singa(decoder: singa.SingaDecoder, record: Mapping[str, Any], number: int) -> bytes:
    _check_names(record, "image", "label", "shape")
    message = message_class(decoder.message)()
    image = message.image if decoder.wrapper else message
    if isinstance(record["image"], bytes):
        image.pixel = record["image"]
        image.shape.extend(_cast("shape", record.get("shape", ()), "int32").reshape(-1).tolist())
    elif "shape" in record:
        raise DataError("is only for an encoded image. Reshape the image instead.", field="shape")
    else:
        values = widened(_array("image", record["image"]))
        image.shape.extend(values.shape)
        if values.dtype.kind in "biu" or decoder.has_label_list:
            image.pixel = _cast("image", values, "uint8").tobytes()
        else:
            image.data.extend(_cast("image", values, "float32").reshape(-1).tolist())
    if "label" in record and decoder.has_label_list:
        image.label.extend(_cast("label", record["label"], "int32").reshape(-1).tolist())
    elif "label" in record:
        image.label = _scalar("label", record["label"], "int32")
    return bytes(message.SerializeToString(deterministic=True))


def _tensor(record: Mapping[str, Any], number: int) -> bytes:
    _check_names(record, "tensor", "name", "doc_string")
    try:
        tensor = TensorProto.from_numpy(record["tensor"], record.get("name"))
        tensor.doc_string = record.get("doc_string") or None
    except ValueError as error:
        raise DataError(str(error), field="tensor") from None
    return tensor._serialised()


def _raw(record: Mapping[str, Any], number: int) -> bytes:
    _check_names(record, "data")
    return _bytes("data", record["data"])


_ENCODERS: dict[str, Encode] = {
    "image_header": _image_header,
    **{name: functools.partial(_singa, decoder) for name, decoder in singa.DECODERS.items()},
    "tensor": _tensor,
    "raw": _raw,
}


def new_encoder(payload: str) -> Encode:
    return functools.partial(_example, {}) if payload == "example" else _ENCODERS[payload]


def _check_names(record: Mapping[str, Any], needed: str, *optional: str) -> None:
    advice = "Rename it, or write format='tfrecord', which takes any names."
    for name in record:
        if name not in (needed, *optional):
            raise DataError(
                f"has no place in this format. {suggest(name, (needed, *optional))} {advice}", field=name
            )
    if needed not in record:
        raise DataError("is missing, and this format needs it. Give it.", field=needed)


def _strings(name: str, value: Any) -> list[bytes] | None:
    """Flat. None if the value holds no text or bytes."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "OSUT":
        value = value.reshape(-1).tolist()
    if isinstance(value, str | bytes | bytearray | memoryview):
        return [_bytes(name, value)]
    if not isinstance(value, list | tuple) or (value and _strings(name, value[0]) is None):
        return None
    return [string for item in value for string in _strings(name, item) or [_bytes(name, item)]]


def _bytes(name: str, value: Any) -> bytes:
    try:
        if isinstance(value, str | bytes | bytearray | memoryview):
            return value.encode() if isinstance(value, str) else bytes(value)
    except UnicodeEncodeError:
        raise DataError(f"is {value!r:.60}, which UTF-8 can't hold. Give its bytes.", field=name) from None
    raise DataError(
        f"has a {type(value).__name__} where bytes belong. For an array, give .tobytes().", field=name
    )


def _array(name: str, value: Any) -> Array:
    try:
        array = as_numbers(value)
    except ConfigError as error:
        raise DataError(str(error), field=name) from None
    if array is None:
        raise DataError(f"is {value!r:.60}. Give an array of numbers of up to 64 bits.", field=name)
    return array


def _cast(name: str, value: Any, dtype: str) -> Array:
    array = _array(name, value)
    if array.dtype == dtype:
        return array
    out = np.empty(array.shape, dtype)
    if (place := cast_into(out.reshape(-1), array.reshape(-1))) is not None:
        raise DataError(
            f"{array.reshape(-1)[place]} does not fit in {dtype}, which this format stores. Write the "
            "value as bytes, or use the 'tensor' payload.",
            field=name,
        )
    return out


def _scalar(name: str, value: Any, dtype: str) -> int:
    numbers = _cast(name, value, dtype).reshape(-1)
    if len(numbers) != 1:
        raise DataError(f"has {len(numbers)} values, and this format stores one. Give one.", field=name)
    return int(numbers[0])
