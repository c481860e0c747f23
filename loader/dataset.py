"""`Dataset`: files, and the fields to read from their records."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from loader.array_source import ArraySource
from loader.interop import columns_of
from loader.message_types import message_type
from loader.paths import Pattern, find_files
from loader.source import FileSource, Source
from loader.zip_source import Member, ZipSource
from workers.arguments import explains_misspelling, is_integer
from workers.columns import Column, GappyColumn
from workers.errors import ConfigError, RangeError
from workers.fields import Field
from workers.formats import check_takes_payloads, is_of_folders, parse_format
from workers.formats.class_folders import class_names
from workers.limits import Limits
from workers.messages import FieldSpec, Opening, Selection

_RECORDS_AHEAD, _BYTES_AHEAD = 1024, 4 << 20


class Dataset:
    """Records numbered from 0 through some files. Immutable and picklable.

    files: a path, folder, glob, brace range or URL, or a list of them. A list keeps its order, and each
        pattern's matches are in natural order ("2" before "10").
    fields: the names to keep, or a map from output name to a source name or a `Field`. By default, all.
    format: "container" or "container/payload", such as "recordio/raw". By default, found from the bytes.
    filesystem: one of pyarrow.fs or fsspec, in which `files` lie. By default a URL's scheme chooses it.
    message: your own protobuf message, as its generated class, or as its full name together with
        `descriptors`, a descriptor set or the path of one. Nested fields go by dotted names.

    Files are listed at once, and indexed when their records are first counted or read.
    """

    @explains_misspelling
    def __init__(
        self,
        files: Pattern | Iterable[Pattern],
        *,
        fields: Sequence[str] | Mapping[str, str | Field] | None = None,
        format: str | None = None,
        filesystem: Any = None,
        message: Any = None,
        descriptors: Any = None,
    ) -> None:
        container, payload = parse_format(format)
        is_own = message is not None or descriptors is not None
        if is_own and payload:
            raise ConfigError(
                f"format is {format!r}, but message= says what the records hold. Give {container!r}."
            )
        selection = Selection(
            message_type(message, descriptors) if is_own else payload, _named_fields(fields)
        )
        paths, container = find_files(files, filesystem, container)
        if is_own and container:
            check_takes_payloads(container)
        self._source: Source = FileSource(paths, Opening(container, Limits.from_environment()), selection)

    @classmethod
    def from_arrays(
        cls, arrays: Any, *, fields: Sequence[str] | Mapping[str, str | Field] | None = None
    ) -> Self:
        """Records that are the rows of arrays in memory: a dict or table of them, or one, named `data`.

        Each is an array or tensor of numbers, or a list of text, of bytes, or of arrays whose shapes vary.
        Contiguous arrays aren't copied, so leave them unchanged. For a loader's workers they are put in
        Ray's shared memory, once.
        """
        dataset = cls.__new__(cls)
        named = arrays if isinstance(arrays, Mapping) else columns_of(arrays) or {"data": arrays}
        dataset._source = ArraySource(named, Selection(None, _named_fields(fields)))
        return dataset

    @classmethod
    def zip(cls, /, *datasets: "Dataset", **named: "Dataset") -> Self:
        """Joins datasets of one length by position, as in `Dataset.zip(image=images, label=labels)`.

        A dataset given by name lends that name to its only field, or has its fields called `name.field`.
        """
        if len(datasets) == 1 and isinstance(datasets[0], Mapping | list | tuple):
            given: Any = datasets[0]
            datasets, named = (
                ((), {**given, **named}) if isinstance(given, Mapping) else (tuple(given), named)
            )
        members = [*((None, each) for each in datasets), *named.items()]
        if not members or not all(
            isinstance(each, Dataset) and isinstance(name, str | None) for name, each in members
        ):
            raise ConfigError("zip takes datasets, as in Dataset.zip(image=Dataset(a), label=Dataset(b)).")
        dataset = cls.__new__(cls)
        dataset._source = ZipSource([Member(each._source, name) for name, each in members])
        return dataset

    def __repr__(self) -> str:
        return f"<Dataset of {self._source}>"

    def __len__(self) -> int:
        return self._source.count()

    @property
    def schema(self) -> dict[str, Field]:
        """Each field with its source, dtype and shape filled in. It can be passed as `fields`."""
        return {spec.name: spec.field for spec in self._source.schema().fields}

    @property
    def classes(self) -> list[str]:
        """For a folder of class folders, their names by label. Otherwise empty."""
        source = self._source
        if isinstance(source, FileSource) and is_of_folders(source.catalog().container):
            return class_names(source.catalog())
        return []

    def __getitem__(self, index: int) -> dict[str, Any]:
        """One record, read in this process: arrays, NumPy scalars, bytes, text, or lists of the last two.

        A missing value with no default is None, and lists with nulls in them are Python's. A negative index
        counts from the end.
        """
        if not is_integer(index):
            raise ConfigError(f"A dataset is indexed by record number, not {index!r}. Use data[0]['name'].")
        count = len(self)
        if not -count <= index < count:
            raise RangeError(f"There is no record {index}: the dataset has {count:,}, numbered from 0.")
        columns = self._source.record(int(index) % count)
        return {spec.name: _single_value(columns[spec.name], spec) for spec in self._source.schema().fields}

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Each `data[i]` in order. It reads ahead, and so is much quicker."""
        schema, done, ahead = self._source.schema(), 0, 1
        most = max(1, min(_RECORDS_AHEAD, int(_BYTES_AHEAD / max(schema.row_bytes, 1))))
        while done < len(self):
            piece = self._source.records(np.arange(done, min(done + ahead, len(self))))
            for row in range(piece.rows):
                yield {
                    spec.name: _single_value(piece.columns[spec.name], spec, row) for spec in schema.fields
                }
            done, ahead = done + piece.rows, min(2 * ahead, most)
            if piece.error:  # which may be only a missing value, and that is None here
                yield self[done]
                done, ahead = done + 1, piece.rows + 1


def _named_fields(fields: object) -> dict[str, Field] | None:
    if fields is None:
        return None
    if isinstance(fields, str):
        fields = [fields]
    if isinstance(fields, Mapping):
        pairs = list(fields.items())
    elif isinstance(fields, Iterable):
        pairs = [(name, name) for name in fields]
    else:
        pairs = [(fields, fields)]
    if not pairs:
        raise ConfigError("fields is empty. Name the fields to read, or leave it out to read all.")
    named = {}
    for name, given in pairs:
        if not isinstance(name, str) or not isinstance(given, str | Field):
            raise ConfigError(
                f"fields has {given if isinstance(name, str) else name!r}. Give a list of names, or a dict "
                "from each output name to a source name or a Field."
            )
        field = Field(given) if isinstance(given, str) else given
        named[name] = replace(field, source=name) if field.source is None else field
    return named


def _single_value(column: Column | None, spec: FieldSpec, row: int = 0) -> Any:
    if column is None:
        return None
    shape: Any = spec.shape if column.shapes is None else column.shapes[row]
    if isinstance(column, GappyColumn):
        found = column.strings(0, 1, spec.dtype is str) if spec.is_string else column.values.tolist()
        items = np.fromiter(found, object)
        items[[gap for gap in column.gaps if gap < len(items)]] = None
        return items.reshape(shape).tolist()
    if spec.is_string:
        return column.nested_strings(row, spec.shape, as_text=spec.dtype is str)
    return np.array(column.values[column.offsets[row] : column.offsets[row + 1]]).reshape(shape)[()]
