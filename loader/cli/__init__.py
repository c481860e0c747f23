"""The `loader` command."""

import sys
from typing import Annotated, Any

import typer

from loader import Dataset, Loader, LoaderError, __version__
from loader.cli import service
from loader.cli.demo import run_demo
from loader.cli.inputs import FieldNames, Format, Inputs, Workers, config_among
from loader.cli.inspect import inspect
from loader.cli.pack import pack
from loader.cli.preview import preview
from loader.cli.run import feed_trainers
from loader.cli.verify import verify
from loader.cli.wording import printable

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)

_DEFAULT_BATCH_SIZE = 256


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"shardloader {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Exact, fast batches for distributed training."""


@app.command()
def run(
    inputs: Inputs,
    trainers: Annotated[int, typer.Option(min=1, help="Trainer processes to feed.")] = 1,
    epochs: Annotated[int, typer.Option(min=1, help="Epochs to run.")] = 1,
    batch_size: Annotated[int | None, typer.Option(help="Rows per trainer and step.  [default: 256]")] = None,
    shuffle: Annotated[bool | None, typer.Option(help="Shuffle each epoch.  [default: no-shuffle]")] = None,
    seed: Annotated[int | None, typer.Option(help="The shuffle's seed.  [default: 0]")] = None,
    last_batch: Annotated[str | None, typer.Option(help="pad, discard or roll_over.  [default: pad]")] = None,
    workers: Workers = None,
    field: FieldNames = None,
    format: Format = None,
) -> None:
    """Feed trainer processes, report the speed, and check that every record arrived exactly once.

    Options override a config's values.
    """
    flags = {"batch_size": batch_size, "shuffle": shuffle, "seed": seed, "last_batch": last_batch}
    options: dict[str, Any] = {k: v for k, v in (flags | {"workers": workers}).items() if v is not None}
    if config := config_among(inputs, field, format):
        loader = Loader.from_config(config, **options)
    else:
        options.setdefault("batch_size", _DEFAULT_BATCH_SIZE)
        loader = Loader(Dataset(inputs, fields=field or None, format=format), **options)
    if not feed_trainers(loader, trainers, epochs):
        raise typer.Exit(1)


@app.command()
def demo(workers: Workers = None) -> None:
    """Make a small image set, and train a classifier on it with two trainers."""
    run_demo(workers)


for command in (inspect, verify, preview, pack, service.serve, service.status, service.scale, service.stop):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="loader")
    except LoaderError as error:
        sys.exit("error: " + "\n".join(map(printable, str(error).split("\n"))))
