"""What is known of a chunk's rows besides their values, and giving it to their batches."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from loader.executors.inline import InlineExecutor
from loader.metrics.sources import Tally
from loader.plans.planner import Chunk
from loader.prefetch.collate import Collator, Delivery
from loader.prefetch.skips import Skipped
from loader.streams.held import Documents
from loader.streams.sources import Source
from workers.columns.column import Numbers
from workers.protocol.location import Location
from workers.protocol.messages import Result


class Made(NamedTuple):
    """Rows of one source, at these places in their chunk. `passes` are their lanes', by lane, after them."""

    source: Source
    places: Numbers
    documents: Documents
    passes: dict[int, float]


class Notes:
    def __init__(self) -> None:
        self.made: list[Made] = []
        self.skipped: list[tuple[int, Skipped]] = []  # each with a place in the chunk

    def locate(self, start: int, row: int) -> list[Location]:
        made = next(each for each in self.made if start + row in each.places)
        own, source = int((made.places == start + row).argmax()), made.source
        origins = made.documents.origins[slice(*made.documents.bounds[own : own + 2])].tolist()
        if source.file_sizes is not None:
            return [Location(str(source.paths[file]), record) for _, file, record in origins]
        tree = InlineExecutor().open(source.stored)
        return [each for _, _, record in origins for each in tree.locate(record)]


class StreamCollator:
    """`collator` gives NumPy's arrays, which this converts."""

    def __init__(self, collator: Collator, sources: list[Source]) -> None:
        self._collator, self._sources = collator, sources
        self._names = [source.name for source in sources]
        self._convert, collator.convert = collator.convert, None

    def deliveries(self, chunk: Chunk, results: list[Result]) -> Iterator[Delivery]:
        notes: Notes = chunk.notes  # type: ignore[attr-defined]
        size, sources = chunk.steps[0].stop, np.zeros(len(chunk.records), np.int64)
        counts = np.zeros((len(chunk.steps), len(self._sources), 2), np.int64)
        passes: list[dict[tuple[str, int], float]] = [{} for _ in chunk.steps]
        for source, places, documents, done in notes.made:
            sources[places] = source.number or 0
            np.add.at(
                counts[:, self._sources.index(source)],
                places // size,
                np.c_[np.ones_like(places), documents.items],
            )
            passes[places[-1] // size] |= {(source.name, lane): each for lane, each in done.items()}
        deliveries = self._collator.deliveries(chunk, results)
        for number, (step, delivery) in enumerate(zip(chunk.steps, deliveries, strict=True)):
            batch = delivery.batch
            batch.source = None if self._sources[0].number is None else sources[step.start : step.stop]
            batch._locate = functools.partial(notes.locate, step.start)
            skipped = [each for place, each in notes.skipped if step.start <= place < step.stop]
            yield delivery._replace(
                batch=self._convert(batch) if self._convert else batch,
                skipped=[*delivery.skipped, *skipped],
                tally=Tally(self._names, counts[number], passes[number]),
            )
