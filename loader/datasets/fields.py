"""Checks the fields that a dataset is given, and puts the ops that they need above it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from workers import ops
from workers.codecs import CODECS, codec_for
from workers.codecs.base import Declaration
from workers.codecs.file import File
from workers.common.errors import ConfigError
from workers.common.limits import Limits
from workers.ops.base import Op
from workers.ops.stack import members_of
from workers.schema.field import Field


@dataclass(frozen=True)
class Wanted:
    """What to read from the records, which of that a codec decodes, and which is stacked."""

    stored: dict[str, Field] | None
    declared: dict[str, Declaration]
    stacked: dict[str, Field]

    def above(self, leaf: Op) -> Op:
        op = _decoded(leaf, self.declared)
        return ops.Stack(children=(op,), stacked=self.stacked) if self.stacked else op


def wanted_fields(fields: object) -> Wanted:
    if fields is None:
        return Wanted(None, {}, {})
    stored: dict[str, Field] = {}
    declared: dict[str, Any] = {}
    stacked: dict[str, Field] = {}
    for name, given in _pairs(fields):
        if isinstance(given, File) or isinstance(getattr(given, "source", None), File):
            raise ConfigError(
                f"fields has a File for {name!r}, which needs a record's other fields. Give it to decode, as "
                "in Dataset(files).decode(image=Image(File('path')))."
            )
        if not isinstance(name, str) or not isinstance(given, (str, Field, *CODECS)):
            raise ConfigError(
                f"fields has {given if isinstance(name, str) else name!r}. Give a list of names, or a dict "
                "from each output name to a source name, a Field or a codec such as Image."
            )
        if not isinstance(given, str | Field):
            declared[name] = given
            given = declared[name].source or name
        field = Field(given) if isinstance(given, str) else given
        if not isinstance(field.source, tuple):
            stored[name] = replace(field, source=name) if field.source is None else field
        elif name in declared:
            raise ConfigError(
                f"{name!r} is both stacked and decoded. Stack it in fields, and then use decode."
            )
        else:
            stacked[name] = field
            stored |= members_of(name, field)
    _check(declared)
    return Wanted(stored, declared, stacked)


def with_decoded(op: Op, fields: Mapping[str, Any]) -> Op:
    """For `Dataset.decode`."""
    if not fields:
        raise ConfigError("decode has no fields. Name them, as in data.decode(image=Image(File('path'))).")
    sources: dict[str, str | File] = {}
    declared: dict[str, Any] = {}
    for name, given in fields.items():
        if not isinstance(given, (File, *CODECS)):
            raise ConfigError(
                f"decode has {given!r:.80} for {name!r}. Give a File, or a codec such as Image."
            )
        if not isinstance(source := given, File):
            declared[name] = given
            source = declared[name].source or name
        if isinstance(source, Field):
            raise ConfigError(
                f"decode has a Field as the source of {name!r}. Give that in fields= where the dataset is "
                "made, and only its name here."
            )
        if source != name:
            sources[name] = source
    _check(declared)
    if sources:
        unread = tuple(name for name, each in declared.items() if codec_for(each).reads_ranges)
        op = ops.Fetch(children=(op,), sources=sources, limits=Limits.from_environment(), unread=unread)
    return _decoded(op, declared)


def _pairs(fields: object) -> list[tuple[Any, Any]]:
    if isinstance(fields, Mapping):
        pairs = list(fields.items())
    elif isinstance(fields, Iterable) and not isinstance(fields, str):
        pairs = [(name, name) for name in fields]
    else:
        pairs = [(fields, fields)]
    if not pairs:
        raise ConfigError("fields is empty. Name the fields to read, or leave it out to read all.")
    return pairs


def _check(declared: dict[str, Declaration]) -> None:
    for name in declared:
        codec_for(declared[name]).check(name, declared)


def _decoded(op: Op, declared: dict[str, Declaration]) -> Op:
    return ops.Decode(children=(op,), declared=declared, limits=Limits.from_environment()) if declared else op
