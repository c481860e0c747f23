"""`loader verify`: reads every record, and lists those that a loader would refuse."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np
import typer

from loader import DataError
from loader.cli.common import (
    Encoding,
    FieldNames,
    Format,
    Header,
    Inputs,
    Separator,
    Workers,
    config_among,
    csv_options,
    dataset_from,
    progress_bar,
    some,
)
from loader.cli.inspect import survey
from loader.dataset import from_tree, tree_of
from loader.datasets.resolve import index_outcomes, resolve
from loader.executors.base import Executor
from loader.executors.inline import InlineExecutor
from loader.plans.planner import Position
from loader.sessions.tree import TreeSession
from loader.settings import Settings
from workers.common.errors import DamagedShardError
from workers.common.terminal import printable
from workers.indexing.catalogs import catalog_of
from workers.ops import Concat, Files, WholeFiles
from workers.ops.base import Op
from workers.ops.files import files_in
from workers.protocol.messages import Request

_MOST_ROWS, _BATCH_BYTES = 1024, 4 << 20
_NO_LIMIT = 2**62


def verify(
    inputs: Inputs,
    field: FieldNames = None,
    format: Format = None,
    workers: Workers = None,
    separator: Separator = None,
    header: Header = None,
    encoding: Encoding = None,
) -> None:
    """Read every record, and list each bad file and record. Exits with 1 if there is one.

    Records are held to a config's fields, or else to those that `loader inspect` suggests.
    """
    whole = tree_of(dataset_from(inputs, field, format, **csv_options(separator, header, encoding)))
    settings = Settings(1, False, 0, "pad", 0, 1, workers, on_error="skip", max_skipped=_NO_LIMIT)
    with closing(TreeSession(whole, settings)) as session:
        indexed = {each: _indexed(each, session.executor()) for each in files_in(whole)}
    if not config_among(inputs):
        indexed = {each: _tolerant(source) for each, source in indexed.items()}
    sources = list(indexed.values())
    files = [file for source in sources for file in source.catalog.files]
    bad_files = sum(len(source.paths) for source in sources) - len(files)
    for note in filter(None, (file.note for file in files)):
        print(printable(f"Note: {note}"))

    def with_indexes(op: Op) -> Op:
        if isinstance(op, Files):
            return indexed[op]
        return replace(op, children=tuple(map(with_indexes, op.children)))

    # Together, so that codecs decode too, unless leaving files out has put the sources out of line.
    trees: Sequence[Op] = sources if bad_files and len(sources) > 1 else [with_indexes(whole)]
    counts = [resolve(tree, with_schema=False).count for tree in trees]
    errors = Counter[bool]()  # by whether it is one record's
    for tree in itertools.compress(trees, counts):
        # Concatenated, a mix gives its records in order.
        for error in _errors(Concat(children=(tree,)), settings):
            print(printable(str(error)), flush=True)
            errors[error.record is not None] += 1
    bad_records, bad_shards = errors[True], errors[False]
    whole_files = sum(len(op.paths) for op in whole.walk() if isinstance(op, WholeFiles))
    read = f"{some(max(counts), 'record')} in {some(len(files) + whole_files, 'file')}"
    if not bad_files and not errors:
        print(f"OK: {read}")
        return
    unread = f"; {some(bad_files, 'more file')} could not be read at all" if bad_files else ""
    unread += f"; {some(bad_shards, 'part')} of a file could not be read" if bad_shards else ""
    print(f"FAILED: {bad_records:,} bad of {read}{unread}")
    raise typer.Exit(1)


def _indexed(files: Files, executor: Executor) -> Files:
    """Its catalog leaves out the files that can't be indexed, whose errors are printed."""
    good = []
    for outcome in index_outcomes(files.paths, files.opening, executor):
        if isinstance(outcome, DataError):
            print(printable(str(outcome)), flush=True)
        else:
            good.append(outcome)
    return replace(files, indexed=catalog_of(tuple(good), files.opening))


def _tolerant(files: Files) -> Files:
    """With the fields that `loader inspect` suggests."""
    if not files.catalog.count:
        return files
    fields = {name: each.tolerant for name, each in survey(from_tree(files)).fields.items()}
    return replace(files, selection=replace(files.selection, fields=fields))


def _errors(tree: Op, settings: Settings) -> Iterator[DataError]:
    """Through a session, since a loader lists only the latest that it skipped."""
    resolved, inline = resolve(tree), InlineExecutor()
    rows = max(1, min(_MOST_ROWS, int(_BATCH_BYTES / max(resolved.schema.row_bytes, 1))))
    position, layout = Position(0), resolved.layout
    with (
        closing(TreeSession(tree, replace(settings, batch_size=rows))) as session,
        progress_bar() as progress,
    ):
        bar = progress.add_task("records", total=layout.count)
        while position.consumed < layout.count:
            try:
                delivery = session.take(position)
                bad, position = [(each.record, each.error) for each in delivery.skipped], delivery.after
            except DataError:
                # A file failed whole. The step's earlier records are still to be read.
                records = np.arange(position.consumed, min(position.consumed + rows, layout.count))
                result = inline.read(resolved, Request(records, skips_bad=True))
                bad = [(int(records[row]), error) for row, error in result.skipped.items()]
                position = Position(0, consumed=position.consumed + result.rows)
                bad += [(position.consumed, result.error)] if result.error else []  # unless a filler row's
            for record, error in bad:
                if error.record is None or isinstance(error, DamagedShardError):  # which is reported once
                    (shard,) = layout.shards_of(np.array([record]))
                    position, error.record = Position(0, consumed=int(layout.bounds[shard + 1])), None
                    yield error
                    break
                yield error
            progress.update(bar, completed=min(position.consumed, layout.count))
