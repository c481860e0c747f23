"""`loader preview`: a contact sheet of one batch, as a trainer gets it."""

import math
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from loader import Batch, ConfigError, DataError, Dataset, Field, Image, Loader, Normalize
from loader.cli.common import Format, Inputs, config_among, given
from loader.dataset import tree_of
from loader.iterator import session_of
from workers.columns.column import Array
from workers.common.dtypes import widened
from workers.common.terminal import printable
from workers.decoders.plain import is_image
from workers.ops.decode import Decode

_BATCH_SIZE = 32
_TILE, _CAPTION, _GAP, _MOST_COLUMNS = 160, 30, 8, 8
_MOST_LABELS = 2
_PAPER, _INK, _RED = (255, 255, 255), (0, 0, 0), (210, 30, 30)


def preview(
    inputs: Inputs,
    output: Annotated[Path, typer.Option("--output", "-o", help="The image to write.")] = Path("preview.png"),
    step: Annotated[int, typer.Option(help="Which batch of the first epoch; -1 is the last.")] = 0,
    batch_size: Annotated[int | None, typer.Option(help="Rows.  [default: the config's, or 32]")] = None,
    shuffle: Annotated[bool | None, typer.Option(help="[default: the config's, or no-shuffle]")] = None,
    format: Format = None,
) -> None:
    """Write a contact sheet of one batch's images, with their labels, and with filler rows marked."""
    options = given(batch_size=batch_size, shuffle=shuffle)
    options |= {"workers": 0, "output": "numpy", "cache": None, "batching": None}
    if config := config_among(inputs, format):
        loader = Loader.from_config(config, **options)
    else:
        options.setdefault("batch_size", _BATCH_SIZE)
        loader = Loader(_with_images(inputs, format), **options)
    declared = tree.declared if isinstance(tree := tree_of(loader.dataset), Decode) else {}
    images = {name: each for name, each in declared.items() if isinstance(each, Image)}
    batch = _batch_at(loader, step)
    if not (names := list(batch.crop) or [name for name, value in batch.items() if _is_pixels(value)]):
        raise ConfigError("The batch has no images. In the config, give the field that has them `ops: []`.")
    sheet = _sheet(batch, {name: images.get(name) for name in names}, loader.dataset.classes)
    try:
        sheet.save(output, format=None if output.suffix else "PNG")
    except (OSError, ValueError) as error:
        raise DataError(f"can't be written: {error}. Give --output another path.", path=str(output)) from None
    rows = f"{len(batch.index)} rows, {batch.pad} of them filler"
    print(f"Wrote step {batch.step} of {len(loader)} to {output}: {rows}")


def _with_images(inputs: list[str], format: str | None) -> Dataset:
    """The fields that hold images, and some that may be their labels."""
    data = Dataset(inputs, format=format)
    record = data[0] if len(data) else {}
    fields: dict[str, Any] = {
        name: Image(name)
        for name, value in record.items()
        if (isinstance(value, bytes) and is_image(value))
        or (isinstance(value, np.ndarray) and _is_pixels(value[None]))
    }
    if not fields:
        raise ConfigError("The first record has no image. For raw pixels, give their shape in a config.")
    for name, value in record.items():
        if isinstance(value, np.generic) or name == "cls":
            fields[name] = Field(dtype="int64" if name == "cls" else None, default=0)
    return Dataset(inputs, format=format, fields=fields)


def _is_pixels(rows: Any) -> bool:
    if not isinstance(rows, np.ndarray) or rows.dtype != np.uint8:
        return False
    return rows.ndim == 3 or (rows.ndim == 4 and bool({rows.shape[1], rows.shape[3]} & {1, 3, 4}))


def _batch_at(loader: Loader, step: int) -> Batch:
    steps = len(loader)
    if not -steps <= step < steps:
        raise ConfigError(
            f"There is no step {step}: an epoch has {steps}. Give --step another, or lower --batch-size."
        )
    stride = loader.batch_size * session_of(loader).planner().world_size
    loader.load_state_dict(loader.state_dict() | {"consumed": step % steps * stride})
    batch: Batch = next(iter(loader))
    return batch


def _sheet(batch: Batch, images: dict[str, Image | None], classes: list[str]) -> Any:
    from PIL import Image as Canvas
    from PIL import ImageDraw, ImageOps

    rows, width, height = len(batch.index), len(images) * _TILE + _GAP, _TILE + _CAPTION + _GAP
    columns = min(rows, max(_MOST_COLUMNS // len(images), math.isqrt(rows // len(images)), 1))
    sheet = Canvas.new("RGB", (columns * width + _GAP, -(-rows // columns) * height + _GAP), _PAPER)
    pen = ImageDraw.Draw(sheet)
    for row in range(rows):
        left, top = _GAP + row % columns * width, _GAP + row // columns * height
        for place, (name, image) in enumerate(images.items()):
            tile = Canvas.fromarray(_viewable(batch[name][row], image)).convert("RGB")
            method = Canvas.Resampling.NEAREST if max(tile.size) < _TILE else Canvas.Resampling.BICUBIC
            sheet.paste(ImageOps.contain(tile, (_TILE, _TILE), method), (left + place * _TILE, top))
        note = "filler" if row >= rows - batch.pad else "" if batch.mask[row] else "skipped"
        if note:
            right, bottom = left + width - _GAP - 1, top + _TILE - 1
            pen.rectangle((left, top, right, bottom), outline=_RED, width=3)
            pen.line((left, bottom, right, top), _RED, width=3)
        caption = f"#{batch.index[row]} {note}\n{_labels(batch, row, classes)[: 30 * len(images)]}"
        pen.multiline_text((left, top + _TILE + 2), caption, _RED if note else _INK, spacing=2)
    return sheet


def _viewable(pixels: Array, image: Image | None) -> Array:
    """uint8 with the channels last, and any scaling undone."""
    if pixels.ndim == 3 and (image.layout == "CHW" if image else pixels.shape[2] not in (1, 3, 4)):
        pixels = np.moveaxis(pixels, 0, 2)
    if image and image.mode == "P":  # a colour for each number
        numbers = np.nan_to_num(pixels.astype(np.float64), posinf=0, neginf=0) % 256
        return (numbers.astype(np.int64)[..., None] * (97, 181, 233) % 256).astype(np.uint8)
    if image and image.is_float:
        pixels = widened(pixels).astype(np.float32)
        if image.ops and isinstance(last := image.ops[-1], Normalize):
            pixels = pixels * np.array(last.std) + np.array(last.mean)
        pixels = np.round(pixels * 255)
    if image and image.mode == "L":  # a depth map may go past white
        pixels = np.nan_to_num(pixels.astype(np.float64), posinf=0)
        pixels = np.round(pixels * 255 / max(pixels.max(), 255))
    pixels = np.clip(pixels, 0, 255).astype(np.uint8)
    return pixels[..., 0] if pixels.shape[2:] == (1,) else pixels


def _labels(batch: Batch, row: int, classes: list[str]) -> str:
    values = {name: rows[row] for name, rows in batch.items() if isinstance(rows[row], np.generic | str)}
    names = sorted(values, key=lambda name: not any(word in name for word in ("label", "cls", "class")))
    if classes and "label" in values:
        values["label"] = f"{values['label']} ({classes[int(values['label'])]})"
    return printable(", ".join(f"{name.rpartition('/')[2]} {values[name]}" for name in names[:_MOST_LABELS]))
