"""Turns a `DataLoader`'s arguments into a `Loader`, and into a new one whenever they have changed.

PyTorch starts its workers anew for each epoch, so scripts count on a change to the dataset or the sampler
showing in the next one. All of these loaders move one cursor.
"""

import functools
from collections.abc import Mapping, Sized
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler, Subset

from loader.dataset import Dataset, from_tree
from loader.datasets.indexables import snapshot_of
from loader.interop.launchers import ProcessRank
from loader.interop.ranks import find_rank
from loader.iterator import Loader, tree_session_of, with_cursor
from loader.plans.planner import LastBatch, Planner, Position
from loader.pytorch.arguments import Arguments
from loader.pytorch.listing import Lister, SamplerEpochs
from loader.pytorch.planners import planner_for
from loader.pytorch.samplers import Sampling, index_array, own_rank, own_seed, standard_sampling
from loader.pytorch.source import TorchSource
from loader.settings import Collation, ExecutorName
from loader.state.cursor import Cursor
from workers.columns.column import Numbers
from workers.common.arguments import is_integer, whole_number
from workers.common.terminal import warn
from workers.functions.code import Code
from workers.functions.items import attributes_of
from workers.ops import Indexable


class Made(NamedTuple):
    loader: Loader
    sampling: Sampling
    terms: object  # all that it was made from


