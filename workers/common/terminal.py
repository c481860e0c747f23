"""Escapes control characters, through which a file's name or its data could drive the terminal.

Errors escape their own text, warnings go through `warn`, and our logger has a filter.
"""

import logging
import unicodedata
import warnings

_JOINERS = "\N{ZERO WIDTH JOINER}\N{ZERO WIDTH NON-JOINER}"  # which Persian and emoji are written with


def printable(text: str) -> str:
    """As one line."""
    return text if text.isprintable() else "".join(map(_escaped, text))


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def warn(message: str, stacklevel: int) -> None:
    warnings.warn(printable(message), stacklevel=stacklevel + 1)


def _escaped(char: str) -> str:
    is_text = char.isprintable() or char in _JOINERS or unicodedata.category(char) == "Zs"
    return char if is_text else repr(char)[1:-1]


def _escape_record(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    if (escaped := printable_lines(message)) != message:
        record.msg, record.args = escaped, ()
    return True


logging.getLogger("shardloader").addFilter(_escape_record)
