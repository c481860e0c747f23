"""Marks: where in a source's blocks a lane's row begins. They are a cache, which makes resuming quick."""

import bisect
import json
import math
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from loader.state.checkpoint import not_a_state
from loader.streams.addresses import Address
from workers.common.cache_dir import cache_folder
from workers.common.disk_caches import MARKS
from workers.ops.base import digest_of

# PyTorch's distributed checkpoint loads only the keys that the new loader has, and raises if one is missing.
# That loader may not know the number of lanes yet. So a job's states always have these keys between them.
KEYS = 1024
_MOST_GROWTH = 16  # of the number of ranks, for which a key past the lanes has a copy of one's marks

_MOST_KEPT = 4096
_ENTRY = struct.Struct("<8qI")  # a mark and its CRC-32


class Mark(NamedTuple):
    """`row` begins `skipped` items into a block, which lacked the files of the first `exclusions`.

    `history` is a checksum of those, and `check` one of the block's records.
    """

    row: int
    skipped: int
    passes: int
    group: int
    block: int
    exclusions: int
    history: int
    check: int

    @property
    def address(self) -> Address:
        return Address(self.passes, self.group, self.block)


Key: TypeAlias = tuple[str, int]  # a source's name and a lane


class Marks:
    """One thread may add to them while another looks. `identity` says all that a source's rows depend on."""

    def __init__(
        self, texts: Iterable[str], identity: Callable[[str], str], adds_to_cache: bool = True
    ) -> None:
        self._adds_to_cache = adds_to_cache
        self._known: dict[Key, list[Mark]] = {}
        self._identity = identity
        for text in texts:
            for key, mark in _parsed(text):
                self._remember(key, mark)

    def add(self, key: Key, mark: Mark) -> None:
        if self._remember(key, mark) and self._adds_to_cache:
            entry, path = struct.pack("<8q", *mark), self._path(key)
            MARKS.make_room(0 if path.exists() else _ENTRY.size)
            # Ranks that share a lane may append at once, so each entry has its own checksum.
            with suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                with open(path, "ab", buffering=0) as file:
                    file.write(bytes(-file.tell() % _ENTRY.size) + _ENTRY.pack(*mark, zlib.crc32(entry)))

    def latest(self, key: Key, row: int, is_sound: Callable[[Mark], bool]) -> Mark | None:
        """Of those in memory, the last that isn't past the row."""
        known = self._known.get(key, [])
        return next(
            filter(is_sound, reversed(known[: bisect.bisect_right(known, row, key=lambda m: m.row)])), None
        )

    def latest_cached(self, key: Key, row: int, is_sound: Callable[[Mark], bool]) -> Mark | None:
        try:
            data = self._path(key).read_bytes()
        except OSError:
            return None
        entries = _ENTRY.iter_unpack(data[: len(data) - len(data) % _ENTRY.size])
        for *numbers, crc in sorted((each for each in entries if each[0] <= row), reverse=True):
            if zlib.crc32(struct.pack("<8q", *numbers)) == crc and is_sound(Mark(*numbers)):
                return Mark(*numbers)
        return None

    def forget_cached(self, key: Key) -> None:
        with suppress(OSError):
            os.unlink(self._path(key))

    def _remember(self, key: Key, mark: Mark) -> bool:
        known = self._known.get(key, [])
        if known and mark.row <= known[-1].row and mark in known:
            return False
        self._known[key] = sorted([*known[-_MOST_KEPT:], mark])  # a new list, for other threads' sake
        return True

    def _path(self, key: Key) -> Path:
        return cache_folder() / "marks-v1" / digest_of(f"{self._identity(key[0])} {key[1]}")


def by_key(
    marks: Mapping[int, Mapping[str, Mark]], lanes: int, rank: int, world_size: int, knows_lanes: bool
) -> dict[str, str | None]:
    """A rank's marks, by lane, as its state has them. Key k is for lane k modulo the number of lanes."""
    step = math.gcd(lanes, world_size)
    keys = {each % KEYS for each in range(rank, max(KEYS, world_size), world_size)}
    keys |= {lane % KEYS for lane in range(rank % step, lanes, step) if knows_lanes}
    held: dict[int, set[int]] = {
        key: {key % lanes} if key < _MOST_GROWTH * lanes else set() for key in sorted(keys)
    }
    for lane in marks.keys() - set().union(*held.values()):
        held.get(lane % KEYS, held[min(keys)]).add(lane)
    texts = {key: {lane: marks[lane] for lane in sorted(own) if marks.get(lane)} for key, own in held.items()}
    return {
        str(key): json.dumps(each, separators=(",", ":")) if each else None for key, each in texts.items()
    }


def texts_in(states: Iterable[Mapping[str, Any]]) -> tuple[str, ...]:
    try:
        texts = tuple({text: None for state in states for text in state["marks"].values() if text})
        for text in texts:
            list(_parsed(text))
    except (AttributeError, TypeError, ValueError, struct.error):
        raise not_a_state("its marks are not as they were saved") from None
    return texts


def _parsed(text: str) -> Iterator[tuple[Key, Mark]]:
    for lane, by_source in json.loads(text).items():
        for name, numbers in by_source.items():
            struct.pack("<8Q", *numbers)  # which raises unless they are whole and not negative
            yield (name, int(lane)), Mark(*numbers)
