"""How much each of a stream's sources has given."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from workers.columns.column import Numbers


class Tally(NamedTuple):
    """For one batch: each named source's rows and tokens, and the passes of some lanes by source."""

    names: Sequence[str]
    counts: Numbers
    passes: dict[tuple[str, int], float]


class SourceTotals:
    def __init__(self) -> None:
        self._total: Tally | None = None

    def add(self, tally: Tally) -> None:
        total = self._total = self._total or Tally(tally.names, 0 * tally.counts, {})
        total.counts[:] += tally.counts
        total.passes.update(tally.passes)

    def report(self) -> dict[str, dict[str, Any]]:
        if (total := self._total) is None:
            return {}
        found, by_lane = {}, total.passes.copy()
        for name, (rows, tokens) in zip(total.names, total.counts.tolist(), strict=True):
            passes = [each for (source, _), each in by_lane.items() if source == name]
            found[name] = {"rows": rows, "tokens": tokens, "passes": sum(passes) / max(len(passes), 1)}
        return found
