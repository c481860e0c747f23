"""`loader pack`: writes an image folder, arrays or another dataset as shards."""

import math
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from loader import ConfigError, DataError, Dataset, Field, Writer
from loader.cli.common import config_among, progress_bar, some
from loader.config.datasets import read_dataset
from loader.datasets.listing import expand
from workers.common.errors import suggest
from workers.common.limits import Limits
from workers.decoders.plain import is_image
from workers.formats import recognised
from workers.formats.array_files import NPY
from workers.formats.json_lines import JSON_LINES
from workers.io.content import Content
from workers.io.files import open_file
from workers.io.folders import children

_DEFAULT_SHARD_SIZE = "256MiB"
_NUMPY_SIGNATURES = {b"\x93NUM": "npy", b"PK\x03\x04": "npz"}

# Each payload's names for an image's values, as its own tools have them.
_SINGA_NAMES = {"image": "image", "label": "label", "key": "path"}
_IMAGE_NAMES = {
    "example": {
        "image/encoded": "image",
        "image/class/label": "label",
        "image/class/text": "class",
        "image/filename": "path",
    },
    "image_header": {"data": "image", "label": "label"},
    "raw": {"data": "image"},
    "tensor": {"tensor": "image", "name": "path"},
}


def pack(
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="SOURCE...", help="An image folder; .npy or .npz files; record files; or a .yaml config."
        ),
    ],
    output: Annotated[str, typer.Argument(metavar="FOLDER", help="A new folder, for the shards.")],
    format: Annotated[str, typer.Option(help="To write, such as recordio or singa/record.")] = "tfrecord",
    field: Annotated[
        list[str] | None,
        typer.Option(help="NAME or NAME=SOURCE: a field to write; repeat it.  [default: all]"),
    ] = None,
    shard_records: Annotated[int | None, typer.Option(min=1, help="The most records in a shard.")] = None,
    shard_size: Annotated[
        str | None,
        typer.Option(help="The most bytes in a shard.  [default: 256MiB, without --shard-records]"),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a folder of shards.")] = False,
    manifest: Annotated[str | None, typer.Option(help="Also write this manifest of the shards.")] = None,
) -> None:
    """Write an image folder, arrays or another dataset as shards. They appear all at once, or not at all."""
    size = shard_size or (None if shard_records else _DEFAULT_SHARD_SIZE)
    fields = {name: source or name for name, _, source in (given.partition("=") for given in field or ())}
    with Writer(
        output,
        format=format,
        shard_records=shard_records,
        shard_size=size,
        overwrite=overwrite,
        manifest=manifest,
    ) as writer:
        payload = writer.format.partition("/")[2]
        source = _open_source(inputs, fields or None, payload)
        as_bytes = _stored_as_bytes(source, payload) if isinstance(source, Dataset) else set()
        with progress_bar() as progress:
            writer.write_all(progress.track(_records(source, as_bytes), len(source), description="records"))
    shards = some(len(writer.paths), "shard")
    print(f"Wrote {some(writer.count, 'record')} of {writer.format} to {shards} in {output}")
    if isinstance(source, ImageFolder):
        print(source.summary())
    else:
        print(f"To read them:\n  {_reading(output, writer.format, source, as_bytes)}")


class ImageFolder:
    """Images as they are encoded. Their classes are the folder's subfolders, numbered in sorted order."""

    def __init__(self, folder: str, images: list[str], others: list[str], names: dict[str, str]) -> None:
        self._folder = Path(folder).expanduser().absolute()
        self._paths = [Path(path).relative_to(self._folder) for path in images]
        self._others = others
        self._names = names
        # As in `Dataset`, a subfolder with no images keeps its number, so that splits are numbered alike.
        has_classes = any(path.parent.name for path in self._paths)
        classes = sorted(each.name for each in children(str(self._folder)) if each.is_folder and has_classes)
        self._labels = {name: label for label, name in enumerate(classes)}
        for source in names.values():
            if source not in (known := ("image", "label", "class", "path")):
                raise ConfigError(f"An image folder has no field {source!r}. {suggest(source, known)}")
        if self._labels and (loose := next((path for path in self._paths if not path.parent.name), None)):
            raise DataError(
                "is in no class folder, and other images are. Move it.", path=str(self._folder / loose)
            )

    def __len__(self) -> int:
        return len(self._paths)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self._record, self._paths)

    def _record(self, path: Path) -> dict[str, Any]:
        with open_file(str(self._folder / path)) as file:
            values: dict[str, Any] = {"image": file.map().tobytes(), "path": os.fsencode(path)}
        if self._labels:
            values |= {"label": self._labels[path.parts[0]], "class": os.fsencode(path.parts[0])}
        return {name: values.get(source) for name, source in self._names.items()}

    def summary(self) -> str:
        lines = []
        if names := list(self._labels):
            ends = f"{names[0]!r} to {names[-1]!r}"
            lines.append(f"Labels 0 to {len(names) - 1} are the folders in sorted order, {ends}.")
        if self._others:
            count = some(len(self._others), "file")
            lines.append(f"Left out {count} with no image, such as {self._others[0]!r}.")
        return "\n".join(lines) or "The folder has no subfolders, so there are no labels."


