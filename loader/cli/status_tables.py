"""`loader status` for people."""

import time
from typing import Any

from loader.cli.common import print_table, printable, some
from loader.cluster.protocol import Replacement
from workers.protocol.status import PHASES

_REPLACEMENTS_SHOWN = 10


def print_status(status: dict[str, Any]) -> None:
    workers, trainers = status["workers"], status["trainers"]
    running = sum(worker["state"] == "running" for worker in workers)
    print(f"Service {status['name']!r}: {running} of {some(len(workers), 'worker')} running")
    print(f"Loaders held: {', '.join(status['loaders']) or 'none'}")
    print_table(workers, ("worker", "state", "host", "pid", "calls", "queued"))
    print_table(
        [_time_of(each) for each in workers if each["calls"]], ("worker", *PHASES, "cache_hits", "shard_hits")
    )
    for worker in workers:
        if worker["state"] == "failing":
            print(f"\nworker{worker['worker']}: {worker['problem']}")
            break
    print_table(trainers, ("name", "job", "rank", "world_size", "host", "pid", "batches", "files"))
    print_table(
        list(map(_pace_of, trainers)),
        ("name", "rank", "waiting", "bottleneck", "retries", "skipped", "padding"),
    )
    if (starved := max(trainers, key=lambda each: each["wait_share"], default=None)) and starved["verdict"]:
        print("\n" + printable(f"{starved['name']}, rank {starved['rank']}: {starved['verdict']}"))
    if not trainers:
        print("\nNo trainers.")
    for replacement in (Replacement(**entry) for entry in status["replaced"][-_REPLACEMENTS_SHOWN:]):
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(replacement.time))
        print(f"\n{when} {replacement.describe()}")


def _time_of(worker: dict[str, Any]) -> dict[str, Any]:
    row = worker | {phase: f"{worker[f'{phase}_seconds']:.1f} s" for phase in PHASES}
    for kind in ("cache", "shard"):
        hits, misses = worker[f"{kind}_hits"], worker[f"{kind}_misses"]
        row[f"{kind}_hits"] = f"{hits / (hits + misses):.0%}" if hits + misses else None
    return row


def _pace_of(trainer: dict[str, Any]) -> dict[str, Any]:
    shares = {"waiting": f"{trainer['wait_share']:.0%}", "padding": f"{trainer['padding_share']:.0%}"}
    return trainer | shares | {"skipped": trainer["skipped_records"]}
