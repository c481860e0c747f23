"""`loader cache`: shows and clears this machine's caches."""

from typing import Annotated

import typer

from loader import ConfigError
from loader.cli.common import print_table
from workers.common.cache_dir import cache_folder
from workers.common.disk_caches import DISK_CACHES, remove
from workers.common.errors import suggest


def cache(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME]...", help="Caches.  [default: all]")
    ] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Remove their files first.")] = False,
) -> None:
    """Show the caches on this machine's disk. Clearing one costs only time, even while jobs run."""
    for name in names or ():
        if name not in DISK_CACHES:
            raise ConfigError(f"There is no cache {name!r}. {suggest(name, DISK_CACHES)}")
    rows = []
    for each in map(DISK_CACHES.__getitem__, names or DISK_CACHES):
        for path, _ in list(each.files()) if clear else ():
            remove(path)
        sizes = [status.st_size for _, status in each.files()]
        limit = f"{each.limit:,}" if each.limit else "disk_cache="
        rows.append(
            {"cache": each.name, "files": f"{len(sizes):,}", "bytes": f"{sum(sizes):,}", "limit": limit}
        )
    print(cache_folder())
    print_table(rows)
