"""`loader index`: writes a manifest, so that a job needn't list, open or count the files."""

from contextlib import closing
from typing import Annotated

import typer

from loader import ConfigError, Dataset
from loader.cli.common import Encoding, Format, Header, Separator, Workers, csv_options, some
from loader.dataset import tree_of
from loader.datasets.manifests import checked_path, write_manifest
from loader.sessions.base import Session
from loader.settings import Settings
from workers.ops import Files


def index(
    files: Annotated[list[str], typer.Argument(metavar="FILES...", help="Files, folders or patterns.")],
    output: Annotated[str, typer.Option("--output", "-o", help="The manifest to write, as NAME.manifest.")],
    format: Format = None,
    workers: Workers = None,
    separator: Separator = None,
    header: Header = None,
    encoding: Encoding = None,
) -> None:
    """Index files into one manifest, which Dataset reads in their place. Run it again after adding files."""
    path = checked_path(output)
    tree = tree_of(Dataset(files, format=format, **csv_options(separator, header, encoding)))
    if not isinstance(tree, Files):
        raise ConfigError(f"format is {format!r}, whose metadata lists its files already. Give Dataset that.")
    with closing(Session(tree, Settings(1, False, 0, "pad", 0, 1, workers))) as session:
        listed, kept = write_manifest(tree, path, session.executor())
    records, unchanged = (
        sum(file.count for file in listed),
        f", of which {kept:,} were in it already" * bool(kept),
    )
    print(f"Wrote {output}: {some(records, 'record')} in {some(len(listed), 'file')}{unchanged}")
