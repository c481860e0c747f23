"""Measures what should hold at scale, on the tokens workload: more records, files, trainers and ranks."""

import argparse
import itertools
import multiprocessing
import shutil
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from benchmark.machine import scratch_folder
from benchmark.timing import BATCH_SIZE
from benchmark.with_shardloader import start_ray
from benchmark.workloads import FILES, WORKLOADS
from loader import Dataset, Loader
from loader.dataset import from_tree, tree_of
from loader.iterator import tree_session_of
from workers.common.cache_dir import cache_folder
from workers.indexing.catalogs import catalog_of
from workers.ops import Files
from workers.orders.layout import cut_evenly
from workers.protocol.catalog import FileSummary

_ROUNDS = 3
_START_SECONDS, _TIMED_SECONDS = 8.0, 5.0
_RECORD_BYTES = 400


class Outcome(NamedTuple):
    indexing: float
    rate: float
    private_mb: float
    segments_mb: float


def _train(loader: Loader, begins_at: float | None) -> Outcome:
    """After an epoch that isn't timed; or, so that trainers compete throughout, from a set time."""
    with loader:
        start_ray()
        started = time.perf_counter()
        len(loader)
        indexing = time.perf_counter() - started
        if begins_at is None and (count := sum(batch.global_count for batch in loader)) != len(
            loader.dataset
        ):
            raise SystemExit(f"Wrong epoch: {count} records, for {loader}")
        begins_at, records = begins_at or time.time(), 0
        if time.time() > begins_at + 0.1:
            raise SystemExit("A trainer took too long to start")
        for batch in loader.forever():
            if (seconds := time.time() - begins_at) > _TIMED_SECONDS:
                break
            records += (BATCH_SIZE - batch.pad) * (seconds > 0)
        maps = psutil.Process().memory_maps()
    segments = sum(entry.rss for entry in maps if "memfd:" in entry.path)
    return Outcome(indexing, records / seconds, sum(entry.anonymous for entry in maps) / 1e6, segments / 1e6)


def _in_processes(loaders: list[Loader], begins_at: float | None = None) -> list[Outcome]:
    with ProcessPoolExecutor(len(loaders), multiprocessing.get_context("spawn")) as processes:
        return list(processes.map(_train, loaders, itertools.repeat(begins_at)))


def _write(folder: Path, seed: Path, files: int, records: int) -> None:
    """Copies of the seed's files, each of which has 100 records."""
    folder.mkdir()
    parts = itertools.cycle([path.read_bytes() for path in sorted(seed.iterdir())])
    for number in range(files):
        (folder / f"{number}.tfrecord").write_bytes(
            b"".join(itertools.islice(parts, records // files // 100))
        )


def sizes(scratch: Path, shapes: list[tuple[int, int]]) -> None:
    WORKLOADS["tokens"].make(seed := scratch / "seed", 100 * FILES)
    for files, records in shapes:
        _write(scratch / f"{files}-{records}", seed, files, records)
    outcomes: dict[tuple[int, int], list[Outcome]] = {shape: [] for shape in shapes}
    for _, (files, records) in itertools.product(range(_ROUNDS), shapes):
        shutil.rmtree(cache_folder() / "index-v2", ignore_errors=True)
        loader = Loader(Dataset(scratch / f"{files}-{records}"), BATCH_SIZE, shuffle=True)
        outcomes[files, records] += _in_processes([loader])
    for (files, records), runs in outcomes.items():
        indexing, rate, private, segments = np.median(runs, axis=0)
        print(
            f"{records:,} records in {files:,} files: indexed in {indexing:.2f} s, {rate:,.0f} records/s; "
            f"the trainer has {private:.0f} MB of its own and {segments:.0f} MB of segments",
            flush=True,
        )


def trainers(data: Dataset) -> None:
    def total(count: int) -> float:
        loaders = Loader(data, BATCH_SIZE, shuffle=True).split(count)
        return sum(outcome.rate for outcome in _in_processes(loaders, time.time() + _START_SECONDS))

    one, two, four = np.median([[total(count) for count in (1, 2, 4)] for _ in range(_ROUNDS)], axis=0)
    print(
        f"one trainer: {one:,.0f} records/s; two in all: {two / one:.2f}x; four: {four / one:.2f}x",
        flush=True,
    )


def ranks(data: Dataset, records: int) -> None:
    """With a made-up index of files of 100,000 records, since planning reads none."""
    source, shards = tree_of(data), cut_evenly(100_000, _RECORD_BYTES).tobytes()
    assert isinstance(source, Files)
    files = (
        FileSummary(f"{n}", 100_000 * _RECORD_BYTES, b"", 100_000, "tfrecord", shards)
        for n in range(records // 100_000)
    )
    data = from_tree(replace(source, indexed=catalog_of(tuple(files), source.opening)))
    loader, seconds = Loader(data, BATCH_SIZE, shuffle=True, rank=1023, world_size=1024, workers=0), []
    for share in np.linspace(0.01, 0.7, 99):
        state, started = (
            loader.state_dict() | {"epoch": 50, "consumed": int(share * records)},
            time.perf_counter(),
        )
        loader.load_state_dict(state)
        loaded = time.perf_counter()
        tree_session_of(loader).planner().chunk(loader._cursor.position, 1)
        seconds.append((loaded - started, time.perf_counter() - loaded))
    resuming, planning = 1e6 * np.median(seconds, axis=0)
    print(
        f"{records:,} records, 1,024 ranks: {resuming:.0f} us to load a state, {planning:.0f} us to plan a "
        "step"
    )


def main() -> None:
    argparse.ArgumentParser(prog="scripts/bench scale", description=__doc__).parse_args()
    with scratch_folder() as scratch:
        start_ray()
        sizes(scratch, [(100, 1_000_000), (100, 10_000_000), (1000, 1_000_000), (10_000, 1_000_000)])
        trainers(Dataset(scratch / "100-1000000"))
        for records in (10**6, 10**9):
            ranks(Dataset(scratch / "seed"), records)


if __name__ == "__main__":
    main()
