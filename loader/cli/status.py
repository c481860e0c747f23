"""`loader status` for people."""

import time
from typing import Any

from loader.cli.wording import print_table, some
from loader.service.reports import Replacement

_REPLACEMENTS_SHOWN = 10


def print_status(status: dict[str, Any]) -> None:
    workers, trainers = status["workers"], status["trainers"]
    running = sum(worker["state"] == "running" for worker in workers)
    print(f"Service {status['name']!r}: {running} of {some(len(workers), 'worker')} running")
    print(f"Loaders held: {', '.join(status['loaders']) or 'none'}")
    print_table(workers, ("worker", "state", "host", "pid", "calls", "queued"))
    for worker in workers:
        if worker["state"] == "failing":
            print(f"\nworker{worker['worker']}: {worker['problem']}")
            break
    print_table(trainers, ("name", "job", "rank", "world_size", "host", "pid", "batches", "files"))
    if not trainers:
        print("\nNo trainers.")
    for replacement in (Replacement(**entry) for entry in status["replaced"][-_REPLACEMENTS_SHOWN:]):
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(replacement.time))
        print(f"\n{when} {replacement.describe()}")
