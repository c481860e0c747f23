"""Turns the message that a user names into descriptors that can be sent to workers."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from google.protobuf.message import DecodeError

from workers.common.errors import ConfigError, suggest
from workers.decoders.descriptors import pool_of
from workers.schema.schema import MessageType

_HOW = "Make one with `protoc --include_imports --descriptor_set_out=messages.binpb your.proto`."


def message_type(message: Any, descriptors: Any) -> MessageType:
    if descriptors is None and hasattr(getattr(message, "DESCRIPTOR", None), "fields_by_name"):
        name, files = message.DESCRIPTOR.full_name, _with_imports(message.DESCRIPTOR.file, {})
    elif descriptors is not None and isinstance(message, str | None):
        name, files = (message or "").removeprefix("."), _read_set(descriptors)
    else:
        raise ConfigError(
            f"message is {message!r}. Give a generated class alone, or a message's full name together with "
            "descriptors=, a descriptor set."
        )
    homes = {known: file.name for file in files.values() for known in _names(file.package, file.message_type)}
    if name not in homes:
        raise ConfigError(
            f"message is {message!r}, which the descriptors don't define. {suggest(name, homes)}"
        )
    needed = FileDescriptorSet(file=_in_order(homes[name], files, {}).values())
    for file in needed.file:
        file.ClearField("source_code_info")  # comments, which no worker needs
    serialised = needed.SerializeToString(deterministic=True)
    try:
        pool_of(serialised).FindMessageTypeByName(name)
    except (TypeError, KeyError) as error:
        raise ConfigError(f"descriptors can't be loaded: {error}. {_HOW}") from None
    return MessageType(name, serialised)


def _with_imports(file: Any, found: dict[str, FileDescriptorProto]) -> dict[str, FileDescriptorProto]:
    if file.name not in found:
        found[file.name] = FileDescriptorProto.FromString(file.serialized_pb)
        for imported in file.dependencies:
            _with_imports(imported, found)
    return found


def _read_set(descriptors: Any) -> dict[str, FileDescriptorProto]:
    described = "descriptors"
    if isinstance(descriptors, str | os.PathLike):
        described = f"descriptors is {os.fspath(descriptors)!r}, which"
        try:
            descriptors = Path(descriptors).expanduser().read_bytes()
        except OSError as error:
            raise ConfigError(f"{described} can't be read: {error.strerror}. Check the path.") from None
    try:
        files = FileDescriptorSet.FromString(descriptors) if isinstance(descriptors, bytes) else descriptors
    except DecodeError:
        files = None
    if not isinstance(files, FileDescriptorSet) or not files.file:
        raise ConfigError(f"{described} is not a descriptor set. {_HOW}")
    return {file.name: file for file in files.file}


def _names(scope: str, messages: Any) -> Iterator[str]:
    for message in messages:
        name = f"{scope}.{message.name}" if scope else message.name
        if not message.options.map_entry:
            yield name
        yield from _names(name, message.nested_type)


def _in_order(
    name: str, files: dict[str, FileDescriptorProto], ordered: dict[str, FileDescriptorProto]
) -> dict[str, FileDescriptorProto]:
    """A file after those that it imports. Takes them out of `files`, so that a cycle ends."""
    if name not in ordered:
        if name not in files:
            raise ConfigError(f"descriptors lacks {name!r}, which is imported. {_HOW}")
        file = files.pop(name)
        for imported in file.dependency:
            _in_order(imported, files, ordered)
        ordered[name] = file
    return ordered
