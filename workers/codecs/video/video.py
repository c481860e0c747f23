"""`Video`, which says how to read clips of a video."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from workers.codecs.file import File
from workers.codecs.images.image import Image
from workers.codecs.images.ops import ImageOp
from workers.codecs.media import check_installed
from workers.columns.column import Array, Numbers
from workers.common.arguments import explains_misspelling, is_integer, whole_number
from workers.common.errors import ConfigError
from workers.schema.field import Field

Start: TypeAlias = Literal["random", "even"]

_MOST_FRAMES = 1 << 20


@dataclass(frozen=True, init=False)
class Video:
    """A clip as uint8 RGB of shape (frames, height, width, 3). All its frames get the same draw of `ops`.

    source: its name in the records, or in `decode`, a `File`.
    ops: as for `Image`.
    frames, stride: a clip has this many frames, each `stride` after the last.
    clips: how many to take. If it is more than 1, it is the size of a new first axis.
    start: "random"; "even", which spreads the clips over the video and takes one from the middle; or the
        number of the first frame, after which the clips follow one another.

    A clip that runs past the end repeats the last frame.
    """

    source: str | Field | File | None
    ops: tuple[ImageOp, ...]
    frames: int
    stride: int
    clips: int
    start: Start | int

    @explains_misspelling
    def __init__(
        self,
        source: str | Field | File | None = None,
        *ops: ImageOp | Callable[..., Any],
        frames: int,
        stride: int = 1,
        clips: int = 1,
        start: Start | int = "random",
    ) -> None:
        check_installed("video", "av")
        if not isinstance(source, str | Field | File | None):
            raise ConfigError(f"A Video's source is {source!r}. Give its name in the records, then the ops.")
        if not (is_integer(start) and 0 <= start < 2**40) and start not in get_args(Start):
            raise ConfigError(f"start is {start!r}. Give 'random', 'even' or the number of a frame.")
        vars(self).update(
            source=source,
            ops=Image(None, *ops).ops,
            frames=whole_number("frames", frames, least=1),
            stride=whole_number("stride", stride, least=1),
            clips=whole_number("clips", clips, least=1),
            start=start if isinstance(start, str) else int(start),
        )
        if max(self.frames * self.clips, self.stride) > _MOST_FRAMES:
            raise ConfigError(
                f"frames times clips, and stride, may each be at most {_MOST_FRAMES:,}. Lower them."
            )


def frame_numbers(video: Video, count: int, draws: Array) -> Numbers:
    """A row for each clip of a video of `count` frames. `draws` has one for each."""
    spare = max(count - 1 - (video.frames - 1) * video.stride, 0)
    if video.start == "random":
        starts = draws * (spare + 1)
    elif video.start == "even":
        starts = np.linspace(0, spare, video.clips).round() if video.clips > 1 else np.array([spare // 2])
    else:
        starts = video.start + np.arange(video.clips) * video.frames * video.stride
    numbers: Numbers = starts.astype(np.int64)[:, None] + np.arange(video.frames) * video.stride
    return np.minimum(numbers, count - 1)
