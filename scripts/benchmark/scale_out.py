"""Counts what one rank fetches from a web server: with lanes, from a manifest, and with a disk cache."""

import argparse
import ctypes
import gzip
import io
import itertools
import json
import multiprocessing
import os
import shutil
import tarfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmark.machine import in_new_process, scratch_folder
from benchmark.web_server import serve_files
from loader import Dataset, Loader
from workers.common.cache_dir import cache_folder
from workers.common.limits import Limits
from workers.indexing import cache, manifest
from workers.indexing.indexer import Indexer
from workers.protocol.catalog import Opening

_RECORDS, _RECORD_BYTES, _SEEDS = 2000, 1024, 4  # in a file, in a record, and the files that differ
_FILES_PER_LANE, _EPOCHS, _ROUNDS, _BATCH_SIZE = 16, 3, 3, 64
_KINDS = ("parquet", "jsonl.gz", "tar")


class Web:
    def __init__(self, folder: Path) -> None:
        spawn = multiprocessing.get_context("spawn")
        self.folder, ports = folder, spawn.Queue()
        self.sent: Any = spawn.Value(ctypes.c_int64)
        self.requests: Any = spawn.Value(ctypes.c_int64)
        spawn.Process(target=serve_files, args=(folder, self.sent, self.requests, ports), daemon=True).start()
        self.url = f"http://127.0.0.1:{ports.get()}"

    def corpus(self, kind: str, files: int) -> tuple[str, int]:
        """The URL of its manifest, and its size. Its files are links to a few, so that it takes no room."""
        folder, seeds = self.folder / f"{kind}-{files}", [self._seed(kind, seed) for seed in range(_SEEDS)]
        if not folder.exists():
            folder.mkdir()
            entries, path = [], folder / "all.manifest"
            for number, seed in zip(range(files), itertools.cycle(seeds), strict=False):
                (link := folder / f"{number}.{kind}").symlink_to(seed.summary.path)
                entries.append(replace(seed, summary=replace(seed.summary, path=str(link))))
            with open(path, "wb") as out:
                manifest.write(out, str(path), entries, None, "", ())
        size = files * sum(seed.summary.size for seed in seeds) // _SEEDS
        return f"{self.url}/{folder.name}/all.manifest", size

    def _seed(self, kind: str, seed: int) -> cache.Entry:
        if not (path := self.folder / f"{seed}.{kind}").exists():
            random = np.random.default_rng(seed)
            _write(path, [random.bytes(_RECORD_BYTES // 2).hex() for _ in range(_RECORDS)])
        Indexer().summarise(str(path), Opening(None, Limits.from_environment()))
        entry = cache.load(str(path), with_body=True)
        assert entry is not None
        return entry


def _write(path: Path, texts: list[str]) -> None:
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"txt": texts}), path, use_dictionary=False)
    elif path.suffix == ".gz":
        path.write_bytes(gzip.compress("".join(json.dumps({"txt": text}) + "\n" for text in texts).encode()))
    else:
        with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as archive:
            for number, text in enumerate(texts):
                (member := tarfile.TarInfo(f"{number}.txt")).size = len(text)
                archive.addfile(member, io.BytesIO(text.encode()))


def _epochs(web: Web, url: str, epochs: int, **options: Any) -> tuple[list[int], float]:
    """The bytes fetched in each, and the CPU time for a record."""
    with Loader(Dataset(url), _BATCH_SIZE, shuffle=True, workers=0, **options) as loader:
        loader.describe()
        sent, records, started = [web.sent.value], 0, time.process_time()
        for _ in range(epochs):
            records += sum(_BATCH_SIZE - batch.pad for batch in loader)
            sent.append(web.sent.value)
        return np.diff(sent).tolist(), (time.process_time() - started) / records


def _cpu_alone(url: str, window: int, steps: int) -> float:
    with Loader(Dataset(url), _BATCH_SIZE, shuffle=True, shuffle_window=window, workers=0) as loader:
        loader.describe()
        started = time.process_time()
        records = sum(len(batch.mask) for batch in itertools.islice(loader, steps))
        return (time.process_time() - started) / records


def shares(web: Web) -> None:
    for kind in _KINDS:
        for lanes in (64, 1024):
            url, size = web.corpus(kind, lanes * _FILES_PER_LANE)
            runs = []
            for rank in range(1, _ROUNDS + 1):
                shutil.rmtree(cache_folder(), ignore_errors=True)
                fetched, cpu = _epochs(web, url, _EPOCHS, rank=17 * rank, world_size=lanes, lanes=lanes)
                shutil.rmtree(cache_folder(), ignore_errors=True)
                share = _FILES_PER_LANE * _RECORDS
                lone = _cpu_alone(url, share // 4, _EPOCHS * share // _BATCH_SIZE)  # with a lane's window
                runs.append(
                    (fetched[0] * lanes / size, np.mean(fetched[1:]) * lanes / size, 1e6 * cpu, cpu / lone)
                )
            first, later, micros, ratio = np.median(runs, axis=0)
            print(
                f"{kind}, one rank of {lanes:,}: fetched {first:.2f} times its share in the first epoch and "
                f"{later:.2f} in later ones; {micros:.1f} us a record, {ratio:.2f} of a lone trainer's CPU",
                flush=True,
            )


def _seconds_to_first_batch(url: str) -> float:
    started = time.perf_counter()
    next(iter(Loader(Dataset(url), _BATCH_SIZE, shuffle=True, shuffle_window=4 * _RECORDS, workers=0)))
    return time.perf_counter() - started


def starts(web: Web) -> None:
    urls = {files: web.corpus("parquet", files)[0] for files in (1000, 100_000)}
    for files, url in urls.items():
        runs = []
        for _ in range(_ROUNDS):
            shutil.rmtree(cache_folder(), ignore_errors=True)
            before = web.requests.value
            runs.append((in_new_process(_seconds_to_first_batch, url), web.requests.value - before))
        seconds, requests = np.median(runs, axis=0)
        print(f"A manifest of {files:,} files: first batch after {seconds:.2f} s and {requests:.0f} requests")


def disk_cache(web: Web) -> None:
    url, size = web.corpus("parquet", 128)
    for share in (1.1, 0.5):
        shutil.rmtree(cache_folder(), ignore_errors=True)
        options = {"disk_cache": int(share * size), "shuffle_window": 4 * _RECORDS}
        first, second = _epochs(web, url, 2, **options)[0]
        before = web.sent.value
        _epochs(web, url, 1, **options)
        print(
            f"A disk cache of {share} times the data: fetched {first / size:.1%} in the first epoch, "
            f"{second / size:.2%} in the second, and {(web.sent.value - before) / size:.2%} after a restart"
        )


def main() -> None:
    parts = {"shares": shares, "starts": starts, "disk-cache": disk_cache}
    parser = argparse.ArgumentParser(prog="scripts/bench scale-out", description=__doc__)
    parser.add_argument("--only", choices=parts, help="default: each in turn")
    only = parser.parse_args().only
    with scratch_folder() as scratch:
        os.mkdir(folder := scratch / "web")
        web = Web(folder)
        for name in [only] if only else parts:
            parts[name](web)


if __name__ == "__main__":
    main()
