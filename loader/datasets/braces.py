"""Expands brace ranges, once it is known how many names that makes."""

import re
from collections.abc import Iterable

from braceexpand import braceexpand

from workers.common.errors import ConfigError
from workers.io.stores.urls import without_credentials

_MOST_NAMES, _MOST_CHARACTERS, _DEEPEST = 1_000_000, 1 << 28, 30
_BOUND = r"-?[0-9]+|[A-Za-z]"
_TOKEN = re.compile(rf"\{{({_BOUND})\.\.({_BOUND})(?:\.\.-?([0-9]+))?\}}|[{{,}}]")


def expand(pattern: str, names_before: int) -> Iterable[str]:
    """`names_before` is how many the dataset's earlier patterns made."""
    try:
        count = _count(pattern)
        if count > 1 and (names_before + count > _MOST_NAMES or count * len(pattern) > _MOST_CHARACTERS):
            raise OverflowError
        return braceexpand(pattern, escape=False)
    except OverflowError:
        raise ConfigError(
            f"files has {without_credentials(pattern)!r:.200}, whose braces make too many names. A dataset's "
            f"may make {_MOST_NAMES:,}. Check the range, or give a glob or a list of the files."
        ) from None
    except ValueError:  # unbalanced braces are part of a name
        return [pattern]


def _count(pattern: str) -> int:
    """Alternatives add up, and groups that follow each other multiply: `{a,b{1..3}}{x,y}` makes 8."""
    enclosing: list[tuple[int, int]] = []
    finished, current = 0, 1  # the names of this group's earlier alternatives, and of the one being read
    for token in _TOKEN.finditer(pattern):
        if token[1]:
            first, last = (ord(bound) if bound.isalpha() else int(bound) for bound in token.group(1, 2))
            current *= abs(last - first) // (int(token[3] or 1) or 1) + 1
        elif token[0] == "{":
            enclosing.append((finished, current))
            finished, current = 0, 1
        elif enclosing and token[0] == ",":
            finished, current = finished + current, 1
        elif enclosing:
            group, (finished, current) = finished + current, enclosing.pop()
            current *= group
        if current > _MOST_NAMES or len(enclosing) > _DEEPEST:
            raise OverflowError
    return current
