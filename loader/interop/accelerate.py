"""Tells Accelerate what it expects to hear from a loader. It imports Accelerate only when it is called."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Progress:
    """By it, Accelerate ends an accumulation with the epoch, and gathers only `remainder` rows at the end."""

    end_of_dataloader = False
    remainder = 0


@contextmanager
def reporting_progress() -> Iterator[Progress]:
    from accelerate.state import GradientState

    state, progress = GradientState(), Progress()
    state.dataloader_references += [progress]
    try:
        yield progress
    finally:
        # It holds weak references, of which any that have died are None, as the first always is.
        kept = [each for each in state.dataloader_references if each not in (progress, None)]
        state.dataloader_references = [None, *kept]


def on_device(value: Any) -> Any:
    from accelerate import PartialState
    from accelerate.utils import send_to_device

    return send_to_device(value, PartialState().device, non_blocking=True)
