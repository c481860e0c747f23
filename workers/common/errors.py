"""The errors that users see. Each says where, what was found and what to do."""

import difflib
from collections.abc import Iterable

from workers.common.terminal import printable, printable_lines


class LoaderError(Exception):
    """The base of every error that Shardloader raises."""

    def __str__(self) -> str:
        return printable_lines(Exception.__str__(self))  # not super()'s, since a KeyError's adds quotes


class ConfigError(LoaderError, ValueError):
    """An argument, option or config file is wrong."""


class NoLengthError(ConfigError, TypeError):
    """A stream was asked for its length. It is a TypeError, as Python and the frameworks expect."""


class StateError(LoaderError):
    """A saved state doesn't fit the loader, or a loader or iterator can no longer be used."""


class WorkerError(LoaderError):
    """Ray or the workers could not be started, reached or kept alive."""


class DataError(LoaderError):
    """A file or record can't be read as asked.

    `path`, `record` (counted from 0 within that file), `line` (from 1), `offset` (in bytes, once
    decompressed), `field` and `rank` say where, and are None when they don't apply.
    """

    def __init__(
        self,
        problem: str,
        *,
        path: str | None = None,
        record: int | None = None,
        line: int | None = None,
        offset: int | None = None,
        field: str | None = None,
    ) -> None:
        super().__init__(problem)
        self.path = None if path is None else str(path)  # a Url's text, without its credentials
        self.record = record
        self.line = line
        self.offset = offset
        self.field = field
        self.rank: int | None = None

    def __str__(self) -> str:
        labels = {
            "{}": self.path,
            "record {}": self.record,
            "line {}": self.line,
            "byte {}": self.offset,
            "field {!r}": self.field,
            "rank {}": self.rank,
        }
        place = ", ".join(label.format(value) for label, value in labels.items() if value is not None)
        return f"{printable(place)}: {super().__str__()}" if place else super().__str__()


class UnreadableError(DataError):
    """The system refused or failed to read a file. Unlike an error in its bytes, that may pass."""


class MissingFileError(UnreadableError):
    """There is no such file."""


class DamagedShardError(DataError):
    """A row group or compressed shard can't be decoded, so each of its records is a bad one."""


class RangeError(LoaderError, IndexError):
    """A record number or place is out of range."""


class MissingFieldError(LoaderError, KeyError):
    """A batch has no such field. It is a KeyError, as mappings require."""


class NoSuchAttributeError(LoaderError, AttributeError):
    """An AttributeError too, as Python requires."""


class RowError(Exception):
    """An error in one row of a request. The reader, which knows the row's place, makes it a DataError."""

    def __init__(self, row: int, problem: str, field: str | None = None) -> None:
        super().__init__(problem)
        self.row = int(row)
        self.problem = problem
        self.field = field


class FileError(RowError):
    """The error of a whole file or shard that a row needs. Only a damaged shard's is ever skipped."""

    def __init__(self, row: int, cause: DataError) -> None:
        super().__init__(row, str(cause))
        self.cause = cause


def closest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[matches[0]] if matches else None


def suggest(word: object, choices: Iterable[str]) -> str:
    """Advice for a name that is not among `choices`."""
    names = list(choices)
    listed = ", ".join(map(repr, names[:30])) + (", ..." if len(names) > 30 else "")
    match = closest(str(word), names)
    return (f"Did you mean {match!r}? " if match else "") + f"Choose from: {listed or 'nothing'}."
