"""Measures what remote shards cost in bytes and memory, and how well a window mixes class-sorted files."""

import argparse
import ctypes
import gzip
import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.queues import Queue
from multiprocessing.synchronize import Barrier
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from benchmark.web_server import serve_files
from benchmark.workloads import write_examples
from loader import Dataset, Loader
from loader.iterator import tree_session_of
from workers.columns.column import Array
from workers.orders.lanes import Lanes
from workers.orders.layout import Layout, cut_evenly
from workers.orders.shuffle import Order, default_window

_TRAINERS = _WORKERS = 4
_BATCH_SIZE = 39  # which leaves the last step with filler
_RECORD_BYTES, _FILE_RECORDS = 16 << 10, 1000
_WINDOWS = 10  # in the data
_EPOCHS = 2


def _write_tfrecord(path: Path, ids: range, images: Array) -> None:
    write_examples(path, ({"id": [i], "image": row.tobytes()} for i, row in zip(ids, images, strict=True)))


def _write_gzip(path: Path, ids: range, images: Array) -> None:
    _write_tfrecord(path, ids, images)
    path.write_bytes(gzip.compress(path.read_bytes(), 1))


def _write_parquet(path: Path, ids: range, images: Array) -> None:
    table = pa.table({"id": ids, "image": [row.tobytes() for row in images]})
    pq.write_table(table, path, row_group_size=500, use_dictionary=False, write_batch_size=64)


_WRITERS: dict[str, Callable[[Path, range, Array], None]] = {
    "TFRecord": _write_tfrecord,
    "gzip TFRecord": _write_gzip,
    "Parquet": _write_parquet,
}


def _train(loader: Loader, step: Barrier, sent: Any, results: "Queue[list[tuple[int, int]]]") -> None:
    epochs = []
    for _ in range(_EPOCHS):
        total = 0
        for batch in loader:
            total += int(batch["id"][batch.mask].sum())
            step.wait()
        epochs.append((total, sent.value))
    results.put(epochs)


class _WorkerMemory(threading.Thread):
    """The most that the workers' private memory grows, in total. Batches are in the trainers' segments."""

    def __init__(self, workers: list[psutil.Process]) -> None:
        super().__init__(daemon=True)
        self._workers = workers
        self._start_bytes = self._now()
        self.most, self.is_done = 0, False

    def _now(self) -> int:
        return sum(info.rss - info.shared for info in (worker.memory_info() for worker in self._workers))

    def run(self) -> None:
        while not self.is_done:
            with suppress(psutil.Error):
                self.most = max(self.most, self._now() - self._start_bytes)
            time.sleep(0.02)


def fetching(kind: str, scratch: Path, files: int) -> str:
    (folder := scratch / "data").mkdir()
    random, count = np.random.default_rng(0), files * _FILE_RECORDS
    for number in range(files):
        images = random.integers(0, 256, (_FILE_RECORDS, _RECORD_BYTES), np.uint8)
        _WRITERS[kind](
            folder / str(number), range(number * _FILE_RECORDS, (number + 1) * _FILE_RECORDS), images
        )
    size = sum(path.stat().st_size for path in folder.iterdir())

    spawn = multiprocessing.get_context("spawn")
    sent, ports, results, step = (
        spawn.Value(ctypes.c_int64),
        spawn.Queue(),
        spawn.Queue(),
        spawn.Barrier(_TRAINERS),
    )
    server = spawn.Process(
        target=serve_files, args=(folder, sent, spawn.Value(ctypes.c_int64), ports), daemon=True
    )
    server.start()
    pattern = f"http://127.0.0.1:{ports.get()}/{{0..{files - 1}}}"
    indexed = Dataset(pattern)
    len(indexed)  # here, so that the workers start the run with their memory untouched
    with Loader(indexed, 1, workers=_WORKERS, shuffle_window=1) as probe:
        tree_session_of(probe).await_workers()
        executor: Any = tree_session_of(probe).executor()
        memory = _WorkerMemory([psutil.Process(p.where.pid) for p in executor.connect().handles.workers])
    sent.value = 0
    memory.start()

    loader = Loader(
        Dataset(pattern), _BATCH_SIZE, shuffle=True, shuffle_window=count // _WINDOWS, workers=_WORKERS
    )
    trainers = [
        spawn.Process(target=_train, args=(each, step, sent, results)) for each in loader.split(_TRAINERS)
    ]
    for trainer in trainers:
        trainer.start()
    by_rank = [results.get(timeout=600) for _ in trainers]
    memory.is_done = True
    for process in trainers:
        process.join()
    server.kill()
    for epoch in zip(*by_rank, strict=True):
        if sum(total for total, _ in epoch) != count * (count - 1) // 2:
            raise SystemExit(f"Wrong records in an epoch of {kind}")
    first, second = (max(bytes_sent for _, bytes_sent in epoch) for epoch in zip(*by_rank, strict=True))
    return (
        f"{kind}, {size / 1e6:,.0f} MB: fetched {first / size:.2f}x by the end of the first epoch, and "
        f"{(second - first) / size:.2f}x in the second; workers grew by "
        f"{memory.most / (size / _WINDOWS):.1f} windows"
    )


def mixing() -> str:
    """For ImageNet's sizes, with each class's records together."""
    count, classes, record_bytes, batch = 1_281_167, 1000, 110_000, 1024
    lines = ["Classes in a batch of 1,024 from class-sorted files, on average and at least:"]
    for name, shard_bytes in (("8 MiB shards", 0), ("140 MB compressed files", 140e6)):
        shards = cut_evenly(count, record_bytes * (8 << 20) // int(shard_bytes or 8 << 20))
        shards[:, 1] = shards[:, 0] * record_bytes
        layout, found = Layout.of(shards, is_cached=True), []
        for window_bytes in (1 << 28, 1 << 30, 1 << 32, 1 << 34, count * record_bytes):
            order = Order(count, True, 0, window_bytes // record_bytes, layout)
            labels = order.records(0, np.arange(count // batch * batch)) * classes // count
            distinct = [len(np.unique(row)) for row in labels.reshape(-1, batch)]
            label = f"{window_bytes / 2**30:g} GiB" if window_bytes <= 1 << 34 else "all"
            found.append(f"{label} {np.mean(distinct):.0f} ({min(distinct)})")
        lines.append(f"  {name}: {', '.join(found)}")
        found = []
        for lanes in (8, 64, 1024):
            order = Order(count, True, 0, default_window(layout, lanes), layout, lanes)
            places = Lanes(lanes, count).in_sequence(np.arange(count // batch * batch))
            distinct = [
                len(np.unique(row))
                for row in (order.records(0, places) * classes // count).reshape(-1, batch)
            ]
            found.append(f"{lanes:,} lanes {np.mean(distinct):.0f} ({min(distinct)})")
        lines.append(f"  {name}, with default windows: {', '.join(found)}")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench shards", description=__doc__)
    parser.add_argument("--files", type=int, default=120, help="of 16 MB each (default: 120)")
    parser.add_argument("--kind", choices=_WRITERS, help="default: each in turn")
    options = parser.parse_args()
    if options.kind is None:
        print(mixing(), flush=True)
        for kind in _WRITERS:  # each with new workers, whose memory the last hasn't touched
            subprocess.run(
                [sys.executable, "-m", "benchmark.shards", *sys.argv[1:], "--kind", kind], check=True
            )
        return
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SHARDLOADER_CACHE_DIR"] = f"{scratch}/cache"
        print(fetching(options.kind, Path(scratch), options.files), flush=True)


if __name__ == "__main__":
    main()