def _open_source(inputs: list[str], fields: dict[str, str] | None, payload: str) -> Dataset | ImageFolder:
    if config := config_among(inputs, fields):
        return read_dataset(config)
    kinds = {path: _kind_of(path) for path in expand(inputs)}
    images = [path for path, kind in kinds.items() if kind == "image"]
    if images and (records := [path for path, kind in kinds.items() if kind == "records"]):
        raise ConfigError(f"{images[0]} is an image, and {records[0]} holds records. Name one kind only.")
    if images:
        if len(inputs) > 1 or not os.path.isdir(os.path.expanduser(inputs[0])):
            raise ConfigError(
                "Images are packed from one folder, with a subfolder for each class. Name that."
            )
        others = [path for path, kind in kinds.items() if kind != "image"]
        return ImageFolder(inputs[0], images, others, fields or _IMAGE_NAMES.get(payload, _SINGA_NAMES))
    if {"npy", "npz"} & set(kinds.values()):
        return Dataset.from_arrays(_arrays(kinds), fields=fields)
    return Dataset(inputs, fields=fields)


def _kind_of(path: str) -> str:
    with open_file(path) as file:
        # First, since a TFRecord opens with a length, which may spell an image's signature.
        if recognised(Content(file, "", Limits())) not in (None, NPY, JSON_LINES):
            return "records"
        return "image" if is_image(file.head) else _NUMPY_SIGNATURES.get(file.head[:4], "other")


def _arrays(kinds: dict[str, str]) -> dict[str, Any]:
    """Each is a field, named after its .npy file or as in its .npz file."""
    arrays: dict[str, Any] = {}
    for path, kind in kinds.items():
        try:
            if kind == "npz":
                with np.load(path, allow_pickle=False) as archive:
                    found = dict(archive)
            else:
                found = {Path(path).stem: np.load(path, mmap_mode="r", allow_pickle=False)}
        except (ValueError, OSError, EOFError, zipfile.BadZipFile):
            raise DataError(
                "is not a whole .npy or .npz file of plain arrays; pickled objects are never loaded. Save it "
                "again, or leave it out.",
                path=path,
            ) from None
        for name in found.keys() & arrays.keys():
            raise DataError(f"has a second array named {name!r}. Each is one field, so rename it.", path=path)
        arrays |= found
    return arrays


def _stored_as_bytes(data: Dataset, payload: str) -> set[str]:
    """The fields of numbers that the payload would hold badly or not at all, and so gets the bytes of."""
    numeric = {name: field for name, field in data.schema.items() if isinstance(field.dtype, np.dtype)}
    flattened = numeric.keys() if payload == "example" else numeric.keys() & {"data"}
    for name in flattened:
        if (numeric[name].shape or ()).count(None) > 1:
            raise ConfigError(
                f"{name!r} varies in several axes, {numeric[name].shape}, and this format would lose its "
                "shape. Use a format that keeps it, such as singa or tfrecord/tensor."
            )
    return {name for name in flattened if payload != "example" or _suits_no_list(numeric[name])}


def _suits_no_list(field: Field) -> bool:
    """Pixels are smaller and quicker as bytes, and an Example's lists hold only int64 and float32."""
    is_pixels = field.dtype == np.uint8 and math.prod(size or 2 for size in field.shape or ()) > 1
    return is_pixels or str(field.dtype) in ("float64", "uint64", "complex64", "complex128")


def _records(source: Dataset | ImageFolder, as_bytes: set[str]) -> Iterator[dict[str, Any]]:
    for record in source:
        yield record | {name: record[name].tobytes() for name in as_bytes if record[name] is not None}


def _reading(output: str, format: str, data: Dataset, as_bytes: set[str]) -> str:
    """The call that gives back the types and shapes, which these formats don't store."""
    arguments = [repr(output), f"format={format!r}"]
    if format.endswith("/example") or as_bytes:
        fields = {}
        for name, field in data.schema.items():
            dtype = np.dtype(field.dtype).newbyteorder("=") if name in as_bytes else field.dtype
            fields[name] = Field(dtype=dtype, shape=field.shape)
        arguments.append(f"fields={fields!r}")
    return f"Dataset({', '.join(arguments)})"
