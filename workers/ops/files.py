"""`Dataset(files)`: records numbered through files in order."""

import functools
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from workers import formats
from workers.columns.column import Array, Flags, Numbers, located, offsets_of
from workers.columns.random import digests_of, with_numbers
from workers.common.errors import DataError
from workers.formats.arrow_ipc import ARROW, can_be_read_at_random
from workers.formats.class_folders import class_names
from workers.formats.mds import MDS
from workers.formats.parquet import PARQUET
from workers.io import folders
from workers.io.files import current_stamp, open_file
from workers.io.stores.base import Url
from workers.ops.base import Context, Names, Op, Resolver
from workers.ops.leaf import ReaderLeaf
from workers.orders.layout import Layout
from workers.protocol.catalog import Catalog, FileSummary, Opening
from workers.readers.base import Reader
from workers.readers.mapped_files import can_all_be_mapped
from workers.schema.defaults import with_default
from workers.schema.schema import Selection


@dataclass(frozen=True, eq=False, kw_only=True)
class Files(ReaderLeaf):
    """`indexed` is found when it is counted. It has a count for each shard, and no offsets.

    So are the `bad_files` that it leaves out, each with its problem.
    """

    paths: tuple[str, ...]
    opening: Opening
    selection: Selection
    indexed: Catalog | None = None
    skips_bad_files: bool = False
    bad_files: dict[str, str] = field(default_factory=dict)
    default: float | str | None = None  # for the fields that have none

    def __str__(self) -> str:
        others = len(self.paths) - 1
        return repr(self.paths[0]) + (f" and {others:,} more" if others else "")

    @property
    def is_remote(self) -> bool:
        return any(isinstance(path, Url) for path in self.paths)

    def may_be_cached(self) -> bool:
        """A guess at whether its shards must be loaded whole, made without indexing."""
        if self.indexed:
            return self.indexed.is_cached
        if isinstance(self.paths[0], Url):
            return not formats.is_of_folders(self.opening.container)
        with suppress(DataError), open_file(self.paths[0]) as file:
            container, content = formats.identify(file, self.opening)
            return bool(content.compression) or container in (PARQUET, ARROW, MDS)
        return False

    def counted(self, resolver: Resolver) -> Op:
        if (self.opening.container, self.selection.payload) == ("jsonl", "raw"):  # from b43a76d's pickles
            opening = replace(self.opening, container="jsonl/raw")
            indexed = resolver.index(self.paths, opening)
            if self.indexed and self.indexed.count != indexed.count:
                problem = "was pickled when its lines of only blanks were no records"
                raise DataError(f"{problem}. Make the Dataset again.", path=self.paths[0])
            return replace(self, opening=opening, indexed=indexed)
        if self.indexed:
            return self
        bad: dict[str, str] = {}
        indexed = resolver.index(self.paths, self.opening, bad if self.skips_bad_files else None)
        return replace(self, indexed=indexed, bad_files=bad)

    def described(self, resolver: Resolver) -> Op:
        op = self.inferred(resolver)
        return replace(op, schema=with_default(op.schema, self.default))

    def inferred(self, resolver: Resolver) -> Op:
        """With the schema that its selection alone gives."""
        schema = resolver.describe(self)
        payloads = frozenset([schema.payload] if isinstance(schema.payload, str) else [""])
        specs = tuple(replace(spec, payloads=payloads) for spec in schema.fields)
        return replace(self, schema=replace(schema, fields=specs))

    @property
    def catalog(self) -> Catalog:
        assert self.indexed is not None
        return self.indexed

    @property
    def count(self) -> int:
        return self.catalog.count

    @property
    def has_cached_shards(self) -> bool:
        return self.catalog.is_cached

    @functools.cached_property
    def layout(self) -> Layout:
        return replace(Layout.of_files(self.catalog.files), is_cached=self.catalog.is_cached)

    @property
    def fingerprint(self) -> str:
        return self.catalog.fingerprint

    def classes(self) -> list[str]:
        return class_names(self.catalog) if formats.is_of_folders(self.catalog.container) else []

    def folders_of(self, name: str, records: Numbers) -> Array:
        starts, parents = self._folders
        return parents[located(starts, records)]

    @functools.cached_property
    def _folders(self) -> tuple[Numbers, Array]:
        """Each file's first record, and its folder."""
        files = self.catalog.files
        parents = np.fromiter((folders.parent(file.path) for file in files), object, len(files))
        return offsets_of([file.count for file in files]), parents

    @property
    def format(self) -> str:
        """As `format=` would name it."""
        container, name = self.catalog.container, self.schema.payload_name
        is_choice = (
            isinstance(name, str) and name not in container.split("/") and formats.takes_payloads(container)
        )
        return container + f"/{name}" * is_choice

    def for_workers(self, names: Names) -> Op:
        # The catalog has the paths too, and a worker shares that among its trees.
        return replace(self, paths=self.paths[:1], schema=self.schema.only(names))

    def contents_key(self) -> str:
        files = self.catalog.files
        stamps = [file.version or isinstance(file.path, Url) or current_stamp(file.path) for file in files]
        return f"{self.catalog.container}{self.opening.options} {self.fingerprint} {stamps}"

    def lineage_terms(self) -> object:
        is_whole = formats.is_of_folders(self.catalog.container)  # whose labels depend on all the folders
        return (
            self.cache_terms()
            if is_whole
            else (self.catalog.container, self.opening.options, self.schema.payload_name)
        )

    def origins(self, records: Numbers) -> Array:
        starts, digests = self._file_digests
        files = located(starts, records)
        return with_numbers(digests[files], records - starts[files])

    @functools.cached_property
    def _file_digests(self) -> tuple[Numbers, Array]:
        files = self.catalog.files
        return offsets_of([file.count for file in files]), digests_of(map(self.identity_of, files))

    def identity_of(self, file: FileSummary) -> str:
        version = file.version or isinstance(file.path, Url) or current_stamp(file.path)
        return f"{file.digest.hex()} {file.size} {file.count} {version}"

    def files(self) -> list[tuple[str, int]]:
        filled = (file for file in self.catalog.files if file.count)
        return [(f"{file.digest.hex()} {file.size}", file.count) for file in filled]

    def reader(self, context: Context) -> Reader:
        return context.reader(self.catalog)


def files_in(tree: Op) -> list[Files]:
    return [op for op in tree.walk() if isinstance(op, Files)]


def read_at_random(tree: Op) -> Op:
    """The resolved tree with no cached shards for the Arrow files that allow it. It gives the same bytes."""
    if isinstance(tree, Files) and tree.catalog.is_cached:
        filled = (file for file in tree.catalog.files if file.count)
        if can_all_be_mapped(tree.catalog) and all(map(can_be_read_at_random, filled)):
            return replace(
                tree, indexed=replace(tree.catalog, is_cached=False, key=f"{tree.catalog.key}-random")
            )
        return tree
    children = tuple(map(read_at_random, tree.children))
    return tree if children == tree.children else replace(tree, children=children)


def are_from(op: Op, paths: Collection[str], records: Numbers) -> Flags:
    """For each of a counted tree's records, whether any of it lies in one of these files."""
    if isinstance(op, Files):
        is_named = np.array([file.path in paths for file in op.catalog.files])
        found: Flags = is_named[located(offsets_of([file.count for file in op.catalog.files]), records)]
        return found
    flags = np.zeros(len(records), bool)
    for child, rows, own in op.child_records(records):
        flags[rows[are_from(child, paths, own)]] = True
    return flags
