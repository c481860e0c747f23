"""Gathers the lengths that `batching` goes by, and checks that they fit it."""

from functools import partial

import numpy as np

from loader.batching import Batching, Buckets, Packed, TokenBudget
from loader.datasets.resolve import resolve
from loader.datasets.scan import BAD, scan, values_by_epoch
from loader.datasets.scan_keys import has_unversioned_map
from loader.executors.base import Executor
from loader.executors.inline import error_at
from loader.plans.lengths import Lengths
from workers.columns.column import Array
from workers.common.errors import ConfigError
from workers.ops.base import Op
from workers.ops.length import Length
from workers.ops.map_probe import probed_records
from workers.schema.field import Field
from workers.schema.padding import AxisRule
from workers.schema.schema import Schema

_EPOCHS_COMPARED = 8


def rule_for(batching: Batching, schema: Schema) -> AxisRule:
    """The axis whose length counts, and how the plan must reckon on its being padded."""
    spec = schema[batching.field]
    if spec.is_string or not spec.shape:
        raise ConfigError(
            f"batching goes by the length of {spec.name!r}, but that is {spec.field}. Name a list of "
            "numbers. For text, tokenize it with map; for lists that all have one item, give "
            f"{Field(shape=(None,))}."
        )
    if isinstance(batching, Packed):
        return AxisRule(0)
    rule = spec.axis_rules[0] if spec.varies else AxisRule(0)
    if not (isinstance(batching, Buckets) and batching.boundaries):
        return rule
    if not (rule.is_loose and spec.varies):
        raise ConfigError(
            f"batching has boundaries, but {spec.field} has widths of its own. Give it an axis that varies, "
            "and no pad_to or pad_multiple; or leave the boundaries out."
        )
    return rule._replace(sizes=batching.boundaries)


def gather_lengths(tree: Op, batching: Batching, executor: Executor, skips_bad: bool) -> Lengths:
    """A record that can't be read, and will be skipped, counts as empty."""
    if resolve(tree, executor, with_schema=False).count == 0:
        return Lengths(np.zeros(0, np.int8), AxisRule(0))
    tree = resolve(tree, executor)
    rule = rule_for(batching, tree.schema)
    filled = [part for part in tree.parts() if part.count]
    parts = [Length(children=(part,), name=batching.field, axis=rule.axis).described() for part in filled]
    if any(has_unversioned_map(part.for_workers(None)) for part in parts):
        raise ConfigError(
            f"batching needs the lengths of {batching.field!r}, which come through map. They are cached, so "
            "say which function made them, as in data.map(tokenize, version='gpt2-1'), for each map on the "
            "way."
        )
    scans = (scan(each, executor, skips_bad, partial(_check_not_random, each, executor)) for each in parts)
    values = np.concatenate(list(scans))
    np.maximum(values, 0, out=values)
    _check_fit(tree, batching, values, rule)
    return Lengths(values, rule)


def _check_not_random(part: Op, executor: Executor) -> None:
    if not part.for_workers(None).has_user_code:
        return
    records = probed_records(part.layout)
    by_record = values_by_epoch(part, executor, records, _EPOCHS_COMPARED).T
    for record, lengths in zip(records.tolist(), by_record.tolist(), strict=True):
        if len(found := sorted(set(lengths) - {BAD})) > 1:
            problem = (
                f"has {found[0]:,} items with some random draws and {found[-1]:,} with others, but batching "
                "plans every epoch from one length for each record. Make the map's lengths the same in every "
                "epoch, or leave batching out."
            )
            raise error_at(part, record, part.schema.fields[0].name, problem)


def _check_fit(tree: Op, batching: Batching, values: Array, rule: AxisRule) -> None:
    match batching:
        case Buckets(boundaries=(*_, most)):
            bound, remedy = f"the last of the buckets' boundaries is {most:,}", "Add a larger one"
        case TokenBudget(budget=budget):
            fitting = [size for size in rule.sizes if size <= budget]
            most = max(fitting, default=-1) if rule.sizes else budget - budget % rule.multiple
            padded = "" if rule.is_loose else "once padded that is too many: "
            bound, remedy = f"{padded}the token budget is {budget:,}", "Raise it"
        case Packed(method="best_fit", length=most):
            bound, remedy = f"a packed row holds {most:,}", "Raise length, cut records with method='concat'"
        case _:
            return
    if int(values.max()) > most:
        long = np.flatnonzero(values > most)
        others = f" So it is with {len(long) - 1:,} more, of up to {values.max():,}." * (len(long) > 1)
        remedy += f", or give its Field max_length={max(most, 1)} and truncate=True"
        problem = f"has {values[long[0]]:,} items, but {bound}.{others} {remedy}."
        raise error_at(tree, int(long[0]), batching.field, problem)
