"""Batching by length on the tokens workload: its padding and speed, and what planning a large epoch costs."""

import argparse
import statistics
import time
import tracemalloc
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmark.machine import scratch_folder
from benchmark.timing import BATCH_SIZE
from benchmark.with_shardloader import start_ray
from benchmark.workloads import WORKLOADS, token_lengths
from loader import Buckets, Dataset, Loader, Packed, TokenBudget
from loader.iterator import tree_session_of
from loader.plans.planner import Planner, Position

EPOCHS = 5

# Each with a batch size that gives about as many records in a step as the plain one has.
WAYS: dict[str, tuple[Any, int]] = {
    "plain": (None, BATCH_SIZE),
    "Buckets": (Buckets("tokens"), BATCH_SIZE),
    "TokenBudget, 32,768": (TokenBudget("tokens", 32_768), 4 * BATCH_SIZE),
    "Packed to 2,048, best fit": (Packed("tokens", 2048), 16),
    "Packed to 2,048, concat": (Packed("tokens", 2048, method="concat"), 16),
}


class Outcome(NamedTuple):
    rate: float
    waste: float
    filler_rows: int


def measure(data: Dataset, batching: Any, batch_size: int, totals: tuple[int, int]) -> Outcome:
    """The first epoch is checked token by token, and isn't timed."""
    start_ray()
    with Loader(data, batch_size, shuffle=True, batching=batching) as loader:
        tokens = checksum = room = filler_rows = 0
        for batch in loader:
            rows = batch["tokens"][batch.mask]
            tokens, checksum = tokens + int(np.count_nonzero(rows)), checksum + int(rows.sum())
            room, filler_rows = room + rows.size, filler_rows + batch.pad
        started, delivered = time.perf_counter(), 0
        for _ in range(EPOCHS):
            delivered += sum(int(batch.lengths["tokens"][batch.mask].sum()) for batch in loader)
        seconds = time.perf_counter() - started
    if (tokens, checksum, delivered) != (*totals, EPOCHS * totals[0]):
        raise SystemExit(f"Wrong tokens with {batching}: {tokens, checksum, delivered}, for {totals}")
    return Outcome(EPOCHS * len(data) / seconds, 1 - tokens / room, filler_rows)


def compare(folder: Path, records: int, rounds: int) -> None:
    WORKLOADS["tokens"].make(folder, records)
    data = Dataset(folder)
    sums = np.array([(len(record["tokens"]), record["tokens"].sum()) for record in data]).sum(axis=0)
    outcomes: dict[str, list[Outcome]] = {name: [] for name in WAYS}
    for _ in range(rounds):
        for name, way in WAYS.items():
            outcomes[name].append(measure(data, *way, tuple(sums.tolist())))
    print(f"tokens: {records:,} records, median records per second (least to most)")
    plain = statistics.median(outcome.rate for outcome in outcomes["plain"])
    for name, runs in outcomes.items():
        rates = [run.rate for run in runs]
        print(
            f"  {name:<28}{statistics.median(rates):>10,.0f} ({min(rates):,.0f} to {max(rates):,.0f})  "
            f"{statistics.median(rates) / plain:.2f}x plain, {runs[0].waste:.2%} padding, "
            f"{runs[0].filler_rows} filler rows"
        )


def plan_large_epoch(records: int) -> None:
    """From a real loader, over arrays whose rows have those lengths but no bytes."""
    lengths = token_lengths(records, np.random.default_rng(0))
    empty_rows = [np.zeros((length, 0), np.uint8) for length in range(lengths.max() + 1)]
    data = Dataset.from_arrays({"tokens": empty_rows}).select(lengths)
    print(
        f"planning {records:,} records: seconds to gather their lengths or load them, then to plan an epoch"
    )
    for name, (batching, batch_size) in list(WAYS.items())[1:]:
        with Loader(data, batch_size, shuffle=True, batching=batching, workers=0) as loader:
            started = time.perf_counter()
            planner = tree_session_of(loader).planner()
            gathering, (counting, forming) = time.perf_counter() - started, _plan(planner, 0)
            tracemalloc.start()
            _plan(planner, 1)
            peak, held = tracemalloc.get_traced_memory()[1], loader.stats()["plan_bytes"]
            tracemalloc.stop()
        print(
            f"  {name:<28}{gathering:.2f} s, then {counting:.2f} s to its len and {forming:.2f} s for all "
            f"its steps; {held / 1e6:.0f} MB of lengths, and at most {peak / 1e6:.0f} MB more"
        )


def _plan(planner: Planner, epoch: int) -> tuple[float, float]:
    """The seconds to count its steps, and then to list every one's records."""
    started, position = time.perf_counter(), Position(epoch)
    planner.steps_left(position)
    counted = time.perf_counter()
    while left := planner.steps_left(position):
        position = planner.chunk(position, min(left, 64)).steps[-1].after
    return counted - started, time.perf_counter() - counted


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench sequences", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="runs of each way (default: 3)")
    parser.add_argument("--scale", type=float, default=1.0, help="share of the full record counts")
    options = parser.parse_args()
    with scratch_folder() as scratch:
        compare(scratch / "data", int(WORKLOADS["tokens"].records * options.scale), options.rounds)
        plan_large_epoch(int(10_000_000 * options.scale))


if __name__ == "__main__":
    main()
