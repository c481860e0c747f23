"""The `loader` command."""

import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from loader import LoaderError, __version__
from loader.cli.cache import cache
from loader.cli.demo import demo
from loader.cli.index import index
from loader.cli.inspect import inspect
from loader.cli.output import escaped_output
from loader.cli.pack import pack
from loader.cli.preview import preview
from loader.cli.run import run
from loader.cli.service import scale, serve, status, stop
from loader.cli.verify import verify


class _Commands(TyperGroup):
    def main(self, *arguments: Any, **options: Any) -> Any:
        with escaped_output():
            return super().main(*arguments, **options)


app = typer.Typer(
    cls=_Commands,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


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


for command in (run, demo, inspect, verify, preview, pack, index, cache, serve, status, scale, stop):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="loader")
    except LoaderError as error:
        sys.exit("\n".join([f"error: {error}", *getattr(error, "__notes__", ())]))
