"""SINGA's image records: a shape, a label, and pixel bytes or floats."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from workers.columns.column import Column, first_true
from workers.common.errors import RowError
from workers.decoders.base import KEY_COLUMN, FolderOf, Program, Sampler, or_default, shape_sizes, typed
from workers.decoders.descriptors import parse_strictly
from workers.decoders.message_table import MessageTable, table_for
from workers.decoders.plain import is_image
from workers.schema.conform import Stored
from workers.schema.field import MAX_RANK, ItemType

_INT32, _UINT8, _FLOAT32 = np.dtype("int32"), np.dtype("uint8"), np.dtype("float32")


@dataclass(frozen=True)
class SingaDecoder:
    message: str
    wrapper: tuple[str, ...] = ()  # the path from the message to the image
    has_label_list: bool = False
    has_free_names = False

    def recognises(self, payload: bytes) -> bool:
        message = parse_strictly(self.message, payload)
        if message is None:
            return False
        image = message.image if self.wrapper else message
        values = image.pixel or (() if self.has_label_list else image.data)
        fits = not image.shape or math.prod(image.shape[: MAX_RANK + 1]) == len(values)
        return bool(values) and (fits or is_image(image.pixel))

    def discover(self, sample: Sampler, wanted: Collection[str]) -> dict[str, ItemType | None]:
        table, numbers = self._table()
        columns = sample(table.build())
        pixel = typed(columns[numbers["pixel"]], _UINT8)
        image_type: ItemType = _UINT8
        if 2 * np.count_nonzero(pixel.counts) < len(pixel) and "data" in numbers:
            image_type = _FLOAT32
        else:
            misfits = np.flatnonzero(pixel.counts != shape_sizes(typed(columns[numbers["shape"]], _INT32)))
            if 2 * sum(is_image(pixel.numbers(row)[:8].tobytes()) for row in misfits.tolist()) > len(pixel):
                image_type = bytes
        return {"image": image_type, "label": _INT32, "key": bytes}

    def program(self, types: Mapping[str, ItemType], takes_all: bool) -> Program:
        table, numbers = self._table()
        image_type = types.get("image", _UINT8)
        home, other = ("data", "pixel") if image_type == _FLOAT32 else ("pixel", "data")

        def extract(columns: list[Column], folder_of: FolderOf) -> dict[str, Stored]:
            label = typed(columns[numbers["label"]], _INT32)
            stored = {
                "key": Stored(columns[KEY_COLUMN]),
                "label": Stored(label if self.has_label_list else or_default(label, 0)),
            }
            if "image" in types:
                image = typed(columns[numbers[home]], image_type)
                if other in numbers:
                    _refuse_other_kind(image, typed(columns[numbers[other]], _UINT8), home, other)
                dims = typed(columns[numbers["shape"]], _INT32)
                stored["image"] = Stored(image) if image_type is bytes else shaped_image(image, dims, "singa")
            return stored

        return Program(table.build(), extract, {"image": numbers[home]})

    def _table(self) -> tuple[MessageTable, dict[str, int]]:
        table = table_for(self.message)
        names = ["shape", "label", "pixel", *([] if self.has_label_list else ["data"])]
        return table, {name: table.values(*self.wrapper, name) for name in names}


DECODERS = {
    "record": SingaDecoder("Record", ("image",)),
    "early_record": SingaDecoder("EarlyRecord", ("image",)),
    "record_proto": SingaDecoder("SingleLabelImageRecord"),
    "image_record": SingaDecoder("ImageRecord", has_label_list=True),
}


def bare_record_shown_by(payloads: list[bytes]) -> str | None:
    """Only an ImageRecord can have several labels, and only a RecordProto floats."""
    for payload in payloads:
        if (image := parse_strictly("ImageRecord", payload)) and image.pixel and len(image.label) > 1:
            return "image_record"
        if (record := parse_strictly("SingleLabelImageRecord", payload)) and record.data:
            return "record_proto"
    return None


def shaped_image(image: Column, dims: Column, container: str) -> Stored:
    misfits = (dims.counts > 0) & (shape_sizes(dims) != image.counts)
    if (row := first_true(misfits)) is not None:
        shape = tuple(dims.numbers(row)[:8].tolist())
        raise RowError(
            row,
            f"has {image.counts[row]:,} values, but the record gives its shape as {shape}. Write the record "
            f"again, or get the bytes with format='{container}/raw'.",
            "image",
        )
    return Stored(image, dims)


def _refuse_other_kind(image: Column, other: Column, image_name: str, other_name: str) -> None:
    # Pixel bytes take precedence in a record that has both.
    strays = (other.counts > 0) & ((other_name == "pixel") | (typed(image, _UINT8).counts == 0))
    if strays.any():
        raise RowError(
            int(strays.argmax()),
            f"has its values in {other_name!r}, but the dataset's schema has them in {image_name!r}. "
            "Keep pixel bytes and floats in separate datasets.",
            "image",
        )
