"""`loader inspect`: what some files hold, and a config that reads them."""

import json
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
import yaml

from loader import Dataset, Field
from loader.cli.common import (
    FieldNames,
    Format,
    Inputs,
    config_among,
    print_table,
    printable,
    some,
)
from loader.cli.survey import FieldSurvey, survey
from loader.config.datasets import beside, read_dataset
from loader.dataset import tree_of
from loader.datasets.resolve import resolve
from workers.io.stores.urls import without_credentials
from workers.ops.files import files_in
from workers.schema.field import type_name

_SPREAD = {"min": 0, "median": 50, "p95": 95, "max": 100}
_BATCH_SIZE = 256


def inspect(
    inputs: Inputs,
    field: FieldNames = None,
    format: Format = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show the format, counts, fields, shapes and lengths of some files, and a config that reads them."""
    config = config_among(inputs, field, format)
    data = read_dataset(config) if config else Dataset(inputs, fields=field or None, format=format)
    report = _report(data, None if config else inputs)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _print(report)


def _report(data: Dataset, patterns: list[str] | None) -> dict[str, Any]:
    sources = [op for each in files_in(tree_of(data)) for op in files_in(resolve(each))]
    files, format = (
        [file for each in sources for file in each.catalog.files],
        " + ".join(each.format for each in sources),
    )
    counts, size = [file.count for file in files], sum(file.size for file in files)
    found = survey(data)
    dataset = {
        "files": [without_credentials(beside(Path.cwd(), each)) for each in patterns or ()],
        "format": format,
        "fields": {name: _as_config(each.tolerant) for name, each in found.fields.items()} or None,
    }
    return {
        "format": format,
        "files": len(files),
        "bytes": size,
        "records": len(data),
        "records_per_file": {"min": min(counts), "max": max(counts)},
        "sampled": found.sampled,
        "bad": [str(error) for error in found.errors],
        "fields": {name: _described(each) for name, each in found.fields.items()},
        "config": {"dataset": dataset, "batch_size": _BATCH_SIZE, "shuffle": True} if patterns else None,
    }


def _described(found: FieldSurvey) -> dict[str, Any]:
    assert found.field.dtype is not None and found.field.shape is not None
    spread = np.percentile(found.lengths, list(_SPREAD.values()), method="nearest") if found.lengths else None
    return {
        "dtype": type_name(found.field.dtype),
        "shape": list(found.field.shape),
        "missing": found.missing,
        "lengths": None if spread is None else dict(zip(_SPREAD, spread.tolist(), strict=True)),
    }


def _as_config(field: Field) -> dict[str, Any]:
    assert field.dtype is not None and field.shape is not None
    keys = {"dtype": type_name(field.dtype), "shape": list(field.shape), "default": field.default}
    return {key: value for key, value in keys.items() if value is not None}


def _print(report: dict[str, Any]) -> None:
    least, most = report["records_per_file"].values()
    each = f" ({least:,} to {most:,} each)" if report["files"] > 1 else ""
    print(f"{report['format']}: {some(report['records'], 'record')} in {some(report['files'], 'file')}{each}")
    print(f"{report['bytes']:,} bytes. The rest is from a sample of {some(report['sampled'], 'record')}.")
    rows = [
        {
            "field": name,
            "dtype": field["dtype"],
            "shape": str(tuple(field["shape"])),
            "missing": field["missing"] or None,
            "length: min, median, p95, max": field["lengths"]
            and ", ".join(map(str, field["lengths"].values())),
        }
        for name, field in report["fields"].items()
    ]
    print_table(rows, list(rows[0]) if rows else [])
    if bad := report["bad"]:
        print(f"\n{some(len(bad), 'bad record')} in the sample; `loader verify` lists them all. The first:")
        print(printable(bad[0]))
    if report["config"]:
        print("\n# A config, for Loader.from_config or `loader run`:")
        print(_as_yaml(report["config"]), end="")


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
