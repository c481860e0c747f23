"""A stream's source whose rows come from blocks, which each lane takes in order."""

import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from loader.prefetch.skips import Skipped
from loader.streams.addresses import Addresses, CountedAddresses, FileAddresses
from loader.streams.fetching import Fetcher, Route
from loader.streams.lanes import Lane, Piece
from loader.streams.notes import Made, Notes
from loader.streams.rows import Job, SourceRows, StreamOrder, Tools, Wanted
from workers.columns.buffers import fresh
from workers.columns.column import Numbers
from workers.common.errors import DataError
from workers.common.terminal import warn
from workers.ops.base import Op
from workers.protocol.blocks import ORIGINS, Block, origins_column, origins_in, rows_taken
from workers.protocol.messages import Result
from workers.protocol.results import join

_BLOCKS_FOR_EACH_WORKER = 2.5
_MOST_REPLAYED = 2  # blocks that a mark may leave between itself and its row


class BlockRows(SourceRows):
    """`on_replay` is called when a lane has had to go through more blocks than that."""

    def __init__(self, order: StreamOrder, number: int, tools: Tools, on_replay: Callable[[], None]) -> None:
        super().__init__(order, number, tools)
        self._on_replay = on_replay
        self._lanes: dict[int, Lane] = {}
        self._passes = self.passes([]) if self.source.file_sizes is None else None
        self._tree = self.source.tree(order.schedule.lanes)
        self._warned_of: set[str | None] = set()
        self._has_begun = False

    @property
    def trees(self) -> list[Op]:
        return [self._tree, *filter(None, [self.source.finish])]

    def submit(self, wanted: list[Wanted], rows: Numbers, notes: Notes) -> Job:
        return _Taking(self, wanted, rows, notes)

    def close(self) -> None:
        self._has_begun = False
        for lane in self._lanes.values():
            lane.close()

    def lane(self, wanted: Wanted) -> Lane:
        """Ready to give those rows."""
        if (lane := self._lanes.get(wanted.lane)) is None:
            lane = self._lanes[wanted.lane] = self._new_lane(wanted.lane)
        lane.seek(int(wanted.rows[0]))
        return lane

    def depth(self, share: float) -> int:
        """The blocks that each lane asks for ahead, for so much of a chunk. The first chunk has none."""
        has_begun, self._has_begun = self._has_begun, True
        return math.ceil(self._most_blocks * share / len(self.tools.lanes)) * has_begun

    def note_dropped(self, piece: Piece, place: int, row: int, notes: Notes) -> None:
        for error, _, record, is_allowed in piece.dropped:
            topic = error.path if record < 0 else None
            if not is_allowed:
                notes.skipped.append((place, Skipped(row, error)))
            elif topic not in self._warned_of:
                self._warned_of.add(topic)
                what = "a file that can't be indexed" if topic else "the records that its filter can't test"
                warn(f"Source {self.source.name!r} leaves out {what}: {error}", stacklevel=2)

    @property
    def _most_blocks(self) -> int:
        return math.ceil(_BLOCKS_FOR_EACH_WORKER * self.tools.executor.workers.size)

    def _replaying(self, replayed: int) -> int:
        if replayed < _MOST_REPLAYED:
            return 0
        self._on_replay()
        return self._most_blocks

    def _new_lane(self, number: int) -> Lane:
        order, source, tools = self.order, self.source, self.tools
        seed = self.blank.seed if order.shuffle else None
        addresses: Addresses = (
            CountedAddresses(self._passes, self.sizes, number, seed)
            if self._passes
            else FileAddresses(source, self.sizes, number, order.schedule.lanes, seed)
        )
        blank = replace(self.blank, skips_bad=False, replaces_bad=False, cache_bytes=0)
        route = Route(tools.executor, self._tree, blank, source.stored.layout.is_cached, tools.note)
        exclusions, fetcher = order.lane_exclusions(self.number, number), Fetcher(route, addresses)
        return Lane(source, number, fetcher, tools.marks, exclusions, self.blank.skips_bad, self._replaying)


@dataclass
class _Taking(Job):
    owner: BlockRows
    wanted: list[Wanted]
    rows: Numbers
    notes: Notes

    def begin(self) -> None:
        for lane in map(self.owner.lane, self.wanted):
            lane.fetcher.begin(not lane.has_rows)

    def go_on(self, stop: threading.Event) -> None:
        for lane in map(self.owner.lane, self.wanted):
            lane.fetcher.pass_on(not lane.has_rows, stop)

    def results(self, stop: threading.Event) -> Iterator[Result]:
        depth = self.owner.depth(sum(len(each.places) for each in self.wanted) / len(self.rows))
        made = [result for each in self.wanted for result in self._of_lane(each, depth, stop)]
        yield from (each for each in made if each.error or not self.owner.source.finish)
        if self.owner.source.finish and (sound := [each for each in made if not each.error]):
            yield from self._finished(self.owner.source.finish, sound, stop)

    def _of_lane(self, wanted: Wanted, depth: int, stop: threading.Event) -> Iterator[Result]:
        owner, places, lane = self.owner, wanted.places, self.owner.lane(wanted)
        try:
            for piece in lane.pieces(wanted.rows, depth, owner.tools.allocate, stop):
                own, places = np.split(places, [len(piece.documents.items)])
                self.notes.made.append(Made(owner.source, own, piece.documents, {wanted.lane: piece.passes}))
                owner.note_dropped(piece, int(own[0]), int(self.rows[own[0]]), self.notes)
                _, files, records = piece.documents.origins[piece.documents.bounds[:-1]].T
                origins = origins_column(self.rows[own], files, records)
                yield Result(piece.columns | {ORIGINS: origins}, len(own), positions=own)
            lane.fetcher.ask_ahead(depth, stop)
        except DataError as error:
            yield Result({}, 0, error, places)

    def _finished(self, tree: Op, made: list[Result], stop: threading.Event) -> Iterator[Result]:
        """Through the ops that come after `pack`, with a share for each worker."""
        owner, executor, pendings = self.owner, self.owner.tools.executor, []
        places = np.concatenate([each.positions for each in made if each.positions is not None])
        for own in np.array_split(np.argsort(places), min(max(executor.workers.size, 1), len(places))):
            given = Result(rows_taken([each.columns for each in made], own, fresh), len(own))
            keys, files, _ = origins_in(given.columns).T
            block = Block(paths={file: owner.source.paths[file] for file in files.tolist() if file >= 0})
            request = replace(owner.blank, records=keys.copy(), given=given, block=block, replaces_bad=False)
            request = replace(request, cache_bytes=0)
            pendings.append((executor.submit(tree, request, owner.capacity(len(own))), places[own]))
        for pending, own in pendings:
            owner.tools.note(results := pending.result(stop))
            yield replace(join(results, fresh), positions=own)
