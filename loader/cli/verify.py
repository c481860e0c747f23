"""`loader verify`: reads every record, and lists those that a loader would refuse."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import typer

from loader import DataError, Dataset, Loader
from loader.cli.common import (
    FieldNames,
    Format,
    Inputs,
    Workers,
    config_among,
    file_sources,
    printable,
    progress_bar,
    some,
)
from loader.cli.survey import survey
from loader.config.datasets import read_dataset
from loader.datasets.base import Source
from loader.datasets.files import FileSource
from loader.plans.planner import Position
from loader.session import Session
from loader.settings import Settings

_MOST_ROWS, _BATCH_BYTES = 1024, 4 << 20
_NO_LIMIT = 2**62


def verify(inputs: Inputs, field: FieldNames = None, format: Format = None, workers: Workers = None) -> None:
    """Read every record, and list each bad file and record. Exits with 1 if there is one.

    Records are held to a config's fields, or else to those that `loader inspect` suggests.
    """
    config = config_among(inputs, field, format)
    data = read_dataset(config) if config else Dataset(inputs, fields=field or None, format=format)
    lenient = Loader(data, 1, world_size=1, workers=workers, on_error="skip", max_skipped=_NO_LIMIT)
    sources, executor = file_sources(data), lenient._session.executor()
    with lenient:
        bad_files = _print_each(error for source in sources for error in source.leave_out_bad_files(executor))
    files, faults = [file for source in sources for file in source.catalog().files], Counter[bool]()
    for note in filter(None, (file.note for file in files)):
        print(printable(f"Note: {note}"))
    if not bad_files:
        len(data)  # which raises for zipped datasets that don't line up

    # Together, so that images are decoded too, unless leaving files out has put them out of line.
    unmixed = data._source.inners[0] if data._source.is_mixed() else data._source
    whole = sources if bad_files and len(sources) > 1 else [unmixed]
    for source in [source for source in whole if source.count()]:
        if not config and isinstance(source, FileSource):
            source = source.with_fields({name: each.tolerant for name, each in survey(data).fields.items()})
        for error in _faults(source, lenient._settings):
            print(printable(str(error)), flush=True)
            faults[error.record is not None] += 1
    bad_records, bad_shards = faults[True], faults[False]
    count = max(source.count() for source in sources) if bad_files else len(data)
    read = f"{some(count, 'record')} in {some(len(files), 'file')}"
    if not bad_files and not faults:
        print(f"OK: {read}")
        return
    unread = f"; {some(bad_files, 'more file')} could not be read at all" if bad_files else ""
    unread += f"; {some(bad_shards, 'part')} of a file could not be read" if bad_shards else ""
    print(f"FAILED: {bad_records:,} bad of {read}{unread}")
    raise typer.Exit(1)


def _faults(source: Source, settings: Settings) -> Iterator[DataError]:
    """Through the engine, since a loader lists only the latest that it skipped."""
    rows = max(1, min(_MOST_ROWS, int(_BATCH_BYTES / max(source.schema().row_bytes, 1))))
    session = Session(source, replace(settings, batch_size=rows))
    position, layout = Position(0), source.layout()
    try:
        with progress_bar() as progress:
            bar = progress.add_task("records", total=source.count())
            while position.consumed < layout.count:
                try:
                    delivery = session.take(position)
                except DataError:
                    # A shard failed whole. The step's earlier records are still to be read.
                    start = position.consumed
                    result = source.records(np.arange(start, min(start + rows, layout.count)), skips_bad=True)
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


def _print_each(errors: Iterable[DataError]) -> int:
    count = 0
    for error in errors:
        print(printable(str(error)), flush=True)
        count += 1
    return count
