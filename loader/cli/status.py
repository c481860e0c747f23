"""`loader status` for people."""

import time
from collections.abc import Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from loader.cli.wording import some
from loader.service.reports import Replacement

_REPLACEMENTS_SHOWN = 10


def print_status(status: dict[str, Any]) -> None:
    workers, trainers = status["workers"], status["trainers"]
    running = sum(worker["state"] == "running" for worker in workers)
    print(f"Service {status['name']!r}: {running} of {some(len(workers), 'worker')} running")
    print(f"Loaders held: {', '.join(status['loaders']) or 'none'}")
    _print_table(workers, ("worker", "state", "host", "pid", "calls", "queued"))
    for worker in workers:
        if worker["state"] == "failing":
            print(f"\nworker{worker['worker']}: {worker['problem']}")
            break
    _print_table(trainers, ("name", "job", "rank", "world_size", "host", "pid", "batches", "files"))
    if not trainers:
        print("\nNo trainers.")
    for replacement in (Replacement(**entry) for entry in status["replaced"][-_REPLACEMENTS_SHOWN:]):
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(replacement.time))
        print(f"\n{when} {replacement.describe()}")


def _print_table(rows: list[dict[str, Any]], columns: Sequence[str]) -> None:
    if not rows:
        return
    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*(Text("-" if row[column] is None else str(row[column])) for column in columns))
    console = Console()
    if not console.is_terminal:
        console.width = 1000  # a row to a line, for grep
    console.print("", table)
