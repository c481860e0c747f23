"""Files that records name: photos by a CSV of paths, and small files from a distant server."""

import argparse
import multiprocessing
import sys
import time
from multiprocessing.queues import Queue
from pathlib import Path

from benchmark import photos
from benchmark.contenders import OURS, Contender, print_table, take_turns
from benchmark.machine import scratch_folder
from benchmark.timing import Job
from benchmark.web_server import QuietHandler, serve
from benchmark.with_named_files import VARIANTS
from benchmark.with_shardloader import start_ray
from loader import Dataset, File, Loader

_PHOTOS, _SMALL_FILES, _SMALL_BYTES, _LATENCY_SECONDS = 4000, 4096, 10_000, 0.05


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench named-files", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="runs of each contender (default: 3)")
    parser.add_argument("--photos", type=Path, help="a folder of JPEGs to repeat (default: made-up ones)")
    options = parser.parse_args()

    with scratch_folder() as scratch:
        folder = scratch / "data"
        job = Job("photos", "", str(folder), _PHOTOS, photos.make(folder, _PHOTOS, options.photos), 0.0)
        paths = [path.relative_to(folder) for path in sorted(folder.glob("classes/*/*"))]
        lines = [f"{path},{int(path.parent.name)}\n" for path in paths]
        (folder / "photos.csv").write_text("".join(["path,label\n", *lines]))
        contenders = [Contender(f"{OURS}, {v}", v, sys.executable, "with_named_files") for v in VARIANTS]
        print_table(f"photos: {_PHOTOS:,} records", take_turns(contenders, job, options.rounds, scratch))
    _fetch_from_afar(options.rounds)


def _fetch_from_afar(rounds: int) -> None:
    ports: Queue[int] = multiprocessing.Queue()
    multiprocessing.Process(target=_serve, args=(ports,), daemon=True).start()
    file = File("id", f"http://127.0.0.1:{ports.get()}/files")
    data = Dataset.from_arrays({"id": list(range(_SMALL_FILES))}).decode(data=file)
    start_ray()
    for _ in range(rounds):
        with Loader(data, 64, shuffle=True, workers=1) as loader:
            started = time.perf_counter()
            size = sum(len(each) for batch in loader for each in batch["data"])
            rate = _SMALL_FILES / (time.perf_counter() - started)
        if size != _SMALL_FILES * _SMALL_BYTES:
            raise SystemExit(f"Wrong epoch: {size:,} bytes")
        print(f"One worker, with {1000 * _LATENCY_SECONDS:.0f} ms of latency: {rate:,.0f} files a second")


def _serve(ports: "Queue[int]") -> None:
    class Handler(QuietHandler):
        def do_GET(self) -> None:
            time.sleep(_LATENCY_SECONDS)
            self.send_response(200)
            self.send_header("Content-Length", str(_SMALL_BYTES))
            self.end_headers()
            self.wfile.write(bytes(_SMALL_BYTES))

    serve(Handler, ports)


if __name__ == "__main__":
    main()
