"""`Dataset`: files, and the fields to read from their records."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeAlias

import numpy as np

from loader.datasets.arguments import checked_function, declared_fields, named_fields, version_text
from loader.datasets.arrays import ArraySource
from loader.datasets.base import Source
from loader.datasets.blends import BlendSource, MixSource, Until
from loader.datasets.files import FileSource
from loader.datasets.functions import packed
from loader.datasets.listing import Pattern, find_files
from loader.datasets.mapped import MappedSource
from loader.datasets.pictures import PictureSource
from loader.datasets.protobuf import message_type
from loader.datasets.subsets import Listed, Passing, SubsetSource, shares
from loader.datasets.zipped import ZipSource
from loader.interop.arrays import columns_of
from loader.settings import OnError
from workers.codecs.images.image import Image
from workers.common.arguments import check_choice, explains_misspelling, is_integer
from workers.common.errors import ConfigError, RangeError
from workers.common.limits import Limits
from workers.formats import check_takes_payloads, parse_format
from workers.ops.user_code import Sieve
from workers.protocol.catalog import Opening
from workers.schema.field import Field
from workers.schema.python_values import value_of
from workers.schema.schema import Selection

Fields: TypeAlias = Sequence[str] | Mapping[str, str | Field | Image] | None

_RECORDS_AHEAD, _BYTES_AHEAD = 1024, 4 << 20


class Dataset:
    """Records numbered from 0 through some files. Immutable and picklable.

    files: a path, folder, glob, brace range or URL, or a list of them. A list keeps its order, and each
        pattern's matches are in natural order ("2" before "10").
    fields: the names to keep, or a map from output name to a source name, a `Field` or an `Image`.
        By default, all.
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
        fields: Fields = None,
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
        named, images = named_fields(fields)
        selection = Selection(message_type(message, descriptors) if is_own else payload, named)
        paths, container = find_files(files, filesystem, container)
        if is_own and container:
            check_takes_payloads(container)
        self._source = _with_images(
            FileSource(paths, Opening(container, Limits.from_environment()), selection), images
        )

    @classmethod
    def from_arrays(cls, arrays: Any, *, fields: Fields = None) -> Self:
        """Records that are the rows of arrays in memory: a dict or table of them, or one, named `data`.

        Each is an array or tensor of numbers, or a list of text, of bytes, or of arrays whose shapes vary.
        Contiguous arrays aren't copied, so leave them unchanged. For a loader's workers they are put in
        Ray's shared memory, once.
        """
        named = arrays if isinstance(arrays, Mapping) else columns_of(arrays) or {"data": arrays}
        selected, images = named_fields(fields)
        return cls._of(_with_images(ArraySource(named, Selection(None, selected)), images))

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
        return cls._of(
            ZipSource([_unmixed("zip", each) for _, each in members], [name for name, _ in members])
        )

    @classmethod
    def concat(cls, /, *datasets: "Dataset") -> Self:
        """One dataset after another, as in `Dataset.concat(a, b)`.

        `Batch.source` says which a row is from.
        """
        given: Any = datasets[0] if len(datasets) == 1 and isinstance(datasets[0], list | tuple) else datasets
        return cls._of(BlendSource(_members("concat", given)))

    @classmethod
    def mix(
        cls,
        datasets: Sequence["Dataset"],
        weights: Sequence[float] | None = None,
        *,
        until: Until = "first_exhausted",
    ) -> Self:
        """As `concat`, but a loader draws on the datasets in proportion to `weights`, by default equally.

        An epoch ends once one of them has given all its records or, with "all_exhausted", once each has. None
        repeats a record before it has given them all. `len` and `Batch.index` count each record once.
        """
        return cls._of(MixSource(_members("mix", datasets), weights, until))

    def select(self, indices: Any) -> Self:
        """The records with these numbers, in this order. It also takes a slice, or a boolean for each."""
        return self._of(SubsetSource(_unmixed("select", self), Listed(indices)))

    def split(self, sizes: Sequence[float | None], *, seed: int = 0) -> list[Self]:
        """Random parts with no record in common, as in `train, validation = data.split([0.9, 0.1])`.

        Each size is a share, or a whole number of records, or None for the rest. Records keep their order.
        """
        return [self._of(SubsetSource(_unmixed("split", self), share)) for share in shares(sizes, seed)]

    def filter(
        self,
        fn: Callable[..., Any],
        *,
        fields: Sequence[str] | str | None = None,
        version: str | int | None = None,
        on_error: OnError = "raise",
    ) -> Self:
        """The records for which `fn(record)` is true, worked out once, when they are first counted.

        fields: the only ones to read for it. By default, all but the images.
        version: caches the answers on disk. Change it when something that `fn` reads from elsewhere does.
        on_error: "skip" leaves out a record that can't be read or tested, with a warning.
        """
        names: Any = [fields] if isinstance(fields, str) else fields
        if not (
            names is None or (isinstance(names, list | tuple) and all(isinstance(n, str) for n in names))
        ):
            raise ConfigError(f"fields is {fields!r:.80}. Give the names of those that the test reads.")
        check_choice("on_error", on_error, OnError)
        code = packed(Sieve(checked_function("filter", fn)))
        choice = Passing(code, names and tuple(names), version_text(version), on_error == "skip")
        return self._of(SubsetSource(_unmixed("filter", self), choice))

    def map(
        self,
        fn: Callable[..., Mapping[str, Any]] | type,
        *,
        fields: Mapping[str, Field] | None = None,
        version: str | int | None = None,
    ) -> Self:
        """A dataset whose records are `fn(record)` or `fn(record, rng)`, computed in the workers.

        `record` is as `data[i]` gives it, and the dict returned takes its place. `rng`, and the global
        generators of `random`, NumPy and torch, are seeded by the loader's seed, the epoch and the record. A
        class is made once in each worker, and then called.

        fields: declares the results' types, shapes, defaults and padding. The rest is inferred from a few.
        version: names what `fn` does, so change it when that changes. Batching by the length of a result
            needs one, to cache the lengths under. A state saved with another is refused.
        """
        code = packed(checked_function("map", fn))
        return self._of(
            MappedSource(self._source, code, False, declared_fields(fields), version_text(version))
        )

    def map_batches(
        self,
        fn: Callable[..., Mapping[str, Any]] | type,
        *,
        fields: Mapping[str, Field] | None = None,
        version: str | int | None = None,
    ) -> Self:
        """As `map`, for a function of many rows at once, which must treat each as it would alone.

        It gets an array for each field of fixed shape and a list for the others, and returns the same.
        `fn(rows, rngs)` also gets a generator for each row.
        """
        code = packed(checked_function("map", fn))
        return self._of(
            MappedSource(self._source, code, True, declared_fields(fields), version_text(version))
        )

    @classmethod
    def _of(cls, source: Source) -> Self:
        dataset = cls.__new__(cls)
        dataset._source = source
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
        """For class folders, their names by label; in a zip, the first member's that has any. Else empty."""
        return next(filter(None, (source.classes() for source in self._source.family())), [])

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
        return {spec.name: value_of(columns[spec.name], spec) for spec in self._source.schema().fields}

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Each `data[i]` in order. It reads ahead, and so is much quicker."""
        schema, done, ahead = self._source.schema(), 0, 1
        most = max(1, min(_RECORDS_AHEAD, int(_BYTES_AHEAD / max(schema.row_bytes, 1))))
        while done < len(self):
            result = self._source.records(np.arange(done, min(done + ahead, len(self))))
            for row in range(result.rows):
                yield {spec.name: value_of(result.columns[spec.name], spec, row) for spec in schema.fields}
            done, ahead = done + result.rows, min(2 * ahead, most)
            if result.error:  # which may be only a missing value, and that is None here
                yield self[done]
                done, ahead = done + 1, result.rows + 1


def _members(method: str, datasets: Any) -> list[Source]:
    is_list = isinstance(datasets, list | tuple) and len(datasets) > 0
    if not is_list or not all(isinstance(each, Dataset) for each in datasets):
        raise ConfigError(f"{method} takes datasets, as in Dataset.{method}([Dataset(a), Dataset(b)]).")
    return [_unmixed(method, each) for each in datasets]


def _unmixed(method: str, dataset: Dataset) -> Source:
    if dataset._source.is_mixed():
        advice = "Give one mix all the sources." if method == "mix" else f"Use {method} first, and then mix."
        raise ConfigError(f"{method} was given a mix, whose weights would be lost. {advice}")
    return dataset._source


def _with_images(source: Source, images: dict[str, Image]) -> Source:
    return PictureSource(source, images) if images else source
