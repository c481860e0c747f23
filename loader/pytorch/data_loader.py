"""`DataLoader`: PyTorch's, with exact epochs, resuming and our workers."""

import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Self

import torch.utils.data

from loader.batch import Batch
from loader.datasets.indexables import check_indexable
from loader.interop.accelerate import on_device, reporting_progress
from loader.interop.ranks import Rank, rank_or_group
from loader.naming import NameManager
from loader.pytorch.arguments import Arguments
from loader.pytorch.pitfalls import check_not_in_step, check_ranks_agree
from loader.pytorch.plan import Plan
from loader.pytorch.views import RankBatchSampler, RankSampler
from loader.settings import ExecutorName, OnError
from workers.common.arguments import explains_misspelling, whole_number
from workers.common.errors import ConfigError
from workers.common.terminal import warn


class DataLoader(torch.utils.data.DataLoader):
    """It takes PyTorch's arguments, and each loop yields what `collate_fn` returns for an epoch.

    On several ranks it deals out the items itself, each once and in equal steps. A rank with nothing left
    for the last step gets one filler item, which `current.mask` marks.

    seed: of the order and of all random draws. By default it is the sampler's or the generator's, or else 0.

    The other arguments after `in_order` are those of `Loader`.
    """

    @explains_misspelling
    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Any = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        rank: Rank = None,
        world_size: int | None = None,
        group: Any = None,
        service: str | None = None,
        executor: ExecutorName = "ray",
        name: str | None = None,
        on_error: OnError = "raise",
        max_skipped: int | float | None = 100,
    ) -> None:
        check_indexable(dataset)
        if service is not None and not num_workers:
            raise ConfigError("service is given, but num_workers is 0. Say how many of its workers to use.")
        try:
            first = dataset, batch_size, shuffle, sampler, batch_sampler, num_workers, collate_fn, pin_memory
            super().__init__(
                *first,
                drop_last,
                timeout,
                worker_init_fn,
                generator=generator,
                prefetch_factor=prefetch_factor,
                persistent_workers=persistent_workers,
            )
        except ValueError as error:
            raise ConfigError(str(error)) from None
        rank, world_size = rank_or_group(rank, world_size, group)
        options: dict[str, Any] = {"seed": seed, "rank": rank, "world_size": world_size, "service": service}
        options |= {"executor": executor, "on_error": on_error, "max_skipped": max_skipped}
        # As attributes too, since Lightning makes a loader for predicting from those.
        self.__dict__.update(options)
        options["name"] = NameManager.current.get(name, "loader")
        given, batches = self.sampler, self.batch_sampler
        self._plan = plan = Plan(dataset, given, batches, Arguments.of(self), **options)
        view = RankSampler(plan, given)
        if batch_sampler is None and batches is not None:
            batches.sampler = view
        elif batch_sampler is not None and not plan.lists_own_rank:
            batches = RankBatchSampler(plan, batch_sampler)
        self.__dict__.update(sampler=view, batch_sampler=batches)
        self._shown_batches = batches
        self._current: Batch | None = None
        self._has_given_length = False

    def check_worker_number_rationality(self) -> None:
        """PyTorch warns of more workers than this machine has cores, but ours may be on others."""

    @property
    def current(self) -> Batch | None:
        """The latest step's `index`, `mask`, `global_count`, `epoch` and `step`, as NumPy has them."""
        return self._current

    @property
    def epoch(self) -> int:
        """The epoch that is running or, between loops, comes next."""
        return self._plan.epoch

    @property
    def remaining(self) -> int:
        """The steps of `epoch` that are still to come."""
        return self._plan.loader(self.epoch).remaining

    @property
    def total_batch_size(self) -> int:
        """Over all the ranks, as a loader that Accelerate has prepared has it."""
        return self._plan.batch_size * self._plan.rank.world_size

    def __len__(self) -> int:
        self._has_given_length = True
        return self._plan.steps()

    def total_steps(self, epochs: int) -> int:
        """If each epoch is as long as this one."""
        return whole_number("epochs", epochs) * self._plan.steps()

    def __iter__(self) -> Iterator[Any]:
        return _Batches(self, self._epoch())

    def forever(self) -> Iterator[Any]:
        """One loop that goes on through the epochs, for training by steps."""
        while len(self):
            yield from self._epoch()
        raise ConfigError("forever() would never give a batch. Add data, or leave out drop_last.")

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop run `epoch`, keeping a restored position that belongs to it."""
        self._plan.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered, as plain JSON. Any rank's serves for all."""
        return self._plan.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next loop continue from a saved position, at any batch size, world size or workers."""
        self._plan.load(state)

    def stats(self) -> dict[str, Any]:
        """As `Loader.stats`. They start again when the dataset or a listed sampler's indices change."""
        return (self._plan.made.loader if self._plan.made else self._plan.loader(None)).stats()

    def close(self) -> None:
        """Stop fetching and free the memory for it, until the next loop."""
        made, self._plan.made = self._plan.made, None
        if made:
            made.loader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _is_accelerate_prepared(self) -> bool:
        """`Accelerator.prepare` asks this. It then leaves the loader as it is, and this does its part."""
        accelerate, caller = sys.modules.get("accelerate"), sys._getframe(1).f_locals.get("self")
        if accelerate and isinstance(caller, accelerate.Accelerator) and not self._plan.is_accelerated:
            self._prepare_for(caller)
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        pass

    def _prepare_for(self, caller: Any) -> None:
        if caller.split_batches and caller.num_processes > 1:
            raise ConfigError(
                "Accelerator has split_batches. Leave that out, and give each rank's batch_size."
            )
        if self._has_given_length and self._plan.rank.world_size > 1:
            warn(
                "len(loader) was taken before accelerator.prepare. It is already one rank's steps, where "
                "PyTorch's is then all the ranks'. Multiply it by accelerator.num_processes for a scheduler "
                "that is prepared too.",
                stacklevel=6,
            )
        self._plan.is_accelerated, self._moves_batches = True, caller.device_placement

    def _epoch(self) -> Generator[Any, None, None]:
        plan = self._plan
        if self.batch_sampler is not self._shown_batches:
            raise ConfigError(
                "The loader's batch_sampler has been replaced, which it can't follow. Its workers persist "
                "anyway, so use DataLoader as it is, and loop over loader.forever() if you want no end."
            )
        plan.arguments = Arguments.of(self)
        loader, parts = plan.for_loop(), plan.parts
        is_renumbered = plan.made and (plan.made.sampling.indices is not None or parts > 1)
        with reporting_progress() if plan.is_accelerated else nullcontext() as progress:
            for number, batch in enumerate(loader):
                if number < 2:
                    check_not_in_step(plan)
                if number == 1:  # since one rank may peek alone
                    check_ranks_agree(plan, type(self.dataset).__name__)
                self._current = step = loader.current
                if step is not None and is_renumbered:
                    index, count = plan.indices(step.index), step.global_count * parts
                    self._current = step = replace(step, index=index, global_count=count)
                if progress and step is not None:
                    progress.end_of_dataloader, progress.remainder = (
                        plan.cursor.position.ended,
                        step.global_count,
                    )
                yield on_device(batch) if progress and self._moves_batches else batch


class _Batches(Iterator[Any]):
    """As PyTorch's iterator, it has a length."""

    def __init__(self, loader: DataLoader, batches: Iterator[Any]) -> None:
        self._loader = loader
        self._batches = batches

    def __next__(self) -> Any:
        return next(self._batches)

    def __len__(self) -> int:
        return len(self._loader)
