"""How much to ask of the pool at a time. It affects timing and memory, never the batches."""

from workers.protocol.messages import Piece

# A Ray call costs a millisecond or two of CPU whatever its size, so it should carry many steps;
# but not so many that a reset or a retry wastes much.
_RUN_BYTES = 32 << 20
_RUN_SECONDS = 0.25
_RUN_ROWS = 128_000
# Beyond this its record numbers leave the message for the object store, which pays only for many more.
_INLINE_ROWS = 24_000
_RUN_STEPS = 1024

_RUNS_PER_WORKER = 2

# Besides those in flight: one being assembled, the batches that are ready, and the trainer's.
_RUNS_IN_TRAINER = 3
LEAST_RUNS_HELD = _RUNS_IN_TRAINER + 1


class Pacing:
    """Where shards are held, `lead` is how many rows this rank may run ahead, and runs are split among
    owners.
    """

    def __init__(
        self, budget: int, workers: int, step_rows: int, row_bytes: float, lead: float | None = None
    ) -> None:
        self._budget = budget
        self._lead = lead
        self.workers = workers  # which may join and leave
        self._step_rows = step_rows
        self._row_bytes = max(row_bytes, 1.0)
        self._row_seconds = 0.0
        self._ramp = 1

    @property
    def run_bytes(self) -> int:
        budget = self._budget if self._lead is None else min(self._budget, self._lead * self._row_bytes)
        return max(int(min(_RUN_BYTES * self._ways, budget // (self._most_runs + _RUNS_IN_TRAINER))), 1)

    @property
    def depth(self) -> int:
        """How many runs may be in flight. There is always one, even if a step exceeds the budget."""
        affordable = int(self._budget / max(self.run_bytes, self._step_rows * self._row_bytes))
        return max(1, min(self._most_runs, affordable - _RUNS_IN_TRAINER))

    @property
    def parts(self) -> int:
        """Steps too large for every worker to have its own are shared out, at the cost of a copy."""
        return max(1, min(self.workers // self.depth, self._step_rows)) if self._lead is None else 1

    @property
    def is_cramped(self) -> bool:
        """Whether the budget leaves some workers with nothing to do."""
        return self.depth * self.parts * self._ways < self.workers

    @property
    def _ways(self) -> int:
        return 1 if self._lead is None else max(self.workers, 1)

    @property
    def _most_runs(self) -> int:
        return _RUNS_PER_WORKER * self.workers // self._ways

    def restart(self) -> None:
        self._ramp = 1

    def next_steps(self) -> int:
        """The length of the next run. The first are short, for a quick first batch."""
        rows = self._ways * min(_RUN_SECONDS / max(self._row_seconds, 1e-9), _RUN_ROWS)
        rows = min(rows, self.run_bytes / self._row_bytes)
        rows = min(rows, self._ramp * self._step_rows)
        if rows < 2 * self._ways * _INLINE_ROWS:
            rows = min(rows, self._ways * _INLINE_ROWS)
        steps = max(1, int(rows / self._step_rows))
        self._ramp = min(2 * self._ramp, _RUN_STEPS)
        return steps

    def capacity(self, rows: int) -> int:
        """Room to decode into: ample and all of a size, since only the pages written take memory."""
        return int(1.75 * max(self.run_bytes, rows * self._row_bytes)) + (1 << 20)

    def observe(self, pieces: list[Piece]) -> None:
        if rows := sum(piece.rows for piece in pieces):
            row_bytes = sum(piece.nbytes for piece in pieces) / rows
            # Quick to rise and slow to fall, which errs on the side of the budget.
            self._row_bytes = max(row_bytes, 0.75 * self._row_bytes, 1.0)
            self._row_seconds = sum(piece.seconds for piece in pieces) / rows
