"""`Image`, which says how to read an image."""

from collections.abc import Sequence
from dataclasses import MISSING, dataclass, fields
from numbers import Real
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from workers.codecs.file import File
from workers.codecs.images.ops import IMAGE_OPS, ImageOp, Normalize, RandomCrop
from workers.common.arguments import check_choice, explains_misspelling, is_integer
from workers.common.errors import ConfigError
from workers.schema.casts import cast_into
from workers.schema.field import Field, number_type

Mode: TypeAlias = Literal["RGB", "L", "RGBA", "P"]
ChannelLayout: TypeAlias = Literal["HWC", "CHW"]


@dataclass(frozen=True, init=False, repr=False)
class Image:
    """An image, decoded from its bytes or taken from an array of uint8, and put through `ops` in order.

    source: its name in the records; a `Field`, to give raw bytes a shape; or in `decode`, a `File`.
    mode: "RGB", "L" (one grey channel) or "RGBA"; or "P" for a mask or depth map: its stored numbers,
        with no channel axis. By default "RGB", or "P" with `like`.
    layout: "HWC" or "CHW".
    dtype: by default uint8, or float32 with `Normalize`. Floats are otherwise from 0 to 1. Modes "P" and
        "L" keep numbers of more than 8 bits if it holds them.
    like: the name of another `Image` among the fields, whose random draws this one shares. With no ops of its
        own it takes that one's crops, sizes and flips, and a mask takes them without blending its numbers.
    fill: what its crops pad with, such as a mask's ignored class. A mask that takes another's ops has 0 by
        default, and never that one's fill.
    exif: turns it upright, as its EXIF orientation says, before the ops.

    Images whose sizes differ are padded to the batch's largest, with their sizes in `Batch.lengths`.
    """

    source: str | Field | File | None
    ops: tuple[ImageOp, ...]
    mode: Mode
    layout: ChannelLayout
    dtype: np.dtype[Any]
    like: str | None
    # With defaults, for the Images that earlier releases pickled.
    fill: tuple[Any, ...] | None = None
    exif: bool = False

    @explains_misspelling
    def __init__(
        self,
        source: str | Field | File | None = None,
        *ops: ImageOp,
        mode: Mode | None = None,
        layout: ChannelLayout = "HWC",
        dtype: DTypeLike | None = None,
        like: str | None = None,
        fill: int | float | Sequence[int] | None = None,
        exif: bool = False,
    ) -> None:
        if not isinstance(source, str | Field | File | None):
            raise ConfigError(f"An Image's source is {source!r}. Give its name in the records, then the ops.")
        for op in ops:
            if not isinstance(op, ImageOp):
                raise ConfigError(
                    f"An Image has the op {op!r}. Give {', '.join(IMAGE_OPS)}, each called; for others, "
                    "use map."
                )
        mode = mode or ("P" if like else "RGB")
        check_choice("mode", mode, Mode)
        check_choice("layout", layout, ChannelLayout)
        normalises = bool(ops) and isinstance(ops[-1], Normalize)
        dtype = number_type(("float32" if normalises else "uint8") if dtype is None else dtype)
        vars(self).update(
            source=source, ops=ops, mode=mode, layout=layout, dtype=dtype, like=like, exif=bool(exif)
        )
        self._check(normalises)
        vars(self)["fill"] = None if fill is None else self._checked_fill(fill)

    def __repr__(self) -> str:
        """The keys of released caches hold it, and have none of the later options."""
        names = [each.name for each in fields(self) if each.default is MISSING or getattr(self, each.name)]
        return f"Image({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    @property
    def channels(self) -> int:
        """How many the mode has."""
        return len(self.mode)

    @property
    def is_float(self) -> bool:
        """Whether its values are floats."""
        return str(self.dtype) in ("float16", "bfloat16", "float32", "float64")

    def _checked_fill(self, given: Any) -> tuple[Any, ...]:
        items = given.tolist() if hasattr(given, "tolist") else given
        items = tuple(items) if isinstance(items, list | tuple) else (items,)
        if self.mode == "P":
            is_number = len(items) == 1 and isinstance(items[0], Real) and np.array(items).dtype.kind in "iuf"
            if not is_number or cast_into(np.empty(1, self.dtype), np.array(items)) is not None:
                advice = f"Give one number that {self.dtype} holds, or a wider dtype."
                raise ConfigError(f"fill is {given!r}. {advice}")
        elif len(items) not in (1, self.channels) or not all(is_integer(n) and 0 <= n <= 255 for n in items):
            raise ConfigError(
                f"fill is {given!r}. Give a whole number from 0 to 255, or one for each channel."
            )
        if any(isinstance(op, RandomCrop) and np.any(op.fill) for op in self.ops):
            raise ConfigError("fill is given to both the Image and its RandomCrop. Keep one.")
        return tuple(np.array(items).tolist())

    def _check(self, normalises: bool) -> None:
        if any(isinstance(op, Normalize) for op in self.ops[:-1]):
            raise ConfigError("Normalize comes before another op. Put it last.")
        holds_bytes = self.dtype == np.uint8 or (self.dtype.kind in "iu" and self.dtype.itemsize > 1)
        if not self.is_float and (normalises or not holds_bytes):
            kinds = "'uint8', a wider integer or a float"
            if normalises:
                kinds = "'float32' or 'float16' with Normalize"
            raise ConfigError(f"dtype is {self.dtype}. Give {kinds}.")
        for op in self.ops:
            if any(np.size(getattr(op, name)) not in (1, self.channels) for name in op._by_channel):
                advice = f"Give one number, or {self.channels}."
                raise ConfigError(f"{op} doesn't fit mode {self.mode!r}. {advice}")
