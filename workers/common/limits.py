"""How large an input may be, so that a damaged or hostile one is refused before it exhausts memory."""

import os
from dataclasses import dataclass, fields

from workers.common.arguments import byte_size


@dataclass(frozen=True)
class Limits:
    """A dataset takes them from the environment when it is made, and hands them to its workers."""

    record_size: int = 1 << 30
    decompressed_size: int = 16 << 30
    nesting: int = 30
    pixels: int = 1 << 28
    config_size: int = 16 << 20
    seconds: int = 3600

    @classmethod
    def from_environment(cls) -> "Limits":
        given = {field.name: os.environ.get(_variable(field.name), "").strip() for field in fields(cls)}
        return cls(**{name: byte_size(_variable(name), text) for name, text in given.items() if text})

    def exceeded(self, name: str) -> str:
        """The end of a message about something too large."""
        limit = getattr(self, name)
        return f"over the limit of {limit:,}. If that is as it should be, raise {_variable(name)}."


def _variable(name: str) -> str:
    return f"SHARDLOADER_MAX_{name.upper()}"
