"""Draws a batch for `loader preview`: a row of tiles for each record, with a caption."""

import functools
import math
import operator
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from loader import Batch, Boxes, Image, Video
from workers.codecs.images.boxes import to_corners
from workers.columns.column import Array
from workers.common.dtypes import widened
from workers.common.terminal import printable

_TILE, _CAPTION, _GAP, _MOST_COLUMNS = 160, 30, 8, 8
_MOST_LABELS, _FRAMES_SHOWN = 2, 4
_PAPER, _INK, _RED, _GREEN, _BLUE = (255, 255, 255), (0, 0, 0), (210, 30, 30), (0, 255, 0), (30, 80, 200)

_Place: TypeAlias = tuple[int, ...]  # a record's row, and with `Packed` its segment


def contact_sheet(batch: Batch, names: list[str], declared: Mapping[str, Any], classes: list[str]) -> Any:
    from PIL import Image as Canvas
    from PIL import ImageDraw

    places = [tuple(place) for place in np.argwhere(batch.index >= 0).tolist()]
    tiles = [[tile for name in names for tile in _tiles(batch, name, place, declared)] for place in places]
    across = max(map(len, tiles), default=1)
    width, height = across * _TILE + _GAP, _TILE + _CAPTION + _GAP
    columns = max(min(len(places), max(_MOST_COLUMNS // across, math.isqrt(len(places) // across))), 1)
    sheet = Canvas.new("RGB", (columns * width + _GAP, -(-len(places) // columns) * height + _GAP), _PAPER)
    pen = ImageDraw.Draw(sheet)
    for number, place in enumerate(places):
        left, top = _GAP + number % columns * width, _GAP + number // columns * height
        for column, tile in enumerate(tiles[number]):
            sheet.paste(tile, (left + column * _TILE, top))
        note = (
            "filler"
            if place[0] >= len(batch.index) - batch.pad
            else ""
            if batch.mask[place[0]]
            else "skipped"
        )
        if note:
            right, bottom = left + width - _GAP - 1, top + _TILE - 1
            pen.rectangle((left, top, right, bottom), outline=_RED, width=3)
            pen.line((left, bottom, right, top), _RED, width=3)
        caption = f"#{batch.index[place]} {note}\n{_labels(batch, place, classes)[: 30 * across]}"
        pen.multiline_text((left, top + _TILE + 2), caption, _RED if note else _INK, spacing=2)
    return sheet


def _at(values: Any, place: _Place) -> Any:
    return functools.reduce(operator.getitem, place, values)


def _tiles(batch: Batch, name: str, place: _Place, declared: Mapping[str, Any]) -> list[Any]:
    value, given = _at(batch[name], place), declared.get(name)
    if name in batch.extras.get("sample_rate", ()):
        return [_waveform(value)]
    if name in batch.extras.get("frame_numbers", ()):
        frames, image = (
            value.reshape(-1, *value.shape[-3:]),
            Image(None, *given.ops) if isinstance(given, Video) else None,
        )
        shown = np.unique(np.linspace(0, len(frames) - 1, _FRAMES_SHOWN).round().astype(int))
        return [_fitted(_viewable(frames[number], image)) for number in shown]
    if name in batch.extras.get("crop", ()) and _at(batch.crop[name], place).ndim == 2:  # it has views
        return [_fitted(_viewable(view, given)) for view in value[:_FRAMES_SHOWN]]
    pixels = _viewable(value, given if isinstance(given, Image) else None)
    tile, size = (
        _fitted(pixels),
        _at(batch.lengths[name], place) if name in batch.lengths else pixels.shape[:2],
    )
    for other, boxes in declared.items():
        if isinstance(boxes, Boxes) and boxes.like == name and other in batch.extras.get("keep", ()):
            kept = _at(batch[other], place)[_at(batch.extras["keep"][other], place)]
            _outline(
                tile, to_corners(kept, boxes.to, np.array([size])) * tile.width / max(pixels.shape[1], 1)
            )
    return [tile]


def _fitted(pixels: Array) -> Any:
    from PIL import Image as Canvas
    from PIL import ImageOps

    if not pixels.size:  # a skipped record's
        return Canvas.new("RGB", (_TILE, _TILE))
    tile = Canvas.fromarray(pixels).convert("RGB")
    method = Canvas.Resampling.NEAREST if max(tile.size) < _TILE else Canvas.Resampling.BICUBIC
    return ImageOps.contain(tile, (_TILE, _TILE), method)


def _outline(tile: Any, corners: Array) -> None:
    from PIL import ImageDraw

    for box in np.minimum(corners, np.tile(tile.size, 2) - 1).tolist():
        ImageDraw.Draw(tile).rectangle(box, outline=_GREEN, width=2)


def _waveform(samples: Array) -> Any:
    """With its padding, from -1 at the bottom to 1 at the top."""
    from PIL import Image as Canvas
    from PIL import ImageDraw

    tile = Canvas.new("RGB", (_TILE - 2, _TILE), (240, 240, 240))
    for x, part in enumerate(np.array_split(np.nan_to_num(samples).clip(-1, 1), tile.width)):
        top, bottom = ((1 - each) * (_TILE - 1) / 2 for each in (part.max(initial=0), part.min(initial=0)))
        ImageDraw.Draw(tile).line((x, top, x, bottom), _BLUE)
    return tile


def _viewable(pixels: Array, image: Image | None) -> Array:
    """uint8 with the channels last, and any scaling undone."""
    if pixels.ndim == 3 and (image.layout == "CHW" if image else pixels.shape[2] not in (1, 3, 4)):
        pixels = np.moveaxis(pixels, 0, 2)
    if image and image.mode == "P":  # a colour for each number
        numbers = np.nan_to_num(pixels.astype(np.float64), posinf=0, neginf=0) % 256
        return (numbers.astype(np.int64)[..., None] * (97, 181, 233) % 256).astype(np.uint8)
    if image and image.is_float:
        pixels = widened(pixels).astype(np.float32)
        if last := image.normalize:
            pixels = pixels * np.array(last.std) + np.array(last.mean)
        pixels = np.round(pixels * 255)
    if image and image.mode == "L":  # a depth map may go past white
        pixels = np.nan_to_num(pixels.astype(np.float64), posinf=0)
        pixels = np.round(pixels * 255 / max(pixels.max(), 255))
    pixels = np.clip(pixels, 0, 255).astype(np.uint8)
    return pixels[..., 0] if pixels.shape[2:] == (1,) else pixels


def _labels(batch: Batch, place: _Place, classes: list[str]) -> str:
    fields = {
        name: rows for name, rows in batch.items() if not isinstance(rows, tuple)
    }  # which ragged ones are
    values = {
        name: each for name, rows in fields.items() if isinstance(each := _at(rows, place), np.generic | str)
    }
    names = sorted(
        values, key=lambda name: not any(word in name for word in ("label", "cls", "class", "text"))
    )
    if classes and "label" in values:
        values["label"] = f"{values['label']} ({classes[int(values['label'])]})"
    return printable(", ".join(f"{name.rpartition('/')[2]} {values[name]}" for name in names[:_MOST_LABELS]))
