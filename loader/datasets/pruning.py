"""Applies a filter on partition columns to the list of files, so that the others are never opened."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from loader.datasets.resolve import resolve
from workers import ops
from workers.common.errors import LoaderError
from workers.functions.seeded import with_no_draws
from workers.indexing.catalogs import catalog_of
from workers.ops.base import Op, Transform
from workers.ops.filter import Sieve
from workers.ops.partitions import PartitionedFiles


def pruned(op: Op, test: Callable[..., Any], names: tuple[str, ...]) -> Op | None:
    """None if the filter must look at the records. It then reports any error of the test too."""
    if isinstance(op, Transform) and op.passes_on(names):
        child = pruned(op.child, test, names)
        return child and replace(op, children=(child,))
    if not isinstance(op, PartitionedFiles):
        return None
    fields = op.selection.fields or {key: op.known[key] for key in op.defaults}
    if not all(name in fields and fields[name].source in op.known for name in names):
        return None
    try:
        records = op.records_of_paths({name: fields[name] for name in names})
        verdicts = with_no_draws(lambda: Sieve(test)(records).popitem()[1])
    except Exception:
        return None
    if verdicts is None:
        return None
    paths = tuple(path for path, is_kept in zip(op.paths, verdicts, strict=True) if is_kept)
    try:  # the files may store the column too, with other values
        first = resolve(_with_paths(op, (paths or op.paths)[:1]))
    except LoaderError:
        return None
    if not (
        isinstance(first, PartitionedFiles) and first.in_folders >= {fields[name].source for name in names}
    ):
        return None
    return (
        _with_paths(op, paths)
        if paths
        else ops.Select(children=(_with_paths(op, op.paths[:1]),), indices=np.arange(0))
    )


def _with_paths(op: PartitionedFiles, paths: tuple[str, ...]) -> Op:
    kept = set(paths)
    listed = op.indexed and catalog_of(
        tuple(file for file in op.indexed.files if file.path in kept), op.opening
    )
    return replace(op, paths=paths, indexed=listed)
