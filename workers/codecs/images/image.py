"""`Image`, which says how to read an image."""

from collections.abc import Callable, Sequence
from dataclasses import MISSING, dataclass, fields
from numbers import Real
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from workers.codecs.file import File
from workers.codecs.images.auto_augment import RandAugment, TrivialAugmentWide
from workers.codecs.images.erasing import RandomErasing
from workers.codecs.images.function import Function
from workers.codecs.images.ops import (
    CenterCrop,
    ImageOp,
    Normalize,
    RandomCrop,
    RandomFlip,
    RandomResizedCrop,
    Resize,
)
from workers.codecs.images.pixel_ops import ColorJitter, GaussianBlur, RandomGrayscale, RandomSolarize
from workers.common.arguments import check_choice, explains_misspelling, is_integer, whole_number
from workers.common.errors import ConfigError
from workers.schema.casts import cast_into
from workers.schema.field import Field, number_type

Mode: TypeAlias = Literal["RGB", "L", "RGBA", "P"]
ChannelLayout: TypeAlias = Literal["HWC", "CHW"]

IMAGE_OPS: dict[str, type] = {
    op.__name__: op
    for op in (
        Resize,
        CenterCrop,
        RandomCrop,
        RandomResizedCrop,
        RandomFlip,
        ColorJitter,
        RandomGrayscale,
        GaussianBlur,
        RandomSolarize,
        RandAugment,
        TrivialAugmentWide,
        Normalize,
        RandomErasing,
    )
}

_MOST_VIEWS = 1024


@dataclass(frozen=True, init=False, repr=False)
class Image:
    """An image, decoded from its bytes or taken from an array of uint8, and put through `ops` in order.

    source: its name in the records; a `Field`, to give raw bytes a shape; or in `decode`, a `File`.
    ops: such as `Resize(256)`, or functions that take and return uint8 of shape (height, width, channels).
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
    views: how many times to draw the ops, from one decode. They lie along a new first axis.
    reduce: lets a JPEG be decoded at a half, a quarter or an eighth of its size, if the first op resizes it
        to less than that. It is quicker, and changes the pixels slightly.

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
    views: int | None = None
    reduce: bool = False

    @explains_misspelling
    def __init__(
        self,
        source: str | Field | File | None = None,
        *ops: ImageOp | Callable[..., Any],
        mode: Mode | None = None,
        layout: ChannelLayout = "HWC",
        dtype: DTypeLike | None = None,
        like: str | None = None,
        fill: int | float | Sequence[int] | None = None,
        exif: bool = False,
        views: int | None = None,
        reduce: bool = False,
    ) -> None:
        if not isinstance(source, str | Field | File | None):
            raise ConfigError(f"An Image's source is {source!r}. Give its name in the records, then the ops.")
        mode = mode or ("P" if like else "RGB")
        check_choice("mode", mode, Mode)
        check_choice("layout", layout, ChannelLayout)
        normalises = any(isinstance(op, Normalize) for op in ops)
        vars(self).update(
            source=source,
            ops=tuple(map(_as_op, ops)),
            mode=mode,
            layout=layout,
            dtype=number_type(("float32" if normalises else "uint8") if dtype is None else dtype),
            like=like,
            exif=bool(exif),
            views=None if views is None else whole_number("views", views, least=1),
            reduce=bool(reduce),
        )
        self._check(normalises)
        self._check_ops()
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

    @property
    def normalize(self) -> Normalize | None:
        """Its `Normalize`, if it has one."""
        return next((op for op in self.ops if isinstance(op, Normalize)), None)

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
        if (self.views or 1) > _MOST_VIEWS:
            raise ConfigError(f"views is {self.views:,}. Give at most {_MOST_VIEWS:,}.")
        holds_bytes = self.dtype == np.uint8 or (self.dtype.kind in "iu" and self.dtype.itemsize > 1)
        if not self.is_float and (normalises or not holds_bytes):
            kinds = "'uint8', a wider integer or a float"
            if normalises:
                kinds = "'float32' or 'float16' with Normalize"
            raise ConfigError(f"dtype is {self.dtype}. Give {kinds}.")

    def _check_ops(self) -> None:
        on_bytes = self.ops[: len(self.ops) - len(last_erasings(self))]
        if any(isinstance(op, Normalize) for op in on_bytes[:-1]):
            raise ConfigError("Normalize comes before another op. Put it last, or just before RandomErasing.")
        for op in self.ops:
            if any(np.size(getattr(op, name)) not in (1, self.channels) for name in op._by_channel):
                advice = f"Give one number, or {self.channels}."
                raise ConfigError(f"{op} doesn't fit mode {self.mode!r}. {advice}")
            if op.edits_pixels and self.mode == "P":
                raise ConfigError(
                    f"{op} changes pixels, and those of mode 'P' are classes. Leave it out, or give mode='L'."
                )
        for op in on_bytes:
            if isinstance(op, RandomErasing):
                op.check_for_bytes()


def last_erasings(image: Image) -> list[RandomErasing]:
    """Those that are done on an output of floats."""
    found: list[RandomErasing] = []
    for op in reversed(image.ops if image.is_float else ()):
        if not isinstance(op, RandomErasing):
            break
        found.insert(0, op)
    return found


def _as_op(given: Any) -> ImageOp:
    if isinstance(given, ImageOp):
        return given
    # torchvision's transforms return a NumPy array unchanged, without a word.
    kind = given if isinstance(given, type) else type(given)
    if not callable(given) or issubclass(kind, ImageOp) or kind.__module__.startswith("torchvision."):
        raise ConfigError(
            f"An Image has the op {given!r}. Give {', '.join(IMAGE_OPS)}, from loader and "
            "each called; or a function of a NumPy array."
        )
    return Function.of(given)
