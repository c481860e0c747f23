"""Makes batches in a thread of their own, a bounded way ahead of the trainer."""

import os
import threading
import time
from collections import deque
from collections.abc import Generator

from loader.cluster.connect import CONNECTION
from loader.executors.base import Executor, StoppedError
from loader.prefetch.collate import Delivery
from workers.common.errors import StateError, WorkerError

_MOST_READY = 32
_BURST_SECONDS = 0.0005
_JOIN_SECONDS = 10.0


class Prefetcher:
    """`next` gives each of `deliveries`. An error arrives in its place, after the batches before it.

    Waits here need no deadline: the thread ends with an error at the executor's. It first waits for the
    thread that had the `executor` before it, and gives an error if that takes over `timeout` seconds.
    """

    def __init__(
        self,
        deliveries: Generator[Delivery, None, None],
        stop: threading.Event,
        budget: int,
        executor: Executor,
        timeout: float,
    ) -> None:
        self._stop = stop
        self._budget = budget
        self._ready: deque[Delivery] = deque()
        self._ready_bytes = 0
        self._error: BaseException | None = None
        self._changed = threading.Condition()
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._fill, args=[deliveries], name="shardloader", daemon=True)
        self._previous, self._timeout = executor.prefetch_thread, timeout
        CONNECTION.callers.add(self)
        self._thread.start()
        executor.prefetch_thread = self._thread

    def __next__(self) -> Delivery:
        if os.getpid() != self._pid:
            raise StateError(
                "This loader was in use when its process forked. Make the Loader after the fork."
            )
        with self._changed:
            while not self._ready:
                if self._stop.is_set():
                    raise StopIteration
                if self._error is not None:
                    raise self._error
                self._changed.wait()
            delivery = self._ready.popleft()
            self._ready_bytes -= delivery.nbytes
            # Waking the thread for every batch would cost more than making one.
            if not self._holds(0.5):
                self._changed.notify()
        return delivery

    def close(self) -> None:
        """Its wait is limited, since garbage collection may call it with a lock that the thread needs."""
        if os.getpid() != self._pid:
            return
        self._stop.set()
        with self._changed:
            self._ready.clear()
            self._changed.notify_all()
        if threading.current_thread() is not self._thread:  # garbage collection can run in any thread
            self._thread.join(_JOIN_SECONDS)

    def _holds(self, share: float) -> bool:
        count = len(self._ready)
        return count >= share * _MOST_READY or (count >= 2 and self._ready_bytes >= share * self._budget)

    def _fill(self, deliveries: Generator[Delivery, None, None]) -> None:
        woken_at = 0.0
        try:
            self._await_previous()
            for delivery in deliveries:
                with self._changed:
                    if self._stop.is_set():
                        return
                    self._ready.append(delivery)
                    self._ready_bytes += delivery.nbytes
                    # Waking a waiting trainer costs as much as a small batch, so it gets a few at once.
                    is_full, now = self._holds(1.0), time.perf_counter()
                    if is_full or delivery.ends_chunk or now > woken_at + _BURST_SECONDS:
                        self._changed.notify()
                        woken_at = now
                    while is_full and self._holds(1.0):
                        self._changed.wait()
        except StoppedError:
            pass
        except BaseException as error:
            self._fail(error)
        finally:
            deliveries.close()

    def _await_previous(self) -> None:
        """To its end, even after the error, so that the next thread need wait only for this one."""
        previous, self._previous = self._previous, None
        if previous is None:
            return
        previous.join(self._timeout)
        if previous.is_alive():
            problem = f"Prefetching from the previous position has not stopped in {self._timeout:g} s."
            self._fail(WorkerError(f"{problem} Try again, or raise timeout=."))
            previous.join()
        if self._stop.is_set() or self._error:
            raise StoppedError

    def _fail(self, error: BaseException) -> None:
        with self._changed:
            self._error = error
            self._changed.notify()
