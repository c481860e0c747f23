"""Turns what a loader yields into a model's inputs."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from loader.batch import Batch
from loader.interop.transformers import IGNORED
from loader.iterator import Loader, session_of
from workers.common.errors import ConfigError


class Inputs(dict[str, Any]):
    """A model's inputs for one step of one rank.

    index: for each row, its record's number, or -1 if it isn't real.
    weight: the rank's real rows, over the mean of all the ranks'. With none, it must still take the step.
    """

    index: Any = None
    weight = 1.0


def inputs_of(loader: Any, batch: Any, model: Any, parameters: Collection[str] | None) -> Inputs:
    """`parameters` are the model's, if the fields that it doesn't take are to be left out."""
    if loader.current is None:
        inputs, rows = Inputs(_taken(batch, model, parameters)), batch
    elif isinstance(batch, Mapping):
        inputs, rows = Inputs(batch), loader.current
    else:
        raise ConfigError(f"The loader gave a {type(batch).__name__}. Have it collate a dict for the model.")
    mask, index = torch.as_tensor(rows.mask), rows.index
    if isinstance(index, np.ndarray) and index.dtype == object:  # of a sampler that gives no numbers
        index = np.arange(len(index))
    inputs.index = torch.as_tensor(index).reshape(len(mask), -1).amax(1).where(mask, -1)
    inputs.weight = int(mask.sum()) * _world_size(loader) / rows.global_count
    labels: Any = inputs.get("labels")
    if not mask.any() and torch.is_tensor(labels) and not labels.is_floating_point():
        inputs["labels"] = torch.full_like(labels, IGNORED)
    elif mask.any() and not mask.all() and rows is batch and rows.segment_ids is None:
        # A label that is a float can't be masked.
        inputs.update({name: values[mask] for name, values in inputs.items()})
        inputs.index = inputs.index[mask]
    return inputs


def _world_size(loader: Any) -> int:
    is_ours = isinstance(loader, Loader)
    return session_of(loader).planner().world_size if is_ours else int(loader.sampler.num_replicas)


def _taken(batch: Batch, model: Any, parameters: Collection[str] | None) -> dict[str, Any]:
    inputs = batch.for_transformers()
    if not ("labels" in batch or "label" in batch or _predicts_its_input(model)):
        inputs.pop("labels", None)
    if parameters is None:
        return inputs
    if batch.segment_ids is not None and "position_ids" not in parameters:
        raise ConfigError(
            "The model takes no position_ids, so it can't keep packed documents apart. Use Buckets."
        )
    return {name: value for name, value in inputs.items() if name in parameters or name not in batch}


def _predicts_its_input(model: Any) -> bool:
    """A model of the user's own is taken to."""
    return not hasattr(model, "can_generate") or (
        model.can_generate() and not model.config.is_encoder_decoder
    )
