"""`Dataset`: files, and the fields to read from their records."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Self, TypeAlias

from loader.batching import Packed
from loader.datasets import arguments, legacy_pickles  # noqa: F401 (which registers the former names)
from loader.datasets.arrays import table_of
from loader.datasets.fields import wanted_fields, with_decoded
from loader.datasets.indexables import check_indexable, snapshot_of
from loader.datasets.listing import Pattern, expand
from loader.datasets.mixes import mix_tree
from loader.datasets.opening import files_tree
from loader.datasets.pickles import saved
from loader.datasets.pruning import pruned
from loader.datasets.records import RecordReader
from loader.datasets.resolve import resolve
from loader.datasets.tokens import tokens_tree
from loader.executors.inline import InlineExecutor
from loader.interop.arrays import columns_of
from loader.sessions.stream import records_of
from loader.streams.resolve import resolve_stream
from workers import ops
from workers.codecs.base import Declaration
from workers.codecs.file import File
from workers.common.arguments import byte_size, check_choice, explains_misspelling, is_integer, whole_number
from workers.common.errors import ConfigError
from workers.common.limits import Limits
from workers.formats.csv.options import Header, options_text
from workers.formats.tokens import options as token_options
from workers.functions.code import packed
from workers.functions.items import ItemSource
from workers.ops.base import Op
from workers.ops.concat import groups_of
from workers.ops.files import files_in
from workers.ops.filter import Sieve
from workers.ops.stream import streamed
from workers.orders.mix import Until
from workers.orders.packing import Method
from workers.protocol.location import Location
from workers.schema.field import Field
from workers.schema.schema import Selection

Fields: TypeAlias = Sequence[str] | Mapping[str, str | Field | Declaration] | None
OnBad: TypeAlias = Literal["raise", "skip"]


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
    on_bad_file: "skip" leaves out the files that can't be indexed, with a warning. `bad_files` lists them.
    default: stands in for the missing values of every field that has none. If it is a number, text gets "".
    separator, encoding: of CSV. By default the separator is found from the first rows, and the text is UTF-8.
    header: of CSV. True or False, the number of lines above it, or the names for a file that has none.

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
        on_bad_file: OnBad = "raise",
        default: float | str | None = None,
        separator: str | None = None,
        header: Header = "auto",
        encoding: str | None = None,
    ) -> None:
        check_choice("on_bad_file", on_bad_file, OnBad)
        self._op = files_tree(
            files,
            wanted_fields(fields),
            format=format,
            filesystem=filesystem,
            message=message,
            descriptors=descriptors,
            csv_options=options_text(separator, header, encoding),
            default=default,
            skips_bad_files=on_bad_file == "skip",
        )

    @classmethod
    def from_files(cls, files: Pattern | Iterable[Pattern], *, filesystem: Any = None) -> Self:
        """A record for each file, with its `path` and its bytes as `data`. Name files as for `Dataset`."""
        return cls._of(ops.WholeFiles(paths=expand(files, filesystem), limits=Limits.from_environment()))

    @classmethod
    @explains_misspelling
    def tokens(
        cls,
        files: Pattern | Iterable[Pattern],
        length: int | None = None,
        *,
        stride: int | None = None,
        dtype: Any = None,
        eos: int | None = None,
        filesystem: Any = None,
    ) -> Self:
        """The field `tokens`, from the files of nanoGPT, llm.c, Megatron, Dolma or datatrove, or from npy.

        length: each record is a window of so many, and a file's last partial window is left out. By default
            each is a whole document, for the formats that list those.
        stride: from the start of one window to that of the next. By default, `length`.
        dtype: that of the stored tokens, if the files don't say.
        eos: the token that separates documents. By default their bounds come from the format's list, if any.
        """
        return cls._of(tokens_tree(files, token_options.checked(length, stride, dtype, eos), filesystem))

    @classmethod
    def from_arrays(cls, arrays: Any, *, fields: Fields = None) -> Self:
        """Records that are the rows of arrays: a dict or table of them, or one, named `data`.

        Each is an array or tensor of numbers, or a list of text, bytes, dicts, or arrays whose shapes vary.
        Contiguous arrays aren't copied, so leave them unchanged. For a loader's workers they are put in
        Ray's shared memory, once. A memory map, or an HDF5 or Zarr array, stays in its file, which they open.
        """
        named = arrays if isinstance(arrays, Mapping) else columns_of(arrays) or {"data": arrays}
        wanted = wanted_fields(fields)
        op = ops.Arrays(table=table_of(named), selection=Selection(None, wanted.stored))
        resolve(op)  # which reads nothing, and raises at once for a wrong field
        return cls._of(wanted.above(op))

    @classmethod
    def from_indexable(
        cls, obj: Any, *, version: str | int | None = None, fields: Mapping[str, Field] | None = None
    ) -> Self:
        """Records that are the items of anything with `__len__` and `__getitem__`, or `__getitems__` too.

        `data[i]`, `map`, `filter` and `collate` get an item as it is. In a `Batch`, a dict gives its keys as
        fields, a tuple gives "0", "1" and so on, and anything else gives "data". `version` and `fields` are
        as for `map`. The object is pickled at once but for its large arrays, so leave those unchanged.
        """
        check_indexable(obj)
        declared, text = arguments.declared_fields(fields), arguments.version_text(version)
        code = snapshot_of(ItemSource(obj))
        return cls._of(ops.Indexable(code=code, length=len(obj), declared=declared, version=text))

    @classmethod
    def zip(cls, /, *datasets: "Dataset", **named: "Dataset") -> Self:
        """Joins datasets of one length by position, as in `Dataset.zip(image=images, label=labels)`.

        A dataset given by name lends that name to its only field, or has its fields called `name.field`.
        """
        if len(datasets) == 1 and isinstance(datasets[0], Mapping | list | tuple):
            given: Any = datasets[0]
            is_named = isinstance(given, Mapping)
            datasets, named = ((), {**given, **named}) if is_named else (tuple(given), named)
        members = [*((None, each) for each in datasets), *named.items()]
        if not (members and _are_all(Dataset, [*datasets, *named.values()]) and _are_all(str, [*named])):
            raise ConfigError("zip takes datasets, as in Dataset.zip(image=Dataset(a), label=Dataset(b)).")
        children = tuple(arguments.unmixed("zip", each._op) for _, each in members)
        return cls._of(ops.Zip(children=children, names=tuple(name for name, _ in members)))

    @classmethod
    def concat(cls, /, *datasets: "Dataset") -> Self:
        """One dataset after another, as in `Dataset.concat(a, b)`.

        `Batch.source` says which a row is from.
        """
        given: Any = datasets[0] if len(datasets) == 1 and isinstance(datasets[0], list | tuple) else datasets
        children = tuple(arguments.unmixed("concat", each._op) for each in _checked_list("concat", given))
        return cls._of(ops.Concat(children=children, groups=groups_of(children)))

    @classmethod
    def mix(
        cls,
        datasets: Sequence["Dataset"] | Mapping[str, "Dataset"],
        weights: Sequence[float] | Mapping[str, float] | Mapping[int, Mapping[str, float]] | None = None,
        *,
        until: Until = "first_exhausted",
        epoch_size: int | None = None,
        reshuffle_shards: bool = False,
    ) -> Self:
        """As `concat`, but a loader draws on the datasets in proportion to `weights`, by default equally.

        An epoch ends once one of them has given all its records or, with "all_exhausted", once each has. None
        repeats a record before it has given them all. `len` and `Batch.index` count each record once.
        A dataset that is a mix itself shares out its weight by its own weights.

        With a dict of datasets, `weights` may be a dict too, or a dict of those by the global row that each
        begins at. Such a mix can change when it is resumed. A mix with a stream in it is a stream.

        epoch_size: the records in an epoch, in place of `until`.
        reshuffle_shards: a source with a shuffle window gets a new order of shards in each pass through it.
        """
        names = list(datasets) if isinstance(datasets, Mapping) else None
        listed = _checked_list("mix", list(datasets.values()) if isinstance(datasets, Mapping) else datasets)
        children = [each._op for each in listed]
        return cls._of(mix_tree(children, names, weights, until, epoch_size, bool(reshuffle_shards)))

    def stream(self, *, block_size: int | str | None = None) -> Self:
        """The same records without end, pass after pass. Nothing is counted first.

        block_size: how much of the files a worker takes at once, as in "1MiB". By default a sample decides.
        """
        size = None if block_size is None else byte_size("block_size", block_size)
        if self._op.is_stream:
            raise ConfigError("stream was given a stream already. Call it once.")
        if any(isinstance(each, ops.NamedMix) for each in self._op.walk()):
            raise ConfigError(
                "stream was given a mix with names, which would be lost. Call it on a source instead."
            )
        return self._of(streamed(self._op, size))

    def sample(self, weights: Any, count: int | None = None) -> Self:
        """The same records, of which a loader draws `count` in each epoch, in proportion to their weights.

        Each epoch draws afresh, in a random order. `count` is by default `len`, which counts records once.
        """
        size = None if count is None else whole_number("count", count, least=1)
        children = (arguments.unmixed("sample", self._op),)
        return self._of(ops.Sample(children=children, weights=arguments.record_weights(weights), size=size))

    def select(self, indices: Any) -> Self:
        """The records with these numbers, in this order. It also takes a slice, or a boolean for each."""
        given = indices if isinstance(indices, slice) else arguments.selected_indices(indices)
        return self._of(ops.Select(children=(arguments.unmixed("select", self._op),), indices=given))

    def split(self, sizes: Sequence[float | None], *, seed: int = 0) -> list[Self]:
        """Random parts with no record in common, as in `train, validation = data.split([0.9, 0.1])`.

        Each size is a share, or a whole number of records, or None for the rest. Records keep their order.
        The parts of a mix are mixes, each with its share of every source.
        """
        checked = arguments.split_sizes(sizes, seed)
        split = functools.partial(
            ops.Split, children=(arguments.unsampled("split", self._op),), sizes=checked, seed=int(seed)
        )
        return [self._of(split(part=part)) for part in range(len(checked))]

    def filter(
        self,
        fn: Callable[..., Any],
        *,
        fields: Sequence[str] | str | None = None,
        version: str | int | None = None,
        on_error: OnBad = "raise",
    ) -> Self:
        """The records for which `fn(record)` is true, worked out once, when they are first counted.

        fields: the only ones to read for it. By default, all but the decoded ones. If they are all partition
            columns, it chooses among the files, and the others are never opened.
        version: caches the answers on disk. Change it when something that `fn` reads from elsewhere does.
        on_error: "skip" leaves out a record that can't be read or tested, with a warning.
        """
        names: Any = [fields] if isinstance(fields, str) else fields
        if names is not None and not _are_all(str, names):
            raise ConfigError(f"fields is {fields!r:.80}. Give the names of those that the test reads.")
        check_choice("on_error", on_error, OnBad)
        code, text = packed(arguments.checked_function("filter", fn), Sieve), arguments.version_text(version)
        inputs, skips_bad = tuple(names or ()) or None, on_error == "skip"
        if inputs and not self._op.is_stream and (fewer_files := pruned(self._op, fn, inputs)):
            return self._of(fewer_files)
        op = ops.Filter(
            children=(
                (arguments.still_records if self._op.is_stream else arguments.unsampled)("filter", self._op),
            ),
            code=code,
            inputs=inputs,
            version=text,
            skips_bad=skips_bad,
        )
        return self._of(op)

    def decode(self, /, **fields: Declaration | File) -> Self:
        """With these fields added or replaced, as in `data.decode(image=Image(File("path"), Resize(256)))`.

        Each is a codec such as `Image`, whose source is a field's name or a `File`; or a `File` alone, which
        gives bytes. The other fields are kept.
        """
        return self._of(with_decoded(self._op, fields))

    def pack(
        self,
        field: str,
        length: int,
        *,
        method: Method = "concat",
        companions: Sequence[str] | str | None = None,
    ) -> Self:
        """Rows of `length` items, each holding several records, whose batches have the outputs of `Packed`.

        The arguments are as for `Packed`. A row has only `field` and its companions.
        """
        packed = Packed(field, length, method=method, companions=companions)
        children = ((arguments.still_records if self._op.is_stream else arguments.unmixed)("pack", self._op),)
        return self._of(
            ops.Pack(
                children=children,
                name=field,
                length=packed.length,
                method=method,
                companions=packed.companions,
            )
        )

    def cache(self) -> Self:
        """The same records, which each node keeps on its disk once it has computed them.

        What comes before must not be random, and each map there needs a `version`.
        """
        return self._of(ops.Cache(children=(arguments.counted("cache", self._op),)))

    def map(
        self,
        fn: Callable[..., Mapping[str, Any]] | type,
        *,
        fields: Mapping[str, Field] | None = None,
        version: str | int | None = None,
        concurrency: int = 1,
    ) -> Self:
        """A dataset whose records are `fn(record)` or `fn(record, rng)`, computed in the workers.

        `record` is as `data[i]` gives it, and the dict returned takes its place. `rng`, and the global
        generators of `random`, NumPy and torch, are seeded by the loader's seed, the epoch and the record. A
        function with a parameter `epoch` gets the loader's. A class is made once in each worker, and called.

        fields: declares the results' types, shapes, defaults and padding. The rest is inferred from a few.
        version: names what `fn` does, so change it when that changes. Batching by the length of a result
            needs one, to cache the lengths under. A state saved with another is refused.
        concurrency: how many calls each worker makes at once, in threads, for a function that waits for I/O.
        """
        return self._mapped(
            fn, fields, version, concurrency=whole_number("concurrency", concurrency, least=1)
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
        return self._mapped(fn, fields, version, is_batched=True)

    def flat_map(
        self,
        fn: Callable[..., Iterable[Mapping[str, Any]]] | type,
        *,
        fields: Mapping[str, Field] | None = None,
        version: str | int | None = None,
    ) -> Self:
        """For a stream: as `map`, but `fn` returns or yields any number of records."""
        if not self._op.is_stream:
            raise ConfigError(
                "flat_map is for streams, since its records can't be counted. Call stream first."
            )
        code, children = (
            packed(arguments.checked_function("flat_map", fn)),
            (arguments.still_records("flat_map", self._op),),
        )
        declared, text = arguments.declared_fields(fields), arguments.version_text(version)
        return self._of(ops.FlatMap(children=children, code=code, declared=declared, version=text))

    def _mapped(self, fn: Any, fields: Mapping[str, Field] | None, version: object, **how: Any) -> Self:
        code = packed(arguments.checked_function("map", fn))
        declared, text = arguments.declared_fields(fields), arguments.version_text(version)
        return self._of(ops.Map(children=(self._op,), code=code, declared=declared, version=text, **how))

    @classmethod
    def _of(cls, op: Op) -> Self:
        dataset = cls.__new__(cls)
        dataset._op = op
        return dataset

    @functools.cached_property
    def _executor(self) -> InlineExecutor:
        """For `data[i]`. It keeps the files open."""
        return InlineExecutor()

    @functools.cached_property
    def _reader(self) -> RecordReader:
        return RecordReader(self._op, self._executor)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in ("_executor", "_reader")}
        return state | {"_op": saved(self._op)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        found = vars(self).pop("_source", None) or self._op  # an earlier release's has a source
        self._op = found if isinstance(found, Op) else found.op

    def __repr__(self) -> str:
        return f"<Dataset of {self._op}>"

    def __len__(self) -> int:
        return resolve(self._op, self._executor, with_schema=False).count

    @property
    def schema(self) -> dict[str, Field]:
        """Each field with its source, dtype and shape filled in. It can be passed as `fields`."""
        tree = (
            resolve_stream(self._op, self._executor).rows
            if self._op.is_stream
            else resolve(self._op, self._executor)
        )
        return {spec.name: spec.field for spec in tree.schema.fields}

    @property
    def classes(self) -> list[str]:
        """For class folders, their names by label; in a zip, the first member's that has any. Else empty."""
        if self._op.is_stream:
            return next(
                filter(
                    None, (each.stored.classes() for each in resolve_stream(self._op, self._executor).sources)
                ),
                [],
            )
        tree = resolve(self._op, self._executor, with_schema=False)
        return next(filter(None, (op.classes() for op in tree.walk())), [])

    @property
    def bad_files(self) -> dict[str, str]:
        """Those that on_bad_file="skip" has left out, each with its problem."""
        tree = resolve(self._op, self._executor, with_schema=False)
        return {path: problem for files in files_in(tree) for path, problem in files.bad_files.items()}

    def __getitem__(self, index: int | slice) -> Any:
        """One record, read in this process: arrays, NumPy scalars, bytes, text, or lists of the last two.

        A missing value with no default is None, and lists with nulls in them are Python's. A negative index
        counts from the end, and a slice gives a list of records.
        """
        ends = (index.start, index.stop, index.step) if isinstance(index, slice) else None
        if ends and all(each is None or is_integer(each) for each in ends) and ends[2] != 0:
            return list(self._reader.records(range(len(self))[slice(*ends)]))
        number = arguments.record_number(index, self.__len__)
        return self._reader.record(number)

    def locate(self, index: int) -> list[Location]:
        """Where `data[index]` is stored. A packed row or a window has a `Location` for each document."""
        number = arguments.record_number(index, self.__len__)
        return self._reader.locate(number)

    def __iter__(self) -> Iterator[Any]:
        """Each `data[i]` in order. It reads ahead, and so is much quicker. A stream's records never end."""
        yield from records_of(self._op) if self._op.is_stream else self._reader.records(range(len(self)))

    def column(self, name: str) -> Any:
        """One field of every record, read in this process: an array if it has one shape, or else a list."""
        return RecordReader(self._op, self._executor, name).column()


def tree_of(dataset: Dataset) -> Op:
    """For the rest of this package. It is as the user built it, not resolved."""
    return dataset._op


def from_tree(tree: Op) -> Dataset:
    return Dataset._of(tree)


def _are_all(kind: type, values: object) -> bool:
    return isinstance(values, list | tuple) and all(isinstance(each, kind) for each in values)


def _checked_list(method: str, datasets: Any) -> Sequence[Dataset]:
    if not (_are_all(Dataset, datasets) and datasets):
        raise ConfigError(f"{method} takes datasets, as in Dataset.{method}([Dataset(a), Dataset(b)]).")
    return list(datasets)
