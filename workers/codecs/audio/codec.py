"""The codec of `Audio`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from workers.codecs.audio.audio import Audio
from workers.codecs.audio.samples import Part, read_sound
from workers.codecs.base import Codec, DecodeContext, Decoded, has_same_length
from workers.codecs.file import File
from workers.codecs.media import MediaFile, check_is_file, column_of, decode_each
from workers.columns.buffers import Allocate
from workers.columns.column import Array, Column, even_column
from workers.columns.random import Draws, Rows
from workers.common.errors import ConfigError
from workers.common.limits import Limits
from workers.schema.field import Field
from workers.schema.schema import Extra, FieldSpec, Schema

_FLOAT = np.dtype("float32")
_NEMO_COLUMNS = ("audio_filepath", "audio_filename")
_USUAL_RATE, _USUAL_SECONDS = 44_100, 10  # a guess, which the first chunks correct


class AudioCodec(Codec):
    reads_ranges = may_crash = True
    extras = (
        Extra("sample_rate", np.dtype("int64"), (), has_same_length),
        Extra("start", np.dtype("float64"), (), has_same_length),
    )
    config_keys = frozenset({"sample_rate", "mono", "duration", "crop"})

    def __init__(self, name: str, declared: Mapping[str, Any], stored: Schema, limits: Limits) -> None:
        audio: Audio = declared[name]
        self._stored, self._limits = stored[name], limits
        check_is_file("Audio", self._stored)
        self._audio = audio = _with_nemo_segments(audio, stored)
        for each in (stored[each] for each in (audio.offset, audio.duration) if isinstance(each, str)):
            if each.is_string or each.shape:
                raise ConfigError(
                    f"Audio reads {each.name!r}, which is {each.field}. Name a field of seconds."
                )
        shape = (None,) if audio.mono else (None, None)
        field = Field(self._stored.source, dtype=_FLOAT, shape=shape)
        self.spec = FieldSpec(name, field, self._stored.source, _FLOAT, _FLOAT, shape)
        self.is_random = audio.crop is not None
        self.row_bytes = 4 * (audio.sample_rate or _USUAL_RATE) * (audio.crop or _USUAL_SECONDS)

    def __repr__(self) -> str:
        return repr(self._audio)

    def decode(
        self, columns: Mapping[str, Column], rows: Rows, allocate: Allocate, context: DecodeContext
    ) -> Decoded:
        def seconds(given: float | str | None) -> list[float]:
            if isinstance(given, str) and given in columns:  # which a record that is read alone may lack
                return list(map(float, columns[given].values))
            return [0.0 if isinstance(given, str | None) else given] * len(rows)

        audio, name = self._audio, self.spec.name
        draws = Draws(rows.keys(name)).uniform(1)[:, 0].tolist()
        parts = list(map(Part, seconds(audio.offset), seconds(audio.duration), draws))
        rates, starts = np.zeros(len(rows), np.int64), np.zeros(len(rows))

        def decode(file: MediaFile, row: int) -> Array:
            samples, rates[row], starts[row] = read_sound(file, audio, parts[row], self._limits)
            return samples

        column = column_of(decode_each(columns[name], self._stored, decode, allocate), self.spec, allocate)
        return column, {"sample_rate": even_column(rates, 1), "start": even_column(starts, 1)}


def _with_nemo_segments(audio: Audio, stored: Schema) -> Audio:
    """A NeMo manifest that has offsets lists parts of longer files."""
    names, file = {spec.name: spec.source for spec in stored.fields}, audio.source
    is_nemo = isinstance(file, File) and names.get(file.column) in _NEMO_COLUMNS
    if is_nemo and names.keys() >= {"offset", "duration"} and audio.offset is None and audio.duration is None:
        return replace(audio, offset="offset", duration="duration")
    return audio
