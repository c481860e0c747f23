"""A batch of tensors as the models of Hugging Face's transformers take it. It imports neither library."""

from collections.abc import Collection
from typing import Any

from loader.ragged import Ragged
from workers.common.errors import ConfigError

IGNORED = -100  # the label that a loss passes over


def model_inputs(batch: Any, left_padded: Collection[str]) -> dict[str, Any]:
    names = {name: name for name, value in batch.items() if hasattr(value, "shape")}
    if ragged := [name for name, value in batch.items() if isinstance(value, Ragged)]:
        raise ConfigError(f"{ragged[0]!r} is ragged, and a model takes it padded. Leave ragged=True out.")
    if "label" in names and "labels" not in names:
        names["labels"] = names.pop("label")
    if tokens := _tokens(batch, names):
        names["input_ids"] = names.pop(tokens)
        names.setdefault("labels", tokens)
    inputs = {new: _widened(batch[old]) for new, old in names.items()}
    if batch.segment_ids is not None:
        packed = {new: inputs[new] for new, old in names.items() if _is_packed(batch, old)}
        return _packed_inputs(batch, packed)

    def is_item(name: str) -> Any:
        return _is_item(batch[name], batch.lengths.get(name), name in left_padded)

    if tokens and "attention_mask" not in inputs:
        inputs["attention_mask"] = is_item(tokens).long()
    if "labels" in inputs and not inputs["labels"].is_floating_point():
        counts = is_item(names["labels"]) & batch.mask.reshape(-1, *[1] * (inputs["labels"].ndim - 1))
        if names["labels"] == tokens:
            counts &= inputs["attention_mask"].bool()
            if tokens in left_padded:  # or the padding would be taught to predict the first token
                counts &= counts.cumsum(1) > 1
        inputs["labels"] = inputs["labels"].masked_fill(~counts, IGNORED)
    return inputs


def _tokens(batch: Any, names: Collection[str]) -> str | None:
    if "input_ids" in names:
        return "input_ids"
    others = [name for name in names if name not in ("labels", "attention_mask", "token_type_ids")]
    lists = [name for name in others if batch[name].ndim == 2 and not batch[name].is_floating_point()]
    lists = [name for name in lists if name == "tokens"] or [name for name in lists if _is_list(batch, name)]
    if len(lists) > 1 or (not lists and batch.segment_ids is not None):
        raise ConfigError("for_transformers can't tell which field has the tokens. Call it 'input_ids'.")
    is_other_input = any(name in names for name in ("pixel_values", "input_values", "input_features"))
    return lists[0] if lists and not is_other_input else None


def _is_list(batch: Any, name: str) -> bool:
    return name in batch.lengths and batch.lengths[name].ndim == 1


def _is_packed(batch: Any, name: str) -> bool:
    return _is_list(batch, name) and name != "attention_mask"


def _widened(values: Any) -> Any:
    """Embeddings and losses take no narrower integers. Pixels stay as they are."""
    is_integer = not (values.is_floating_point() or values.is_complex() or str(values.dtype) == "torch.bool")
    return values.long() if is_integer and values.ndim <= 2 else values


def _is_item(values: Any, lengths: Any, is_on_left: bool) -> Any:
    """False in the padding of the first axis."""
    is_item = values.new_ones(values.shape, dtype=bool)
    if lengths is None or lengths.ndim > 1:
        return is_item
    places = lengths.new_ones(values.shape[1]).cumsum(0)
    within = (places.flip(0) if is_on_left else places) <= lengths[:, None]
    return is_item & within.reshape(*within.shape, *[1] * (values.ndim - 2))


def _packed_inputs(batch: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """A model keeps documents apart by their positions, but only if it has no attention mask and no cache."""
    is_padding = batch.segment_ids == 0
    if "labels" not in inputs:
        raise ConfigError(
            "for_transformers takes packed labels with one for each token, not for each record. Leave that "
            "field out of the dataset to learn the tokens themselves, or don't use Packed."
        )
    # A document's first token would be predicted from the one before it.
    is_ignored = is_padding | (batch.positions == 0) | ~batch.mask[:, None]
    if batch.index.ndim == 1 and "loss_mask" in inputs:  # with `Packed` it is the user's, for the model
        is_ignored |= inputs.pop("loss_mask") == 0
    return inputs | {
        "labels": inputs["labels"].masked_fill(is_ignored, IGNORED),
        "position_ids": batch.positions.long().where(~is_padding, is_padding.cumsum(1) - 1),
        "cu_seq_lens_q": batch.cu_seqlens,
        "cu_seq_lens_k": batch.cu_seqlens,
        "max_length_q": batch.max_seqlen,
        "max_length_k": batch.max_seqlen,
        "use_cache": False,
    }
