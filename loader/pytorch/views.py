"""What a `DataLoader` shows as its `sampler` and `batch_sampler`: this rank's part of the plan."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DistributedSampler


class _View:
    """Any other attribute is that of the sampler which the loader was given."""

    def __init__(self, plan: Any, given: Any) -> None:
        self._plan = plan
        self._given = given

    def set_epoch(self, epoch: int) -> None:
        self._plan.set_epoch(epoch, is_count=True)

    @property
    def rank(self) -> int:
        return int(self._plan.rank.rank)

    @property
    def num_replicas(self) -> int:
        return int(self._plan.rank.world_size)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._given, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            vars(self)[name] = value
        else:
            setattr(self._given, name, value)


class RankSampler(_View, DistributedSampler):
    """Frameworks leave a loader as it is if it has a `DistributedSampler`, and would else divide it again."""

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self._plan.batches())

    def __len__(self) -> int:
        return sum(map(len, self._plan.batches()))


class RankBatchSampler(_View):
    def __iter__(self) -> Iterator[list[Any]]:
        yield from self._plan.batches()

    def __len__(self) -> int:
        return int(self._plan.steps())
