"""`Dataset`: files, and the fields to read from their records."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from loader.paths import Pattern, expand
from loader.source import FileSource, Source
from workers.arguments import explains_misspelling, is_integer
from workers.columns import Column
from workers.errors import ConfigError, RecordIndexError
from workers.fields import Field
from workers.formats import parse_format
from workers.messages import FieldSpec, Selection


class Dataset:
    """Records numbered from 0 through some files. Immutable and picklable.

    files: a path, folder, glob or brace range, or a list of them. A list keeps its order, and each
        pattern's matches are in natural order ("2" before "10").
    fields: the names to keep, or a map from output name to a source name or a `Field`. By default, all.
    format: "container" or "container/payload", such as "recordio/raw". By default, found from the bytes.

    Files are listed at once, and indexed when their records are first counted or read.
    """

    @explains_misspelling
    def __init__(
        self,
        files: Pattern | Iterable[Pattern],
        *,
        fields: Sequence[str] | Mapping[str, str | Field] | None = None,
        format: str | None = None,
    ) -> None:
        container, payload = parse_format(format)
        self._source: Source = FileSource(expand(files), container, Selection(payload, _named_fields(fields)))

    def __repr__(self) -> str:
        return f"<Dataset of {self._source}>"

    def __len__(self) -> int:
        return self._source.count()

    @property
    def schema(self) -> dict[str, Field]:
        """Each field with its source, dtype and shape filled in. It can be passed as `fields`."""
        return {spec.name: spec.field for spec in self._source.schema().fields}

    def __getitem__(self, index: int) -> dict[str, Any]:
        """One record, read in this process: arrays, NumPy scalars, bytes, text, or lists of the last two.

        A missing value with no default is None. A negative index counts from the end.
        """
        if not is_integer(index):
            raise ConfigError(f"A dataset is indexed by record number, not {index!r}. Use data[0]['name'].")
        count = len(self)
        if not -count <= index < count:
            raise RecordIndexError(f"There is no record {index}: the dataset has {count:,}, numbered from 0.")
        columns = self._source.record(int(index) % count)
        return {spec.name: _single_value(columns[spec.name], spec) for spec in self._source.schema().fields}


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


def _single_value(column: Column | None, spec: FieldSpec) -> Any:
    if column is None:
        return None
    if spec.is_string:
        strings = column.strings(0, 1, as_text=spec.dtype is str)
        return strings if spec.shape else strings[0]
    shape: Any = spec.shape if column.shapes is None else column.shapes[0]
    return np.array(column.values).reshape(shape)[()]
