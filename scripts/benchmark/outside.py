"""Outside trainers beside the object store and tf.data service, and a service that sizes itself."""

import argparse
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmark.contenders import OURS, Contender, print_table, take_turns
from benchmark.machine import scratch_folder
from benchmark.served import Served, served
from benchmark.timing import Job
from benchmark.workloads import WORKLOADS
from loader import Dataset, Loader, connect

_ROWS, _SLEEP_SECONDS = 8, 0.01
_MOST_TRIED = 10
_STEP_SECONDS = (0.048, 0.012, 0.048)
_MOST_WAIT, _MEASURED_SECONDS = 0.05, 10.0


def _rates(tensorflow: str, rounds: int) -> None:
    contenders = [
        Contender(f"{OURS}, Flight", "", sys.executable, "with_flight"),
        Contender(f"{OURS}, object store", "object store", sys.executable, "with_shardloader"),
        Contender("tf.data service", "service", tensorflow, "with_tfdata"),
        Contender("tf.data service, compressed", "service, compressed", tensorflow, "with_tfdata"),
    ]
    for name in ("pixels", "tokens"):
        workload = WORKLOADS[name]
        with scratch_folder() as scratch:
            checksum = workload.make(scratch / "data", workload.records)
            job = Job(name, "", str(scratch / "data"), workload.records, checksum, 0.0)
            print_table(f"{name}: {workload.records:,} records", take_turns(contenders, job, rounds, scratch))


def sleeping(record: Any) -> Any:
    time.sleep(_SLEEP_SECONDS)
    return record


def _train(batches: Iterator[Any], step_seconds: float, seconds: float) -> float:
    """Gives the share of that time that it waited."""
    waited, started = 0.0, time.perf_counter()
    while (asked := time.perf_counter()) < started + seconds:
        next(batches)
        waited += time.perf_counter() - asked
        time.sleep(step_seconds)
    return waited / (time.perf_counter() - started)


def _least_workers(service: Served, step_seconds: float) -> int:
    """By trying each number of the service's workers, from just under what arithmetic gives."""
    for count in range(max(int(_ROWS * _SLEEP_SECONDS / step_seconds) - 1, 1), _MOST_TRIED + 1):
        with connect(service.url, "train", workers=count) as loader:
            _train(batches := loader.forever(), step_seconds, _MEASURED_SECONDS / 2)
            if _train(batches, step_seconds, _MEASURED_SECONDS) < _MOST_WAIT:
                return count
    raise SystemExit("No number of workers keeps up.")


def _autoscaling(shrink_after: float) -> None:
    held = Loader(Dataset.from_arrays({"id": np.arange(100_000)}).map(sleeping), _ROWS, shuffle=True)
    with scratch_folder():
        with served(held, workers=_MOST_TRIED) as service:
            least = {seconds: _least_workers(service, seconds) for seconds in set(_STEP_SECONDS)}
        print(
            "| Step, ms | Least workers | Workers in turn | Settled after, s | Wait at the end |\n"
            + "|---" * 5
            + "|"
        )
        workers = {"min": 1, "max": 32, "shrink_after": shrink_after}
        with served(held, workers=workers) as service, connect(service.url, "train") as loader:
            batches = loader.forever()
            for step_seconds in _STEP_SECONDS:
                began, counts = time.time(), [len(service.status()["workers"])]
                _train(batches, step_seconds, 3.5 * shrink_after)
                wait = _train(batches, step_seconds, _MEASURED_SECONDS)
                changes = [each for each in service.status()["scaling"]["changes"] if each["time"] > began]
                turns = ", ".join(map(str, counts + [each["workers"] for each in changes]))
                settled = changes[-1]["time"] - began if changes else 0
                print(
                    f"| {1e3 * step_seconds:g} | {least[step_seconds]} | {turns} "
                    f"| {settled:.0f} | {wait:.1%} |",
                    flush=True,
                )


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench outside", description=__doc__)
    parser.add_argument("--tensorflow", help="a Python that has TensorFlow")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each contender (default: 3)")
    parser.add_argument(
        "--shrink-after", type=float, default=15.0, help="the service's, in seconds (default: 15)"
    )
    parser.add_argument("--only", choices=("rates", "autoscaling"))
    options = parser.parse_args()
    if options.only != "autoscaling":
        _rates(options.tensorflow, options.rounds)
    if options.only != "rates":
        _autoscaling(options.shrink_after)


if __name__ == "__main__":
    main()
