"""Reads YAML as text, and remembers where each key was.

YAML's own guesses would turn a field named `no` or a file named `1e3` into something else, so scalars
stay text until the setting that they belong to gives them a type.
"""

from pathlib import Path
from typing import Any, TypeAlias

import yaml

from workers.common.errors import ConfigError
from workers.common.limits import Limits
from workers.io.stores.urls import without_credentials

Place: TypeAlias = tuple[str | int, ...]

_MOST_VALUES = 200_000  # with aliases expanded
_DEEPEST = 40
_NULLS = ("", "~", "null", "Null", "NULL", "None")


class Unquoted(str):
    """Text that was written without quotes, and so may be meant as a number."""


class Document:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lines: dict[Place, int] = {}
        self._values = 0
        root = self._compose()
        self.content = None if root is None else self._convert(root, ())

    def error(self, place: Place, problem: str) -> ConfigError:
        while place and place not in self._lines:
            place = place[:-1]
        line = f", line {self._lines[place]}" if place else ""
        return ConfigError(f"{self.path}{line}: {without_credentials(problem)}")

    def _compose(self) -> yaml.Node | None:
        limits = Limits.from_environment()
        try:
            with open(self.path, "rb") as file:
                text = file.read(limits.config_size + 1)
            if len(text) > limits.config_size:
                advice = "A glob or a brace range lists many files."
                raise self.error((), f"is too large for a config, {limits.exceeded('config_size')} {advice}")
            root: yaml.Node | None = yaml.compose(text, yaml.BaseLoader)
        except OSError as error:
            raise self.error((), f"can't be read: {error.strerror}. Check the path.") from None
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            advice = "Indent with spaces, and put patterns that begin with * or { in quotes."
            if "\N{NO-BREAK SPACE}".encode() in text:
                advice = "The file has no-break spaces, as pasted text may; replace them with plain ones."
            problem = f"is not valid YAML: {error.problem}. {advice}"
            raise ConfigError(f"{self.path}, line {line}: {problem}") from None
        except yaml.YAMLError:
            raise self.error((), "is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
        except RecursionError:
            raise self._too_intricate(()) from None
        return root

    def _convert(self, node: yaml.Node, place: Place) -> Any:
        self._values += 1
        if self._values > _MOST_VALUES or len(place) > _DEEPEST:
            raise self._too_intricate(place)
        if isinstance(node, yaml.MappingNode):
            return self._convert_mapping(node, place)
        if isinstance(node, yaml.SequenceNode):
            return [self._convert(item, (*place, number)) for number, item in enumerate(node.value)]
        if getattr(node, "style", None):
            return node.value
        return None if node.value in _NULLS else Unquoted(node.value)

    def _convert_mapping(self, node: yaml.MappingNode, place: Place) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, value in node.value:
            name = key.value if isinstance(key, yaml.ScalarNode) else "?"
            here = (*place, name)
            self._lines[here] = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise self.error(here, "a key is a list or mapping. Put it in quotes.")
            if name in own:
                raise self.error(here, f"{name!r} is given twice. Keep one.")
            content = self._convert(value, here)
            parts = content if isinstance(content, list) else [content]
            if name == "<<" and not key.style and all(isinstance(part, dict) for part in parts):
                for part in parts:
                    merged = part | merged
            else:
                own[name] = content
        return merged | own

    def _too_intricate(self, place: Place) -> ConfigError:
        return self.error(place, "is nested too deeply, or its aliases expand too far. Write it out plainly.")
