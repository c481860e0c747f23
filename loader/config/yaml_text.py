"""Reads YAML as text, and remembers where each key was.

YAML's own guesses would turn a field named `no` or a file named `1e3` into something else, so scalars
stay text until the setting that they belong to gives them a type.
"""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from workers.common.errors import ConfigError
from workers.common.limits import Limits
from workers.io.stores.urls import without_credentials

_MOST_VALUES = 200_000  # with aliases expanded
_DEEPEST = 40
_TOO_DEEP = f"is nested too deeply: over {_DEEPEST} levels, with its aliases expanded. Write it out plainly."
_TOO_MANY = (
    f"has over {_MOST_VALUES:,} values, with its aliases expanded. List many files with a glob or a brace "
    "range, or make the Dataset in Python."
)
_NULLS = ("", "~", "null", "Null", "NULL", "None")


class Unquoted(str):
    """Text that was written without quotes, and so may be meant as a number."""


@dataclass(frozen=True)
class Place:
    """Where a value is: its file, and the keys that lead to it. `place / key` is one level down."""

    path: Path
    lines: dict[tuple[str | int, ...], int]  # of every key in the file
    keys: tuple[str | int, ...] = ()

    def __truediv__(self, key: str | int) -> "Place":
        return Place(self.path, self.lines, (*self.keys, key))

    def error(self, problem: str) -> ConfigError:
        keys = self.keys
        while keys and keys not in self.lines:
            keys = keys[:-1]
        line = f", line {self.lines[keys]}" if keys else ""
        return ConfigError(f"{self.path}{line}: {without_credentials(problem)}")


def read_yaml(path: str | os.PathLike[str]) -> tuple[Place, Any]:
    """The file's top level, and what it holds."""
    top = Place(Path(path), {})
    root = _compose(top)
    return top, None if root is None else _Converter().convert(root, top)


def _compose(top: Place) -> yaml.Node | None:
    limits = Limits.from_environment()
    try:
        with open(top.path, "rb") as file:
            text = file.read(limits.config_size + 1)
        if len(text) > limits.config_size:
            advice = "A glob or a brace range lists many files."
            raise top.error(f"is too large for a config, {limits.exceeded('config_size')} {advice}")
        _check_extent(top, text)
        root: yaml.Node | None = yaml.compose(text, yaml.BaseLoader)
    except OSError as error:
        raise top.error(f"can't be read: {error.strerror}. Check the path.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        advice = "Indent with spaces, and put patterns that begin with * or { in quotes."
        if "\N{NO-BREAK SPACE}".encode() in text:
            advice = "The file has no-break spaces, as pasted text may; replace them with plain ones."
        problem = f"is not valid YAML: {error.problem}. {advice}"
        raise ConfigError(f"{top.path}, line {line}: {problem}") from None
    except yaml.YAMLError:
        raise top.error("is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except RecursionError:
        raise top.error(_TOO_DEEP) from None
    return root


def _check_extent(top: Place, text: bytes) -> None:
    """Stops at the first value past a limit, in libyaml if it is there. Composing is 20 times as slow."""
    values, in_mapping, is_key = 0, [False], False
    with suppress(yaml.YAMLError):  # composing reports it, and accepts a little more than libyaml does
        for event in yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader)):
            if isinstance(event, yaml.CollectionEndEvent):
                in_mapping.pop()
                is_key = in_mapping[-1]
            elif isinstance(event, yaml.NodeEvent):
                values += not is_key
                if values > _MOST_VALUES or len(in_mapping) - 1 > _DEEPEST:
                    raise top.error(_TOO_MANY if values > _MOST_VALUES else _TOO_DEEP)
                if isinstance(event, yaml.CollectionStartEvent):
                    is_key = isinstance(event, yaml.MappingStartEvent)
                    in_mapping.append(is_key)
                else:
                    is_key = in_mapping[-1] and not is_key


class _Converter:
    def __init__(self) -> None:
        self._values = 0

    def convert(self, node: yaml.Node, place: Place) -> Any:
        self._values += 1
        if self._values > _MOST_VALUES or len(place.keys) > _DEEPEST:
            raise place.error(_TOO_MANY if self._values > _MOST_VALUES else _TOO_DEEP)
        if isinstance(node, yaml.MappingNode):
            return self._convert_mapping(node, place)
        if isinstance(node, yaml.SequenceNode):
            return [self.convert(item, place / number) for number, item in enumerate(node.value)]
        if getattr(node, "style", None):
            return node.value
        return None if node.value in _NULLS else Unquoted(node.value)

    def _convert_mapping(self, node: yaml.MappingNode, place: Place) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, value in node.value:
            name = key.value if isinstance(key, yaml.ScalarNode) else "?"
            here = place / name
            here.lines[here.keys] = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise here.error("a key is a list or mapping. Put it in quotes.")
            if name in own:
                raise here.error(f"{name!r} is given twice. Keep one.")
            content = self.convert(value, here)
            parts = content if isinstance(content, list) else [content]
            if name == "<<" and not key.style and all(isinstance(part, dict) for part in parts):
                for part in parts:
                    merged = part | merged
            else:
                own[name] = content
        return merged | own
