"""The names of values within objects: `meta.size`, or `[meta][size]`, whose keys may have dots."""

import functools
import re
from collections.abc import Iterable
from typing import TypeAlias

Path: TypeAlias = tuple[str, ...]


def exact_name(path: Path) -> str:
    return "".join(f"[{key}]" for key in path)


@functools.lru_cache(4096)
def first_keys(name: str) -> tuple[tuple[str, str | None], ...]:
    """Each key that the name may start with, and the rest of the name if there is any."""
    ways: list[tuple[str, str | None]] = [(name, None)]
    ways += [(name[: dot.start()], name[dot.end() :]) for dot in re.finditer(r"\.", name)]
    if exact := re.fullmatch(r"\[(.*?)\](\[.*\])?", name, re.DOTALL):
        ways.append((exact[1], exact[2]))
    return tuple(ways)


def ambiguity(paths: Iterable[Path]) -> str:
    """The problem with a name that several values have."""
    names = list(dict.fromkeys(map(exact_name, paths)))
    if len(names) == 1:
        return "has the name of another column. Name the other columns in fields=, or rename one in the file."
    return f"is the name of several values. In fields=, name them {' and '.join(map(repr, names))}."
