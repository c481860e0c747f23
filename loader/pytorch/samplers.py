"""Says what a PyTorch sampler asks for, in the terms of our plans."""

import functools
import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils import data

from loader.interop.arrays import as_numpy
from workers.columns.column import Array, Numbers
from workers.common.arguments import is_integer

_RANKS = ("rank", "_rank", "process_index")
_WORLD_SIZES = ("num_replicas", "world_size", "_world_size", "num_processes")


@dataclass(frozen=True, eq=False)
class Sampling:
    """The items of an epoch. `indices` are some of the dataset's, or None for all of them.

    count: so many of them are drawn, by `weights`; or with none, each time from all of them alike.
    bounds: where each batch starts among the indices, and the last ends, if a batch sampler has chosen that.
    """

    length: int
    shuffle: bool = False
    indices: Array | None = None
    weights: Array | None = None
    count: int | None = None
    bounds: Numbers | None = None

    @functools.cached_property
    def digest(self) -> str:
        """Saved states depend on it, so it never changes."""
        digest = hashlib.blake2b(ascii((self.length, self.count)).encode(), digest_size=16)
        for array in (self.indices, self.weights, self.bounds):
            if array is not None:
                digest.update(ascii(array.tolist()).encode() if array.dtype == object else array.tobytes())
        return digest.hexdigest()


def standard_sampling(sampler: Any) -> Sampling | None:
    """None for a sampler that has to be listed, as a subclass of a standard one has."""
    kind = type(sampler)
    if kind is data.SequentialSampler:
        return Sampling(len(sampler))
    if kind is data.DistributedSampler:
        return Sampling(len(sampler.dataset), bool(sampler.shuffle))
    if kind is data.SubsetRandomSampler:
        return Sampling(len(sampler), True, index_array(sampler.indices))
    if kind is data.WeightedRandomSampler and sampler.replacement:
        weights = as_numpy(sampler.weights).astype(np.float64)
        return Sampling(len(weights), True, weights=weights, count=sampler.num_samples)
    if kind is data.RandomSampler:
        length, count = len(sampler.data_source), sampler.num_samples
        if sampler.replacement:
            return Sampling(length, True, count=count)
        return (
            Sampling(length, True)
            if count == length
            else Sampling(length, True, None, np.ones(length), count)
        )
    return None


def index_array(indices: Any) -> Array:
    """Of integers if they all are. A dataset may also be indexed by names or tuples."""
    listed = indices.tolist() if hasattr(indices, "tolist") else indices
    if set(map(type, listed)) <= {int}:
        return np.array(listed, np.int64)
    plain = [each.item() if getattr(each, "ndim", None) == 0 else each for each in listed]
    return (
        np.array(plain, np.int64) if all(map(is_integer, plain)) else np.fromiter(plain, object, len(plain))
    )


def chain_of(sampler: Any) -> list[Any]:
    """It, and the samplers that it wraps."""
    chain = [sampler]
    while (inner := getattr(chain[-1], "batch_sampler", getattr(chain[-1], "sampler", None))) is not None:
        if any(inner is each for each in chain):
            break
        chain.append(inner)
    return chain


def own_rank(sampler: Any) -> tuple[int, int] | None:
    """The rank and the world size, if it or a sampler that it wraps has them."""
    for each in chain_of(sampler):
        ranks, sizes = ([getattr(each, name, None) for name in names] for names in (_RANKS, _WORLD_SIZES))
        rank, size = (next(filter(is_integer, values), None) for values in (ranks, sizes))
        if rank is not None and size is not None:
            return int(rank), int(size)
    return None


def own_seed(sampler: Any, generator: Any) -> int:
    if type(sampler) is data.DistributedSampler:
        return int(sampler.seed)
    generators: list[Any] = [*(getattr(each, "generator", None) for each in chain_of(sampler)), generator]
    return next((int(each.initial_seed()) for each in generators if hasattr(each, "initial_seed")), 0)
