"""Turns what a user names into a list of files, or of class folders."""

import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import unquote

from loader.datasets import braces, globs
from loader.datasets.logged_tables import check_outside_tables
from loader.datasets.recorded_files import recorded_files
from workers import formats
from workers.common.errors import ConfigError, DataError, closest
from workers.common.limits import Limits
from workers.common.threads import in_threads
from workers.formats.class_folders import IMAGE_FOLDER, FolderContainer, looks_like_image
from workers.formats.json_lines import JSON_LINES
from workers.formats.mds import INDEX_NAME, SHARD_NAME
from workers.io import folders
from workers.io.content import Content
from workers.io.files import open_file
from workers.io.folders import Child, Listings
from workers.io.stores.base import Url
from workers.io.stores.open import url_of, urls_in
from workers.io.stores.urls import split_url, without_credentials

Pattern: TypeAlias = str | os.PathLike[str]

_WHOLE_FOLDERS = ("shard.dat", "data.mdb")  # to SINGA and LMDB, the folder means this file
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing", "dev"}
_FILES_PROBED = 8
_LOOKS_AT_ONCE = 32


class _Named(NamedTuple):
    """A name or a glob, and what it matches."""

    pattern: str
    matches: list[Child]
    is_glob: bool


def expand(files: Pattern | Iterable[Pattern], filesystem: Any = None) -> tuple[str, ...]:
    """Absolute paths. A list keeps its order, and each pattern's matches are in natural order."""
    listings = Listings()
    names = _resolve(files, filesystem, listings)
    return tuple(path for named in names for path in _live_files(named, listings))


def find_files(
    files: Pattern | Iterable[Pattern], filesystem: Any, container: str | None
) -> tuple[tuple[str, ...], str | None, int]:
    """As `expand`; but for a folder of images, its class folders, and for MDS, its indexes.

    With the container, and how many steps of the paths lead to the folder that was named.
    """
    listings = Listings()
    names = _resolve(files, filesystem, listings)
    if container is None and all(match.is_folder for named in names for match in named.matches):
        probed = (path for named in names for path in _files_of(named, listings))
        container = IMAGE_FOLDER.name if _are_images(list(itertools.islice(probed, _FILES_PROBED))) else None
    if isinstance(kind := formats.CONTAINERS.get(container or ""), FolderContainer):
        roots = [match for named in names for match in _listed(named, named.matches)]
        classes = (_class_folders(root, kind.only_images, len(roots) > 1) for root in roots)
        return tuple(itertools.chain.from_iterable(classes)), container, 0
    paths = tuple(path for named in names for path in _mds_indexes(_live_files(named, listings)))
    return (
        paths,
        container,
        sum(1 for _ in itertools.takewhile(_are_alike, zip(*map(_fixed_steps, names), strict=False))),
    )


def _are_alike(steps: tuple[str, ...]) -> bool:
    return len(set(steps)) == 1


def _fixed_steps(named: _Named) -> list[str]:
    if not named.is_glob:
        (match,) = named.matches
        return (
            folders.key_of(match.path if match.is_folder else folders.parent(match.path))
            .rstrip("/")
            .split("/")
        )
    given = list(
        itertools.takewhile(
            lambda step: not globs.has_wildcard(step), folders.key_of(named.pattern).split("/")
        )
    )
    return (
        given
        if isinstance(named.pattern, Url)
        else globs.absolute("/".join([*given, ""])).rstrip("/").split("/")
    )


def _mds_indexes(files: list[str]) -> list[str]:
    """In place of their shards. An index that others were merged into stands for those too."""
    indexes = {folders.parent(path): path for path in files if folders.name_of(path) == INDEX_NAME}
    if not (indexes and any(map(SHARD_NAME.fullmatch, files))):
        return files
    return [path for folder, path in indexes.items() if not any(map(indexes.__contains__, _parents(folder)))]


def _parents(folder: str) -> Iterator[str]:
    while (above := folders.parent(folder)) != folder:
        yield (folder := above)


