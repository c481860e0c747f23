"""`File`, which says that a field's values name files."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from workers.common.arguments import explains_misspelling, is_integer
from workers.common.errors import ConfigError
from workers.io.stores.open import url_of
from workers.io.stores.urls import split_url, without_credentials

Folder: TypeAlias = str | os.PathLike[str]


@dataclass(frozen=True, init=False)
class File:
    """The bytes of the file that a field names. Give it to `Dataset.decode`, alone or as a codec's source.

    column: the field with each file's path, URL or id.
    root: the folder or URL that relative paths start at. By default, the folder of the record's own file.
    suffix: added to each value, such as ".jpg".
    offset, length: the part of the file to read, in bytes. Each is a number or the name of a field.
    allow: other folders or URLs that values may lead to. A value that leads elsewhere is a bad record.
    """

    column: str
    root: str | None
    suffix: str
    offset: str | int | None
    length: str | int | None
    allow: tuple[str, ...]

    @explains_misspelling
    def __init__(
        self,
        column: str,
        root: Folder | None = None,
        *,
        suffix: str = "",
        offset: str | int | None = None,
        length: str | int | None = None,
        allow: Folder | Sequence[Folder] = (),
    ) -> None:
        if not isinstance(column, str):
            raise ConfigError(f"column is {column!r}. Give the name of the field that has the paths.")
        if not isinstance(suffix, str):
            raise ConfigError(f"suffix is {suffix!r}. Give text, such as '.jpg'.")
        allowed = allow if isinstance(allow, list | tuple) else [allow]
        vars(self).update(
            column=column,
            root=None if root is None else _folder("root", root),
            suffix=suffix,
            offset=_bound("offset", offset),
            length=_bound("length", length),
            allow=tuple(_folder("allow", each) for each in allowed),
        )

    @property
    def inputs(self) -> list[str]:
        """The fields that it reads."""
        return [each for each in (self.column, self.offset, self.length) if isinstance(each, str)]


def _folder(name: str, given: object) -> str:
    """Absolute, since workers may have another working folder."""
    if not isinstance(given, str | os.PathLike) or "\0" in (text := os.fsdecode(given)):
        raise ConfigError(
            f"{name} has {without_credentials(repr(given))}. Give a folder or a URL. '/' stands for all "
            "local files, and 'https://' for all hosts."
        )
    text = text.removeprefix("file://")
    return url_of(text) if split_url(text) else os.path.abspath(os.path.expanduser(text))


def _bound(name: str, given: str | int | None) -> str | int | None:
    if given is None or isinstance(given, str):
        return given
    if not is_integer(given) or given < 0:
        raise ConfigError(f"{name} is {given!r}. Give a number of bytes, or the name of a field that has it.")
    return int(given)
