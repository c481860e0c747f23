"""Sources whose records are made from one other's: by decoding its pictures, or by a user's function."""

import functools
import hashlib
import math
import pickle
import secrets
import threading
import warnings
from abc import abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np

from loader.order import Ordering
from loader.pool import Pool
from loader.source import GetPool, Source
from workers.buffers import fresh
from workers.columns import Numbers
from workers.draws import Draws
from workers.errors import ConfigError, RowError, suggest
from workers.fields import Field, ItemType, Shape
from workers.images.image import Image
from workers.images.ops import Normalize, Resize
from workers.images.shot import Shot
from workers.images.sources import Form
from workers.inference import golden_places, infer_schema
from workers.limits import Limits
from workers.messages import FieldSpec, Request, Schema
from workers.native import kernels
from workers.pieces import join
from workers.recipes import Mapped, Picture, Pictured
from workers.shards import Layout
from workers.stages.applying import PROBED, Result
from workers.user_code import Code
from workers.values import stored_of, type_of

_PIXELS_PER_STORED_BYTE = 8
_RECORDS_PROBED, _SHARDS_PROBED = 32, 2
_PROBE_CAPACITY = 1 << 20
_PLANAR_PAYLOADS = ("datum", "record", "early_record", "record_proto", "image_record")


class DerivedSource(Source):
    def __init__(self, inner: Source) -> None:
        super().__init__()
        self.inners = [inner]
        self._inner = inner
        self._schema: Schema | None = None

    def __str__(self) -> str:
        return str(self._inner)

    def count(self, get_pool: GetPool = None) -> int:
        return self._inner.count(get_pool)

    def schema(self, get_pool: GetPool = None) -> Schema:
        if self._schema is None:
            self._schema = self._derived_schema(self._inner.schema(get_pool), get_pool)
        return self._schema

    def fingerprint(self) -> str:
        return self._inner.fingerprint()

    def layout(self) -> Layout:
        return self._inner.layout()

    def order(self, shuffle: bool, seed: int, window: int) -> Ordering:
        return self._inner.order(shuffle, seed, window)

    def is_mixed(self) -> bool:
        return self._inner.is_mixed()

    def sources_of(self, records: Numbers) -> Numbers | None:
        return self._inner.sources_of(records)

    @abstractmethod
    def _derived_schema(self, inner: Schema, get_pool: GetPool) -> Schema: ...


class PictureSource(DerivedSource):
    """`inner` has each picture's bytes or array under its name."""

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

    def _derived_schema(self, inner: Schema, get_pool: GetPool) -> Schema:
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
                    op.plan(shot := Shot(np.array([size]), self._limits), Draws(np.zeros(1, np.uint64)))
                except RowError as fault:
                    raise ConfigError(f"{stored.name!r} {fault.problem}") from None
                size = tuple(shot.sizes[0].tolist())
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
        f"Image {spec.name!r} is read from {spec.field}. It takes one picture file's bytes, or uint8 of "
        "shape (H, W), (H, W, C) or (C, H, W). Give it a Field with that dtype and shape as its source."
    )


@functools.cache
def _say_how_to_be_faster() -> None:
    warnings.warn(
        "Shardloader was built without libjpeg-turbo, so Pillow decodes JPEG. For about twice the speed, "
        "install its headers (libjpeg-dev or libjpeg-turbo-devel) and reinstall with pip's --no-cache-dir.",
        stacklevel=2,
    )


class MappedSource(DerivedSource):
    version: str | None = None  # which those pickled by earlier releases lack

    def __init__(
        self, inner: Source, code: Code, is_batched: bool, fields: dict[str, Field], version: str | None
    ) -> None:
        super().__init__(inner)
        self.version = version
        self._code = code
        self._is_batched = is_batched
        self._fields = fields

    def classes(self) -> list[str]:
        return []

    def attachments(self) -> dict[str, Any]:
        return super().attachments() | {self._code.key: self._code}

    def _derived_schema(self, inner: Schema, get_pool: GetPool) -> Schema:
        depth = sum(isinstance(source, MappedSource) for source in self._inner.family())
        version = self.version and f"{self._code.name} {self.version}"
        recipe = Mapped(self._inner.origin(), self._code.key, self._is_batched, depth, version=version)
        results = self._probe(get_pool() if get_pool else self._local, recipe)
        fields = {name: Field(name) for result in results for name in result} | self._fields
        sample, varying = {}, set()
        for name, field in fields.items():
            given = [result.get(name, (None, False)) for result in results]
            arrays = [array for array, _ in given]
            rank = max((array.ndim for array in arrays if array is not None), default=len(field.shape or ()))
            try:
                sample[name] = stored_of(arrays, _type_for(field, arrays), rank, fresh)
            except RowError as fault:
                raise ConfigError(f"From {self._code.name}, {name!r} {fault.problem}") from None
            if field.shape is None and rank == 1 and any(is_list for _, is_list in given):
                varying.add(name)  # a few results can't show that a list's length never changes
        fields |= {name: replace(fields[name], shape=(None,)) for name in varying}
        schema = infer_schema("map", fields, sample, takes_all=True)
        specs = tuple(
            replace(spec, empty_if_absent=False) if spec.name in varying else spec for spec in schema.fields
        )
        return replace(
            schema, fields=specs, recipe=recipe, pictures=tuple(n for n in inner.pictures if n in fields)
        )

    def _probe(self, pool: Pool, recipe: Mapped) -> list[Result]:
        """As any read, so that a record which crashes the function is found and passed over."""
        records = _probed_records(self.layout())
        if len(records) == 0:
            return []
        spec = FieldSpec(PROBED, Field(PROBED), PROBED, bytes, bytes, ())
        schema = Schema("probe", (spec,), False, 0.0, secrets.token_hex(8), replace(recipe, is_probe=True))
        self.open_on(pool)
        request = Request("", schema, records, self.attachments(), skips_bad=True)
        pieces = pool.submit(request, _PROBE_CAPACITY, 1, None).result(threading.Event())
        piece = join(pieces, fresh)
        if piece.error or len(piece.skipped) == len(records):
            raise piece.error or piece.skipped[0]
        return [pickle.loads(result) for result in piece.columns[PROBED].byte_strings() if result]


def _probed_records(layout: Layout) -> Numbers:
    """Where each costs its whole shard, they come from the first few."""
    count = int(layout.bounds[: _SHARDS_PROBED + 1][-1]) if layout.is_held else layout.count
    return layout.records_at(np.sort(np.array(golden_places(count, _RECORDS_PROBED), np.int64)))


def _type_for(field: Field, arrays: list[Any]) -> ItemType:
    types = [type_of(array) for array in arrays if array is not None and array.size]
    if types and not isinstance(types[0], np.dtype):
        return bytes if isinstance(field.dtype, np.dtype) else types[0]
    if field.dtype is not None:
        return field.dtype.newbyteorder("=") if isinstance(field.dtype, np.dtype) else field.dtype
    return np.result_type(*([each for each in types if isinstance(each, np.dtype)] or [np.dtype(np.int64)]))
