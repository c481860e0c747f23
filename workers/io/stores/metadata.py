"""Keeps clients away from the cloud's metadata address, unless the user has asked for the machine's role."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_INSTANCE_VARIABLE = "SHARDLOADER_INSTANCE_CREDENTIALS"
INSTANCE_ADVICE = f"To use a cloud machine's own role, set {_INSTANCE_VARIABLE}=1."

_NO_METADATA = "AWS_EC2_METADATA_DISABLED"

# Held while a cached client is looked up, so that only one thread makes it.
CLIENTS_LOCK = threading.Lock()


def uses_instance() -> bool:
    return os.environ.get(_INSTANCE_VARIABLE, "").strip().lower() in ("1", "true")


@contextmanager
def making_client(may_ask_metadata: bool) -> Iterator[None]:
    """The AWS libraries have no other switch for the metadata service, and read it while a client is made."""
    with ExitStack() as undo:
        if not may_ask_metadata and _NO_METADATA not in os.environ:
            os.environ[_NO_METADATA] = "true"
            undo.callback(os.environ.pop, _NO_METADATA)
        yield
