"""The dataset that a command is given: files, or a config."""

from typing import Annotated

import typer

from loader import ConfigError, Dataset
from loader.sources.files import FileSource

Inputs = Annotated[
    list[str], typer.Argument(metavar="FILES|CONFIG", help="Files, folders or patterns; or one .yaml config.")
]
FieldNames = Annotated[list[str] | None, typer.Option(help="A field to read; repeat it.  [default: all]")]
Format = Annotated[str | None, typer.Option(help="Such as recordio/raw.  [default: from the bytes]")]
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


def file_sources(data: Dataset) -> list[FileSource]:
    """Its own, or those that its records are made from."""
    return [source for source in data._source.family() if isinstance(source, FileSource)]
