"""Our errors as JSON, so that a trainer raises what its session raised."""

from typing import Any

from workers.common import errors
from workers.common.errors import DataError, LoaderError

_CLASSES = {
    name: each
    for name, each in vars(errors).items()
    if isinstance(each, type) and issubclass(each, LoaderError)
}
_PLACE = ("path", "record", "line", "offset", "field")


def error_as_json(error: LoaderError) -> dict[str, Any]:
    kind = next(each.__name__ for each in type(error).__mro__ if each in _CLASSES.values())
    place = {key: getattr(error, key) for key in _PLACE} if isinstance(error, DataError) else {}
    return {"type": kind, "message": str(error.args[0]), **place}


def error_from_json(sent: dict[str, Any]) -> LoaderError:
    kind = _CLASSES.get(sent["type"], LoaderError)
    place = {key: sent[key] for key in _PLACE} if issubclass(kind, DataError) else {}
    return kind(sent["message"], **place)
