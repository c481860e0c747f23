"""The caches in the user's cache folder: which files are theirs, and how large they may grow."""

import os
import re
import secrets
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from workers.common.arguments import byte_size
from workers.common.cache_dir import cache_folder

_KEY, _PARTIAL = "[0-9a-f]{32}", r"tmp\w{8}\.partial"
_DATABASE = rf"{_KEY}\.sqlite(-wal|-shm)?"
_CHECKS = 16  # of a cache's size, on average, in the time that it takes to fill


class DiskCache(NamedTuple):
    """Only the files whose paths within the cache folder match `pattern` are ever counted or removed."""

    name: str
    pattern: str
    usual_limit: int | None  # or it has a rule of its own
    is_optional: bool = False  # so a limit of 0 turns it off

    @property
    def limit(self) -> int | None:
        variable = f"SHARDLOADER_MAX_{self.name.upper()}_CACHE"
        given = self.usual_limit and os.environ.get(variable, "").strip()
        if self.is_optional and given == "0":
            return 0
        return byte_size(variable, given) if given else self.usual_limit

    def files(self) -> Iterator[tuple[Path, os.stat_result]]:
        root = cache_folder()
        for top in root.glob(f"{self.name}-v*"):
            for folder, _, names in os.walk(top):
                for path in (Path(folder, name) for name in names):
                    if re.fullmatch(rf"{self.name}-v\d+/({self.pattern})", str(path.relative_to(root))):
                        with suppress(OSError):
                            yield path, path.lstat()

    def make_room(self, size: int) -> None:
        """For so many more bytes, by removing the oldest files.

        Looking costs a listing, so it is done at random, which needs no agreement among processes.
        """
        if not (limit := self.limit) or secrets.randbelow(limit) >= _CHECKS * on_disk(size):
            return
        files = sorted(self.files(), key=lambda file: max(file[1].st_atime, file[1].st_mtime))
        excess = size + sum(on_disk(status.st_size) for _, status in files) - limit * (1 - 1 / _CHECKS)
        for path, status in files:
            if excess <= 0:
                break
            remove(path)
            excess -= on_disk(status.st_size)


def on_disk(size: int) -> int:
    return -(-size // 4096) * 4096


def remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


INDEXES = DiskCache("index", f"{_KEY}|{_PARTIAL}", 16 << 30)
LENGTHS = DiskCache("lengths", rf"{_KEY}/(\d+-\d+-[0-9a-f]{{8}}(\.lock)?|{_KEY}|{_PARTIAL})", 16 << 30)
MARKS = DiskCache("marks", _KEY, 4 << 30)
PLANS = DiskCache("plans", f"{_KEY}|{_PARTIAL}", 16 << 30)
RESULTS = DiskCache("results", _DATABASE, 64 << 30)
JPEG = DiskCache("jpeg", _DATABASE, 16 << 30, is_optional=True)
REMOTE = DiskCache("remote", f"{_KEY}/({_KEY}|{_PARTIAL}|used)|size", None)

DISK_CACHES = {cache.name: cache for cache in (INDEXES, LENGTHS, PLANS, MARKS, RESULTS, JPEG, REMOTE)}
