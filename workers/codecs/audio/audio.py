"""`Audio`, which says how to read a sound."""

import math
from dataclasses import dataclass
from numbers import Real

from workers.codecs.file import File
from workers.codecs.media import check_installed
from workers.common.arguments import explains_misspelling, whole_number
from workers.common.errors import ConfigError
from workers.schema.field import Field

MOST_RATE = 1 << 20


@dataclass(frozen=True, init=False)
class Audio:
    """A WAV, FLAC, Ogg or MP3 file as float32 samples, with their number in `Batch.lengths`.

    source: its name in the records, or in `decode`, a `File`.
    sample_rate: to resample to. By default each file keeps its own.
    mono: averages the channels. If false, the shape is (samples, channels).
    offset, duration: the part to read, in seconds. Each is a number or the name of a field.
    crop: takes this many seconds from a random place in that part, if it is longer.
    """

    source: str | Field | File | None
    sample_rate: int | None
    mono: bool
    offset: float | str | None
    duration: float | str | None
    crop: float | None

    @explains_misspelling
    def __init__(
        self,
        source: str | Field | File | None = None,
        *,
        sample_rate: int | None = None,
        mono: bool = True,
        offset: float | str | None = None,
        duration: float | str | None = None,
        crop: float | None = None,
    ) -> None:
        check_installed("audio", "soundfile", "soxr")
        if not isinstance(source, str | Field | File | None):
            raise ConfigError(f"An Audio's source is {source!r}. Give its name in the records, or a File.")
        if sample_rate is not None and whole_number("sample_rate", sample_rate, least=1) > MOST_RATE:
            raise ConfigError(f"sample_rate is {sample_rate:,}. Give at most {MOST_RATE:,}.")
        vars(self).update(
            source=source,
            sample_rate=sample_rate and int(sample_rate),
            mono=bool(mono),
            offset=offset if isinstance(offset, str) else _seconds("offset", offset),
            duration=duration if isinstance(duration, str) else _seconds("duration", duration),
            crop=_seconds("crop", crop),
        )


def _seconds(name: str, given: object) -> float | None:
    if given is None:
        return None
    is_number = isinstance(given, Real) and not isinstance(given, bool)
    if isinstance(given, Real) and is_number and 0 <= float(given) < math.inf and (given or name == "offset"):
        return float(given)
    raise ConfigError(f"{name} is {given!r}. Give a number of seconds{', above 0' * (name != 'offset')}.")
