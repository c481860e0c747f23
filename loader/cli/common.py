"""What the commands share: their options, the dataset that those name, and how results are printed."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from loader import ConfigError, Dataset
from loader.cli.output import escaped_output, unescaped
from loader.config.datasets import read_dataset
from loader.dataset import from_tree, tree_of
from workers.common.terminal import printable
from workers.ops.stream import unstreamed

Inputs = Annotated[
    list[str], typer.Argument(metavar="FILES|CONFIG", help="Files, folders or patterns; or one .yaml config.")
]
FieldNames = Annotated[list[str] | None, typer.Option(help="A field to read; repeat it.  [default: all]")]
Format = Annotated[str | None, typer.Option(help="Such as recordio/raw.  [default: from the bytes]")]
Separator = Annotated[
    str | None, typer.Option(help="Of CSV, such as ';' or '\\t'.  [default: from the rows]")
]
Header = Annotated[str | None, typer.Option(help="Of CSV: true, false, or the number of lines above it.")]
Encoding = Annotated[str | None, typer.Option(help="Of CSV, such as cp1252.  [default: UTF-8]")]
Workers = Annotated[
    int | None, typer.Option(help="Ray actors; 0 decodes in the trainers.  [default: one per core]")
]


def config_among(inputs: list[str], *other_choices: object) -> str | None:
    """The config, if the inputs are one. It rules out the flags that choose fields or a format."""
    if not any(name.lower().endswith((".yaml", ".yml")) for name in inputs):
        return None
    if len(inputs) > 1 or any(other_choices):
        raise ConfigError("A config names its own files, fields and format. Give it alone, or leave it out.")
    return inputs[0]


def dataset_from(inputs: list[str], field: list[str] | None, format: str | None, **options: Any) -> Dataset:
    """A config's stream comes as counted data."""
    if config := config_among(inputs, field, format, options):
        return from_tree(unstreamed(tree_of(read_dataset(config))))
    return Dataset(inputs, fields=field or None, format=format, **options)


def csv_options(separator: str | None, header: str | None, encoding: str | None) -> dict[str, Any]:
    flag = {"true": True, "false": False}.get((header or "").lower(), header)
    return given(
        separator=separator, header=int(header) if header and header.isdecimal() else flag, encoding=encoding
    )


def given(**flags: object) -> dict[str, Any]:
    """Without those that were left out, which must not override a config's values."""
    return {name: value for name, value in flags.items() if value is not None}


def some(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def print_table(rows: list[dict[str, Any]], columns: Sequence[str] = ()) -> None:
    """By default, all the columns."""
    if not rows:
        return
    columns = columns or list(rows[0])
    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(Text(printable(column)), overflow="fold")
    for row in rows:
        table.add_row(*(Text("-" if row[name] is None else printable(str(row[name]))) for name in columns))
    console = Console(file=unescaped(sys.stdout))
    if not console.is_terminal:
        console.width = 1000  # a row to a line, for grep
    console.print("", table)


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """On standard error, if that is a terminal."""
    console = Console(file=unescaped(sys.stderr), soft_wrap=True)
    if not console.is_terminal:
        console.is_interactive = True  # or an older rich ends even a disabled bar with a blank line
    columns = (TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    progress = Progress(
        *columns,
        console=console,
        transient=True,
        disable=not console.is_terminal,
        redirect_stdout=sys.stdout.isatty(),
    )
    with progress, escaped_output():  # again, since the bar puts streams of its own in place
        yield progress
