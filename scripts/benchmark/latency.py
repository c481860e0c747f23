"""Measures the waits for a batch: the first one, a prefetched one, and one that takes a call of its own."""

import argparse
import itertools
import pickle
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from ray.actor import ActorMethod

from benchmark.machine import scratch_folder
from benchmark.timing import BATCH_SIZE, machine_cpu_seconds
from benchmark.with_shardloader import start_ray
from benchmark.workloads import WORKLOADS
from loader import Dataset, Loader

_ROUNDS = 5
_STEP_SECONDS = 0.002
_SERVICE = "latency-benchmark"

# Each is timed from its first import, in a process of its own.
_FIRST_BATCH = "from loader import *; next(iter(Loader(Dataset({folder!r}), 256, shuffle=True, {options})))"
_BARE_RAY = "from benchmark.peer_ray import quiet_ray; import pathlib; quiet_ray(pathlib.Path({scratch!r}))"


def _seconds(statement: str) -> float:
    script = f"import time; started = time.perf_counter(); {statement}; print(time.perf_counter() - started)"
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    time.sleep(1)  # for a Ray that is ending
    return float(output.split()[-1])


@contextmanager
def _serving(scratch: Path) -> Iterator[None]:
    (config := scratch / "service.yaml").write_text(f"name: {_SERVICE}")
    with subprocess.Popen(
        [sys.executable, "-m", "loader", "serve", config], stdout=subprocess.PIPE, text=True
    ) as server:
        assert server.stdout is not None
        try:
            if not any("Ctrl-C" in line for line in server.stdout):
                raise SystemExit("The service didn't start")
            yield
        finally:
            server.terminate()


def first_batches(scratch: Path, folder: Path) -> str:
    def first_batch(options: str) -> str:
        return _FIRST_BATCH.format(folder=str(folder), options=options)

    options = ("workers=0", "executor='threads'", "")
    statements = *map(first_batch, options), _BARE_RAY.format(scratch=str(scratch))
    inline, threads, cold, bare = np.median([list(map(_seconds, statements)) for _ in range(_ROUNDS)], axis=0)
    with _serving(scratch):
        served = statistics.median(_seconds(first_batch(f"service={_SERVICE!r}")) for _ in range(_ROUNDS))
    return (
        f"first batch, with imports, index cached: {inline:.2f} s with workers=0, {threads:.2f} s with "
        f"threads, {served:.2f} s on a running service, {cold:.2f} s from cold, where bare ray.init "
        f"takes {bare:.2f} s"
    )


def prefetched(data: Dataset) -> str:
    waits: dict[bool, list[float]] = {True: [], False: []}
    with Loader(data, BATCH_SIZE, shuffle=True) as loader:
        sum(1 for _ in loader)
        asked = time.perf_counter()
        for batch in (batch for _ in range(12) for batch in loader):
            waits[batch.step == 0].append(time.perf_counter() - asked)
            until = time.perf_counter() + _STEP_SECONDS
            time.sleep(_STEP_SECONDS / 2)
            while (
                asked := time.perf_counter()
            ) < until:  # or next() would be timed on a core that has just woken
                continue
    middle, p99 = 1e6 * np.quantile(waits[False], [0.5, 0.99])
    opening = 1e6 * np.array(waits[True][1:])
    return (
        f"next() between steps of 2 ms: median {middle:.0f} us, p99 {p99:.0f} us; an epoch's first: median "
        f"{np.median(opening):.0f} us, longest {opening.max():.0f} us"
    )


def call_cost(data: Dataset) -> str:
    with Loader(data, 1, prefetch=1, workers=1) as loader:
        batches, calls = loader.forever(), 2000
        sum(1 for _ in itertools.islice(batches, 100))
        cpu, own = machine_cpu_seconds(), time.process_time()
        sum(1 for _ in itertools.islice(batches, calls))
        cpu, own = machine_cpu_seconds() - cpu, time.process_time() - own
    return (
        f"a call for one record: {1e3 * cpu / calls:.2f} ms of CPU, {1e3 * own / calls:.2f} of it the "
        "trainer's"
    )


def request_sizes() -> str:
    def size(sources: int) -> int:
        sizes = []
        remote: Any = ActorMethod.remote

        def noting(method: Any, *arguments: Any, **named: Any) -> Any:
            if len(arguments) > 1 and pickle.loads(arguments[1])[2:3] == ("read",):
                sizes.append(len(arguments[1]))
            return remote(method, *arguments, **named)

        mix = Dataset.mix([Dataset.from_arrays([number] * 100) for number in range(sources)])
        with mock.patch.object(ActorMethod, "remote", noting), Loader(mix, 64, workers=1) as loader:
            next(iter(loader))
        return min(sizes)

    return "a request for 64 records: " + ", ".join(
        f"{size(n):,} bytes from {n:,} sources" for n in (2, 1000)
    )


def main() -> None:
    argparse.ArgumentParser(prog="scripts/bench latency", description=__doc__).parse_args()
    with scratch_folder() as scratch:
        WORKLOADS["tokens"].make(folder := scratch / "data", 100_000)
        data = Dataset(folder)
        len(data)
        print(first_batches(scratch, folder), flush=True)
        start_ray()
        print(prefetched(data), call_cost(data), request_sizes(), sep="\n")


if __name__ == "__main__":
    main()
