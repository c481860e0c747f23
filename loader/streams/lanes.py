"""One source's rows in one lane, made from its blocks."""

import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from loader.streams.addresses import Address
from loader.streams.fetching import Fetcher
from loader.streams.held import Documents, Held
from loader.streams.marks import Mark, Marks
from loader.streams.sources import Source
from workers.columns.buffers import Allocate
from workers.columns.column import Column, Flags, Numbers
from workers.common.errors import ConfigError, StateError
from workers.ops.files import are_from
from workers.orders.passes import MOST_EMPTY_PASSES
from workers.protocol.blocks import Dropped


class LaneExclusion(NamedTuple):
    """From this row of the lane and source on, the files with these numbers are left out."""

    row: int
    files: tuple[int, ...]


class Piece(NamedTuple):
    """Some rows, with the bad records since the last piece, and the lane's `passes` so far."""

    columns: dict[str, Column]
    documents: Documents
    dropped: list[Dropped]
    passes: float


def is_sound(mark: Mark, exclusions: Sequence[LaneExclusion]) -> bool:
    """Whether the mark holds for a lane with this history."""
    applied, later = exclusions[: mark.exclusions], exclusions[mark.exclusions :]
    return mark.history == _checksum(applied) and all(each.row >= mark.row for each in later)


def _checksum(exclusions: Sequence[LaneExclusion]) -> int:
    return zlib.crc32(ascii([tuple(each) for each in exclusions]).encode())


