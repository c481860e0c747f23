"""Small values on this node's disk, by key, in one SQLite file of a disk cache.

Shuffled requests fill it in any order, from several processes. A failure of any kind is only a miss.
"""

import sqlite3
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple

from workers.common.cache_dir import cache_folder
from workers.common.disk_caches import DiskCache, remove

_KEYS_PER_QUERY = 900
_SHARE_OF_LIMIT = 7 / 8  # for one file, so that making room never has to remove the one in use


class KeyedCache(NamedTuple):
    cache: DiskCache
    name: str
    page_bytes: int = 8192
    lock_seconds: float = 5.0

    def load(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        found = {}
        with suppress(sqlite3.Error, OSError), self._opened() as database:
            for start in range(0, len(keys), _KEYS_PER_QUERY):
                some = keys[start : start + _KEYS_PER_QUERY]
                query = f"SELECT key, crc, value FROM rows WHERE key IN ({','.join('?' * len(some))})"
                for key, crc, value in database.execute(query, some):
                    if isinstance(value, bytes) and crc == _crc(key, value):
                        found[key] = value
        return found

    def store(self, keys: Sequence[bytes], values: Sequence[bytes]) -> None:
        self.cache.make_room(sum(map(len, values)))
        pages = max(int(_SHARE_OF_LIMIT * (self.cache.limit or 0)) // self.page_bytes, 1)
        rows = list(zip(keys, map(_crc, keys, values), values, strict=True))
        with suppress(sqlite3.Error, OSError, OverflowError), self._opened() as database, database:
            database.execute(f"PRAGMA max_page_count = {pages}")
            database.executemany("INSERT OR REPLACE INTO rows VALUES (?, ?, ?)", rows)

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        """For one request, so that it may be cleared or forked at any time."""
        path = cache_folder() / f"{self.cache.name}-v1" / f"{self.name}.sqlite"
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with closing(sqlite3.connect(path, self.lock_seconds)) as database:
                database.executescript(
                    f"PRAGMA page_size = {self.page_bytes}; PRAGMA synchronous = OFF;"
                    "PRAGMA journal_mode = WAL;"
                    "CREATE TABLE IF NOT EXISTS rows (key BLOB PRIMARY KEY, crc INTEGER, value BLOB)"
                )
                yield database
        except sqlite3.DatabaseError as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                remove(path)
            raise


def _crc(key: bytes, value: bytes) -> int:
    return zlib.crc32(value, zlib.crc32(key))
