"""Reads part of one sound file."""

import io
import math
import re
from typing import Any, NamedTuple

import numpy as np

from workers.codecs.audio.audio import MOST_RATE, Audio
from workers.codecs.media import MediaError, MediaFile
from workers.columns.column import Array
from workers.common.limits import Limits
from workers.common.machine import keep_scratch_memory

# libsndfile reads what is left of such a file, and says only in its log that the header promised more.
_SHORT_CHUNK = re.compile(r"^\s*(?:data|SSND) : (\d+) \(should be \d+\)", re.MULTILINE)
_UNKNOWN_SIZE = 0x7FFF0000  # or more, as programs write to a pipe

# A frame of MP3 may need the bytes and the overlap of those before it, which a seek doesn't restore.
_MP3_LEAD = 32 * 1152

_OGG_PAGE = re.compile(rb"OggS\0(.)(.{8})", re.DOTALL)  # its flags, and the sample that it ends at
_MOST_PAGE_BYTES, _ENDS_STREAM, _VORBIS_BLOCK = 65_307, 4, 8192


class Part(NamedTuple):
    """In seconds. A duration of 0 is all the rest. `draw` places a crop."""

    offset: float
    duration: float
    draw: float


class Sound(NamedTuple):
    samples: Array
    rate: int
    start: float  # in seconds


def read_sound(file: MediaFile, audio: Audio, part: Part, limits: Limits) -> Sound:
    import soundfile

    keep_scratch_memory()
    last_page = _last_ogg_page(file)
    try:
        with soundfile.SoundFile(file) as sound:
            if (short := _SHORT_CHUNK.search(sound.extra_info)) and int(short[1]) < _UNKNOWN_SIZE:
                raise MediaError("is cut off: it is shorter than its header says. Copy it again.")
            rate, (start, count) = sound.samplerate, _span(sound, audio, part, limits)
            samples = _samples(sound, start, count, last_page)
    except soundfile.SoundFileError as error:
        cause = getattr(error, "error_string", str(error)).rstrip(".")
        raise MediaError(
            f"is damaged, or is not WAV, FLAC, Ogg or MP3: {cause}. Copy or convert it."
        ) from None
    if audio.mono:
        # NumPy's mean along so short an axis takes as long as decoding.
        first, *others = samples.T
        samples = sum(others, first) / (1 + len(others)) if others else first
    target = audio.sample_rate or rate
    if target != rate and len(samples):
        import soxr

        samples = soxr.resample(samples, rate, target)
    return Sound(samples[: round(audio.crop * target)] if audio.crop else samples, target, start / rate)


def _span(sound: Any, audio: Audio, part: Part, limits: Limits) -> tuple[int, int]:
    """The first sample to read, and how many."""
    rate, length = sound.samplerate, sound.frames
    if not 0 < rate <= MOST_RATE:
        raise MediaError(f"has {rate:,} samples a second, and the limit is {MOST_RATE:,}. Convert it.")
    if not (0 <= part.offset * rate <= max(length - 1, 0) and 0 <= part.duration < math.inf):
        raise MediaError(
            f"has {length / rate:,.3f} seconds, so offset {part.offset} and duration {part.duration} "
            "can't be read. Correct the record."
        )
    start = round(part.offset * rate)
    count = round(min(length - start, part.duration * rate or math.inf))
    if audio.crop:
        # Rounded up, so that resampling gives at least the crop.
        wanted = math.ceil(
            round(audio.crop * (audio.sample_rate or rate)) * rate / (audio.sample_rate or rate)
        )
        start, count = start + int(part.draw * (max(count - wanted, 0) + 1)), min(count, wanted)
    if count > limits.seconds * rate:
        raise MediaError(f"gives {count / rate:,.0f} seconds of sound, {limits.exceeded('seconds')}")
    if (
        size := 4 * sound.channels * max(count, count * (audio.sample_rate or 0) // rate)
    ) > limits.record_size:
        raise MediaError(f"decodes to {size:,} bytes, {limits.exceeded('record_size')}")
    return start, count


def _last_ogg_page(file: MediaFile) -> int:
    """The sample that it starts at, or 0 for another kind of file."""
    pages = []
    if file.read(4) == b"OggS":
        file.seek(max(file.seek(0, io.SEEK_END) - 2 * _MOST_PAGE_BYTES, 0))
        pages = _OGG_PAGE.findall(tail := file.read())
        if (
            not pages
            or not pages[-1][0][0] & _ENDS_STREAM
            or not _is_whole_page(tail[tail.rindex(b"OggS\0") :])
        ):
            raise MediaError("is cut off: its Ogg stream has no end. Copy it again, or convert it.")
    file.seek(0)
    return max(int.from_bytes(pages[-2][1], "little", signed=True), 0) if len(pages) > 1 else 0


def _is_whole_page(page: bytes) -> bool:
    """Its header ends with a count of segments, and then their sizes."""
    return len(page) > 26 and len(page) >= 27 + page[26] + sum(page[27 : 27 + page[26]])


def _samples(sound: Any, start: int, count: int, last_page: int) -> Array:
    lead = min(start, _MP3_LEAD) if sound.format == "MP3" else 0
    if sound.subtype == "VORBIS":  # libsndfile's seek lands in the wrong place within the last page
        lead = min(max(start - last_page + _VORBIS_BLOCK, 0), start)
    if start > lead:
        sound.seek(start - lead)
    samples: Array = sound.read(lead + count, np.float32, always_2d=True)[lead:]
    if len(samples) < count:
        missing = (count - len(samples)) / sound.samplerate
        raise MediaError(f"is cut off or damaged: {missing:,.3f} seconds of it can't be read. Copy it again.")
    return samples
