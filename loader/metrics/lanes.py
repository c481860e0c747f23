"""Tells a job that would gain much from lanes."""

import os

from loader.plans.planner import Planner
from workers.common.terminal import warn
from workers.ops.base import Op
from workers.orders.lanes import are_local

_LEAST_BYTES, _LEAST_RANKS, _LEAST_SHARDS_EACH = 4 << 30, 4, 4

_told: set[tuple[str, int]] = set()


def suggest_lanes(tree: Op, planner: Planner, is_chosen: bool, has_own_workers: bool) -> None:
    """Once for each dataset, on rank 0. Ranks on one host that share its workers gain nothing."""
    layout, ranks = tree.layout, planner.world_size
    is_large = layout.nbytes >= _LEAST_BYTES and len(layout.sizes) >= _LEAST_SHARDS_EACH * ranks
    is_spread = has_own_workers or os.environ.get("LOCAL_WORLD_SIZE") != str(ranks)
    if planner.rank or ranks < _LEAST_RANKS or not (layout.is_cached and is_large and is_spread):
        return
    if (
        are_local(planner.lanes, ranks)
        or (is_chosen and planner.lanes == 1)
        or (tree.fingerprint, ranks) in _told
    ):
        return
    _told.add((tree.fingerprint, ranks))
    lanes = "" if planner.lanes == 1 else f", since {planner.lanes:,} lanes don't divide among them"
    warn(
        f"Each of the {ranks:,} ranks draws on shards of {tree} that others need too{lanes}. With "
        f"lanes={ranks} each would read only its share. That gives another order, so set it for a new run. "
        "lanes=1 keeps one window without this advice.",
        stacklevel=5,
    )
