"""`loader preview`: a contact sheet of one batch, as a trainer gets it."""

import re
from pathlib import Path
from typing import Annotated, Any, cast

import numpy as np
import typer

from loader import Audio, Batch, ConfigError, DataError, Dataset, Field, Image, Loader, Video
from loader.cli.common import Format, Inputs, config_among, given
from loader.cli.contact_sheet import contact_sheet
from loader.dataset import tree_of
from workers.decoders.plain import is_image
from workers.ops.decode import Decode

_BATCH_SIZE = 32
_SOUND = rb"(?s)RIFF....WAVE|fLaC|OggS|ID3|\xff[\xe3\xf3\xfb]"
_VIDEO = rb"(?s)RIFF....AVI |....ftyp(?!avif|heic)|\x1a\x45\xdf\xa3"


def preview(
    inputs: Inputs,
    output: Annotated[Path, typer.Option("--output", "-o", help="The image to write.")] = Path("preview.png"),
    step: Annotated[int, typer.Option(help="Which batch of the first epoch; -1 is the last.")] = 0,
    batch_size: Annotated[int | None, typer.Option(help="Rows.  [default: the config's, or 32]")] = None,
    shuffle: Annotated[bool | None, typer.Option(help="[default: the config's, or no-shuffle]")] = None,
    format: Format = None,
) -> None:
    """Write a contact sheet of one batch's images, boxes, clips and sounds, with labels and filler marked."""
    options = given(batch_size=batch_size, shuffle=shuffle)
    options |= {"workers": 0, "output": "numpy", "cache": None}
    if config := config_among(inputs, format):
        loader = Loader.from_config(config, **options)
    else:
        options.setdefault("batch_size", _BATCH_SIZE)
        loader = Loader(_with_media(inputs, format), **options)
    decodes = [op for op in tree_of(loader.dataset).walk() if isinstance(op, Decode)]
    declared = {name: each for op in reversed(decodes) for name, each in op.declared.items()}
    batch = _batch_at(loader, step)
    decoded = {
        name for extra in ("crop", "frame_numbers", "sample_rate") for name in batch.extras.get(extra, ())
    }
    if not (
        names := [name for name in batch if name in decoded] or [n for n in batch if _is_pixels(batch[n])]
    ):
        raise ConfigError("The batch has no images. In the config, give the field that has them `ops: []`.")
    sheet = contact_sheet(batch, names, declared, loader.dataset.classes)
    try:
        sheet.save(output, format=None if output.suffix else "PNG")
    except (OSError, ValueError) as error:
        raise DataError(f"can't be written: {error}. Give --output another path.", path=str(output)) from None
    rows = f"{len(batch.index)} rows, {batch.pad} of them filler"
    steps = "the stream" if tree_of(loader.dataset).is_stream else len(loader)
    print(f"Wrote step {batch.step} of {steps} to {output}: {rows}")


def _with_media(inputs: list[str], format: str | None) -> Dataset:
    """The fields that hold images, sounds or videos, and some that may be their labels."""
    data = Dataset(inputs, format=format)
    record = data[0] if len(data) else {}
    fields: dict[str, Any] = {name: codec for name, value in record.items() if (codec := _codec_for(value))}
    if not fields:
        raise ConfigError(
            "The first record has no image, sound or video. For raw pixels, or for files that records name, "
            "give a config."
        )
    for name, value in record.items():
        if isinstance(value, np.generic) or name == "cls":
            fields[name] = Field(dtype="int64" if name == "cls" else None, default=0)
    return Dataset(inputs, format=format, fields=fields)


def _codec_for(value: Any) -> Any:
    if not isinstance(value, bytes):
        return Image() if isinstance(value, np.ndarray) and _is_pixels(value[None]) else None
    if re.match(_SOUND, value):
        return Audio()
    if re.match(_VIDEO, value):
        return Video(frames=8, stride=4, start="even")
    return Image() if is_image(value) else None


def _is_pixels(rows: Any) -> bool:
    if not isinstance(rows, np.ndarray) or rows.dtype != np.uint8:
        return False
    return rows.ndim == 3 or (rows.ndim == 4 and bool({rows.shape[1], rows.shape[3]} & {1, 3, 4}))


def _batch_at(loader: Loader, step: int) -> Batch:
    if not tree_of(loader.dataset).is_stream:
        if not -(steps := len(loader)) <= step < steps:
            raise ConfigError(
                f"There is no step {step}: an epoch has {steps}. Give --step another, or lower --batch-size."
            )
        step %= steps
    return cast(Batch, loader.batch_at(step))
