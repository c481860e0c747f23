"""Types a section's text by the signature of the constructor that it is for."""

import inspect
from collections.abc import Callable, Container, Mapping
from typing import Annotated, Any, TypeVar

import pydantic

from loader.config.yaml_text import Place
from workers.common.errors import ConfigError, suggest

Built = TypeVar("Built")


# How to read the text of the keys whose annotations admit more than YAML can say, or that nest.
_TEXT_TYPES: dict[str, Any] = {
    "dataset": dict[str, Any],
    "files": list[str] | str,
    "fields": dict[str, Any] | list[str] | str | None,
    "message": str | None,
    "descriptors": str | None,
    "dtype": str | None,
    "shape": list[int | None] | int | None,
    "pad": Any,
    "pad_side": str,
    "pad_to": dict[int, list[int] | int] | list[int] | int | None,
    "pad_multiple": dict[int, int] | int | None,
    "max_length": dict[int, int] | int | None,
    "truncate": Annotated[bool | str, pydantic.Field(union_mode="left_to_right")],
    "batching": Any,
    "datasets": list[Any] | dict[str, Any],
    "weights": list[float] | dict[str, float] | dict[int | float, dict[str, float]] | None,
    "until": str,
    "method": str,
    "boundaries": list[int | float] | int | float | None,
    "budget": int | float,
    "collate": Any,
    "on_bad_file": str,
    "companions": list[str] | str | None,
    "root": str | None,
    "allow": list[str] | str,
    "ops": Any,
    "source": Any,
    "default": Any,
    "header": Any,
    "offset": Any,
    "duration": Any,
    "start": Annotated[int | str, pydantic.Field(union_mode="left_to_right")],
    "to": str | None,
    "lanes": Annotated[int | str | None, pydantic.Field(union_mode="left_to_right")],
    "mode": str | None,
    "layout": str,
    "interpolation": str,
    "last_batch": str,
    "output": str,
    "on_error": str,
    "transport": str,
    "executor": str,
}


def one_of(place: Place, content: Any, kind: str, classes: Mapping[str, Any]) -> Any:
    """A name; or that, with the first argument or a dict of them."""
    has_arguments = isinstance(content, dict) and len(content) == 1
    name, given = next(iter(content.items())) if has_arguments else (content, None)
    if not isinstance(name, str) or name not in classes:
        raise place.error(f"there is no {kind} {name!r}. {suggest(name, classes)}")
    if not isinstance(given, dict):
        given = {} if given is None else {next(iter(inspect.signature(classes[name]).parameters)): given}
    options = arguments(place / name, given, classes[name])
    return construct(place, classes[name], options)


def arguments(
    place: Place, content: Any, constructor: Callable[..., Any], given: Container[str] = ()
) -> dict[str, Any]:
    """A section's values, typed as the constructor's arguments. `given` are supplied elsewhere."""
    parameters = inspect.signature(constructor).parameters
    section = f"{place.keys[-1]!r}" if place.keys else "The config"
    if not isinstance(content, dict):
        raise place.error(f"{section} must have `key: value` lines. Keys: {', '.join(parameters)}.")
    options = {}
    for key, text in content.items():
        if key not in parameters:
            raise (place / key).error(f"there is no key {key!r} here. {suggest(key, parameters)}")
        adapter = pydantic.TypeAdapter(_TEXT_TYPES.get(key, parameters[key].annotation))
        try:
            options[key] = adapter.validate_python(text)
        except pydantic.ValidationError as error:
            found = "empty" if text is None else repr(text)[:200]
            raise (place / key).error(f"{key} is {found}. {error.errors()[0]['msg']}.") from None
    for key, parameter in parameters.items():
        if parameter.default is parameter.empty and key not in options and key not in given:
            raise place.error(f"{section} has no {key!r}. Add it.")
    return options


def construct(
    place: Place,
    constructor: Callable[..., Built],
    options: Mapping[str, Any],
    overridden: Container[str] = (),
) -> Built:
    """An error is given its line in the document, unless it is about one of the `overridden` options."""
    try:
        return constructor(**options)
    except ConfigError as error:
        key = str(error).partition(" ")[0]  # a message about one option begins with its name
        if key in overridden:
            raise
        raise (place / key).error(str(error)) from None
