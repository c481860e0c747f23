"""`Batch`: one step's rows for one trainer."""

from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from loader.interop.arrays import as_numpy
from loader.interop.transformers import model_inputs
from loader.ragged import Ragged
from loader.storage import Storage
from workers.common.arguments import is_integer
from workers.common.errors import ConfigError, MissingFieldError, RangeError, suggest
from workers.protocol.location import Location

if TYPE_CHECKING:
    import pyarrow

Output: TypeAlias = Literal["numpy", "torch", "arrow"]

_SEGMENT_OUTPUTS = ("segment_ids", "positions", "segment_offsets", "cu_seqlens", "max_seqlen")
_OPTIONAL_ARRAYS = ("source", "segment_ids", "positions", "segment_offsets", "cu_seqlens")


def _extra(name: str) -> Any:
    def get(batch: "Batch") -> dict[str, Any]:
        return batch.extras.setdefault(name, {})

    return property(get, lambda batch, values: batch.extras.update({name: values}), doc=f"extras[{name!r}]")


# A dataclass, because frameworks that rebuild batches keep all the attributes of one.
@dataclass(eq=False, repr=False)
class Batch(MutableMapping[str, Any]):
    """A mapping from field name to array, batch axis first. Bytes, text and objects are lists.

    index: (rows,) int64. Each row's record number; in a stream, its number among the rows of all ranks.
    mask: (rows,) bool. True for the rows that count.
    pad: how many filler rows end the batch.
    carried: how many rows at its front were rolled over from an earlier epoch.
    global_count: the step's real rows over all ranks, to scale a loss by.
    lengths: for each field with an axis that varies, the sizes before padding: (rows,), or
        (rows, axes) if several vary.
    valid: for each field with a default, (rows,) bool: false where the default stands in.
    extras: a codec's outputs besides the values, by the output's name and then by field.
    crop, scale, flip: the extras of each `Image`. `crop` is the part of the stored image that a row shows,
        as (rows, 4) of top, left, height and width. The others are (rows, 2) of y and x: by how much that
        part was scaled, and whether it was then flipped.
    epoch, step: both from 0; `step` counts within the epoch.
    source: (rows,). For a concatenation or mix, which of its datasets each row is from.
    global_tokens: with `batching`, the total length of the step's real rows over all ranks.
    bucket_key: with `Buckets`, the length that the step is padded to on all ranks.

    With `Packed`, what belongs to a record comes as (rows, segments, ...), with -1 in `index` where a row has
    fewer. With that, with `Dataset.pack` and with windows of tokens, there are also:

    segment_ids, positions: (rows, length) int32. Each item's segment in its row, from 1, and its place in
        that, from 0. Both are 0 in the padding.
    segment_offsets: (rows, segments). Where in its record each segment starts.
    cu_seqlens, max_seqlen: the int32 bounds of the sequences in the rows laid end to end, and the longest. A
        row's padding counts as one.

    Arrays are contiguous, writable and the caller's own. They stay valid for as long as they are
    referenced, also after the loader is closed. With output="torch" they are tensors, and with "arrow"
    Arrow arrays.
    """

    _fields: dict[str, Any]
    index: Any
    mask: Any
    pad: int
    carried: int
    global_count: int
    lengths: dict[str, Any]
    valid: dict[str, Any]
    epoch: int
    step: int
    _text_fields: frozenset[str]  # empty lists don't show their type
    _arrow_stand_ins: tuple[tuple[str, str], ...] = ()  # fields whose true types Arrow lacks, with those
    extras: dict[str, dict[str, Any]] = field(default_factory=dict)
    source: Any = None
    global_tokens: Any = None
    bucket_key: Any = None
    segment_ids: Any = None
    positions: Any = None
    segment_offsets: Any = None
    cu_seqlens: Any = None
    max_seqlen: int | None = None
    _object_fields: frozenset[str] = frozenset()
    _left_padded: frozenset[str] = frozenset()
    _locate: Callable[[int], list[Location]] | None = None

    crop = _extra("crop")
    scale = _extra("scale")
    flip = _extra("flip")

    def __getstate__(self) -> dict[str, Any]:
        outputs = {name: getattr(self, name) for name in _SEGMENT_OUTPUTS}
        return {
            name: each for name, each in vars(self).items() if name not in ("_locate", "_segments")
        } | outputs

    if not TYPE_CHECKING:  # which would take any name for an attribute

        def __getattr__(self, name):
            if name not in _SEGMENT_OUTPUTS:
                raise AttributeError(f"'Batch' object has no attribute {name!r}", name=name, obj=self)
            if make := vars(self).pop("_segments", None):
                for key, value in zip(_SEGMENT_OUTPUTS, make(), strict=True):
                    vars(self).setdefault(key, value)
            return vars(self).get(name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        earlier = {name: state.pop(name) for name in ("crop", "scale", "flip") if name in state}
        vars(self).update({"extras": earlier} | state)

    def __getitem__(self, name: str) -> Any:
        try:
            return self._fields[name]
        except KeyError:
            raise MissingFieldError(
                f"The batch has no field {name!r}. {suggest(name, self._fields)}"
            ) from None

    def __setitem__(self, name: str, value: Any) -> None:
        self._fields[name] = value

    def __delitem__(self, name: str) -> None:
        del self._fields[name]

    def __contains__(self, name: object) -> bool:
        return name in self._fields

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name!r}: {_outline(value)}" for name, value in self._fields.items())
        where = f"epoch={self.epoch} step={self.step} pad={self.pad} carried={self.carried}"
        return f"<Batch {where} {{{fields}}}>"

    def to_arrow(self) -> "pyarrow.RecordBatch":
        """The fields as columns, with tensors as `fixed_shape_tensor`. Numbers are shared, not copied."""
        from loader.interop import arrow

        columns = arrow.arrays(self._fields, self._text_fields, self._object_fields)
        return arrow.record_batch(columns, dict(self._arrow_stand_ins) | arrow.true_types(self._fields))

    def for_transformers(self) -> dict[str, Any]:
        """Tensors for `model(**inputs)`, with padding, filler and the boundaries of documents masked.

        The tokens are `input_ids`, or else the only list of integers. They are the labels too, unless the
        batch has `labels` or `label`. Labels are not to be shifted, since the model does that.
        """
        tensors = self.to(getattr(self.index, "device", "cpu"))
        return model_inputs(tensors, self._left_padded)

    def locate(self, row: int) -> list[Location]:
        """For a stream: where each of a row's documents is stored."""
        if self._locate is None:
            raise ConfigError(
                "Only a stream's batch can locate its rows, and not once it has been pickled. For other "
                "data, use data.locate(batch.index[row])."
            )
        if not is_integer(row) or not -len(self.index) <= row < len(self.index):
            raise RangeError(f"There is no row {row!r}: the batch has {len(self.index):,}, numbered from 0.")
        return self._locate(int(row) % len(self.index))

    def storage(self, name: str) -> Storage:
        """A field's numbers as a flat `Storage` over the same memory. It is read-only for Arrow output."""
        if isinstance(self[name], Ragged):
            return Storage(self[name].values)
        if isinstance(self[name], list) or as_numpy(self[name]).dtype == object:
            raise ConfigError(
                f"{name!r} holds bytes or text. To read bytes as numbers, give its Field a dtype."
            )
        return Storage(self[name])

    def to(self, device: Any, non_blocking: bool = True) -> "Batch":
        """A batch with every array, its fields' and its own such as `mask`, as a tensor on `device`.

        Copies to a CUDA device go through pinned memory and overlap the work already queued there,
        unless `non_blocking` is false. Either way the result can be used at once. Lists stay as they are.
        """
        from loader.interop.torch import moved

        if not hasattr(self.index, "shape"):
            raise ConfigError("A batch of Arrow arrays can't move to a device. Use output='torch'.")
        return self._mapped(lambda value: moved(value, device, non_blocking))

    def _mapped(self, change: Callable[[Any], Any]) -> "Batch":
        def each(values: dict[str, Any]) -> dict[str, Any]:
            return {
                name: Ragged(*map(change, value)) if isinstance(value, Ragged) else change(value)
                for name, value in values.items()
            }

        return replace(
            self,
            _fields=each(self._fields),
            index=change(self.index),
            mask=change(self.mask),
            lengths=each(self.lengths),
            valid=each(self.valid),
            extras={name: each(values) for name, values in self.extras.items()},
            **{
                name: change(value) for name in _OPTIONAL_ARRAYS if (value := getattr(self, name)) is not None
            },
        )


for _name in _SEGMENT_OUTPUTS:  # so that `__getattr__` is asked for them
    delattr(Batch, _name)


def defer_segments(batch: Batch, make: Callable[[], tuple[Any, ...]]) -> None:
    """They take four times the memory of narrow tokens, so they are made only if they are asked for."""
    attributes = vars(batch)
    attributes["_segments"] = make
    for name in _SEGMENT_OUTPUTS:
        del attributes[name]


def converter(output: Output) -> Callable[[Batch], Batch] | None:
    """What makes a batch of NumPy arrays into one of `output`'s, over the same memory."""
    if output == "torch":
        from loader.interop.torch import as_tensor

        return lambda batch: batch._mapped(as_tensor)
    return _as_arrow if output == "arrow" else None


def _as_arrow(batch: Batch) -> Batch:
    from loader.interop import arrow

    fields = arrow.arrays(batch, batch._text_fields, batch._object_fields)
    stand_ins = tuple(arrow.true_types(batch).items())
    return replace(batch, _fields=fields, _arrow_stand_ins=stand_ins)._mapped(arrow.array)


def _outline(value: Any) -> str:
    return f"{value.dtype}{list(value.shape)}" if hasattr(value, "shape") else type(value).__name__
