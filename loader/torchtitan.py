"""A loader for torchtitan's trainer, whose checkpoints resume at any number of ranks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torchtitan.components.data.collators import get_mtp_token_counts
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TokenizedTrainingMicrobatch

from loader.batch import Batch
from loader.dataset import Dataset
from loader.interop.transformers import IGNORED
from loader.iterator import Loader
from workers.common.errors import ConfigError


class DataLoader(BaseDataLoader):
    """Give its `Config` to torchtitan as `dataloader`. The `Loader` within is its `loader`."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        dataset: Callable[[Any, int], Dataset]
        """Given torchtitan's tokenizer and a length, it gives packed rows or windows of that length."""
        options: dict[str, Any] = field(default_factory=dict)
        """For `Loader`. It shuffles unless they say otherwise."""
        allow_changes: bool = False
        exclude: list[str] = field(default_factory=list)
        """These two are for `load_state_dict`."""

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        tokenizer: Any,
        max_context_length: int,
        num_tokens_per_microbatch: int,
        **_: Any,
    ) -> None:
        rows, left = divmod(num_tokens_per_microbatch, max_context_length)
        if left or not rows:
            raise ConfigError(
                f"A microbatch has {num_tokens_per_microbatch:,} tokens. Give a multiple of the context's "
                f"length, which is {max_context_length:,}."
            )
        if (config.max_num_documents or rows) < rows:
            raise ConfigError(f"max_num_documents is below a microbatch's {rows:,} rows. Raise it.")
        self.max_num_documents, self._config, self._length = (
            config.max_num_documents,
            config,
            max_context_length + 1,
        )
        options: dict[str, Any] = {"shuffle": True, "last_batch": "roll_over"} | config.options
        options |= {"rank": dp_rank, "world_size": dp_world_size, "output": "torch"}
        self.loader = Loader(config.dataset(tokenizer, self._length), rows, **options)

    def __iter__(self) -> Iterator[TokenizedTrainingMicrobatch]:
        self.loader.skip(0)  # so that it goes on where any earlier loop stopped
        return map(self._microbatch, self.loader.forever())

    def state_dict(self) -> dict[str, Any]:
        return self.loader.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.loader.load_state_dict(
            state, allow_changes=self._config.allow_changes, exclude=self._config.exclude
        )

    def close(self) -> None:
        self.loader.close()

    def _microbatch(self, batch: Batch) -> TokenizedTrainingMicrobatch:
        if batch.segment_ids is None or batch.segment_ids.shape[1] != self._length:
            raise ConfigError(f"The dataset must have packed rows or windows of {self._length:,} tokens.")
        inputs = batch.for_transformers()
        labels, is_padding = inputs["labels"][:, 1:].flatten(), (batch.segment_ids[:, :-1] == 0).flatten()
        positions = self._capped(inputs["position_ids"][:, :-1].flatten(), is_padding)
        layers = self._config.num_mtp_layers
        losses, routed = get_mtp_token_counts(
            target_mask=labels != IGNORED, positions=positions, padding_mask=is_padding, num_mtp_layers=layers
        )
        return TokenizedTrainingMicrobatch(
            input=inputs["input_ids"][:, :-1].flatten(),
            labels=labels,
            positions=positions,
            padding_mask=is_padding,
            loss_token_counts=losses if layers else losses[0],
            routing_token_counts=routed,
        )

    def _capped(self, positions: Any, is_padding: Any) -> Any:
        """Documents past `max_num_documents` are joined to those before them, so that no token is lost."""
        if self.max_num_documents is None:
            return positions
        places = torch.arange(len(positions))
        opens_row = places % (self._length - 1) == 0
        is_within = (positions == 0) & ~is_padding & ~opens_row
        is_joined = is_within & (is_within.cumsum(0) > self.max_num_documents - opens_row.sum())
        return places - places.where((positions == 0) & ~is_joined, 0).cummax(0).values
