"""A loader's counters. docs/reference.md says what each means."""

from dataclasses import dataclass, field
from typing import Any

from workers.protocol.messages import Result
from workers.protocol.status import Usage

COUNTERS = (
    "batches",
    "records",
    "wait_seconds",
    "assembly_seconds",
    "retries",
    "skipped_records",
    "padded_items",
    "padding_items",
)

_MOST_REPLACED = 100


@dataclass
class Stats:
    name: str
    batches: int = 0
    records: int = 0
    wait_seconds: float = 0.0
    assembly_seconds: float = 0.0
    worker_seconds: float = 0.0
    plan_seconds: float = 0.0
    plan_bytes: int = 0
    padded_items: int = 0
    padding_items: int = 0
    workers: int = 0
    worker_names: list[str] = field(default_factory=list)
    retries: int = 0
    skipped_records: int = 0
    skipped: list[dict[str, Any]] = field(default_factory=list)
    replaced: list[dict[str, Any]] = field(default_factory=list)
    pieces: dict[str, int] = field(default_factory=lambda: {"inline": 0, "segment": 0, "object_store": 0})
    by_worker: dict[str, Usage] = field(default_factory=dict)

    def note_replaced(self, replacement: dict[str, Any]) -> None:
        self.replaced = [*self.replaced, replacement][-_MOST_REPLACED:]

    def count_results(self, results: list[Result]) -> None:
        for result in (each for each in results if each.worker):  # or it was put together from others
            self.pieces[result.transport] += 1
            self.worker_seconds += result.seconds
            self.count_usage(result.worker, result.usage)

    def count_usage(self, worker: str, usage: Usage) -> None:
        if worker not in self.by_worker:  # a new dict, since other threads may be going through it
            self.by_worker = self.by_worker | {worker: Usage()}
        self.by_worker[worker].add(usage)

    @property
    def usage(self) -> Usage:
        total = Usage()
        for each in self.by_worker.values():
            total.add(each)
        return total

    @property
    def padding_share(self) -> float:
        return self.padding_items / max(self.padded_items, 1)

    def counters(self) -> dict[str, float]:
        """Those that only grow."""
        return {name: getattr(self, name) for name in COUNTERS}
