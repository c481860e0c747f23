"""A loader's prefetch threads never use its executor at the same time."""

import threading

import pytest

from loader import Dataset, Loader, WorkerError
from loader.executors.threads import ThreadExecutor
from loader.prefetch import queue


def test_a_new_position_waits_for_a_thread_that_is_slow_to_stop(monkeypatch):
    is_held, released, callers, submit = threading.Event(), threading.Event(), [], ThreadExecutor.submit

    def holding(self, tree, request, *rest):
        callers.append(threading.current_thread())
        if 50 in request.records and not is_held.is_set():
            is_held.set()
            released.wait()
        return submit(self, tree, request, *rest)

    monkeypatch.setattr(queue, "_JOIN_SECONDS", 0.01)
    monkeypatch.setattr(ThreadExecutor, "submit", holding)
    data = Dataset.from_arrays(list(range(100)))
    with Loader(data, 1, executor="threads", workers=1, prefetch=1, timeout=3) as loader:
        try:
            batches = iter(loader)
            while not is_held.wait(0.05):
                next(batches)
            loader.reset()
            with pytest.raises(WorkerError, match=r"has not stopped in 3 s\. Try again"):
                next(iter(loader))
            assert len(set(callers)) == 1
        finally:
            released.set()
        assert [batch.index.item() for batch in loader] == list(range(100))
