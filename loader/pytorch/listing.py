"""Lists a user's own sampler once for each epoch, and follows its `set_epoch`."""

import itertools
from collections.abc import Sized
from contextlib import suppress
from typing import Any

from loader.pytorch.samplers import Sampling, chain_of, index_array
from workers.columns.column import offsets_of
from workers.columns.random import hashed
from workers.common.errors import ConfigError
from workers.functions.code import packed_data
from workers.functions.seeded import seeded

# A sampler may not give more than the greatest of these and its own length, or it is taken to be endless.
_MOST_INDICES, _MOST_PER_ITEM = 1 << 20, 10
_MOST_STATED = 1 << 28


class _SetEpoch:
    """Takes the place of a sampler's method, so that loaders learn of the calls to it."""

    def __init__(self, sampler: Any) -> None:
        self.epoch = getattr(sampler, "epoch", 0)
        self.calls = 0
        self._sampler = sampler

    def __call__(self, epoch: int, *more: Any, **options: Any) -> Any:
        self.epoch, self.calls = epoch, self.calls + 1
        return type(self._sampler).set_epoch(self._sampler, epoch, *more, **options)


class SamplerEpochs:
    """Keeps a loader and its samplers at the same epoch."""

    def __init__(self, sampler: Any) -> None:
        self._samplers = [each for each in chain_of(sampler) if hasattr(type(each), "set_epoch")]
        for each in self._samplers:
            with suppress(TypeError):  # it has slots
                vars(each).setdefault("set_epoch", _SetEpoch(each))
        self._hooks = [each.set_epoch for each in self._samplers if isinstance(each.set_epoch, _SetEpoch)]
        # An epoch that was set before the loader was made counts too.
        self._seen = [hook.calls - bool(hook.epoch) for hook in self._hooks]

    def __bool__(self) -> bool:
        return bool(self._samplers)

    def announced(self) -> int | None:
        """The epoch that a sampler was given since this was last asked, if one was."""
        epochs = [
            hook.epoch for hook, seen in zip(self._hooks, self._seen, strict=True) if hook.calls != seen
        ]
        self._seen = [hook.calls for hook in self._hooks]
        return epochs[0] if epochs else None

    def announce(self, epoch: int) -> None:
        for each in self._samplers:
            if getattr(each.set_epoch, "epoch", None) != epoch:
                each.set_epoch(epoch)
        self.announced()


class Lister:
    """`gives_batches` if it is a batch sampler."""

    def __init__(self, sampler: Any, dataset: Any, gives_batches: bool, seed: int) -> None:
        self._sampler = sampler
        self._dataset = dataset
        self._gives_batches = gives_batches
        self._seed = seed
        self._latest: tuple[int, Sampling] | None = None

    def sampling(self, epoch: int, knows_epoch: bool) -> Sampling:
        """One that has no `set_epoch`, and changes as it is listed, goes through the epochs it missed."""
        if self._latest is None or self._latest[0] != epoch:
            for missed in () if knows_epoch else range(self._latest[0] + 1 if self._latest else 0, epoch):
                before = self._state()
                self._listed(missed)
                if self._state() == before:
                    break
            self._latest = epoch, self._listed(epoch)
        return self._latest[1]

    def _listed(self, epoch: int) -> Sampling:
        stated = len(self._sampler) if isinstance(self._sampler, Sized) else 0
        if stated > _MOST_STATED:
            raise ConfigError(
                f"{type(self._sampler).__name__} has a length of {stated:,}, and at most {_MOST_STATED:,} "
                "can be listed. Have it end after an epoch, and loop over loader.forever()."
            )
        most = max(_MOST_INDICES, _MOST_PER_ITEM * len(self._dataset), stated)
        with seeded(hashed(f"sampler {self._seed} {epoch}").item()):
            given = itertools.islice(self._sampler, most + 1)
            # Each batch is copied at once, since a sampler may fill one list again and again.
            batches = (list(each) for each in given) if self._gives_batches else ([each] for each in given)
            indices, sizes = list[Any](), []
            for batch in filter(None, batches):
                indices += batch
                sizes.append(len(batch))
                if len(indices) > most and len(sizes) > stated:
                    raise ConfigError(
                        f"{type(self._sampler).__name__} gave more than {most:,} indices, and seems never to "
                        "end. Have it end after an epoch, and loop over loader.forever(). If it does end, "
                        "give it a __len__."
                    )
        bounds = offsets_of(sizes) if self._gives_batches else None
        return Sampling(len(indices), False, index_array(indices), bounds=bounds)

    def _state(self) -> str:
        members = (getattr(each, "__dict__", {}).values() for each in chain_of(self._sampler))
        own = [each for each in itertools.chain(*members) if each is not self._dataset]
        return packed_data(own, "").key
