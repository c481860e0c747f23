"""Keys for a tree's results that outlast a change to its other files."""

import numpy as np

from workers.columns.column import Array, Numbers
from workers.columns.random import digests_of, with_numbers
from workers.functions.outline import outline_of
from workers.ops.base import Op, digest_of
from workers.ops.function_op import FunctionOp
from workers.ops.leaf import Leaf
from workers.ops.map import Map
from workers.schema.schema import FieldSpec


def has_unversioned_code(op: Op) -> bool:
    return any(isinstance(each, FunctionOp) and each.version is None for each in op.walk())


def lineage_of(op: Op) -> str:
    """How it makes a record's values from what is stored."""

    def terms(op: Op) -> object:
        return op.lineage_terms(), list(map(field_terms, op.schema.fields)), list(map(terms, op.children))

    outlines = [outline_of(each.code.snapshot().function) for each in op.walk() if isinstance(each, Map)]
    return digest_of(ascii((terms(op), outlines)))


def origins_of(op: Op, records: Numbers) -> Array:
    """For each, two uint64 that identify what is stored for it, and which branches of the tree that takes."""
    if isinstance(op, Leaf):
        return op.origins(records)
    if op.joins_records:  # so each may depend on any file
        contents = [each.contents_key() for each in op.walk() if isinstance(each, Leaf)]
        return with_numbers(digests_of([ascii((op.fingerprint, contents))]), records)
    origins = np.zeros((len(records), 2), np.uint64)
    for child, rows, own in op.child_records(records):
        origins[rows] = with_numbers(
            origins[rows] * np.uint64(3) + origins_of(child, own), np.array([op.children.index(child)])
        )
    return origins


def field_terms(spec: FieldSpec) -> object:
    field, limits = spec.field, [rule.limit for rule in spec.axis_rules]
    terms = spec.name, spec.source, str(spec.dtype), spec.shape, field.default, field.truncate, limits
    return (*terms, field.base) if field.base else terms
