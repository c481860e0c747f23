"""Checks the fields, functions and versions that a `Dataset` is given."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from workers.codecs.images.image import Image
from workers.common.arguments import is_integer
from workers.common.errors import ConfigError
from workers.schema.field import Field


def checked_function(method: str, given: Callable[..., Any]) -> Callable[..., Any]:
    if not callable(given):
        raise ConfigError(
            f"{method} was given {given!r:.80}. Give a function, or a class whose instances are one."
        )
    return given


def version_text(given: object) -> str | None:
    if not (given is None or is_integer(given) or (isinstance(given, str) and given)):
        raise ConfigError(f"version is {given!r:.80}. Give some text or a whole number, such as 'gpt2-1'.")
    return None if given is None else str(given)


def declared_fields(fields: Mapping[str, Field] | None) -> dict[str, Field]:
    is_sound = isinstance(fields, Mapping) and all(
        isinstance(field, Field) and field.source in (None, name) for name, field in fields.items()
    )
    if fields is not None and not is_sound:
        raise ConfigError("fields must be a dict from the name of each result to a Field with no source.")
    return {name: replace(field, source=name) for name, field in (fields or {}).items()}


def named_fields(fields: object) -> tuple[dict[str, Field] | None, dict[str, Image]]:
    """What to read from the records, and which of that to decode as images."""
    if fields is None:
        return None, {}
    if isinstance(fields, str):
        fields = [fields]
    if isinstance(fields, Mapping):
        pairs = list(fields.items())
    elif isinstance(fields, Iterable):
        pairs = [(name, name) for name in fields]
    else:
        pairs = [(fields, fields)]
    if not pairs:
        raise ConfigError("fields is empty. Name the fields to read, or leave it out to read all.")
    named, images = {}, {}
    for name, given in pairs:
        if not isinstance(name, str) or not isinstance(given, str | Field | Image):
            raise ConfigError(
                f"fields has {given if isinstance(name, str) else name!r}. Give a list of names, or a dict "
                "from each output name to a source name, a Field or an Image."
            )
        if isinstance(given, Image):
            images[name], given = given, given.source or name
        field = Field(given) if isinstance(given, str) else given
        named[name] = replace(field, source=name) if field.source is None else field
    return named, images
