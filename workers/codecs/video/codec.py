"""The codec of `Video`. A record's frames go through `Image`'s codec, as rows that share their draws."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from workers.codecs.base import Codec, DecodeContext, Decoded, has_same_length
from workers.codecs.images.codec import ImageCodec
from workers.codecs.images.image import IMAGE_OPS, Image
from workers.codecs.media import MediaError, MediaFile, check_is_file, column_of, decode_each
from workers.codecs.video.frames import opened_video
from workers.codecs.video.video import Video, frame_numbers
from workers.columns.buffers import Allocate, fresh
from workers.columns.column import Array, Column, even_column
from workers.columns.random import Draws, Rows
from workers.common.errors import RowError
from workers.common.limits import Limits
from workers.schema.field import Field
from workers.schema.schema import Extra, FieldSpec, Schema

_BYTE = np.dtype("uint8")
_USUAL_SIDE = 512  # a guess, which the first chunks correct


class VideoCodec(Codec):
    phase = "pictures"
    reads_ranges = may_crash = True
    config_keys = frozenset({"frames"})
    ops = IMAGE_OPS

    def __init__(self, name: str, declared: Mapping[str, Any], stored: Schema, limits: Limits) -> None:
        self._video: Video = declared[name]
        video, self._stored, self._limits = self._video, stored[name], limits
        check_is_file("Video", self._stored)
        self._frame = FieldSpec(name, Field(), name, _BYTE, _BYTE, (None, None, 3))
        self._images = ImageCodec(name, {name: Image(None, *video.ops)}, Schema((self._frame,), 0.0), limits)
        self._axes = (video.clips, video.frames) if video.clips > 1 else (video.frames,)
        dtype, shape, source = (
            self._images.spec.dtype,
            (*self._axes, *self._images.spec.shape),
            self._stored.source,
        )
        self.spec = FieldSpec(name, Field(source, dtype=dtype, shape=shape), source, dtype, dtype, shape)
        self.is_random = video.start == "random" or self._images.is_random
        self.row_bytes = math.prod(size or _USUAL_SIDE for size in shape) * np.dtype(dtype).itemsize
        self.extras = (Extra("frame_numbers", np.dtype("int64"), self._axes, has_same_length),)

    def __repr__(self) -> str:
        return repr(self._video)

    @classmethod
    def runs_user_code(cls, declaration: Any) -> bool:
        return ImageCodec.runs_user_code(declaration)

    def decode(
        self, columns: Mapping[str, Column], rows: Rows, allocate: Allocate, context: DecodeContext
    ) -> Decoded:
        video, name = self._video, self.spec.name
        draws = Draws(rows.keys(f"clips of {name}")).uniform(video.clips)
        numbers = np.zeros((len(rows), video.clips * video.frames), np.int64)

        def decode(file: MediaFile, row: int) -> Array:
            with opened_video(file, self._limits) as opened:
                numbers[row] = frame_numbers(video, opened.count, draws[row]).reshape(-1)
                found = opened.frames(np.unique(numbers[row]).tolist())
            frames = [found[number] for number in numbers[row].tolist()]
            if (size := len(frames) * frames[0].nbytes) > self._limits.record_size:
                raise MediaError(f"gives {size:,} bytes of frames, {self._limits.exceeded('record_size')}")
            return self._with_ops(frames, rows[np.full(len(frames), row)], context)

        column = column_of(decode_each(columns[name], self._stored, decode, allocate), self.spec, allocate)
        return column, {"frame_numbers": even_column(numbers.reshape(-1), numbers.shape[1])}

    def _with_ops(self, frames: list[Array], rows: Rows, context: DecodeContext) -> Array:
        if not self._video.ops:
            return np.stack(frames).reshape(*self._axes, *frames[0].shape)
        try:
            images, _ = self._images.decode(
                {self.spec.name: column_of(frames, self._frame, fresh)}, rows, fresh, context
            )
        except RowError as bad_row:
            raise MediaError(bad_row.problem) from None
        shape: Any = self._images.spec.shape if images.shapes is None else images.shapes[0]
        return images.values.reshape(*self._axes, *shape)
