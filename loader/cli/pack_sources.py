"""What `loader pack` reads."""

import os
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from loader import ConfigError, DataError, Dataset
from loader.cli.common import config_among, some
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

_NUMPY_SIGNATURES = {b"\x93NUM": "npy", b"PK\x03\x04": "npz"}

# Each payload's names for an image's values, as its own tools have them.
_SINGA_NAMES = {"image": "image", "label": "label", "key": "path"}
_PICTURE_NAMES = {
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


class ImageFolder:
    """Images as they are encoded. Their classes are the folder's subfolders, numbered in sorted order."""

    def __init__(self, folder: str, images: list[str], others: list[str], names: dict[str, str]) -> None:
        self._folder = Path(folder).expanduser().absolute()
        self._paths = [Path(path).relative_to(self._folder) for path in images]
        self._others = others
        self._names = names
        self._labels = {
            name: n for n, name in enumerate(sorted({p.parts[0] for p in self._paths if p.parent.name}))
        }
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
        names = list(self._labels)
        lines = (
            [f"Labels 0 to {len(names) - 1} are the folders in sorted order, {names[0]!r} to {names[-1]!r}."]
            if names
            else []
        )
        if self._others:
            count = some(len(self._others), "file")
            lines.append(f"Left out {count} with no image, such as {self._others[0]!r}.")
        return "\n".join(lines) or "The folder has no subfolders, so there are no labels."


def open_source(inputs: list[str], fields: dict[str, str] | None, payload: str) -> Dataset | ImageFolder:
    if config := config_among(inputs, fields):
        return read_dataset(config)
    kinds = {path: _kind_of(path) for path in expand(inputs)}
    images = [path for path, kind in kinds.items() if kind == "picture"]
    if images and (records := [path for path, kind in kinds.items() if kind == "records"]):
        raise ConfigError(f"{images[0]} is an image, and {records[0]} holds records. Name one kind only.")
    if images:
        if len(inputs) > 1 or not os.path.isdir(os.path.expanduser(inputs[0])):
            raise ConfigError(
                "Images are packed from one folder, with a subfolder for each class. Name that."
            )
        others = [path for path, kind in kinds.items() if kind != "picture"]
        return ImageFolder(inputs[0], images, others, fields or _PICTURE_NAMES.get(payload, _SINGA_NAMES))
    if {"npy", "npz"} & set(kinds.values()):
        return Dataset.from_arrays(_arrays(kinds), fields=fields)
    return Dataset(inputs, fields=fields)


def _kind_of(path: str) -> str:
    with open_file(path) as file:
        # First, since a TFRecord opens with a length, which may spell an image's signature.
        if recognised(Content(file, "", Limits())) not in (None, NPY, JSON_LINES):
            return "records"
        return "picture" if is_image(file.head) else _NUMPY_SIGNATURES.get(file.head[:4], "other")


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
