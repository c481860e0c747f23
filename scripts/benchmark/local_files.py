"""Measures large local corpora: very many files, pages that aren't in memory, and resuming a packed epoch."""

import argparse
import itertools
import os
import resource
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmark.machine import in_new_process, scratch_folder
from benchmark.timing import BATCH_SIZE
from benchmark.workloads import token_lengths, write_examples
from loader import Dataset, Loader, Packed

_ROUNDS, _RECORDS = 3, 1_000_000


def _epoch_seconds(loader: Loader) -> float:
    started = time.perf_counter()
    if sum(batch.global_count for batch in loader) != len(loader.dataset):
        raise SystemExit(f"Wrong epoch, for {loader}")
    return time.perf_counter() - started


def _epochs_of(folder: Path) -> list[float]:
    len(loader := Loader(Dataset(folder), BATCH_SIZE, shuffle=True, workers=0))
    return [_epoch_seconds(loader) for _ in range(1 + _ROUNDS)]


def many_files(scratch: Path) -> None:
    random, parts = np.random.default_rng(0), []
    for _ in range(200):
        records = ({"tokens": random.integers(50_000, size=n)} for n in token_lengths(10, random))
        write_examples(path := scratch / "part", records)
        parts.append(path.read_bytes())
        path.unlink()
    for files in (1000, 20_000, 100_000):
        (folder := scratch / str(files)).mkdir()
        endless = itertools.cycle(parts)
        for number in range(files):
            (folder / str(number)).write_bytes(b"".join(itertools.islice(endless, _RECORDS // files // 10)))
        first, *later = (1e6 * seconds / _RECORDS for seconds in in_new_process(_epochs_of, folder))
        print(
            f"{files:,} files: {np.median(later):.2f} us a record, and {first:.2f} in the first epoch",
            flush=True,
        )


def _forget_pages(folder: Path) -> None:
    for path in folder.iterdir():
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _cold_epoch(folder: Path) -> float:
    loader = Loader(Dataset(folder), BATCH_SIZE, shuffle=True, workers=1, executor="threads")
    loader.describe()
    _forget_pages(folder)
    return _epoch_seconds(loader)


def _cold_read(folder: Path) -> float:
    _forget_pages(folder)
    started, piece = time.perf_counter(), bytearray(4 << 20)
    for path in folder.iterdir():
        with open(path, "rb", buffering=0) as file:
            while file.readinto(piece):
                pass
    return time.perf_counter() - started


def cold_pages(scratch: Path) -> None:
    random = np.random.default_rng(0)
    write_examples(seed := scratch / "seed", ({"x": random.bytes(3072)} for _ in range(20_000)))
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:  # which is on a disk
        for number in range(32):
            Path(name, str(number)).write_bytes(seed.read_bytes())
        runs = [(_cold_read(Path(name)), in_new_process(_cold_epoch, Path(name))) for _ in range(_ROUNDS)]
    read, epoch = 32 * seed.stat().st_size / 1e6 / np.median(runs, axis=0)
    print(f"From an empty page cache: {read:,.0f} MB/s in sequence, and {epoch / read:.2f} of that shuffled")


def _packed(folder: Path) -> Loader:
    batching = Packed("tokens", 2048)
    return Loader(Dataset(folder), 8, shuffle=True, shuffle_window=200_000, batching=batching, workers=0)


def _state_in_an_epoch(folder: Path) -> dict[str, Any]:
    """Half way through it."""
    next(iter(loader := _packed(folder)))
    return loader.state_dict() | {"consumed": len(loader) // 2 * 8}


def _resume(folder: Path, state: dict[str, Any]) -> tuple[float, float]:
    started = time.perf_counter()
    (loader := _packed(folder)).load_state_dict(state)
    next(iter(loader))
    return time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def packed_resume(scratch: Path) -> None:
    lengths = token_lengths(100_000, np.random.default_rng(0))
    tokens = pa.ListArray.from_arrays(np.r_[0, lengths.cumsum()], np.ones(lengths.sum(), np.int8))
    pq.write_table(pa.table({"tokens": tokens}), seed := scratch / "seed.parquet", row_group_size=25_000)
    for files in (20, 200):
        (folder := scratch / f"packed-{files}").mkdir()
        for number in range(files):
            os.link(seed, folder / f"{number}.parquet")
        state = in_new_process(_state_in_an_epoch, folder)
        seconds, peak = np.median([in_new_process(_resume, folder, state) for _ in range(_ROUNDS)], axis=0)
        print(
            f"Resuming Packed among {files * len(lengths):,} records: {seconds:.2f} s, at most {peak:.0f} MiB"
        )


def main() -> None:
    parts = {"many-files": many_files, "cold-pages": cold_pages, "packed-resume": packed_resume}
    parser = argparse.ArgumentParser(prog="scripts/bench local-files", description=__doc__)
    parser.add_argument("--only", choices=parts, help="default: each in turn")
    only = parser.parse_args().only
    for name in [only] if only else parts:
        with scratch_folder() as scratch:
            parts[name](scratch)


if __name__ == "__main__":
    main()
