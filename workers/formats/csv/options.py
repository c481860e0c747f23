"""What a user may say about a CSV file."""

import codecs
import json
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from workers.common.arguments import is_integer
from workers.common.errors import ConfigError

Header: TypeAlias = Literal["auto"] | bool | int | Sequence[str] | None

_ASCII = '\t\n\r" ,;|09az'


class CsvOptions(NamedTuple):
    separator: str | None = None
    header: Literal["auto"] | bool | int | list[str] = "auto"
    encoding: str = "utf-8"

    @classmethod
    def of(cls, text: str) -> "CsvOptions":
        return cls(*json.loads(text or "[]"))


def options_text(separator: str | None, header: Header, encoding: str | None) -> str:
    """Checked, as `Opening` holds them. It is empty if none was given."""
    if (separator, header, encoding) == (None, "auto", None):
        return ""
    return json.dumps([_separator(separator), _header(header), _encoding(encoding)])


def _separator(given: str | None) -> str | None:
    given = "\t" if given == "\\t" else given  # as a shell or YAML leaves it
    is_one = isinstance(given, str) and len(given) == 1 and given.isascii() and given not in '"\r\n\0'
    if given is not None and not is_one:
        raise ConfigError(f"separator is {given!r}. Give one ASCII character, such as ';' or '\\t'.")
    return given


def _header(given: Header) -> object:
    if given is None or isinstance(given, bool):
        return bool(given)
    if is_integer(given) and given >= 0:
        return int(given)
    if isinstance(given, list | tuple) and given and all(isinstance(name, str) for name in given):
        return list(given)
    if given != "auto":
        raise ConfigError(
            f"header is {given!r:.80}. Give True or False, the number of lines above the header, or a list "
            "of names for a file that has none."
        )
    return given


def _encoding(given: str | None) -> str:
    try:
        name = codecs.lookup("utf-8" if given is None else given).name
        if name in ("utf-8-sig", "utf-16"):  # whose byte-order marks are always followed
            return "utf-8"
        if _ASCII.encode(name) == _ASCII.encode() and not name.startswith(("iso2022", "utf-7", "hz")):
            return name
    except (LookupError, TypeError, ValueError):
        raise ConfigError(f"encoding is {given!r}. Give one that Python knows, such as 'cp1252'.") from None
    raise ConfigError(f"encoding is {given!r}, in which rows can't be found. Save the file as UTF-8.")
