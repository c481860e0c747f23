"""`loader verify`: reads every record, and lists those that a loader would refuse."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import typer

from loader import DataError, Dataset, Loader
from loader.cli.inputs import FieldNames, Format, Inputs, Workers, config_among
from loader.cli.survey import survey
from loader.cli.wording import printable, progress_bar, some
from loader.config import read_dataset
from loader.engine import Engine
from loader.plan import Position
from loader.settings import Settings
from loader.source import FileSource

_MOST_ROWS, _BATCH_BYTES = 1024, 4 << 20
_NO_LIMIT = 2**62


def verify(inputs: Inputs, field: FieldNames = None, format: Format = None, workers: Workers = None) -> None:
    """Read every record, and list each bad file and record. Exits with 1 if there is one.

    Records are held to a config's fields, or else to those that `loader inspect` suggests.
    """
    config = config_among(inputs, field, format)
    data = read_dataset(config) if config else Dataset(inputs, fields=field or None, format=format)
    lenient = Loader(data, 1, world_size=1, workers=workers, on_error="skip", max_skipped=_NO_LIMIT)
    source = data._source
    assert isinstance(source, FileSource)
    with lenient:
        bad_files = _print_each(source.leave_out_bad_files(lenient._engine.pool()))

    files, bad_records = source.catalog().files, 0
    if source.count():
        if not config:
            found = survey(data, sum(file.size for file in files))
            source = source.with_fields({name: each.tolerant for name, each in found.fields.items()})
        bad_records = _print_each(_bad_records(source, lenient._settings))
    read = f"{some(source.count(), 'record')} in {some(len(files), 'file')}"
    if not bad_files and not bad_records:
        print(f"OK: {read}")
        return
    unread = f"; {some(bad_files, 'more file')} could not be read at all" if bad_files else ""
    print(f"FAILED: {bad_records:,} bad of {read}{unread}")
    raise typer.Exit(1)


def _bad_records(source: FileSource, settings: Settings) -> Iterator[DataError]:
    """Through the engine, since a loader lists only the latest that it skipped."""
    rows = int(_BATCH_BYTES / max(source.schema().row_bytes, 1))
    engine = Engine(source, replace(settings, batch_size=max(1, min(_MOST_ROWS, rows))))
    position, planner = Position(0), engine.planner()
    try:
        with progress_bar() as progress:
            bar = progress.add_task("records", total=source.count())
            while planner.steps_left(position):
                delivery = engine.take(position)
                position = delivery.after
                progress.advance(bar, delivery.batch.global_count)
                yield from (error for _, error in delivery.skipped)
    finally:
        engine.close()


def _print_each(errors: Iterable[DataError]) -> int:
    count = 0
    for error in errors:
        print(printable(str(error)), flush=True)
        count += 1
    return count
