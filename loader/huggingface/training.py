"""A loader as `Trainer` trains on it, and its state in `Trainer`'s checkpoints.

`Trainer` takes every epoch to be as long as the first, and works out its place from its count of steps. So it
is given one stream of batches to cut into its epochs, and the loader alone keeps the place in the data.
"""

import itertools
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

from transformers import TrainerCallback, TrainerState

from loader.huggingface.inputs import Inputs
from workers.common.errors import StateError

_KEY = "shardloader"  # among the states of callbacks, so that it is written in one file with the step


class TrainingBatches:
    def __init__(
        self, loader: Any, inputs_of: Callable[[Any, Any], Inputs], checkpoint: str | None, args: Any
    ) -> None:
        self.dataset = loader.dataset
        self._length, self._accumulated = loader.total_steps(1), args.gradient_accumulation_steps
        self._steps_done = _resume(loader, checkpoint, args.ignore_data_skip)
        self._left: int | None = None  # until the loader's own last epoch ends
        if args.max_steps < 0 and float(args.num_train_epochs).is_integer() and not args.ignore_data_skip:
            epochs, begun = int(args.num_train_epochs), loader.epoch + 1
            later = loader.total_steps(max(epochs, begun)) - loader.total_steps(begun)
            self._left = loader.remaining + later if begun <= epochs else 0
        batches = itertools.islice(loader.forever(), self._left)
        self._inputs = (inputs_of(loader, batch) for batch in batches)

    def __len__(self) -> int:
        return int(self._length)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return self._inputs

    def ends(self) -> tuple[int, int] | None:
        """The epochs and the optimiser's steps, as `Trainer` counts them, in which the data ends."""
        if self._left is None or not self._length:
            return None
        steps_each = math.ceil(self._length / self._accumulated)
        epochs, steps = divmod(self._steps_done, steps_each)
        epochs, rest = divmod(epochs * self._length + steps * self._accumulated + self._left, self._length)
        return epochs + bool(rest), epochs * steps_each + math.ceil(rest / self._accumulated)


class KeepState(TrainerCallback):
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.stateful_callbacks[_KEY] = self._loader.state_dict()

    on_train_begin = on_step_end


def _resume(loader: Any, checkpoint: str | None, ignores_place: bool) -> int:
    """Returns the optimiser's steps so far."""
    if checkpoint is None:
        loader.set_epoch(0)
        return 0
    state = TrainerState.load_from_json(os.path.join(checkpoint, "trainer_state.json"))
    if ignores_place:
        loader.set_epoch(int(state.epoch or 0))
    elif _KEY in state.stateful_callbacks:
        loader.load_state_dict(state.stateful_callbacks[_KEY])
    else:
        raise StateError(
            f"{checkpoint} has no state of a loader, since another Trainer wrote it. Set "
            "ignore_data_skip=True to go on from the start of its epoch."
        )
    return int(state.global_step)
