"""Matches a glob, in the same way on a disk and in a store. Wildcards pass over what a folder leaves out."""

import fnmatch
import os
import re
from collections.abc import Iterator
from pathlib import Path

from workers.io import folders
from workers.io.folders import Child, Listings
from workers.io.stores.base import Url

_WILDCARD = re.compile(r"[*?[]")


def has_wildcard(path: str) -> bool:
    return bool(_WILDCARD.search(folders.key_of(path)))


def absolute(path: str) -> str:
    # Not abspath, which would cancel ".." against a symbolic link.
    return path if isinstance(path, Url) else str(Path(path).absolute())


def matches(pattern: str, listings: Listings) -> list[Child]:
    """In natural order. A last `**` matches the folder, which stands for all that is below it."""
    key = folders.key_of(pattern)
    steps = key.split("/")
    fixed = next(place for place, step in enumerate(steps) if has_wildcard(step))
    if isinstance(pattern, Url):
        start: str = pattern.at("/".join(steps[:fixed]))
    elif not os.path.isdir(start := absolute("/".join([*steps[:fixed], ""]))):
        return []
    rest = [step for step in steps[fixed:] if step not in ("", ".")]
    while rest[-1:] == ["**"]:
        rest.pop()
    found = [Child(folders.name_of(start), start, True)]
    for step in rest:
        within = (child.path for child in found if child.is_folder)
        found = list(dict.fromkeys(match for folder in within for match in _step(folder, step, listings)))
    found = [child for child in found if child.is_folder or not key.endswith("/")]
    return sorted(found, key=lambda child: folders.natural_key(child.path))


def _step(folder: str, step: str, listings: Listings) -> Iterator[Child]:
    if step == "**":
        yield from _folders_from(Child(folders.name_of(folder), folder, True), listings, ())
    elif has_wildcard(step):
        # A step such as ".run-*" asks for folders that are otherwise left out.
        takes_side_folders = not folders.is_data(Child(step, step, True))
        takes_sidecars = step.startswith("*.") and not folders.is_data(Child(step, step, False))  # as "*.md"
        for child in _listing(folder, listings):
            is_asked_for = takes_side_folders if child.is_folder else takes_sidecars and child.name[0] != "."
            is_wanted = folders.is_data(child) or is_asked_for
            if is_wanted and fnmatch.fnmatchcase(child.name, step):
                yield child
    elif isinstance(folder, Url):
        yield from (child for child in listings.everything(folder) if child.name == step)
    elif os.path.lexists(path := os.path.join(folder, step)):
        yield Child(step, path, os.path.isdir(path))


def _folders_from(folder: Child, listings: Listings, parents: tuple[str, ...]) -> Iterator[Child]:
    if (real := folders.real_path(folder.path)) not in parents:  # or it is a link back to an enclosing folder
        yield folder
        for child in _listing(folder.path, listings):
            if child.is_folder and folders.is_data(child):
                yield from _folders_from(child, listings, (*parents, real))


def _listing(folder: str, listings: Listings) -> list[Child]:
    """A folder that can't be listed raises, but for the one that only root may list on any disk."""
    is_closed = folders.name_of(folder) == "lost+found" and not os.access(folder, os.R_OK)
    return [] if is_closed else listings.everything(folder)
