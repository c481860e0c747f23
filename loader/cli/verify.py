"""`loader verify`: reads every record, and lists those that a loader would refuse."""

from collections.abc import Iterator
from dataclasses import replace

import typer

from loader import DataError, Dataset, Loader
from loader.cli.inputs import FieldNames, Format, Inputs, Workers, config_among
from loader.cli.survey import survey
from loader.cli.wording import printable, progress_bar, some
from loader.config import read_dataset
from loader.engine import Engine
from loader.plan import Position
from loader.source import FileSource

_MOST_ROWS, _BATCH_BYTES = 1024, 4 << 20
_NO_LIMIT = 2**62


def verify(inputs: Inputs, field: FieldNames = None, format: Format = None, workers: Workers = None) -> None:
    """Read every record, and list each bad file and record. Exits with 1 if there is one.

    Records are held to a config's fields, or else to those that `loader inspect` suggests.
    """
    config = config_among(inputs, field, format)
    data = read_dataset(config) if config else Dataset(inputs, fields=field or None, format=format)
    settings = Loader(
        data, 1, world_size=1, workers=workers, on_error="skip", max_skipped=_NO_LIMIT
    )._settings
    source = data._source
    assert isinstance(source, FileSource)

    engine = Engine(source, settings)
    try:
        faults = source.leave_out_bad_files(engine.pool())
    finally:
        engine.close()
    bad_files = _print_each(iter(faults))
    files = source.catalog().files
    if not config and source.count():
        found = survey(data, sum(file.size for file in files))
        source = source.with_fields({name: each.tolerant for name, each in found.fields.items()})

    rows = (
        max(1, min(_MOST_ROWS, int(_BATCH_BYTES / max(source.schema().row_bytes, 1))))
        if source.count()
        else 1
    )
    bad_records = _print_each(
        _bad_records(Engine(source, replace(settings, batch_size=rows)), source.count())
    )
    read = f"{some(source.count(), 'record')} in {some(len(files), 'file')}"
    if not bad_files and not bad_records:
        print(f"OK: {read}")
        return
    unread = f"; {some(bad_files, 'more file')} could not be read at all" if bad_files else ""
    print(f"FAILED: {bad_records:,} bad of {read}{unread}")
    raise typer.Exit(1)


def _bad_records(engine: Engine, count: int) -> Iterator[DataError]:
    position, planner = Position(0), engine.planner()
    try:
        with progress_bar() as progress:
            bar = progress.add_task("records", total=count)
            while planner.steps_left(position):
                delivery = engine.take(position)
                position = delivery.after
                progress.advance(bar, delivery.batch.global_count)
                yield from (error for _, error in delivery.skipped)
    finally:
        engine.close()


def _print_each(errors: Iterator[DataError]) -> int:
    count = 0
    for error in errors:
        print(printable(str(error)), flush=True)
        count += 1
    return count
