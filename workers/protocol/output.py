"""Carries what a user's code prints and warns of from a worker to the trainer."""

import io
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from typing import Any

from workers.common.terminal import printable_lines

_MOST_CHARACTERS, _MOST_WARNINGS = 1 << 20, 100  # for each request

_SHOWN: dict[str, dict[Any, Any]] = {}  # by file, as a module's `__warningregistry__`


@dataclass
class Output:
    """Each warning is its text, class, file and line."""

    printed: str = ""
    errors: str = ""
    warned: list[tuple[str, type[Warning], str, int]] = field(default_factory=list)

    def show(self) -> None:
        """In the trainer, whose filters decide what becomes of the warnings."""
        for text, stream in ((self.printed, sys.stdout), (self.errors, sys.stderr)):
            if text:
                print(text, end="", file=stream, flush=True)
        for text, kind, path, line in self.warned:
            warnings.warn_explicit(
                printable_lines(text), kind, path, line, registry=_SHOWN.setdefault(path, {})
            )


class _Stream(io.TextIOWrapper):
    def __init__(self) -> None:
        self._bytes = io.BytesIO()
        super().__init__(self._bytes, "utf-8", "backslashreplace", write_through=True)

    def write(self, text: str) -> int:
        return super().write(text) if self._bytes.tell() < _MOST_CHARACTERS else len(text)

    def take(self) -> str:
        text = self._bytes.getvalue().decode(errors="backslashreplace")
        self._bytes.truncate(self._bytes.seek(0))
        return text + "\n[the rest is left out]\n" * (len(text) >= _MOST_CHARACTERS)


class Capture:
    """One for a process. It keeps its streams, since a logging handler holds on to the one that it found."""

    def __init__(self) -> None:
        self._printed, self._errors = _Stream(), _Stream()

    @contextmanager
    def capturing(self) -> Iterator[Output]:
        """The output is filled in at the end."""
        output = Output()
        with (
            redirect_stdout(self._printed),
            redirect_stderr(self._errors),
            warnings.catch_warnings(record=True) as caught,
        ):
            warnings.simplefilter("default", DeprecationWarning)
            yield output
        output.printed, output.errors = self._printed.take(), self._errors.take()
        for each in caught[:_MOST_WARNINGS]:
            # The trainer may not have the warning's own class.
            kind = next(base for base in each.category.__mro__ if base.__module__ == "builtins")
            output.warned.append((str(each.message), kind, each.filename, each.lineno))