class Plan:
    """`options` are for `Loader`. The owner keeps `arguments` up to date."""

    def __init__(
        self, dataset: Any, sampler: Any, batches: Any, arguments: Arguments, **options: Any
    ) -> None:
        self.arguments = arguments
        self.cursor = Cursor()
        self.is_accelerated = False
        self.made: Made | None = None
        self._dataset = dataset
        self._code: Code | None = None
        self._batches = batches if type(batches) is BatchSampler else None
        is_listed = batches is not None and self._batches is None
        sampler = sampler if self._batches is None else batches.sampler
        self._epoch_offset, self._is_restored = 0, False
        self._sampler = batches if is_listed else sampler
        is_unseeded = options["seed"] is None
        if is_unseeded:
            options["seed"] = own_seed(self._sampler, arguments.generator)
        self.has_default_seed = is_unseeded and options["seed"] == 0
        self._options, self._epochs = options, SamplerEpochs(self._sampler)
        is_standard = standard_sampling(self._sampler) is not None
        self._lister = None if is_standard else Lister(self._sampler, dataset, is_listed, options["seed"])
        Loader(Dataset.from_arrays([0]), self.batch_size, **options)  # which checks them

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"made": None, "_code": None}

    @property
    def batch_size(self) -> int:
        return 1 if self._batches is None else int(self._batches.batch_size)

    @property
    def _last_batch(self) -> LastBatch:
        return "discard" if self._batches is not None and self._batches.drop_last else "pad"

    @property
    def rank(self) -> ProcessRank:
        return find_rank(*own_rank(self._sampler) or (self._options["rank"], self._options["world_size"]))

    @property
    def lists_own_rank(self) -> bool:
        """Whether the sampler gives only its own rank's indices."""
        return self._lister is not None and own_rank(self._sampler) is not None

    @property
    def parts(self) -> int:
        """The world size, if the sampler gives only its own rank's indices. Otherwise 1."""
        return found[1] if self._lister and (found := own_rank(self._sampler)) else 1

    @property
    def epoch(self) -> int:
        """The one that is running, or comes next."""
        self._follow_sampler()
        return self.cursor.position.epoch

    def set_epoch(self, epoch: int, is_count: bool = False) -> None:
        """`is_count` if it may be a wrapper's count of loops, which starts at 0 after a state is loaded."""
        self._follow_sampler()
        saved = self.cursor.position_to_save.epoch
        if is_count and self._is_restored and epoch == 0 < saved:
            self._epoch_offset = self.cursor.position.epoch
        self._epoch_offset, self._is_restored = self._epoch_offset * is_count, False
        epoch = whole_number("epoch", epoch) + self._epoch_offset
        self._move_to(epoch)
        self._epochs.announce(epoch)

    def steps(self) -> int:
        """It lists the sampler only if that has no length."""
        sampling = standard_sampling(self._sampler)
        if sampling is None and not isinstance(self._sampler, Sized):
            return self._planner().steps_left(Position(0))
        units = (sampling.count or sampling.length) if sampling else len(self._sampler)
        stride = self.batch_size * self.rank.world_size // self.parts
        return units // stride if self._last_batch == "discard" else -(-units // stride)

    def batches(self) -> list[list[Any]]:
        """This rank's indices in each step of the epoch."""
        planner, start = self._planner(), Position(self.epoch)
        if not (steps := planner.steps_left(start)):
            return []
        chunk = planner.chunk(start, steps)
        indices, stops = self.indices(chunk.records).tolist(), [each.stop for each in chunk.steps]
        if not self.is_accelerated:  # whose filler is part of its way to gather
            stops = [each.stop - each.pad for each in chunk.steps]
        return [
            indices[each.start : stop]
            for each, stop in zip(chunk.steps, stops, strict=True)
            if stop > each.start
        ]

    def indices(self, records: Numbers) -> Any:
        """The dataset's, from the loader's record numbers."""
        listed = self.made and self.made.sampling.indices
        return records if listed is None else listed[records]

    def for_loop(self) -> Loader:
        self._follow_sampler()
        self._is_restored = False
        if self._code is None or not self.arguments.persistent_workers or _has_shared_tensor(self._dataset):
            self._code = self._snapshot()
        return self.loader(self.cursor.next_loop_epoch)

    def loader(self, epoch: int | None) -> Loader:
        """With no epoch, it lists no sampler. Its states are then good only for the start of an epoch."""
        sampling = standard_sampling(self._sampler) or Sampling(len(self._dataset))
        if self._lister and epoch is not None:
            self._epochs.announce(epoch)
            sampling = self._lister.sampling(epoch, knows_epoch=bool(self._epochs))
        code = self._code = self._code or self._snapshot()
        batches = self.batch_size, self._last_batch, self.is_accelerated
        terms = code.key, sampling.digest, self.rank, batches, self.arguments
        if self.made is None or self.made.terms != terms:
            before, self.made = self.made, Made(self._new_loader(code, sampling), sampling, terms)
            if before:
                before.loader.close()
        return self.made.loader

    def state(self) -> dict[str, Any]:
        self._follow_sampler()
        position = self.cursor.position_to_save
        if self.made and position.consumed:
            return self.made.loader.state_dict()
        return self.loader(position.epoch if position.consumed else None).state_dict()

    def load(self, state: Mapping[str, Any]) -> None:
        self._epochs.announced()
        epoch = state.get("epoch") if isinstance(state, Mapping) and state.get("consumed") else None
        self.loader(epoch if is_integer(epoch) and epoch >= 0 else None).load_state_dict(state)
        self._epoch_offset, self._is_restored = 0, True

    def agreement(self) -> str:
        """All that ranks which divide one epoch among them must have alike."""
        assert self.made is not None
        subset = index_array(self._dataset.indices) if isinstance(self._dataset, Subset) else None
        return f"{self._options['seed']} {self.made.sampling.digest} {Sampling(0, indices=subset).digest}"

    def _planner(self) -> Planner:
        return tree_session_of(self.loader(self.epoch)).planner()

    def _follow_sampler(self) -> None:
        if (epoch := self._epochs.announced()) is not None:
            self._move_to(epoch)

    def _move_to(self, epoch: int) -> None:
        if whole_number("epoch", epoch) == self.cursor.position.epoch + 1:  # which needs no planner here
            self.cursor.start_at(Position(int(epoch)))
        else:
            self.cursor.set_epoch(int(epoch), self._planner)

    def _snapshot(self) -> Code:
        arguments = self.arguments
        executor: ExecutorName = self._options["executor"] if arguments.num_workers else "inline"
        dataset = None if isinstance(self._dataset, Dataset) else self._dataset
        source = TorchSource(dataset, arguments, executor, self._options["seed"])
        if executor == "inline" and self._code and self._code.original.collate_fn is arguments.collate_fn:
            return self._code
        code = snapshot_of(source)
        if isinstance(code.pickled, str) and self._code and not isinstance(self._code.pickled, str):
            problem = f"{code.name} can no longer be pickled, so the workers keep it as it was"
            warn(f"{problem}: {code.pickled}", stacklevel=5)
            return self._code
        return replace(code, is_live=executor == "inline", lasts_an_epoch=not arguments.persistent_workers)

    def _new_loader(self, code: Code, sampling: Sampling) -> Loader:
        arguments, options = self.arguments, dict(self._options)
        if found := own_rank(self._sampler):
            options["rank"], options["world_size"] = (0, 1) if self._lister else found
        planner = functools.partial(planner_for, sampling, self.is_accelerated, options["seed"])
        collate = Collation(code, planner, self.is_accelerated, arguments.pinning(), arguments.depth)
        loader = Loader(
            self._records(code, sampling),
            self.batch_size,
            shuffle=sampling.shuffle,
            last_batch=self._last_batch,
            collate=collate,
            **arguments.loader_options(options["service"], options["executor"]) | options,
        )
        return with_cursor(loader, self.cursor)

    def _records(self, code: Code, sampling: Sampling) -> Dataset:
        if isinstance(records := self._dataset, Dataset):
            if sampling.indices is not None or sampling.length != len(records):
                records = records.select(
                    slice(sampling.length) if sampling.indices is None else sampling.indices
                )
        else:
            # Where each rank has other indices, one rank's state must serve for all.
            version, part = (
                (f"{self.parts} parts", self.rank.rank) if self.parts > 1 else (sampling.digest, 0)
            )
            length, indices = sampling.length, sampling.indices
            op = Indexable(code=code, declared={}, version=version, length=length, indices=indices, part=part)
            records = from_tree(op)
        return records if sampling.weights is None else records.sample(sampling.weights, sampling.count)


def _has_shared_tensor(dataset: Any) -> bool:
    """By which a script tells persistent workers of a change."""
    return any(isinstance(each, torch.Tensor) and each.is_shared() for each in attributes_of(dataset, set()))
