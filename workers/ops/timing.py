"""Charges a stage's own time to a phase of the request's effort."""

import time

from workers.columns.buffers import Allocate
from workers.columns.column import Column
from workers.columns.random import Rows
from workers.ops.base import Stage, Transforming
from workers.protocol.messages import Result
from workers.protocol.status import Usage, storage_reads


class Timed(Transforming):
    def __init__(self, inner: Stage, phase: str, usage: Usage) -> None:
        super().__init__(inner)
        self._phase = phase
        self._usage = usage

    def read(self, rows: Rows, allocate: Allocate) -> Result:
        usage, reads = self._usage, storage_reads()
        charged, cpu, started = usage.busy_seconds, time.thread_time(), time.perf_counter()
        result = self._inner.read(rows, allocate)
        own = time.perf_counter() - started - (usage.busy_seconds - charged)
        # A mapped file is read in the middle of decoding it, and that shows only as time off the CPU.
        is_reading = self._phase == "decode" and storage_reads() > reads
        waited = max(own - (time.thread_time() - cpu), 0.0) if is_reading else 0.0
        usage.charge("read", waited)
        usage.charge(self._phase, own - waited)
        return result

    def read_one(self, row: Rows) -> dict[str, Column | None]:
        return self._inner.read_one(row)
