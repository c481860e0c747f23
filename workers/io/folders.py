"""Lists folders, on a disk or in a store, and knows the files in them that are not data."""

import os
import re
import stat
from collections.abc import Callable, Iterator
from typing import NamedTuple

from workers.common.errors import DataError
from workers.io.stores.base import Entry, Store, Url
from workers.io.stores.retry import with_retries

# What writers and file systems leave among data files. Such a file is read only if named outright.
_SIDECAR = re.compile(
    r"""\..* | .*\.(idx|index|lst|crc|md|labels\.txt) | .*_\$folder\$ | .*:Zone\.Identifier
    | _SUCCESS | _(common_)?metadata | _(committed|started)_.* | lock\.mdb | .*\.(l?mdb)-lock
    | (README|LICEN[CS]E)(\.txt)? | Thumbs\.db | desktop\.ini | property
    | (dataset_infos?|dataset_dict|state|features)\.json""",
    re.IGNORECASE | re.DOTALL | re.VERBOSE,
)
_SIDE_FOLDER = re.compile(r"\..*|__MACOSX|_temporary|_delta_log|_spark_metadata|.*\.incomplete", re.DOTALL)

_LISTING_SECONDS = 600.0


class Child(NamedTuple):
    name: str
    path: str
    is_folder: bool


def is_data(child: Child) -> bool:
    return not (_SIDE_FOLDER if child.is_folder else _SIDECAR).fullmatch(child.name)


def key_of(path: str) -> str:
    """Its name within its store, if it is in one."""
    return path.key if isinstance(path, Url) else path


def name_of(path: str) -> str:
    return key_of(path).rstrip("/").rpartition("/")[2]


def below(folder: str, relative: str) -> str:
    if isinstance(folder, Url):
        return folder.at(f"{folder.key.rstrip('/')}/{relative}")
    return os.path.join(folder, relative)


def sibling(path: str, name: str) -> str:
    if isinstance(path, Url):
        return path.at(path.key.removesuffix(name_of(path)) + name)
    return os.path.join(os.path.dirname(path), name)


def parent(path: str) -> str:
    if isinstance(path, Url):
        return path.at(path.key.rstrip("/").rpartition("/")[0])
    return os.path.dirname(path)


def look(path: str, may_be_denied: bool = False) -> Child | None:
    """None if there is no such file or folder. Some stores deny access to a file that is missing."""
    if isinstance(url := path, Url):

        def request() -> Entry | None:
            try:
                return url.store.look(url.key)
            except PermissionError:
                if may_be_denied:
                    return None
                raise

        if (entry := with_retries(url, request)) is None:
            return None
        return Child(name_of(url), url.at(url.key, entry.size) if entry.size else url, entry.size is None)
    try:
        return Child(name_of(path), path, stat.S_ISDIR(os.stat(path).st_mode))
    except OSError:
        return None


class Listings:
    """Lists each folder once, however often it is asked about."""

    def __init__(self) -> None:
        self._listed: dict[tuple[str, Store | None], dict[str, Child]] = {}

    def has(self, folder: str) -> bool:
        return _identity(folder) in self._listed

    def everything(self, folder: str) -> list[Child]:
        return list(self._by_name(folder).values())

    def children(self, folder: str) -> list[Child]:
        return _data_among(self.everything(folder))

    def child(self, folder: str, name: str) -> Child | None:
        """Without listing the folder, which may be large or forbidden."""
        if not self.has(folder):
            return look(below(folder, name), may_be_denied=True)
        listed = self._by_name(folder)
        return listed.get(name + "/") or listed.get(name)

    def _by_name(self, folder: str) -> dict[str, Child]:
        if not self.has(folder):  # in a store, a file and a folder may have the same name
            found = {child.name + "/" * child.is_folder: child for child in _all_children(folder)}
            self._listed[_identity(folder)] = found
        return self._listed[_identity(folder)]


def children(folder: str) -> list[Child]:
    """In natural order, less sidecars and hidden folders."""
    return _data_among(_all_children(folder))


def walk(
    folder: str,
    wholes: tuple[str, ...] = (),
    children_of: Callable[[str], list[Child]] = children,
    _parents: tuple[str, ...] = (),
) -> Iterator[str]:
    """The files below a folder, as they are asked for. A folder with one of `wholes` means just that file."""
    if (real := real_path(folder)) in _parents:  # a link back to an enclosing folder
        return
    found = children_of(folder)
    for child in [child for child in found if child.name in wholes and not child.is_folder][:1] or found:
        yield from (
            walk(child.path, wholes, children_of, (*_parents, real)) if child.is_folder else [child.path]
        )


def real_path(path: str) -> str:
    return path if isinstance(path, Url) else os.path.realpath(path)


def natural_key(path: str) -> tuple[list[list[int | str]], str]:
    """Sorts "2" before "10"."""
    parts = [re.split(r"([0-9]+)", part) for part in path.split("/")]
    return [[int(run) if place % 2 else run for place, run in enumerate(part)] for part in parts], path


def _identity(folder: str) -> tuple[str, Store | None]:
    return key_of(folder).rstrip("/"), folder.store if isinstance(folder, Url) else None


def _data_among(found: list[Child]) -> list[Child]:
    return sorted(filter(is_data, found), key=lambda child: natural_key(child.name))


def _listed(folder: Url, entry: Entry) -> Child:
    url = folder.at(entry.key, entry.size)
    url.version = entry.version
    return Child(name_of(entry.key), url, entry.size is None)


def _all_children(folder: str) -> list[Child]:
    if isinstance(url := folder, Url):
        entries = with_retries(url, lambda: url.store.entries(url.key), allowance=_LISTING_SECONDS)
        return [_listed(url, entry) for entry in entries if entry.key.strip("/") != url.key.strip("/")]
    try:
        return [Child(entry.name, entry.path, entry.is_dir()) for entry in os.scandir(folder)]
    except OSError as error:
        raise DataError(f"can't be listed: {error.strerror}. Check its permissions.", path=folder) from None
