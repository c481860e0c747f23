"""The messages of protos/, in a pool of their own.

Generated modules would tie users to one protobuf version, and the default pool is shared with
TensorFlow and ONNX. scripts/protos rebuilds the descriptor set.
"""

import functools
from importlib import resources
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, unknown_fields
from google.protobuf.message import DecodeError, Message


def pool_of(descriptor_set: bytes) -> Any:
    pool = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString(descriptor_set).file:
        pool.Add(file)
    return pool


@functools.cache
def _pool() -> Any:
    return pool_of(resources.files(__package__).joinpath("messages.binpb").read_bytes())


@functools.cache
def message_class(name: str) -> Any:
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(f"shardloader.{name}"))


def parse_strictly(name: str, payload: bytes) -> Any:
    """The message, or None if the payload is malformed or has, at any depth, fields of some other message."""
    message = parse(name, payload)
    return None if message is None or discard_unknown(message) else message


def parse(name: str, payload: bytes) -> Any:
    """The message, or None if the payload is malformed or has top-level fields of some other message."""
    try:
        message: Message = message_class(name).FromString(payload)
    except DecodeError:
        return None
    return None if len(unknown_fields.UnknownFieldSet(message)) else message


def discard_unknown(message: Message) -> bool:
    """Drops the fields of other messages at any depth, and says whether there were any."""
    size = message.ByteSize()
    message.DiscardUnknownFields()
    return message.ByteSize() != size