class Lane:
    """Given the blocks that it has read only to find its place, `replaying` says how many to ask for."""

    def __init__(
        self,
        source: Source,
        number: int,
        fetcher: Fetcher,
        marks: Marks,
        exclusions: Sequence[LaneExclusion],
        skips_bad: bool,
        replaying: Callable[[int], int],
    ) -> None:
        self.fetcher = fetcher
        self._source, self._key, self._addresses = source, (source.name, number), fetcher.addresses
        self._marks, self._exclusions, self._skips_bad = marks, exclusions, skips_bad
        self._replaying = replaying
        self._held: Held | None = None
        self._first = self._row = 0  # the numbers of the first row that is held, and of the next to be taken
        self._applied = 0  # of the exclusions
        self._mark: Mark | None = None  # that the next block is to be begun at
        self._is_mark_cached = self._is_placed = False
        self._passes = (0.0, 0.0)  # before the latest block, and after it

    def seek(self, row: int) -> None:
        """Get ready to give that row, unless it is on its way there. Nothing is read yet."""
        if not self._is_placed:
            self._is_placed = True
            self._seek(row)

    def close(self) -> None:
        self._is_placed = False
        self.fetcher.cancel()

    def _seek(self, row: int) -> None:
        if self._held and self._first <= row <= self._row:
            self._row = row
            return

        def fits(mark: Mark) -> bool:
            return is_sound(mark, self._exclusions) and self._addresses.holds(mark.address)

        known, cached = (
            self._marks.latest(self._key, row, fits),
            self._marks.latest_cached(self._key, row, fits),
        )
        self._is_mark_cached = bool(cached and cached.row > (known.row if known else 0))
        mark = cached if self._is_mark_cached else known
        if self._held and (mark.row if mark else 0) <= self._row <= row:
            return
        self._held, self._mark, self._applied = None, mark, mark.exclusions if mark else 0
        self._first = self._row = mark.row if mark else 0
        self.fetcher.start_at(mark.address if mark else Address(), self._omitted(self._applied))

    def pieces(self, rows: Numbers, depth: int, allocate: Allocate, stop: threading.Event) -> Iterator[Piece]:
        """The rows are in ascending order. `depth` blocks are asked for ahead of each that is taken."""
        dropped, replayed, wanted = list[Dropped](), 0, int(rows[0])
        empty_since = None
        while len(rows):
            self._apply_exclusions()
            end = min([self._end, *(each.row for each in self._exclusions[self._applied :])])
            if self._held and self._row < end:
                now, rows = np.split(rows, [np.searchsorted(rows, end)])
                self._row, empty_since = end if len(rows) else int(now[-1]) + 1, None
                if len(now):
                    share = (self._row - self._first) / self._held.rows
                    passes = self._passes[0] + share * (self._passes[1] - self._passes[0])
                    yield Piece(*self._held.taken(now - self._first, allocate), dropped, passes)
                    dropped = []
                continue
            is_behind = self._row < wanted
            ahead = max(depth, self._replaying(replayed)) if is_behind else depth
            replayed += is_behind
            address, items, found = self._load(ahead, wanted, stop)
            dropped += [] if is_behind else found
            if empty_since is None or items:
                empty_since = address.passes
            if address.passes > empty_since + MOST_EMPTY_PASSES:
                raise ConfigError(
                    f"Lane {self._key[1]} of source {self._key[0]!r} has had no records in "
                    f"{MOST_EMPTY_PASSES} passes. Check its filter, or give fewer lanes if it is tiny."
                )

    @property
    def has_rows(self) -> bool:
        return self._row < self._end

    @property
    def _end(self) -> int:
        return self._first + (self._held.rows if self._held else 0)

    def _omitted(self, applied: int) -> set[int]:
        return {file for each in self._exclusions[:applied] for file in each.files}

    def _are_omitted(self, origins: Numbers) -> Flags:
        omitted = self._omitted(self._applied)
        if self._source.file_sizes is not None or not omitted:
            return np.isin(origins[:, 1], list(omitted))
        return are_from(self._source.stored, {self._source.paths[n] for n in omitted}, origins[:, 2].copy())

    def _apply_exclusions(self) -> None:
        """Those that begin at the next row. A mark's block is first read as it was when that was made."""
        due = sum(each.row <= self._row for each in self._exclusions)
        if due > self._applied and not self._mark:
            self._applied = due
            self.fetcher.start_at(self.fetcher.upcoming, self._omitted(due))
            if self._held:
                rest = self._held.after(self._row - self._first)
                self._held, self._first = rest.without(self._are_omitted(rest.origins)), self._row

    def _load(self, ahead: int, wanted: int, stop: threading.Event) -> tuple[Address, int, list[Dropped]]:
        """The next block. Gives its address, its items and its bad records."""
        self.fetcher.ask_ahead(ahead, stop)
        address, result = self.fetcher.take(stop)
        before, mark, self._held, self._mark = self._held, self._mark, None, None  # in case this raises
        if result.error:
            raise result.error
        places = np.array([(0, each.file, each.record) for each in result.dropped], np.int64).reshape(-1, 3)
        dropped = [
            each for each, is_out in zip(result.dropped, self._are_omitted(places), strict=True) if not is_out
        ]
        if not self._skips_bad and (bad := next((each for each in dropped if not each.is_allowed), None)):
            raise bad.error
        block = Held(result.columns, self._source.pack)
        block = block.without(self._are_omitted(block.origins))
        if mark and mark.check != block.check:
            self._distrust(wanted)
            return address, 1, []
        rest = before.after(before.rows) if before else None
        if mark:
            block = Held(block.columns, self._source.pack, mark.skipped)
        self._add_mark(mark, address, block, rest.items if rest else 0)
        self._held, self._first = rest.joined(block) if rest else block, self._row
        self._passes = (
            self._addresses.passes_done(address),
            self._addresses.passes_done(self.fetcher.upcoming),
        )
        return address, block.items, dropped

    def _add_mark(self, used: Mark | None, address: Address, block: Held, left_over: int) -> None:
        """For the first row that begins in the block, if one does."""
        skipped = self._source.pack.length - left_over if self._source.pack and left_over else 0
        history = _checksum(self._exclusions[: self._applied])
        mark = used or Mark(self._row + bool(skipped), skipped, *address, self._applied, history, block.check)
        if used or skipped < block.items:
            self._marks.add(self._key, mark)

    def _distrust(self, wanted: int) -> None:
        if not self._is_mark_cached:
            raise StateError(
                f"Source {self._key[0]!r} gives other records than it did when its place was saved. Its "
                "files or functions have changed, or a function depends on something else that has. Undo "
                "that, or give the source a new name in a mix, so that it starts from its beginning."
            )
        self._marks.forget_cached(self._key)
        self._seek(wanted)
