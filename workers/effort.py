"""Where a worker's time goes."""

import resource
from dataclasses import dataclass, fields

# In which a worker is occupied with a request, as `Effort` names them.
PHASES = ("read", "decode", "pictures", "transform", "transport")


@dataclass(slots=True)
class Effort:
    """Of one request, or many. docs/tuning.md says what each means."""

    read_seconds: float = 0.0
    decode_seconds: float = 0.0
    pictures_seconds: float = 0.0
    transform_seconds: float = 0.0
    transport_seconds: float = 0.0
    queued_seconds: float = 0.0
    cache_hits: int = 0
    cache_misses: int = 0
    shard_hits: int = 0
    shard_misses: int = 0

    def add(self, other: "Effort") -> None:
        for name in _NAMES:
            setattr(self, name, getattr(self, name) + getattr(other, name))

    def charge(self, phase: str, seconds: float) -> None:
        setattr(self, f"{phase}_seconds", self.seconds(phase) + seconds)

    def seconds(self, phase: str) -> float:
        seconds: float = getattr(self, f"{phase}_seconds")
        return seconds

    @property
    def busy_seconds(self) -> float:
        return sum(map(self.seconds, PHASES))


_NAMES = [each.name for each in fields(Effort)]


def storage_reads() -> int:
    """It grows whenever this process has to wait for a disk."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_inblock + usage.ru_majflt
