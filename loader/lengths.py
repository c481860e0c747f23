"""The length of one field in every record, which is what length-aware planners work from."""

import functools
from dataclasses import dataclass

import numpy as np

from loader.batching import Batching, Buckets, Packed, TokenBudget
from loader.census import count_up
from loader.lineage import has_unversioned_map
from loader.narrowing import MeasuredSource, spec_of
from loader.source import GetPool, Source
from workers.columns import Array, Numbers, compacted
from workers.errors import ConfigError
from workers.fields import Field
from workers.messages import Schema
from workers.native import kernels
from workers.padding import AxisRule


@dataclass(frozen=True, eq=False)
class Lengths:
    """By record, in the least signed type that holds them.

    `widths` are what each would be padded to alone.
    """

    values: Array
    rule: AxisRule

    def of(self, records: Numbers) -> Numbers:
        return self.values[records].astype(np.int64)

    @functools.cached_property
    def widths(self) -> Array:
        return self.values if self.rule.is_loose else compacted(self.rule.widths(self.values))

    @functools.cached_property
    def mean_width(self) -> float:
        return max(int(self.widths.sum(dtype=np.int64)) / max(len(self.widths), 1), 1.0)

    @functools.cached_property
    def digest(self) -> str:
        """Saved states hold it, so its recipe never changes."""
        return f"{kernels.crc32c(self.widths.astype(self.widths.dtype.newbyteorder('<')).view(np.uint8)):08x}"

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + (0 if self.rule.is_loose else self.widths.nbytes)

    @property
    def widest(self) -> int:
        return self.rule.sizes[-1] if self.rule.sizes else int(self.widths.max(initial=0))


def rule_for(batching: Batching, schema: Schema) -> AxisRule:
    """The axis whose length counts, and how the plan must reckon on its being padded."""
    spec = spec_of(schema, batching.field)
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


def gather_lengths(source: Source, batching: Batching, get_pool: GetPool, skips_bad: bool) -> Lengths:
    """A record that can't be read, and will be skipped, counts as empty."""
    if source.count(get_pool) == 0:
        return Lengths(np.zeros(0, np.int8), AxisRule(0))
    rule = rule_for(batching, source.schema(get_pool))
    parts = [MeasuredSource(part, batching.field, rule.axis) for part in source.parts() if part.count()]
    if any(has_unversioned_map(part.origin()) for part in parts):
        raise ConfigError(
            f"batching needs the lengths of {batching.field!r}, which come through map. They are cached, so "
            "say which function made them, as in data.map(tokenize, version='gpt2-1'), for each map on the "
            "way."
        )
    values = np.concatenate([count_up(part, get_pool, skips_bad) for part in parts])
    np.maximum(values, 0, out=values)
    _check_fit(source, batching, values, rule)
    return Lengths(values, rule)


def _check_fit(source: Source, batching: Batching, values: Array, rule: AxisRule) -> None:
    match batching:
        case Buckets(boundaries=(*_, most)):
            bound, remedy = f"the last of the buckets' boundaries is {most:,}", "Add a larger one"
        case TokenBudget(budget=budget):
            fitting = [size for size in rule.sizes if size <= budget]
            most = max(fitting, default=-1) if rule.sizes else budget - budget % rule.multiple
            bound = (
                f"{'' if rule.is_loose else 'once padded that is too many: '}the token budget is {budget:,}"
            )
            remedy = "Raise it"
        case Packed(method="best_fit", length=most):
            bound, remedy = f"a packed row holds {most:,}", "Raise length, cut records with method='concat'"
        case _:
            return
    if int(values.max()) > most:
        long = np.flatnonzero(values > most)
        others = f" So it is with {len(long) - 1:,} more, of up to {values.max():,}." * (len(long) > 1)
        error = source.blame(
            int(long[0]),
            f"has {values[long[0]]:,} items, but {bound}.{others} {remedy}, or give its Field "
            f"max_length={max(most, 1)} and truncate=True.",
        )
        error.field = batching.field
        raise error
