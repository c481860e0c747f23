"""`loader pack`: writes an image folder, arrays or another dataset as shards."""

import math
import os
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
import typer

from loader import ConfigError, Dataset, Field, Writer
from loader.cli.common import progress_bar, some
from loader.cli.pack_sources import ImageFolder, open_source

_DEFAULT_SHARD_SIZE = "256MiB"


def pack(
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="SOURCE...", help="An image folder; .npy or .npz files; record files; or a .yaml config."
        ),
    ],
    output: Annotated[str, typer.Argument(metavar="FOLDER", help="A new folder, for the shards.")],
    format: Annotated[str, typer.Option(help="To write, such as recordio or singa/record.")] = "tfrecord",
    field: Annotated[
        list[str] | None,
        typer.Option(help="NAME or NAME=SOURCE: a field to write; repeat it.  [default: all]"),
    ] = None,
    shard_records: Annotated[int | None, typer.Option(min=1, help="The most records in a shard.")] = None,
    shard_size: Annotated[
        str | None,
        typer.Option(help="The most bytes in a shard.  [default: 256MiB, without --shard-records]"),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a folder of shards.")] = False,
) -> None:
    """Write an image folder, arrays or another dataset as shards. They appear all at once, or not at all."""
    size = shard_size or (None if shard_records else _DEFAULT_SHARD_SIZE)
    fields = {name: source or name for name, _, source in (given.partition("=") for given in field or ())}
    with Writer(
        output, format=format, shard_records=shard_records, shard_size=size, overwrite=overwrite
    ) as writer:
        payload = writer.format.partition("/")[2]
        source = open_source(inputs, fields or None, payload)
        as_bytes = _stored_as_bytes(source, payload) if isinstance(source, Dataset) else set()
        with progress_bar() as progress:
            writer.write_all(progress.track(_records(source, as_bytes), len(source), description="records"))
    shards = some(len(writer.paths), "shard")
    print(f"Wrote {some(writer.count, 'record')} of {writer.format} to {shards} in {output}")
    if isinstance(source, ImageFolder):
        print(source.summary())
    else:
        print(f"To read them:\n  {_reading(output, writer.format, source, as_bytes)}")


def _stored_as_bytes(data: Dataset, payload: str) -> set[str]:
    """The fields of numbers that the payload would hold badly or not at all, and so gets the bytes of."""
    numeric = {name: field for name, field in data.schema.items() if isinstance(field.dtype, np.dtype)}
    flattened = numeric.keys() if payload == "example" else numeric.keys() & {"data"}
    for name in flattened:
        if (numeric[name].shape or ()).count(None) > 1:
            raise ConfigError(
                f"{name!r} varies in several axes, {numeric[name].shape}, and this format would lose its "
                "shape. Use a format that keeps it, such as singa or tfrecord/tensor."
            )
    return {name for name in flattened if payload != "example" or _suits_no_list(numeric[name])}


def _suits_no_list(field: Field) -> bool:
    """Pixels are smaller and quicker as bytes, and an Example's lists hold only int64 and float32."""
    is_pixels = field.dtype == np.uint8 and math.prod(size or 2 for size in field.shape or ()) > 1
    return is_pixels or str(field.dtype) in ("float64", "uint64", "complex64", "complex128")


def _records(source: Dataset | ImageFolder, as_bytes: set[str]) -> Iterator[dict[str, Any]]:
    for record in source:
        yield record | {name: record[name].tobytes() for name in as_bytes if record[name] is not None}


def _reading(output: str, format: str, data: Dataset, as_bytes: set[str]) -> str:
    """The call that gives back the types and shapes, which these formats don't store."""
    arguments = [repr(os.fspath(output)), f"format={format!r}"]
    if format.endswith("/example") or as_bytes:
        fields = {
            name: Field(
                dtype=np.dtype(f.dtype).newbyteorder("=") if name in as_bytes else f.dtype, shape=f.shape
            )
            for name, f in data.schema.items()
        }
        arguments.append(f"fields={fields!r}")
    return f"Dataset({', '.join(arguments)})"
