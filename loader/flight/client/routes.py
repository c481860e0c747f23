"""Which nodes a rank takes its steps from, and how many from each in turn."""

import bisect
import itertools
import logging
import time
import zlib
from concurrent.futures import Future, wait
from typing import NamedTuple, TypeAlias

from loader.flight.client.address import LostError
from loader.flight.client.calls import Calls
from workers.common.errors import LoaderError
from workers.common.threads import start

_PROBE_SECONDS = 2.0
_REST_SECONDS = 10.0  # before a node that has failed is tried again
_STEPS_PER_WORKER = 4

Route: TypeAlias = list[tuple[str, int]]  # endpoints, each with the steps of its turn

_log = logging.getLogger("shardloader")


class Needs(NamedTuple):
    """`workers` is how many to use, over all nodes; or 0 for one node. `steps` fit in the prefetch budget."""

    job: str
    rank: int
    world_size: int
    workers: int
    steps: float


class Routes:
    """A node is used only once it has answered a probe, so one that is out of reach holds up no step."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._probes: dict[str, tuple[Future[str], float]] = {}  # each gives a problem, or nothing
        self._has_warned = False

    def choose(self, needs: Needs, waits: bool = False) -> Route:
        """The head, if there is no other. It `waits` a little for nodes that have never been tried."""
        head, chosen, pending = self._calls.address.head, list[tuple[str, int]](), list[Future[str]]()
        wanted = 0
        for address, workers in self._in_order(needs):
            is_new, probe = address not in self._probes, self._probe(address)
            if probe.done() and not probe.result():
                chosen.append((address, workers))
            elif is_new:
                pending.append(probe)
            else:
                continue
            if (wanted := wanted + workers) >= needs.workers:
                break
        if waits and pending:
            wait(pending, _PROBE_SECONDS + 1)
            return self.choose(needs)
        if len(chosen) <= 1:
            return [(chosen[0][0] if chosen else head, 1)]
        sizes = [workers for _, workers in chosen]
        # All the turns must fit in the budget, or the nodes would work one at a time.
        each = max(min(_STEPS_PER_WORKER, needs.steps / sum(sizes)), 1 / min(sizes))
        return [(address, round(workers * each)) for address, workers in chosen]

    def note_lost(self, error: LostError) -> None:
        failed: Future[str] = Future()
        failed.set_result(str(error))
        self._probes[error.endpoint] = failed, time.monotonic()

    def _in_order(self, needs: Needs) -> list[tuple[str, int]]:
        """The ranks begin at even distances along the nodes' workers."""
        nodes = [(node.address or self._calls.address.head, node.workers) for node in self._calls.nodes]
        ends = list(itertools.accumulate(workers for _, workers in nodes))
        shift = zlib.crc32(needs.job.encode(errors="replace")) / 2**32
        first = bisect.bisect_right(ends, (needs.rank + shift) / needs.world_size * ends[-1]) if ends else 0
        return nodes[first:] + nodes[:first]

    def _probe(self, endpoint: str) -> "Future[str]":
        probe, at = self._probes.get(endpoint, (None, 0.0))
        if probe is None or (probe.done() and probe.result() and time.monotonic() > at + _REST_SECONDS):
            probe = start(self._ping, endpoint, probe is None)
            self._probes[endpoint] = probe, time.monotonic()
        return probe

    def _ping(self, endpoint: str, is_first: bool) -> str:
        try:
            self._calls.call(endpoint, "ping", self._calls.request(), _PROBE_SECONDS)
        except (LostError, LoaderError) as error:
            if is_first and not self._has_warned:
                self._has_warned = True
                _log.warning(
                    "A node of the service at %s is out of reach, so its batches take a longer way, or its "
                    "workers go unused. Open its port to this host. %s",
                    self._calls.address,
                    error,
                )
            return str(error)
        return ""
