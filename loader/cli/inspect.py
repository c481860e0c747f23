"""`loader inspect`: what some files hold, and a config that reads them."""

import dataclasses
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
import yaml

from loader import DataError, Dataset, Field
from loader.cli.common import (
    Encoding,
    FieldNames,
    Format,
    Header,
    Inputs,
    Separator,
    config_among,
    csv_options,
    dataset_from,
    print_table,
    some,
)
from loader.config.datasets import beside
from loader.dataset import tree_of
from loader.datasets.media_folders import MEDIA_FORMATS
from loader.datasets.resolve import resolve
from loader.executors.inline import InlineExecutor
from workers.columns.column import Column, Numbers, offsets_of
from workers.common.errors import UnreadableError
from workers.common.terminal import printable
from workers.io.stores.urls import without_credentials
from workers.ops import Files, WholeFiles
from workers.ops.base import Op
from workers.orders.layout import Layout
from workers.protocol.messages import Request
from workers.schema.field import type_name
from workers.schema.infer import golden_places, spread

_SPREAD = {"min": 0, "median": 50, "p95": 95, "max": 100}
_BATCH_SIZE = 256
_MOST_FETCHED = 128 << 20


@dataclass
class FieldSurvey:
    """`lengths` are each value's size along its first varying axis, or its bytes if it is one string."""

    field: Field
    missing: int = 0
    has_gaps: bool = False  # nulls within its lists
    lengths: list[int] = dataclasses.field(default_factory=list)

    def add(self, column: Column | None) -> None:
        """One record's, as it is read alone."""
        shape = self.field.shape or ()
        if column is None or column.gaps is not None:
            self.missing += 1
            self.has_gaps |= column is not None
        elif None in shape:
            self.lengths.append(int(column.lengths(shape, shape.index(None))[0]))
        elif not shape and (self.field.dtype is str or self.field.dtype is bytes):
            self.lengths.append(len(column.values))

    @property
    def tolerant(self) -> Field:
        """With a default if one is needed. A stated axis that varies reads an absent value as empty."""
        if not self.missing or (None in (self.field.shape or ()) and not self.has_gaps):
            return self.field
        return replace(self.field, default=0 if isinstance(self.field.dtype, np.dtype) else "")


@dataclass
class Survey:
    sampled: int
    fields: dict[str, FieldSurvey]
    errors: list[DataError]


