"""Goes by a folder's own record of its files, which Hugging Face, TFDS and Databricks keep."""

import glob
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from workers.common.errors import DataError
from workers.common.terminal import warn
from workers.common.threads import in_threads
from workers.io import folders
from workers.io.files import open_file
from workers.io.folders import Child, Listings
from workers.io.stores.base import Url

_LARGEST_BYTES = 64 << 20
_READS_AT_ONCE = 32
_SPLIT_SHARD = re.compile(r"(train|test|validation|valid|val|dev)-[0-9]+-of-[0-9]+")
_TRANSACTION = re.compile(r"-tid-([0-9]+)-")


class _Recorded(NamedTuple):
    """Which of a folder's files to read, in order, and a pattern for each split that they belong to."""

    names: list[str]
    splits: Mapping[str, str] = {}


def recorded_files(
    pattern: str, files: list[str], groups: Mapping[str, list[str]], listings: Listings, are_whole: bool
) -> list[str]:
    """Less those that their folder's record leaves out. Raises if they are of several splits.

    `groups` has the same files by folder. With `are_whole`, the folders were asked for and not just files.
    A glob that matches no recorded file of a folder is meant for the others, and so keeps them.
    """

    def record_of(folder: str) -> _Recorded | None:
        names = list(map(folders.name_of, groups[folder]))
        return (
            _saved(folder, names, listings, are_whole)
            or _prepared(folder, names, listings)
            or _committed(folder, names, listings)
        )

    threads = _READS_AT_ONCE if isinstance(pattern, Url) else 1
    records = dict(zip(groups, in_threads(record_of, list(groups), threads), strict=True))
    splits: dict[str, str] = {}
    replacements: dict[str, str | None] = {}
    for folder, record in records.items():
        if record:
            splits = {**record.splits, **splits}
            by_name = {folders.name_of(path): path for path in groups[folder]}
            replacements |= dict.fromkeys(groups[folder])
            replacements |= zip(groups[folder], map(by_name.get, record.names), strict=False)
    if len(splits) > 1:
        example = splits.get("train") or splits[min(splits)]
        raise DataError(
            f"holds the splits {', '.join(map(repr, sorted(splits)))}, which would be merged. Name one of "
            f"them, as in {str(example)!r}, or give a list of those that you want.",
            path=pattern,
        )
    if kept := [live for path in files if (live := replacements.get(path, path))]:
        _warn_of_named_splits(pattern, kept)
        return kept
    raise DataError("has only files that were removed or never committed. Write it again.", path=pattern)


def _warn_of_named_splits(pattern: str, files: list[str]) -> None:
    """As in a repository on the Hub. With only the names to go by, the user may mean it."""
    found = {match[1] for path in files if (match := _SPLIT_SHARD.match(folders.name_of(path)))}
    if "train" in found and len(found) > 1:
        warn(
            f"{pattern} merges files that are named for the splits {', '.join(sorted(found))}. To read one, "
            "give a glob that ends in train-*. To read several with no warning, give a list of such globs.",
            stacklevel=2,
        )


def _saved(folder: str, names: list[str], listings: Listings, is_whole: bool) -> _Recorded | None:
    """What `save_to_disk` wrote. A later `map` or `shuffle` leaves its results beside that."""
    if not any(name.endswith(".arrow") for name in names):
        return None
    state = _parsed(listings.child(folder, "state.json"), is_needed=True)
    if not (listed := _values(state.get("_data_files"), "filename")):
        return None
    present = set(names)
    if is_whole and (missing := [name for name in listed if name not in present]):
        raise DataError(f"lacks {missing[0]!r}, which its state.json lists. Copy it again.", path=folder)
    if not (kept := [name for name in listed if name in present]):
        return None
    if state.get("_indices_data_files"):
        problem = "was saved by an early Hugging Face datasets, with a separate list of the rows to use"
        raise DataError(f"{problem}. Load it, call flatten_indices(), and save it again.", path=folder)
    is_split = listings.child(folders.parent(folder), "dataset_dict.json")
    return _Recorded(kept, {folders.name_of(folder): folder} if is_split else {})


def _prepared(folder: str, names: list[str], listings: Listings) -> _Recorded | None:
    """The cache of `load_dataset`, or a TFDS dataset: NAME-train.arrow, or NAME-train.tfrecord-0-of-8."""
    is_arrow = any(name.endswith(".arrow") for name in names)
    info = _parsed(listings.child(folder, "dataset_info.json"), is_needed=is_arrow)
    given = info.get("splits")
    if not (splits := list(given) if isinstance(given, dict) else _values(given, "name")):
        return None
    ending = r"(-[0-9]+-of-[0-9]+)?\.(arrow|parquet)|\.\w+-[0-9]+(-of-[0-9]+)?"
    shard = re.compile(rf".+?-({'|'.join(map(re.escape, splits))})({ending})")
    if not (found := [match for name in names if (match := shard.fullmatch(name))]):
        return None
    escaped = folder.at(glob.escape(folder.key)) if isinstance(folder, Url) else glob.escape(folder)
    patterns = {match[1]: folders.below(escaped, match[0][: match.end(1) + 1] + "*") for match in found}
    return _Recorded([match[0] for match in found], patterns)


def _committed(folder: str, names: list[str], listings: Listings) -> _Recorded | None:
    """Databricks puts a write's number in its files' names, and marks when it starts and what it commits."""
    if not any(map(_TRANSACTION.search, names)):
        return None
    marks = {child.name: child for child in listings.everything(folder)}
    commits = (
        _parsed(child, is_needed=True) for name, child in marks.items() if name.startswith("_committed_")
    )
    removed = {str(name) for commit in commits for name in commit.get("removed") or ()}

    def is_live(name: str) -> bool:
        write = _TRANSACTION.search(name)
        is_open = write and f"_started_{write[1]}" in marks and f"_committed_{write[1]}" not in marks
        return not is_open and name not in removed

    return _Recorded(list(filter(is_live, names)))


def _values(items: object, key: str) -> list[str]:
    """Other programs write files of the same names, which may hold anything."""
    found = [item.get(key) for item in items if isinstance(item, dict)] if isinstance(items, list) else []
    return [value for value in found if isinstance(value, str)]


def _parsed(child: Child | None, is_needed: bool) -> dict[str, Any]:
    if child is None or child.is_folder:
        return {}
    with open_file(child.path) as file:
        text = file.read(0, _LARGEST_BYTES).tobytes()
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        if not is_needed:
            return {}
        problem = "should say which files beside it are data, but is not valid JSON"
        raise DataError(f"{problem}. Copy it again, or give a list of the files.", path=child.path) from None
    return value if isinstance(value, dict) else {}