def _resolve(files: Pattern | Iterable[Pattern], filesystem: Any, listings: Listings) -> list[_Named]:
    is_list = isinstance(files, Iterable) and not isinstance(files, str | bytes)
    if isinstance(files, set | frozenset):
        raise ConfigError("files is a set, whose order differs between trainers. Give sorted(files).")
    patterns = list(files) if is_list else [files]  # type: ignore[arg-type]
    if not patterns:
        raise ConfigError("files is empty. Give a path, folder, glob or brace range, or a list of them.")
    in_filesystem = None if filesystem is None else urls_in(filesystem)
    parts: list[str] = []
    for pattern in patterns:
        if not isinstance(pattern, str | os.PathLike) or not os.fspath(pattern) or "\0" in str(pattern):
            shown = without_credentials(repr(pattern))
            raise ConfigError(f"files has {shown}. Give a path, folder, glob, brace range or URL.")
        text = os.fspath(pattern)
        if in_filesystem is None and text.lower().startswith("file://"):
            text = text[len("file://") :].removeprefix("localhost")
            # Iceberg and Hudi put file:// before a path as it is, percent signs and all.
            text = text if os.path.exists(text) and not os.path.exists(unquote(text)) else unquote(text)
        if in_filesystem or (split_url(text) and not os.path.exists(text)):
            url = (in_filesystem or url_of)(text)
            parts += map(url.at, braces.expand(url.key, len(parts)))
        else:
            text = os.path.expanduser(text)
            parts += [text] if os.path.exists(text) else braces.expand(text, len(parts))
    threads = _LOOKS_AT_ONCE if any(isinstance(part, Url) for part in parts) else 1
    return in_threads(lambda part: _matching(part, listings), parts, threads)


def _matching(part: str, listings: Listings) -> _Named:
    if found := folders.look(part):
        if not (found.is_folder or isinstance(part, Url) or os.path.isfile(part)):
            raise DataError("is not a regular file. Save the records to a file first.", path=part)
        return _Named(part, [found._replace(path=globs.absolute(found.path))], is_glob=False)
    if not globs.has_wildcard(part):
        raise _no_such_file(part)
    return _Named(part, globs.matches(part, listings), is_glob=True)


def _files_of(named: _Named, listings: Listings) -> Iterator[str]:
    for match in named.matches:
        if match.is_folder:
            yield from folders.walk(match.path, _WHOLE_FOLDERS, listings.children)
        else:
            yield match.path


def _live_files(named: _Named, listings: Listings) -> list[str]:
    """A file that is named outright is read, whatever its folder's records say."""
    has_folders = any(match.is_folder for match in named.matches)
    if not (has_folders or named.is_glob):
        return [match.path for match in named.matches]
    files = _listed(named, _files_of(named, listings))
    groups: dict[str, list[str]] = {}
    for path in files:
        groups.setdefault(folders.parent(path), []).append(path)
    check_outside_tables(groups, listings)
    return recorded_files(named.pattern, files, groups, listings, are_whole=has_folders)


def _listed(named: _Named, found: Iterable[Any]) -> list[Any]:
    """Each once, in natural order. Raises if there are none."""
    if distinct := list(dict.fromkeys(found)):
        return distinct if isinstance(distinct[0], Child) else sorted(distinct, key=folders.natural_key)
    if named.is_glob:
        raise DataError(
            f"no data file matches{_whence(named.pattern)}. Check the pattern.", path=named.pattern
        )
    raise DataError("the folder has no data files. Check the path.", path=named.pattern)


def _are_images(paths: list[str]) -> bool:
    """Half will do, since each may have a caption or the like beside it."""
    images = 0
    for path in paths:
        try:
            with open_file(path) as file:
                found = formats.recognised(Content(file, "", Limits()))
            if found and found.name not in (JSON_LINES.name, *formats.SIDE_FORMATS):
                return False
            images += looks_like_image(path)
        except DataError:  # indexing says so, unless the workers can read what this process can't
            continue
    return 2 * images >= len(paths) > 0


def _class_folders(root: Child, only_images: bool, is_one_of_several: bool) -> list[str]:
    if not root.is_folder:
        raise DataError(
            "is a file, and this format is of folders. Name the folder of the classes.", path=root.path
        )
    found = folders.children(root.path)
    classes = [child for child in found if child.is_folder]
    files = (child for child in found if not child.is_folder)
    loose = next((file for file in files if not only_images or looks_like_image(file.path)), None)
    if not classes or (loose and is_one_of_several):
        return [root.path]
    if only_images:
        if loose:
            remedy = "Move it, or name the folders, as in FOLDER/*/."
            raise DataError(f"is in no class folder, and other images are. {remedy}", path=loose.path)
        are_splits = all(child.name.lower() in _SPLITS for child in classes)
        if are_splits and any(child.is_folder for child in folders.children(classes[0].path)):
            problem = f"holds splits, not classes. Name one of them, such as {classes[0].name!r}."
            raise DataError(problem, path=root.path)
    return [child.path for child in classes]


def _no_such_file(path: str) -> DataError:
    try:
        names = [] if isinstance(path, Url) else os.listdir(os.path.dirname(path) or ".")
    except OSError:
        names = []
    similar = closest(folders.name_of(path), names, cutoff=0.8)
    advice = f"Did you mean {similar!r}?" if similar else "Check the path."
    return DataError(f"no such file or folder{_whence(path)}. {advice}", path=path)


def _whence(pattern: str) -> str:
    return "" if isinstance(pattern, Url) else f" (looking from {os.getcwd()})"
