"""A folder of class folders. Each of those is indexed as one file would be, and its files are the records."""

import hashlib
import os
from dataclasses import dataclass

import numpy as np

from workers.columns.buffers import Allocate, Memory, fresh
from workers.columns.column import Column, Numbers, offsets_of, strings_column
from workers.common.errors import DataError, FileError, RowError
from workers.decoders.plain import is_image
from workers.io import folders
from workers.io.content import Content
from workers.io.files import OpenFile, Stamp, open_file
from workers.io.listed_files import listed_size, names_column, read_listed
from workers.io.stores.base import version_of
from workers.orders.layout import cut
from workers.protocol.catalog import Catalog, Index
from workers.readers.base import Reader
from workers.readers.files import CatalogFiles
from workers.readers.scanning import check_record_sizes
from workers.schema.conform import Stored
from workers.schema.field import Field
from workers.schema.infer import check_sources, infer_schema
from workers.schema.schema import Schema, Selection

_MOST_SAMPLED = 64
_IMAGE_EXTENSIONS = ("jpg", "jpeg", "png", "webp", "bmp", "gif", "tif", "tiff", "ppm", "pgm", "avif")


def looks_like_image(path: str) -> bool:
    """By its name, or else its bytes. One that is named as an image and is none is a bad record."""
    if path.lower().rpartition(".")[2] in _IMAGE_EXTENSIONS:
        return True
    with open_file(path) as file:
        return is_image(file.head) and file.head[8:12] != b"WAVE"


def class_names(catalog: Catalog) -> list[str]:
    """By label. They are sorted as text, as torchvision does, so that its models' labels fit."""
    return sorted({folders.name_of(file.path) for file in catalog.files})


class ClassFolder(OpenFile):
    """A listing that stands in for an open file. Its version covers the names, and its digest doesn't."""

    def __init__(self, path: str, only_images: bool) -> None:
        self._paths = [each for each in folders.walk(path) if not only_images or looks_like_image(each)]
        self.sizes = np.array(list(map(listed_size, self._paths)), np.int64)
        root = folders.key_of(folders.below(path, ""))
        self.names = [folders.key_of(each)[len(root) :] for each in self._paths]
        version = version_of(only_images, self.names, self.sizes.tobytes(), 1)
        super().__init__(path, Stamp(int(self.sizes.sum()), version))

    @property
    def digest(self) -> bytes:
        digest = hashlib.blake2b(self.sizes.astype("<i8").tobytes(), digest_size=16)
        for path in self._paths[:1]:
            with open_file(path) as file:
                digest.update(file.head)
        return digest.digest()

    def _fill(self, out: Memory, start: int) -> None:
        raise IsADirectoryError(self.path)


@dataclass(frozen=True)
class FolderContainer:
    """Its index has each file's size and where its name ends in the blob."""

    name: str
    only_images: bool

    def recognises(self, content: Content) -> bool:
        return False  # that is settled when the files are listed

    def index(self, content: Content) -> Index:
        folder = content.file
        assert isinstance(folder, ClassFolder)
        names = strings_column(list(map(os.fsencode, folder.names)))
        assert names.string_offsets is not None
        numbers = np.stack([folder.sizes, names.string_offsets[1:]], axis=1).reshape(-1)
        largest = check_record_sizes(content, folder.sizes)
        return Index(numbers, cut(offsets_of(folder.sizes)), names.values, largest=largest)

    def reader(self, files: CatalogFiles) -> Reader:
        return _FolderReader(files, "image" if self.only_images else "data")


class _FolderReader(Reader):
    def __init__(self, files: CatalogFiles, body: str) -> None:
        self._files = files
        self._body = body
        self._classes = [folders.name_of(file.path) for file in files.catalog.files]
        labels = {name: label for label, name in enumerate(class_names(files.catalog))}
        self._labels = np.array([labels[name] for name in self._classes], np.int64)
        self._indexes: dict[int, Index] = {}

    def describe(self, selection: Selection) -> Schema:
        fields = selection.fields or {name: Field(name) for name in (self._body, "label", "path")}
        check_sources(fields, [self._body, "label", "path", "class"], may_be_unseen=False)
        records = self._files.to_sample()
        records = records[:: -(-len(records) // _MOST_SAMPLED) or 1]
        try:
            sample = self._take({str(field.source) for field in fields.values()}, records, fresh)
        except RowError as bad_row:
            raise self.place(bad_row, records[bad_row.row]) from None
        return infer_schema(self._files.catalog.container, fields, sample, takes_all=False)

    def stored(self, schema: Schema, records: Numbers, allocate: Allocate) -> dict[str, Stored]:
        return self._take({spec.source for spec in schema.fields}, records, allocate)

    def place(self, bad_row: RowError, record: int) -> DataError:
        error = self._files.place(bad_row, record)
        if error.record is not None:
            name, _ = self._listed(self._files.file_of(record), error.record)
            error.path = str(folders.below(self._files.path_of(record), name))
        return error

    def _take(self, sources: set[str], records: Numbers, allocate: Allocate) -> dict[str, Stored]:
        numbers = self._files.files_of(records)
        places = records - self._files.starts[numbers]
        listed = []
        for row, (number, within) in enumerate(zip(numbers.tolist(), places.tolist(), strict=True)):
            try:
                listed.append((number, *self._listed(number, within)))
            except DataError as error:
                raise FileError(row, error) from None
        texts = {
            "class": [self._classes[number] for number, _, _ in listed],
            "path": [f"{self._classes[number]}/{name}" for number, name, _ in listed],
        }
        stored = {"label": Stored(Column(self._labels[numbers], np.arange(len(records) + 1)))}
        for name in sources & texts.keys():
            stored[name] = Stored(names_column(texts[name]), is_text=True)
        if self._body in sources:
            files = self._files.catalog.files
            paths = [folders.below(files[number].path, name) for number, name, _ in listed]
            stored[self._body] = Stored(read_listed(paths, [size for *_, size in listed], allocate))
        return stored

    def _listed(self, number: int, within: int) -> tuple[str, int]:
        """A file's name within its class folder, and its size."""
        if number not in self._indexes:
            self._indexes[number] = self._files.index(number)
        numbers, names = self._indexes[number].numbers, self._indexes[number].blob
        start = numbers[2 * within - 1] if within else 0
        return os.fsdecode(names[start : numbers[2 * within + 1]].tobytes()), int(numbers[2 * within])


IMAGE_FOLDER = FolderContainer("image_folder", only_images=True)
FILE_FOLDER = FolderContainer("file_folder", only_images=False)
