"""Warns of two habits that go unnoticed with PyTorch's loader, and that spoil epochs here."""

import sys
import weakref
from collections import Counter, deque

from loader.pytorch.plan import Plan
from workers.common.terminal import warn

_latest: "deque[weakref.ref[Plan]]" = deque(maxlen=4)  # that delivered the last shuffled batches
_warned_of_seed: "weakref.WeakSet[Plan]" = weakref.WeakSet()
_loops: Counter[str] = Counter()


def check_not_in_step(plan: Plan) -> None:
    """For each of a loop's first batches. Loaders with one seed have the same order, or much the same."""
    if not (plan.has_default_seed and plan.made and plan.made.sampling.shuffle):
        return
    _latest.append(weakref.ref(plan))
    plans = [each() for each in _latest]
    other = plans[0]
    is_alternating = other is not None and other is not plan and plans == [other, plan] * 2
    if (
        other
        and is_alternating
        and (other.rank, other.epoch) == (plan.rank, plan.epoch)
        and plan not in _warned_of_seed
    ):
        _warned_of_seed.update((plan, other))
        warn(
            "Two shuffled loaders are being read side by side, and both have the default seed, so their "
            "orders and random draws are alike. Give each its own seed=, or both seed=0 if that is meant.",
            stacklevel=4,
        )


def check_ranks_agree(plan: Plan, name: str) -> None:
    """Through the store of torch.distributed, which needs no rank to wait for another."""
    distributed, rank = sys.modules["torch"].distributed, plan.rank
    if not (distributed.is_available() and distributed.is_initialized()) or plan.parts > 1:
        return
    group = distributed.group.WORLD
    if 1 < rank.world_size == group.size() and hasattr(group, "get_group_store"):
        # With a count, since a job may have several loaders that are alike but for their seeds.
        _loops[kind := f"shardloader {name} {plan.batch_size} {plan.epoch}"] += 1
        first = group.get_group_store().compare_set(f"{kind} {_loops[kind]}", "", ours := plan.agreement())
        if first.decode() != ours:
            warn(
                f"Rank {rank.rank} has another seed, sampler or Subset of {name} than another rank has, so "
                "items will be repeated or missed. The loader divides the items itself: give it the same on "
                "every rank, or give it world_size=1 if you have divided them already.",
                stacklevel=4,
            )
