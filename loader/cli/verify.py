"""`loader verify`: reads every record, and lists those that a loader would refuse."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np
import typer

from loader import DataError, Dataset
from loader.cli.common import (
    FieldNames,
    Format,
    Inputs,
    Workers,
    config_among,
    printable,
    progress_bar,
    some,
)
from loader.cli.survey import survey
from loader.config.datasets import read_dataset
from loader.dataset import from_tree, tree_of
from loader.datasets.resolve import index_outcomes, resolve
from loader.executors.base import Executor
from loader.executors.inline import InlineExecutor
from loader.plans.planner import Position
from loader.session import Session
from loader.settings import Settings
from workers.indexing.catalogs import catalog_of
from workers.ops import Concat, Files
from workers.ops.base import Op
from workers.ops.files import files_in
from workers.protocol.messages import Request

_MOST_ROWS, _BATCH_BYTES = 1024, 4 << 20
_NO_LIMIT = 2**62


def verify(inputs: Inputs, field: FieldNames = None, format: Format = None, workers: Workers = None) -> None:
    """Read every record, and list each bad file and record. Exits with 1 if there is one.

    Records are held to a config's fields, or else to those that `loader inspect` suggests.
    """
    config = config_among(inputs, field, format)
    data = read_dataset(config) if config else Dataset(inputs, fields=field or None, format=format)
    settings = Settings(1, False, 0, "pad", 0, 1, workers, on_error="skip", max_skipped=_NO_LIMIT)
    with closing(Session(tree_of(data), settings)) as session:
        indexed = {each: _indexed(each, session.executor()) for each in files_in(tree_of(data))}
    sources, bad_files = [each for each, _ in indexed.values()], sum(count for _, count in indexed.values())
    files, errors = [file for source in sources for file in source.catalog.files], Counter[bool]()
    for note in filter(None, (file.note for file in files)):
        print(printable(f"Note: {note}"))

    def with_indexes(op: Op) -> Op:
        return (
            indexed[op][0]
            if isinstance(op, Files)
            else replace(op, children=tuple(map(with_indexes, op.children)))
        )

    # Together, so that codecs decode too, unless leaving files out has put the sources out of line.
    trees: Sequence[Op] = sources if bad_files and len(sources) > 1 else [with_indexes(tree_of(data))]
    counts = [resolve(tree, with_schema=False).count for tree in trees]
    for tree in itertools.compress(trees, counts):
        if not config and isinstance(tree, Files):
            fields = {name: each.tolerant for name, each in survey(from_tree(tree)).fields.items()}
            tree = replace(tree, selection=replace(tree.selection, fields=fields))
        # Concatenated, a mix gives its records in order.
        for error in _errors(Concat(children=(tree,)), settings):
            print(printable(str(error)), flush=True)
            errors[error.record is not None] += 1
    bad_records, bad_shards = errors[True], errors[False]
    read = f"{some(max(counts), 'record')} in {some(len(files), 'file')}"
    if not bad_files and not errors:
        print(f"OK: {read}")
        return
    unread = f"; {some(bad_files, 'more file')} could not be read at all" if bad_files else ""
    unread += f"; {some(bad_shards, 'part')} of a file could not be read" if bad_shards else ""
    print(f"FAILED: {bad_records:,} bad of {read}{unread}")
    raise typer.Exit(1)


def _indexed(files: Files, executor: Executor) -> tuple[Files, int]:
    """Without the files that can't be indexed, whose errors are printed and counted."""
    outcomes = list(index_outcomes(files.paths, files.opening, executor))
    good = tuple(each for each in outcomes if not isinstance(each, DataError))
    for error in (each for each in outcomes if isinstance(each, DataError)):
        print(printable(str(error)), flush=True)
    return replace(files, indexed=catalog_of(good, files.opening)), len(outcomes) - len(good)


def _errors(tree: Op, settings: Settings) -> Iterator[DataError]:
    """Through a session, since a loader lists only the latest that it skipped."""
    resolved, inline = resolve(tree), InlineExecutor()
    rows = max(1, min(_MOST_ROWS, int(_BATCH_BYTES / max(resolved.schema.row_bytes, 1))))
    session = Session(tree, replace(settings, batch_size=rows))
    position, layout = Position(0), resolved.layout
    try:
        with progress_bar() as progress:
            bar = progress.add_task("records", total=layout.count)
            while position.consumed < layout.count:
                try:
                    delivery = session.take(position)
                except DataError:
                    # A shard failed whole. The step's earlier records are still to be read.
                    start = position.consumed
                    result = inline.read(
                        resolved, Request(np.arange(start, min(start + rows, layout.count)), skips_bad=True)
                    )
                    yield from result.skipped.values()
                    position = Position(0, consumed=start + result.rows)
                    if result.error:  # unless it was only a filler row's
                        yield result.error
                        (shard,) = layout.shards_of(np.array([position.consumed]))
                        position = Position(0, consumed=int(layout.bounds[shard + 1]))
                else:
                    position = delivery.after
                    yield from (error for _, error in delivery.skipped)
                progress.update(bar, completed=min(position.consumed, layout.count))
    finally:
        session.close()
