"""How much to ask of the executor at a time. It affects timing and memory, never the batches."""

from loader.executors.base import Workers
from loader.settings import Settings
from workers.common.machine import memory_limit
from workers.ops.base import Op
from workers.protocol.messages import Result

_CHUNK_SECONDS = 0.25
_CHUNK_ROWS = 128_000
# Beyond this a chunk's record numbers leave the message for the object store, which pays only for many more.
_INLINE_ROWS = 24_000
_CHUNK_STEPS = 1024
_ROUNDS = 4  # of calls that overlap, since the last of them finish alone

# Besides those in flight: one being assembled, the batches that are ready, and the trainer's.
_CHUNKS_IN_TRAINER = 3
LEAST_CHUNKS_KEPT = _CHUNKS_IN_TRAINER + 1


class ChunkSizer:
    """`lead` is how many rows this rank may run ahead. A chunk of cached shards is split among owners."""

    def __init__(self, tree: Op, workers: Workers, settings: Settings, step_rows: int, lead: float) -> None:
        self.workers = workers
        self._has_cached_shards = tree.layout.is_cached
        self._budget = settings.prefetch_bytes
        self._splits_steps = not settings.collate
        self._depth = settings.collate.depth if settings.collate else None
        # Steps that can't be split would leave workers idle, so by default they may take more.
        self._most_in_flight = (
            self._budget if self._splits_steps or settings.prefetch else memory_limit() // 16
        )
        self._least_rows = _ROUNDS * threads if (threads := max(op.threads for op in tree.walk())) > 1 else 0
        self._knows_size = self._splits_steps  # the schema says nothing of what a collate function makes
        self._lead = lead
        self._step_rows = step_rows
        self._row_bytes = max(tree.schema.row_bytes, 1.0)
        self._row_seconds = 0.0
        self._is_timed = False
        self._row_spent = 0.0  # the memory that a worker asks for, of which it may write only some
        self._ramp = 1
        self._steps_in_doubt = 0  # the next ones, if they were too large together

    @property
    def chunk_bytes(self) -> int:
        budget = min(self._budget, self._lead * self._row_bytes)
        share = budget // (self._most_chunks + _CHUNKS_IN_TRAINER)
        return max(int(min(self.workers.chunk_bytes * self._ways, share)), 1)

    @property
    def depth(self) -> int:
        """How many chunks may be in flight. There is always one, even if a step exceeds the budget."""
        if self._steps_in_doubt:
            return 1
        if self._depth:
            return self._depth
        affordable = int(self._most_in_flight / max(self.chunk_bytes, self._step_rows * self._row_bytes))
        return max(1, min(self._most_chunks, affordable - _CHUNKS_IN_TRAINER))

    @property
    def parts(self) -> int:
        """Steps too large for every worker to have its own are shared out, at the cost of a copy."""
        if self._ways > 1 or not self._splits_steps:
            return 1
        return max(1, min(self.workers.size // self.depth, self._step_rows))

    def is_over_budget(self) -> bool:
        """Whether the budget leaves some workers with nothing to do."""
        return self.depth * self.parts * self._ways < self.workers.size

    @property
    def _ways(self) -> int:
        return self.workers.size if self._has_cached_shards and self.workers.own_shards else 1

    @property
    def _most_chunks(self) -> int:
        return round(self.workers.chunks_each * self.workers.size) // self._ways

    def restart(self) -> None:
        self._ramp, self._steps_in_doubt = 1, 0

    def next_steps(self) -> int:
        """The length of the next chunk. The first are short, for a quick first batch."""
        if not self._knows_size:
            return 1
        rows = self._ways * min(_CHUNK_SECONDS / max(self._row_seconds, 1e-9), _CHUNK_ROWS)
        rows = max(min(rows, self._ramp * self._step_rows), self._ways * self._least_rows)
        rows = min(rows, self.chunk_bytes / self._row_bytes)
        if rows < 2 * self._ways * _INLINE_ROWS:
            rows = min(rows, self._ways * _INLINE_ROWS)
        steps = max(1, int(rows / self._step_rows))
        if self._steps_in_doubt:
            return min(steps, max(self._steps_in_doubt // 2, 1))
        # Until a result has been timed, long chunks for many workers might each take minutes.
        self._ramp = min(2 * self._ramp, _CHUNK_STEPS if self._is_timed else 1)
        return steps

    def capacity(self, rows: int) -> int:
        """Room to decode into: ample and all of a size, since only the pages written take memory."""
        return int(1.75 * max(self.chunk_bytes, rows * self._row_bytes)) + (1 << 20)

    def most_bytes(self, rows: int) -> float:
        """What a worker may spend on several steps. Only records far larger than those before exceed it."""
        return max(self.capacity(rows), 2 * rows * self._row_spent)

    def note_over_budget(self, steps: int) -> None:
        """They are halved until each part fits or is one step, which shows how large the records now are."""
        self._steps_in_doubt = steps

    def observe(self, results: list[Result], steps: int) -> None:
        self._steps_in_doubt = max(self._steps_in_doubt - steps, 0)
        if rows := sum(result.rows for result in results):
            self._knows_size = self._is_timed = True
            row_bytes = sum(result.nbytes for result in results) / rows
            # Quick to rise and slow to fall, which errs on the side of the budget.
            self._row_bytes = max(row_bytes, 0.75 * self._row_bytes, 1.0)
            self._row_spent = max(sum(result.spent for result in results) / rows, 0.75 * self._row_spent)
            self._row_seconds = sum(result.seconds for result in results) / rows