def inspect(
    inputs: Inputs,
    field: FieldNames = None,
    format: Format = None,
    separator: Separator = None,
    header: Header = None,
    encoding: Encoding = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show the format, counts, fields, shapes and lengths of some files, and a config that reads them."""
    csv = csv_options(separator, header, encoding)
    data = dataset_from(inputs, field, format, **csv)
    report = _report(data, None if config_among(inputs) else inputs, format, csv)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _print(report)


def _report(
    data: Dataset, patterns: list[str] | None, given_format: str | None, csv: dict[str, Any]
) -> dict[str, Any]:
    leaves = [resolve(op) for op in tree_of(data).walk() if isinstance(op, Files | WholeFiles)]
    format = " + ".join(each.format if isinstance(each, Files) else "files" for each in leaves)
    sizes, counts = zip(*(file for each in leaves for file in _sizes_and_counts(each)), strict=True)
    found = survey(data)
    dataset = {
        "files": [without_credentials(beside(Path.cwd(), each)) for each in patterns or ()],
        "format": given_format if given_format in MEDIA_FORMATS else format,
        "fields": {name: _as_config(each.tolerant) for name, each in found.fields.items()} or None,
    } | csv
    return {
        "format": format,
        "files": len(counts),
        "bytes": sum(sizes),
        "records": len(data),
        "records_per_file": {"min": min(counts), "max": max(counts)},
        "sampled": found.sampled,
        "bad": [str(error) for error in found.errors],
        "fields": {name: _described(each) for name, each in found.fields.items()},
        "config": {"dataset": dataset, "batch_size": _BATCH_SIZE, "shuffle": True} if patterns else None,
    }


def _sizes_and_counts(leaf: Op) -> list[tuple[int, int]]:
    if isinstance(leaf, WholeFiles):
        return [(size, 1) for size in leaf.sizes.tolist()]
    assert isinstance(leaf, Files)
    return [(file.size, file.count) for file in leaf.catalog.files]


def survey(data: Dataset) -> Survey:
    """What a sample of its records is like, and the fields that would read them all."""
    tree, executor = resolve(tree_of(data)), InlineExecutor()
    layout, damaged = tree.layout, set[int]()
    numbers = _sampled(layout)
    found = Survey(len(numbers), {name: FieldSurvey(each) for name, each in data.schema.items()}, [])
    for number, shard in zip(numbers.tolist(), layout.shards_of(numbers).tolist(), strict=True):
        if shard in damaged:
            continue
        result = executor.read(tree, Request(np.array([number]), allows_missing=True))
        if error := result.error:
            if isinstance(error, UnreadableError):
                raise error
            if error.record is None:  # its shard is damaged, and would be loaded again for each record
                damaged.add(shard)
            found.errors.append(error)
            continue
        for name, each in found.fields.items():
            each.add(result.columns.get(name))
    return found


def _sampled(layout: Layout) -> Numbers:
    """Where a record costs its whole shard, they come from a few shards."""
    if not layout.is_cached or layout.nbytes <= _MOST_FETCHED:
        return spread(layout.count, layout.nbytes)
    affordable = max(_MOST_FETCHED * len(layout.sizes) // layout.nbytes, 1)
    shards = sorted(golden_places(len(layout.sizes), affordable))
    offsets = offsets_of(np.diff(layout.bounds)[shards])  # as if those shards were laid end to end
    places = spread(int(offsets[-1]), int(layout.sizes[shards].sum()))
    which = np.searchsorted(offsets, places, side="right") - 1
    return layout.records_at(layout.bounds[shards][which] + places - offsets[which])


def _described(found: FieldSurvey) -> dict[str, Any]:
    assert found.field.dtype is not None and found.field.shape is not None
    sizes = np.percentile(found.lengths, list(_SPREAD.values()), method="nearest") if found.lengths else None
    return {
        "dtype": type_name(found.field.dtype),
        "shape": list(found.field.shape),
        "missing": found.missing,
        "lengths": None if sizes is None else dict(zip(_SPREAD, sizes.tolist(), strict=True)),
    }


def _as_config(field: Field) -> dict[str, Any]:
    assert field.dtype is not None and field.shape is not None
    keys = {"dtype": type_name(field.dtype), "shape": list(field.shape), "default": field.default}
    keys["unit"] = field.unit
    return {key: value for key, value in keys.items() if value is not None}


def _print(report: dict[str, Any]) -> None:
    least, most = report["records_per_file"].values()
    each = f" ({least:,} to {most:,} each)" if report["files"] > 1 else ""
    print(f"{report['format']}: {some(report['records'], 'record')} in {some(report['files'], 'file')}{each}")
    print(f"{report['bytes']:,} bytes. The rest is from a sample of {some(report['sampled'], 'record')}.")
    print_table([_row_of(name, field) for name, field in report["fields"].items()])
    if bad := report["bad"]:
        print(f"\n{some(len(bad), 'bad record')} in the sample; `loader verify` lists them all. The first:")
        print(printable(bad[0]))
    if report["config"]:
        print("\n# A config, for Loader.from_config or `loader run`:")
        print(_as_yaml(report["config"]), end="")


def _row_of(name: str, field: dict[str, Any]) -> dict[str, Any]:
    return {
        "field": name,
        "dtype": field["dtype"],
        "shape": str(tuple(field["shape"])),
        "missing": field["missing"] or None,
        "length: min, median, p95, max": field["lengths"] and ", ".join(map(str, field["lengths"].values())),
    }


def _as_yaml(config: dict[str, Any]) -> str:
    class Dumper(yaml.SafeDumper):
        """Puts each field on one line."""

    def represent(dumper: Dumper, keys: dict[str, Any]) -> yaml.Node:
        return dumper.represent_mapping("tag:yaml.org,2002:map", keys, isinstance(keys.get("dtype"), str))

    Dumper.add_representer(dict, represent)
    dataset = config["dataset"]
    # YAML leaves some invisible characters as they are, unless it escapes all that isn't ASCII.
    is_plain = all(text.isprintable() for text in (*dataset["files"], *(dataset["fields"] or ())))
    return yaml.dump(config, Dumper=Dumper, sort_keys=False, allow_unicode=is_plain, width=1000)
