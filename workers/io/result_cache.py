"""The rows that `Dataset.cache` keeps on this node's disk, in an SQLite file for each lineage.

Shuffled requests fill it in any order, from several processes. A failure of any kind is only a miss.
"""

import sqlite3
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress

from workers.common.cache_dir import cache_folder
from workers.common.disk_caches import RESULTS, remove

_KEYS_PER_QUERY, _PAGE_BYTES, _LOCK_SECONDS = 900, 8192, 5.0
_SHARE_OF_LIMIT = 7 / 8  # for one lineage, so that making room never has to remove the file in use


def load(lineage: str, keys: Sequence[bytes]) -> dict[bytes, bytes]:
    found = {}
    with suppress(sqlite3.Error, OSError), _opened(lineage) as database:
        for some in (keys[start : start + _KEYS_PER_QUERY] for start in range(0, len(keys), _KEYS_PER_QUERY)):
            query = f"SELECT key, crc, value FROM rows WHERE key IN ({','.join('?' * len(some))})"
            for key, crc, value in database.execute(query, some):
                if isinstance(value, bytes) and crc == _crc(key, value):
                    found[key] = value
    return found


def store(lineage: str, keys: Sequence[bytes], values: Sequence[bytes]) -> None:
    RESULTS.make_room(sum(map(len, values)))
    with suppress(sqlite3.Error, OSError, OverflowError), _opened(lineage) as database, database:
        database.execute(
            f"PRAGMA max_page_count = {max(int(_SHARE_OF_LIMIT * (RESULTS.limit or 0)) // _PAGE_BYTES, 1)}"
        )
        rows = zip(keys, map(_crc, keys, values), values, strict=True)
        database.executemany("INSERT OR REPLACE INTO rows VALUES (?, ?, ?)", rows)


def _crc(key: bytes, value: bytes) -> int:
    return zlib.crc32(value, zlib.crc32(key))


@contextmanager
def _opened(lineage: str) -> Iterator[sqlite3.Connection]:
    """For one request, so that it may be cleared or forked at any time."""
    path = cache_folder() / "results-v1" / f"{lineage}.sqlite"
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(path, _LOCK_SECONDS)) as database:
            database.executescript(
                f"PRAGMA page_size = {_PAGE_BYTES}; PRAGMA synchronous = OFF; PRAGMA journal_mode = WAL;"
                "CREATE TABLE IF NOT EXISTS rows (key BLOB PRIMARY KEY, crc INTEGER, value BLOB)"
            )
            yield database
    except sqlite3.DatabaseError as error:
        if getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            remove(path)
        raise
