"""Picks the planner for a loader's `batching`."""

from loader.batching import Batching, Buckets, GroupBy, TokenBudget
from loader.plans.buckets import BucketPlanner
from loader.plans.groups import GroupPlanner
from loader.plans.lengths import Lengths
from loader.plans.packed_planner import UnitPlanner
from loader.plans.packing import BudgetBatches, CutRows, FittedRows, SharedBudgetBatches
from loader.plans.planner import LastBatch, PlainPlanner, Planner
from workers.common.errors import ConfigError
from workers.orders.shuffle import Ordering

# These planners go through all of an epoch's order before its first step, which at this size takes
# minutes. A dataset of that size is worth the wait, but not a small one that a mix repeats endlessly.
_MOST_PLANNED, _MOST_REPEATS = 1 << 28, 100


def choose_planner(
    order: Ordering,
    rows: int,
    last_batch: LastBatch,
    batching: Batching | None,
    lengths: Lengths | None,
    lanes: int = 1,
    window: int | None = None,
) -> Planner:
    """For rank 0 of 1. A copy with another rank shares what is costly to work out.

    With lanes, records are packed within the shuffle's `window` at most, so that a lane's rows are its own.
    """
    alone = last_batch, 0, 1
    if batching is None or lengths is None:
        return PlainPlanner(order, rows, *alone, lanes=lanes)
    if isinstance(batching, Buckets):
        return BucketPlanner(order, rows, *alone, lengths, batching.window_steps, lanes=lanes)
    if order.size > max(_MOST_PLANNED, _MOST_REPEATS * len(lengths.values)):
        raise ConfigError(
            f"The mix's weights are so uneven that an epoch has {order.size:,} rows, made of only "
            f"{len(lengths.values):,} records. That is too many for {type(batching).__name__} to plan. Raise "
            "the smallest weight, or give the mix until='first_exhausted'."
        )
    if isinstance(batching, GroupBy):
        return GroupPlanner(order, rows, *alone, lengths.values)
    span = min(batching.window, window) if lanes > 1 and window else batching.window
    if isinstance(batching, TokenBudget):
        batches = SharedBudgetBatches if lengths.parts else BudgetBatches
        budget = lengths.scaled(batching.budget)
        return UnitPlanner(order, 1, *alone, batches(order, lengths, span, budget, rows), lanes=lanes)
    kind = FittedRows if batching.method == "best_fit" else CutRows
    return UnitPlanner(order, rows, *alone, kind(order, lengths, span, batching.length), lanes=lanes)
