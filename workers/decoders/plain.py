"""Payloads with a fixed layout: raw bytes, and MXNet's image header."""

import struct
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from workers.columns.column import Column
from workers.decoders.base import FolderOf, Program, Sampler, typed
from workers.native import kernels
from workers.schema.conform import Stored
from workers.schema.field import ItemType

_IMAGE_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n", b"GIF8", b"RIFF", b"BM", b"II*\0", b"MM\0*")


@dataclass(frozen=True)
class PlainDecoder:
    kernel: kernels.Decoder
    types: dict[str, ItemType]  # in the order of the kernel's columns, after which come the keys
    has_free_names = False

    def discover(self, sample: Sampler, wanted: Collection[str]) -> dict[str, ItemType | None]:
        return dict(self.types)

    def program(self, types: Mapping[str, ItemType], takes_all: bool) -> Program:
        numbers = {name: number for number, name in enumerate(self.types) if name in types}

        def extract(columns: list[Column], folder_of: FolderOf) -> dict[str, Stored]:
            return {name: Stored(typed(columns[number], types[name])) for name, number in numbers.items()}

        return Program(self.kernel, extract, numbers)


RAW = PlainDecoder(kernels.RawDecoder(), {"data": bytes})
KEY_VALUE = PlainDecoder(kernels.RawDecoder(), {"data": bytes, "key": bytes})
IMAGE_HEADER = PlainDecoder(
    kernels.ImageHeaderDecoder(),
    {"data": bytes, "label": np.dtype("float32"), "id": np.dtype("uint64"), "id2": np.dtype("uint64")},
)


def is_image(data: bytes) -> bool:
    return data.startswith(_IMAGE_SIGNATURES)


def body_after_image_header(payload: bytes) -> bytes | None:
    """None if the payload can't have that header."""
    if len(payload) < 24:
        return None
    start = 24 + 4 * struct.unpack_from("<I", payload)[0]
    return payload[start:] if start <= len(payload) else None
