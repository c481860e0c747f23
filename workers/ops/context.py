"""What a worker lends to the ops while they read one request."""

import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Protocol

from workers.columns.buffers import Allocate
from workers.columns.random import Rows
from workers.functions.base import UserFunction
from workers.functions.code import Code
from workers.protocol.catalog import Catalog
from workers.protocol.messages import Request, Result
from workers.protocol.status import Usage, storage_reads
from workers.readers.base import Reader


class Readable(Protocol):
    @property
    def phase(self) -> str | None: ...

    def read(self, rows: Rows, allocate: Allocate, context: "Context") -> Result: ...


@dataclass(frozen=True)
class Context:
    """`keep(key, make)` gives the worker's one object for a key, kept while a tree that uses it is open.

    `scratch` is memory for values that don't go to the trainer.
    """

    request: Request
    reader: Callable[[Catalog], Reader]
    function: Callable[[Code], UserFunction]
    keep: Callable[[Hashable, Callable[[], Any]], Any]
    scratch: Allocate
    usage: Usage = field(default_factory=Usage)

    def read(self, op: Readable, rows: Rows, allocate: Allocate) -> Result:
        """The op's `read`, with its own time charged to its phase."""
        if op.phase is None:
            return op.read(rows, allocate, self)
        usage, reads = self.usage, storage_reads()
        charged, cpu, started = usage.busy_seconds, time.thread_time(), time.perf_counter()
        result = op.read(rows, allocate, self)
        own = time.perf_counter() - started - (usage.busy_seconds - charged)
        # A mapped file is read in the middle of decoding it, and that shows only as time off the CPU.
        is_reading = op.phase == "decode" and storage_reads() > reads
        waited = max(own - (time.thread_time() - cpu), 0.0) if is_reading else 0.0
        usage.charge("read", waited)
        usage.charge(op.phase, own - waited)
        return result
