"""Refuses the files of a table whose log decides which of them are live, and says how to find those."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from workers.common.errors import DataError
from workers.common.threads import in_threads
from workers.io import folders
from workers.io.folders import Listings
from workers.io.stores.base import Url

_LOOKS_AT_ONCE = 32
_COLUMNAR = r".*\.(parquet|orc|avro)"
_EXPORT = "write its rows to new Parquet files, and read those"


class _Table(NamedTuple):
    name: str
    log: str  # a folder in the table's root
    files: str  # what its data files are called
    advice: str
    entry: str = ""  # what a file in the log is called, if the log's own name is a common one
    within: str = ""  # what one of the folders between the root and a data file is called


_TABLES = (
    _Table(
        "a Delta Lake table",
        "_delta_log",
        _COLUMNAR,
        "Give a list of the live files, from `deltalake.DeltaTable({root!r}).file_uris()`. If the table has "
        f"deletion vectors or column mapping, {_EXPORT}.",
    ),
    _Table(
        "an Iceberg table",
        "metadata",
        _COLUMNAR,
        "Give a list of the live files, from PyIceberg's `[task.file.file_path for task in "
        f"table.scan().plan_files()]`. If a task has delete_files, or columns were renamed, {_EXPORT}.",
        entry=r"(v[0-9]+|[0-9]+-[0-9a-f-]{36})(\.gz)?\.metadata\.json(\.gz)?",
        within="data",
    ),
    _Table(
        "a Hudi table",
        ".hoodie",
        _COLUMNAR,
        "Give a list of the live files, from `[{root!r} + '/' + each.base_file_relative_path() for each in "
        f"hudi.HudiTable({{root!r}}).get_file_slices()]`. If the table is merge-on-read, {_EXPORT}.",
    ),
    _Table(
        "a Paimon table",
        "snapshot",
        _COLUMNAR,
        f"With Paimon, {_EXPORT}.",
        entry=r"snapshot-[0-9]+",
        within=r"bucket-\w+",
    ),
    _Table("a Lance dataset", "_versions", r".*\.lance", f"With Lance, {_EXPORT}."),
    _Table(
        "the output of a Spark stream",
        "_spark_metadata",
        r"part-[0-9]+-[0-9a-f-]{36}.*",
        "Give a list of the live files, from `spark.read.format(...).load({root!r}).inputFiles()`.",
    ),
)
_DUCKLAKE_FILE = re.compile(r"ducklake-[0-9a-f-]{36}(-delete)?\.parquet")


def check_outside_tables(groups: Mapping[str, list[str]], listings: Listings) -> None:
    """`groups` has the files that a folder or glob gave, by the folder that they are in."""
    suspects: dict[tuple[str, _Table], None] = {}
    for folder, paths in groups.items():
        names = list(map(folders.name_of, paths))
        if any(map(_DUCKLAKE_FILE.fullmatch, names)):
            advice = (
                "Give a list of the live files, from DuckDB's `ducklake_list_files(catalog, table)`. If one "
                f"has a delete_file, or rows are inlined in the catalog, {_EXPORT}."
            )
            raise _refusal(folder, "part of a DuckLake table", advice)
        tables = [table for table in _TABLES if any(map(re.compile(table.files).fullmatch, names))]
        for root, passed in _enclosing(folder) if tables else ():
            for table in tables:
                # A folder with a common name may be large, so it is listed only with some reason.
                if (
                    not table.within
                    or listings.has(root)
                    or any(re.fullmatch(table.within, s) for s in passed)
                ):
                    suspects[root, table] = None

    def check(suspect: tuple[str, _Table]) -> None:
        root, table = suspect
        if _has_log(root, table, listings):
            raise _refusal(root, table.name, table.advice.format(root=str(root)))

    in_threads(check, list(suspects), _LOOKS_AT_ONCE if isinstance(next(iter(groups)), Url) else 1)


def _enclosing(folder: str) -> Iterator[tuple[str, list[str]]]:
    """It and the folders above it, each with the names of those passed on the way. Links lead up two ways."""
    starts = [folder] if isinstance(folder, Url) else [os.path.normpath(folder), os.path.realpath(folder)]
    for root in dict.fromkeys(starts):
        passed: list[str] = []
        yield root, passed
        while folders.key_of(above := folders.parent(root)).strip("/")[-1:] not in ("", ":"):
            root, passed = above, [*passed, folders.name_of(root)]
            yield root, passed


def _has_log(root: str, table: _Table, listings: Listings) -> bool:
    with suppress(DataError):  # what lies above the user's files may be closed to them
        log = listings.child(root, table.log)
        if log and log.is_folder:
            return not table.entry or any(
                re.fullmatch(table.entry, child.name) for child in listings.everything(log.path)
            )
    return False


def _refusal(root: str, name: str, advice: str) -> DataError:
    problem = (
        f"is {name}, so a folder or glob would also give files that its log has dropped or never took in"
    )
    return DataError(f"{problem}. {advice}", path=root)
