"""Says what sets a trainer's pace, from how the last minute or so was spent."""

import logging
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from loader.metrics.stats import Stats
from workers.protocol.status import PHASES

_PERIOD_SECONDS = 30.0
_STARVED, _WORTH_A_WARNING, _OCCUPIED = 0.05, 0.25, 0.6

_CAUSES = {
    "read": (
        "{workers} waiting for storage, or unpacking shards",
        "Raise workers= for more reads at once, or keep the files nearer, as disk_cache= does. If shuffled "
        "files are larger than memory or on a network filesystem, set a shuffle_window= that fits in memory, "
        "so that whole shards are read in sequence.",
    ),
    "decode": (
        "{workers} busy decoding records",
        "Raise workers= if there are cores to spare, or read fewer fields=.",
    ),
    "pictures": (
        "{workers} busy decoding images",
        "Set cache= to keep them decoded, or raise workers=.",
    ),
    "transform": (
        "{workers} busy in your map",
        "Raise workers=, or make the function quicker, as with map_batches.",
    ),
    "transport": (
        "batches are slow to get here from the workers",
        "Run workers on the trainer's node with transport='auto', or send fewer bytes, as with a smaller "
        "dtype=.",
    ),
    "assembly": (
        "the trainer's own process is busy padding batches and making lists",
        "Pad less with batching=, leave out text that isn't needed with fields=, or raise batch_size.",
    ),
    "sharing": ("the workers are busy with other loaders", "Raise workers=."),
    "retries": (
        "workers were lost or fell behind, and requests had to be sent again",
        "See stats()['replaced'].",
    ),
    "prefetch": ("too few batches fit in the prefetch budget to keep the workers busy", "Raise prefetch=."),
}
_ON_A_SERVICE = "The service must have the workers too, so use `loader scale`, or raise its workers.max."

_log = logging.getLogger("shardloader")


class Verdict(NamedTuple):
    wait_share: float = 0.0
    bottleneck: str | None = None
    verdict: str | None = None


class BottleneckFinder:
    """It begins at the first batch, so start-up doesn't count. `is_over_budget`: by the prefetch budget."""

    def __init__(self, stats: Stats, executor: str = "ray", has_service: bool = False) -> None:
        self.is_over_budget: Callable[[], bool] = lambda: False
        self._stats = stats
        self._executor, self._has_service = executor, has_service
        self._marks: list[dict[str, float]] = []
        self._latest = 0.0
        self._next_mark = -math.inf
        self._has_warned = False

    def note_batch(self, now: float) -> None:
        self._latest = now
        if now >= self._next_mark:
            self._marks, self._next_mark = [*self._marks[-1:], self._totals()], now + _PERIOD_SECONDS
            if not self._has_warned and (found := self.verdict()).wait_share > _WORTH_A_WARNING:
                self._has_warned = True
                _log.warning("%s: %s", self._stats.name, found.verdict)

    def findings(self) -> dict[str, Any]:
        """What follows from the counters, as `stats()` and `loader status` have it."""
        return {"padding_share": self._stats.padding_share, **self.verdict()._asdict()}

    def verdict(self) -> Verdict:
        marks = self._marks
        if not marks or self._latest <= marks[0]["time"]:
            return Verdict()
        spent = {name: total - marks[0][name] for name, total in self._totals().items()}
        share = min(spent["wait"] / spent["time"], 1.0)
        waiting = f"The trainer waits for batches {share:.0%} of the time"
        if share < _STARVED:
            text = f"{waiting}, so the loader keeps up. There is nothing to change."
            return Verdict(share, "trainer", text)
        bottleneck = self._bottleneck(spent)
        cause, remedy = _CAUSES[bottleneck]
        inline = "executor='inline'" if self._executor == "inline" else "workers=0"
        who = "the workers are" if self._stats.workers else f"with {inline} it is itself"
        if not self._stats.workers:
            remedy = f"Leave out {inline}. {remedy}"
        elif self._executor == "threads" and bottleneck in ("transform", "transport"):
            remedy = "Threads run Python one at a time, so use executor='ray'."
        elif self._has_service and "workers=" in remedy:
            remedy = f"{remedy} {_ON_A_SERVICE}"
        return Verdict(share, bottleneck, f"{waiting}: {cause.format(workers=who)}. {remedy}")

    def _bottleneck(self, spent: dict[str, float]) -> str:
        workers, busiest = self._stats.workers, max(PHASES, key=spent.__getitem__)
        if not workers:
            return max((busiest, "assembly"), key=spent.__getitem__)
        room = workers * spent["time"]
        busy, assembling = sum(spent[phase] for phase in PHASES) / room, spent["assembly"] / spent["time"]
        if assembling > max(busy, _OCCUPIED):
            return "assembly"
        if busy > _OCCUPIED:
            return busiest
        if spent["queued"] / room > busy:
            return "sharing"
        if spent["retries"]:
            return "retries"
        if self.is_over_budget():
            return "prefetch"
        return busiest if busy > _OCCUPIED / 2 else "transport"

    def _totals(self) -> dict[str, float]:
        stats, usage = self._stats, self._stats.usage
        own = {"time": self._latest, "wait": stats.wait_seconds, "assembly": stats.assembly_seconds}
        own["retries"] = stats.retries
        return own | {phase: usage.seconds(phase) for phase in (*PHASES, "queued")}
