"""A loader's counters. docs/reference.md says what each means."""

from dataclasses import dataclass, field
from typing import Any

from workers.messages import Piece

_MOST_REPLACED = 100


@dataclass
class Stats:
    name: str
    batches: int = 0
    records: int = 0
    wait_seconds: float = 0.0
    worker_seconds: float = 0.0
    plan_seconds: float = 0.0
    plan_bytes: int = 0
    workers: int = 0
    worker_names: list[str] = field(default_factory=list)
    retries: int = 0
    skipped: list[dict[str, Any]] = field(default_factory=list)
    replaced: list[dict[str, Any]] = field(default_factory=list)
    pieces: dict[str, int] = field(default_factory=lambda: {"inline": 0, "segment": 0, "object_store": 0})

    def note_replaced(self, replacement: dict[str, Any]) -> None:
        self.replaced = [*self.replaced, replacement][-_MOST_REPLACED:]

    def count_pieces(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            self.pieces[piece.transport] += 1
            self.worker_seconds += piece.seconds
