"""The source of a dataset that has `Image`s among its fields."""

import functools
import hashlib
import math
import secrets
import warnings

import numpy as np

from loader.datasets.base import GetExecutor, Source
from loader.datasets.derived import DerivedSource
from workers.codecs.images.geometry import Geometry
from workers.codecs.images.image import Image
from workers.codecs.images.ops import Normalize, Resize
from workers.codecs.images.probe import Form
from workers.columns.random import Draws
from workers.common.errors import ConfigError, RowError, suggest
from workers.common.limits import Limits
from workers.native import kernels
from workers.ops.recipes import Picture, Pictured
from workers.schema.field import Field, Shape
from workers.schema.schema import FieldSpec, Schema

_PIXELS_PER_STORED_BYTE = 8
_PLANAR_PAYLOADS = ("datum", "record", "early_record", "record_proto", "image_record")


class PictureSource(DerivedSource):
    """`inner` has each image's bytes or array under its name."""

    def __init__(self, inner: Source, images: dict[str, Image]) -> None:
        super().__init__(inner)
        self._images = images
        self._limits = Limits.from_environment()
        for name, image in images.items():
            leaders = [other for other, each in images.items() if each.like is None]
            if image.like is not None and image.like not in leaders:
                raise ConfigError(
                    f"Image {name!r} is like {image.like!r}, which is no Image with ops of its own. "
                    f"{suggest(image.like, leaders)}"
                )

    def _derived_schema(self, inner: Schema, get_executor: GetExecutor) -> Schema:
        specs, pictures, row_bytes = [], {}, 0.0
        for spec in inner.fields:
            if (image := self._images.get(spec.name)) is None:
                specs.append(spec)
                continue
            leader = image.like or spec.name
            ops = image.ops or tuple(op for op in self._images[leader].ops if not isinstance(op, Normalize))
            picture = pictures[spec.name] = Picture(image, ops, leader, _form_of(spec, inner))
            shape = self._shape_of(picture, spec)
            field = Field(spec.source, dtype=image.dtype, shape=shape)
            specs.append(
                FieldSpec(spec.name, field, spec.source, image.dtype, image.dtype, shape, spec.default)
            )
            size = (
                _PIXELS_PER_STORED_BYTE * inner.row_bytes
                if None in shape
                else math.prod(each or 0 for each in shape)
            )
            row_bytes += size * image.dtype.itemsize
        if len(pictures) < len(specs):
            row_bytes += min(inner.row_bytes, row_bytes / 8)  # a guess, which the first runs correct
        origin, payload = self._inner.origin(), getattr(inner.payload, "format_name", inner.payload)
        identity = ascii((origin.key, self.fingerprint(), payload, [s.field for s in inner.fields], pictures))
        key = hashlib.blake2b(identity.encode(), digest_size=12).hexdigest()
        recipe = Pictured(origin, pictures, self._limits, self.count(), key)
        return Schema(
            "pictures", tuple(specs), False, row_bytes, secrets.token_hex(8), recipe, tuple(pictures)
        )

    def _shape_of(self, picture: Picture, stored: FieldSpec) -> Shape:
        size: Shape = (None, None)
        if picture.form != Form.OTHER_FILE:
            size = stored.shape[:2] if picture.form == Form.INTERLEAVED else stored.shape[1:]
        for op in picture.ops:
            if op.fixed_size:
                size = op.fixed_size
            elif isinstance(op, Resize) and None in size:
                size = (None, None)
            elif isinstance(op, Resize):
                try:
                    op.plan(
                        geometry := Geometry(np.array([size]), self._limits), Draws(np.zeros(1, np.uint64))
                    )
                except RowError as bad_row:
                    raise ConfigError(f"{stored.name!r} {bad_row.problem}") from None
                size = tuple(geometry.sizes[0].tolist())
        if picture.image.mode == "P":
            return size
        channels = picture.image.channels
        return (channels, *size) if picture.image.layout == "CHW" else (*size, channels)


def _form_of(spec: FieldSpec, schema: Schema) -> Form:
    shape = spec.shape
    if spec.dtype is bytes and not shape:
        if not kernels.has_jpeg_decoder():
            _say_how_to_be_faster()
        return Form.OTHER_FILE
    if str(spec.dtype) == "uint8" and len(shape) in (2, 3):
        may_be_planar = len(shape) == 3 and shape[0] in (1, 3, 4)
        if may_be_planar and (schema.payload in _PLANAR_PAYLOADS or shape[2] not in (1, 2, 3, 4)):
            return Form.PLANAR_BGR if schema.payload == "datum" else Form.PLANAR
        if len(shape) == 2 or shape[2] in (1, 2, 3, 4, None):
            return Form.INTERLEAVED
    raise ConfigError(
        f"Image {spec.name!r} is read from {spec.field}. It takes one image file's bytes, or uint8 of "
        "shape (H, W), (H, W, C) or (C, H, W). Give it a Field with that dtype and shape as its source."
    )


@functools.cache
def _say_how_to_be_faster() -> None:
    warnings.warn(
        "Shardloader was built without libjpeg-turbo, so Pillow decodes JPEG. For about twice the speed, "
        "install its headers (libjpeg-dev or libjpeg-turbo-devel) and reinstall with pip's --no-cache-dir.",
        stacklevel=2,
    )
