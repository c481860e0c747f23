"""Turns what a user names into a list of files."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeAlias

from braceexpand import braceexpand

from workers.errors import ConfigError, DataError, closest

Pattern: TypeAlias = str | os.PathLike[str]

# What writers and file systems leave among data files. Such a file is read only if named outright.
_SIDECAR = re.compile(r"\..*|_SUCCESS|.*\.(idx|index|lst|crc)", re.IGNORECASE | re.DOTALL)


def expand(files: Pattern | Iterable[Pattern]) -> tuple[str, ...]:
    """Absolute paths. A list keeps its order, and each pattern's matches are in natural order."""
    is_list = isinstance(files, Iterable) and not isinstance(files, str | bytes)
    if isinstance(files, set | frozenset):
        raise ConfigError("files is a set, whose order differs between trainers. Give sorted(files).")
    patterns = list(files) if is_list else [files]  # type: ignore[arg-type]
    if not patterns:
        raise ConfigError("files is empty. Give a path, folder, glob or brace range, or a list of them.")
    paths: list[str] = []
    for pattern in patterns:
        if not isinstance(pattern, str | os.PathLike) or not os.fspath(pattern) or "\0" in str(pattern):
            raise ConfigError(f"files has {pattern!r}. Give a path, folder, glob or brace range.")
        paths += _expand_pattern(os.path.expanduser(pattern))
    # Not abspath, which would cancel ".." against a symbolic link.
    return tuple(str(Path(path).absolute()) for path in paths)


def _expand_pattern(pattern: str) -> Iterator[str]:
    if re.match(r"[a-z][a-z0-9+]+://", pattern):
        scheme = pattern.partition(":")[0]  # the rest may hold credentials
        raise ConfigError(f"files has a {scheme}:// URL, and only paths are read. Mount or copy the files.")
    for part in [pattern] if os.path.exists(pattern) else _brace_parts(pattern):
        if os.path.isfile(part):
            yield part
        elif os.path.isdir(part):
            yield from _data_files([part], part, "the folder has no data files. Check the path.")
        elif os.path.exists(part):
            raise DataError("is not a regular file. Save the records to a file first.", path=part)
        elif re.search(r"[*?[]", part):
            problem = f"no data file matches (looking from {os.getcwd()}). Check the pattern."
            yield from _data_files(glob.glob(part, recursive=True), part, problem)
        else:
            raise _no_such_file(part)


def _brace_parts(pattern: str) -> Iterable[str]:
    try:
        return braceexpand(pattern, escape=False)
    except ValueError:  # unbalanced braces are part of a name
        return [pattern]


def _data_files(matches: list[str], pattern: str, problem: str) -> list[str]:
    found = {path for match in matches for path in (_walk(match) if os.path.isdir(match) else [match])}
    data = [path for path in found if not _SIDECAR.fullmatch(os.path.basename(path))]
    if not data:
        raise DataError(problem, path=pattern)
    return sorted(data, key=_natural_key)


def _walk(folder: str, parents: tuple[str, ...] = ()) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in parents:  # a link back to an enclosing folder
        return
    if os.path.isfile(shard := os.path.join(folder, "shard.dat")):  # to SINGA, the folder means this file
        yield shard
        return
    try:
        entries = list(os.scandir(folder))
    except OSError as error:
        raise DataError(f"can't be listed: {error.strerror}. Check its permissions.", path=folder) from None
    for entry in entries:
        if not entry.is_dir():
            yield entry.path
        elif not entry.name.startswith("."):
            yield from _walk(entry.path, (*parents, real))


def _natural_key(path: str) -> tuple[list[list[int | str]], str]:
    """Sorts "2" before "10"."""
    parts = [re.split(r"([0-9]+)", part) for part in path.split(os.sep)]
    return [[int(run) if place % 2 else run for place, run in enumerate(part)] for part in parts], path


def _no_such_file(path: str) -> DataError:
    folder, name = os.path.split(path)
    try:
        similar = closest(name, os.listdir(folder or "."), cutoff=0.8)
    except OSError:
        similar = None
    advice = f"Did you mean {similar!r}?" if similar else "Check the path."
    return DataError(f"no such file or folder (looking from {os.getcwd()}). {advice}", path=path)
