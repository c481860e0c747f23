"""Caffe's Datum: a label, and pixel bytes, floats or an encoded image."""

import math
from collections.abc import Collection, Mapping

import numpy as np

from workers.columns.column import Column, Numbers, first_true
from workers.common.errors import RowError
from workers.decoders.base import KEY_COLUMN, FolderOf, Program, Sampler, or_default, typed
from workers.decoders.descriptors import parse_strictly
from workers.decoders.message_table import MessageTable, table_for
from workers.decoders.plain import is_image
from workers.decoders.singa import shaped_image
from workers.schema.conform import Stored
from workers.schema.field import ItemType

_INT32, _UINT8, _FLOAT32 = np.dtype("int32"), np.dtype("uint8"), np.dtype("float32")
_AXES = ("channels", "height", "width")
_KINDS: dict[str, ItemType] = {"pixel bytes": _UINT8, "floats": _FLOAT32, "an encoded image": bytes}


def is_datum(payload: bytes) -> bool:
    """Any message with bytes in field 4 may parse as one, so its values must fit its shape or be a file."""
    datum = parse_strictly("Datum", payload)
    if datum is None or not (values := datum.data or datum.float_data):
        return False
    shape = [getattr(datum, axis) for axis in _AXES]
    is_file = is_image(datum.data) or (datum.encoded and (all(shape) or not any(shape)))
    return is_file or math.prod(shape) == len(values)


class DatumDecoder:
    has_free_names = False

    def discover(self, sample: Sampler, wanted: Collection[str]) -> dict[str, ItemType | None]:
        table, numbers = _table()
        kinds = _kinds(sample(table.build()), numbers)
        image_type = list(_KINDS.values())[int(np.bincount(kinds, minlength=1).argmax())]
        found: dict[str, ItemType | None] = {"image": image_type, "label": _INT32, "key": bytes}
        return found | dict.fromkeys(_AXES if wanted else (), _INT32)

    def program(self, types: Mapping[str, ItemType], takes_all: bool) -> Program:
        table, numbers = _table()
        image_type = types.get("image", _UINT8)
        kind = [str(each) for each in _KINDS.values()].index(str(image_type))
        home = numbers["float_data" if str(image_type) == "float32" else "data"]

        def extract(columns: list[Column], folder_of: FolderOf) -> dict[str, Stored]:
            integers = {name: typed(columns[numbers[name]], _INT32) for name in ("label", *_AXES)}
            stored = {name: Stored(or_default(column, 0)) for name, column in integers.items()}
            stored["key"] = Stored(columns[KEY_COLUMN])
            if "image" not in types:
                return stored
            found = _kinds(columns, numbers)
            if (row := first_true(found != kind)) is not None:
                names = list(_KINDS)
                problem = f"has {names[found[row]]}, but the schema has {names[kind]}"
                raise RowError(row, f"{problem}. Keep them in separate datasets.", "image")
            image = typed(columns[home], image_type)
            sizes = np.stack([stored[axis].column.values for axis in _AXES], axis=1)
            dims = Column(sizes.reshape(-1), np.arange(len(image) + 1) * len(_AXES))
            stored["image"] = Stored(image) if image_type is bytes else shaped_image(image, dims, "lmdb")
            return stored

        return Program(table.build(), extract, {"image": home})


def _table() -> tuple[MessageTable, dict[str, int]]:
    table = table_for("Datum")
    return table, {name: table.values(name) for name in (*_AXES, "data", "label", "float_data", "encoded")}


def _kinds(columns: list[Column], numbers: dict[str, int]) -> Numbers:
    """Each record's place in _KINDS."""
    has_bytes = typed(columns[numbers["data"]], _UINT8).counts > 0
    is_encoded = or_default(typed(columns[numbers["encoded"]], _UINT8), 0).values > 0
    return np.where(is_encoded, 2, ~has_bytes & (columns[numbers["float_data"]].counts > 0)).astype(np.int64)
