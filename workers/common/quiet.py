"""Hides the warnings of one thread. `warnings.catch_warnings` would hide the trainer's too."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_quiet = ContextVar("is_quiet", default=False)


class _MatchesWhileQuiet(type):
    def __subclasscheck__(cls, category: type) -> bool:
        return _is_quiet.get()


class _HiddenWarning(Warning, metaclass=_MatchesWhileQuiet):
    """As a filter's category, it stands for every warning in a quiet thread, and for none elsewhere."""


@contextmanager
def quietly() -> Iterator[None]:
    if not warnings.filters or warnings.filters[0][2] is not _HiddenWarning:
        warnings.simplefilter("ignore", _HiddenWarning)
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)
