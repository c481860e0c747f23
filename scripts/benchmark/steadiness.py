"""Measures what should stay level over a long run: resuming, memory, epoch changes, stragglers, shares."""

import argparse
import itertools
import multiprocessing
import os
import signal
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.queues import Queue
from multiprocessing.synchronize import Barrier
from pathlib import Path

from benchmark.machine import footprint, local_mode, scratch_folder
from benchmark.timing import BATCH_SIZE
from benchmark.with_shardloader import start_ray
from benchmark.workloads import WORKLOADS, write_examples
from loader import Dataset, Loader

_RECORDS = 1_000_000
_ROUNDS = 9
_TIMED_SECONDS = 10.0
_STEP_SECONDS = 0.005


def _first_batch_seconds(loader: Loader, before: Callable[[], object] = lambda: None) -> float:
    with loader:
        started = time.perf_counter()
        before()
        next(iter(loader))
        return time.perf_counter() - started


def cold_start(scratch: Path) -> str:
    (folder := scratch / "small-files").mkdir()
    for number in range(10_000):
        write_examples(folder / f"{number}.tfrecord", ({"id": [i]} for i in range(100)))
    cold = _first_batch_seconds(Loader(Dataset(folder), BATCH_SIZE, shuffle=True))
    start_ray()
    warm = _first_batch_seconds(Loader(Dataset(folder), BATCH_SIZE, shuffle=True))
    return f"first batch from 10,000 files: {cold:.1f} s with no Ray and no index, {warm:.1f} s with both"


def resuming(data: Dataset) -> str:
    def seconds(share: float) -> float:
        loader = Loader(data, BATCH_SIZE, shuffle=True)
        state = loader.state_dict() | {"consumed": int(share * len(data))}
        return _first_batch_seconds(loader, lambda: loader.load_state_dict(state))

    early, late = map(
        statistics.median, zip(*[(seconds(0.01), seconds(0.99)) for _ in range(_ROUNDS)], strict=True)
    )
    return f"first batch on resuming: {early:.3f} s at 1%, {late:.3f} s at 99% ({late / early:.2f}x)"


def memory(data: Dataset) -> str:
    footprints = []
    with Loader(data, BATCH_SIZE, shuffle=True) as loader:
        for _ in range(20):
            assert sum(batch.global_count for batch in loader) == len(data)
            time.sleep(0.5)  # so that each is taken with prefetching at rest
            footprints.append(footprint())
    second, later = footprints[1], footprints[2:]
    return "after epoch 2, and at most until epoch 20: " + "; ".join(
        f"{name} {value}, {(most := max(each[name] for each in later))} ({most / value:.2f}x)"
        for name, value in second.items()
    )


def epoch_changes(data: Dataset) -> str:
    waits = []
    with Loader(data, BATCH_SIZE, shuffle=True) as loader:
        for _ in range(21):
            asked = time.perf_counter()
            for batch in loader:
                if batch.step == 0:
                    waits.append(time.perf_counter() - asked)
                time.sleep(_STEP_SECONDS)
                asked = time.perf_counter()
        steps = len(loader)
    longest = max(waits[1:]) / _STEP_SECONDS
    return f"longest wait between 20 epochs of {steps} steps: {longest:.2f} of a 5 ms step"


def _rate(loader: Loader, started: Callable[[], object] = lambda: None) -> float:
    with loader:
        start_ray()
        batches = loader.forever()
        sum(1 for _ in itertools.islice(batches, 2000))
        started()
        start, steps = time.perf_counter(), 0
        while (seconds := time.perf_counter() - start) < _TIMED_SECONDS:
            steps += bool(next(batches))
    return steps * BATCH_SIZE / seconds


@contextmanager
def _straggling(pid: int) -> Iterator[None]:
    """Lets a process run for a twentieth of each fifth of a second."""

    def throttle() -> None:
        while not is_over.wait(0.01):
            os.kill(pid, signal.SIGSTOP)
            time.sleep(0.19)
            os.kill(pid, signal.SIGCONT)

    is_over, thread = threading.Event(), threading.Thread(target=throttle)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def straggler(data: Dataset) -> str:
    def rate(workers: int) -> float:
        return _rate(Loader(data, BATCH_SIZE, shuffle=True, workers=workers))

    healthy, alone = rate(2), rate(1)
    with _straggling(next(p.pid for p in local_mode() if p.name().startswith("ray::Actor"))):
        slowed = rate(2)
    return (
        f"two workers, one of them stopped 95% of the time: {slowed / alone:.2f}x the rate of one healthy "
        f"worker, {slowed / healthy:.2f}x that of two"
    )


def _compete(loader: Loader, barrier: Barrier, results: "Queue[float]") -> None:
    results.put(_rate(loader, barrier.wait))


def shares(data: Dataset) -> str:
    crowd = Loader(data, BATCH_SIZE, shuffle=True, workers=1, job="large").split(4)
    loaders = [*crowd, Loader(data, BATCH_SIZE, shuffle=True, workers=1, job="small")]
    context = multiprocessing.get_context("spawn")
    barrier, queues = context.Barrier(len(loaders)), [context.Queue() for _ in loaders]
    for loader, results in zip(loaders, queues, strict=True):
        context.Process(target=_compete, args=(loader, barrier, results)).start()
    *large, small = (results.get() for results in queues)
    share = small / (small + sum(large))
    return f"a job of one rank beside a job of four, on one worker: {share:.0%} of the records"


def main() -> None:
    argparse.ArgumentParser(prog="scripts/bench steadiness", description=__doc__).parse_args()
    with scratch_folder() as scratch:
        print(cold_start(scratch), flush=True)
        WORKLOADS["tokens"].make(scratch / "long", _RECORDS)
        WORKLOADS["tokens"].make(scratch / "short", 20 * BATCH_SIZE)
        long, short = Dataset(scratch / "long"), Dataset(scratch / "short")
        for measure, data in [
            (resuming, long),
            (memory, long),
            (epoch_changes, short),
            (straggler, long),
            (shares, long),
        ]:
            print(measure(data), flush=True)


if __name__ == "__main__":
    main()
