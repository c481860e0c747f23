"""`loader index`: writes a manifest, so that a job needn't list, open or count the files."""

from contextlib import closing
from typing import Annotated

import typer

from loader import ConfigError
from loader.cli.common import (
    Encoding,
    Format,
    Header,
    Inputs,
    Separator,
    Workers,
    config_among,
    csv_options,
    dataset_from,
    some,
)
from loader.dataset import tree_of
from loader.datasets.manifests import checked_path, write_manifest
from loader.sessions.tree import TreeSession
from loader.settings import Settings
from workers.ops import Files
from workers.ops.files import files_in


def index(
    files: Inputs,
    output: Annotated[str, typer.Option("--output", "-o", help="The manifest to write, as NAME.manifest.")],
    format: Format = None,
    workers: Workers = None,
    separator: Separator = None,
    header: Header = None,
    encoding: Encoding = None,
) -> None:
    """Index files into one manifest, which Dataset reads in their place. Run it again after adding files."""
    path = checked_path(output)
    tree = tree_of(dataset_from(files, None, format, **csv_options(separator, header, encoding)))
    if config_among(files) and len(leaves := files_in(tree)) != 1:
        raise ConfigError(f"A manifest is of one list of files, and the config has {len(leaves)}. Give one.")
    if not isinstance(tree := files_in(tree)[0] if config_among(files) else tree, Files):
        raise ConfigError(f"format is {format!r}, whose metadata lists its files already. Give Dataset that.")
    with closing(TreeSession(tree, Settings(1, False, 0, "pad", 0, 1, workers))) as session:
        listed, kept = write_manifest(tree, path, session.executor())
    records, unchanged = (
        sum(file.count for file in listed),
        f", of which {kept:,} were in it already" * bool(kept),
    )
    print(f"Wrote {output}: {some(records, 'record')} in {some(len(listed), 'file')}{unchanged}")
