"""Gathers the lengths or the groups that `batching` goes by, and checks that they fit it."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from loader.batching import Batching, Buckets, GroupBy, Packed, TokenBudget, as_names
from loader.datasets.plan_cache import remembered
from loader.datasets.resolve import resolve
from loader.datasets.scan import BAD, scan, values_by_epoch
from loader.datasets.scan_keys import cache_keys
from loader.executors.base import Executor
from loader.executors.inline import error_at
from loader.plans.lengths import Lengths
from workers.columns.column import Array, compacted
from workers.common.errors import ConfigError
from workers.ops.base import Op
from workers.ops.length import GroupKey, Length, StatedLength, scale_of
from workers.ops.lineage import has_unversioned_code
from workers.ops.probe import probed_records
from workers.schema.field import Field
from workers.schema.padding import AxisRule
from workers.schema.schema import FieldSpec

_EPOCHS_COMPARED = 8


def gather_lengths(tree: Op, batching: Batching, executor: Executor, skips_bad: bool) -> Lengths:
    """A record that can't be read, and will be skipped, counts as empty. For `GroupBy` they number groups."""
    if resolve(tree, executor, with_schema=False).count == 0:
        return Lengths(np.zeros(0, np.int8))
    tree, scanner = resolve(tree, executor), _Scanner(executor, skips_bad)
    if isinstance(batching, GroupBy):
        return scanner.groups(tree, batching.field)
    specs = [tree.schema[name] for name in as_names(batching.field)]
    if isinstance(batching, Packed) or batching.length is None:
        parts = [scanner.measured(tree, spec, _rule_for(batching, spec)) for spec in specs]
    else:
        parts = [scanner.stated(tree, name) for name in as_names(batching.length)]
        if isinstance(batching, Buckets) and batching.boundaries:
            parts = [replace(parts[0], rule=AxisRule(0, tuple(map(parts[0].scaled, batching.boundaries))))]
    for spec, part in zip(specs, parts, strict=True):
        _check_fit(tree, batching, spec.name, part)
    if len(parts) == 1:
        return parts[0]
    _check_fit(tree, batching, " and ".join(as_names(batching.field)), lengths := _added(parts))
    return lengths


class _Scanner:
    def __init__(self, executor: Executor, skips_bad: bool) -> None:
        self._executor = executor
        self._skips_bad = skips_bad

    def measured(self, tree: Op, spec: FieldSpec, rule: AxisRule) -> Lengths:
        values = self._values(tree, partial(Length, name=spec.name, axis=rule.axis))
        return Lengths(values, rule, ((spec.name, rule.axis),))

    def stated(self, tree: Op, name: str) -> Lengths:
        source = tree.source_of(name) or tree
        if (spec := source.schema[name]).is_string or spec.shape:
            raise ConfigError(f"length is {name!r}, but that is {spec.field}. Name a field with one number.")
        return Lengths(self._values(source, partial(StatedLength, name=name)), scale=scale_of(spec))

    def groups(self, tree: Op, name: str) -> Lengths:
        source = tree.source_of(name) or tree
        if (spec := source.schema[name]).dtype is object:
            raise ConfigError(f"GroupBy has {name!r}, but that is {spec.field}. Name numbers or text.")
        keys = self._values(source, partial(GroupKey, name=name))
        return Lengths(compacted(np.unique(keys, return_inverse=True)[1]))

    def _values(self, tree: Op, make: "partial[Any]") -> Array:
        parts = [make(children=(part,)).described() for part in tree.parts() if part.count]
        if any(has_unversioned_code(part.for_workers(None)) for part in parts):
            raise ConfigError(
                f"batching goes by {make.keywords['name']!r}, which comes through map or from_indexable. "
                "Its lengths or keys are cached, so give the code a version where the dataset is made, as in "
                "data.map(tokenize, version='gpt2-1') or from_indexable(obj, version=1). Each needs its own."
            )
        executor = self._executor

        def scanned() -> Array:
            return np.concatenate(
                [
                    scan(op, executor, self._skips_bad, partial(_check_not_random, op, executor))
                    for op in parts
                ]
            )

        values = remembered(lambda: [cache_keys(op).current for op in parts], tree.count, scanned)
        return values if values.min() >= 0 else np.maximum(values, 0)


def _rule_for(batching: Batching, spec: FieldSpec) -> AxisRule:
    """The axis whose length counts, and how the plan must reckon on its being padded."""
    if spec.is_string or not spec.shape:
        raise ConfigError(
            f"batching goes by the length of {spec.name!r}, but that is {spec.field}. Name a list of "
            "numbers, or a field that states the length as length=. For text, tokenize it with map; for "
            f"lists that all have one item, give {Field(shape=(None,))}."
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
    return rule._replace(sizes=tuple(map(int, batching.boundaries)))


def _added(parts: list[Lengths]) -> Lengths:
    scale = max(part.scale for part in parts)
    parts = [replace(p, values=compacted(p.values.astype(np.int64) * (scale // p.scale))) for p in parts]
    values = compacted(np.array([part.values for part in parts], np.int64).sum(axis=0))
    measured = tuple(each for part in parts for each in part.measured)
    return Lengths(values, measured=measured, scale=scale, parts=tuple(parts))


def _check_not_random(part: Op, executor: Executor) -> None:
    if not part.for_workers(None).has_user_code:
        return
    records = probed_records(part.layout)
    by_record = values_by_epoch(part, executor, records, _EPOCHS_COMPARED).T
    for record, lengths in zip(records.tolist(), by_record.tolist(), strict=True):
        if len(found := sorted(set(lengths) - {BAD})) > 1:
            change = f"has {found[0]:,} items with some random draws and {found[-1]:,} with others"
            problem = (
                f"{change if type(part) is Length else 'changes with the epoch or the random draws'}, but "
                "batching plans every epoch from one length or value for each record. Have the map give the "
                "same in every epoch, or leave batching out."
            )
            raise error_at(part, record, part.schema.fields[0].name, problem)


def _check_fit(tree: Op, batching: Batching, name: str, lengths: Lengths) -> None:
    rule, values = lengths.rule, lengths.widths if lengths.parts else lengths.values
    match batching:
        case Buckets(boundaries=(*_, last)):
            most, bound = rule.sizes[-1], f"the last of the buckets' boundaries is {last:,}"
            remedy = "Add a larger one"
        case TokenBudget():
            budget = lengths.scaled(batching.budget)
            fitting = [size for size in rule.sizes if size <= budget]
            most = max(fitting, default=-1) if rule.sizes else budget - budget % rule.multiple
            padded = "" if rule.is_loose else "once padded that is too many: "
            bound, remedy = f"{padded}the token budget is {batching.budget:,}", "Raise it"
        case Packed(method="best_fit", length=most):
            bound, remedy = f"a packed row holds {most:,}", "Raise length, cut records with method='concat'"
        case _:
            return
    if int(values.max()) > most:
        long = np.flatnonzero(values > most)
        first, longest = (lengths.stated(int(each)) for each in (values[long[0]], values.max()))
        others = f" So it is with {len(long) - 1:,} more, of up to {longest:,}." * (len(long) > 1)
        if len(lengths.measured) == 1:
            remedy += f", or give its Field max_length={max(most, 1)} and truncate=True"
        else:
            remedy += ", or filter such records out"
        size = f"has {first:,} items" if lengths.measured else f"has a length of {first:,}"
        raise error_at(tree, int(long[0]), name, f"{size}, but {bound}.{others} {remedy}.")
