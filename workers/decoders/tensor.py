"""ONNX's TensorProto, whose values may be in a typed field, in `raw_data` or in another file."""

import math
from collections.abc import Collection, Mapping

import numpy as np

from workers.columns.buffers import fresh
from workers.columns.column import Column, Flags, Numbers, first_true, gather, offsets_of, substituted
from workers.common.errors import RowError
from workers.decoders.base import FolderOf, Program, Sampler, decode_strings, or_default, shape_sizes, typed
from workers.decoders.descriptors import parse_strictly
from workers.decoders.external_data import read_external
from workers.decoders.message_table import table_for
from workers.decoders.tensor_types import BY_CODE, BY_NAME, EXTERNAL, STRING, NumberType, unpacked
from workers.schema.conform import Stored
from workers.schema.field import MAX_RANK, ItemType

_INT32, _INT64, _UINT8 = np.dtype("int32"), np.dtype("int64"), np.dtype("uint8")
_MOST_VALUES = 2**40
_FIELDS = ("dims", "data_type", "raw_data", "data_location", "external_data", "name", "doc_string")
_ON_REQUEST: dict[str, ItemType] = {
    "doc_string": bytes,
    "data_type": _INT32,
    "dims": _INT64,
    "segment": _INT64,
}


def is_tensor(payload: bytes) -> bool:
    """Any message with a small number in field 2 may parse as one, so its values must fit its dims."""
    message = parse_strictly("TensorProto", payload)
    if message is None or not (message.data_type in BY_CODE or message.data_type == STRING):
        return False
    if message.data_location == EXTERNAL:
        return bool(message.external_data)
    kind, size = BY_CODE.get(message.data_type), math.prod(message.dims[: MAX_RANK + 1])
    if kind is None:
        stored, bits = len(message.string_data), 8
    elif message.raw_data:
        stored, bits = len(message.raw_data), kind.bits
    else:
        stored, bits = len(getattr(message, kind.field)) * kind.entry_type.itemsize, kind.entry_bits
    return stored == -(-size * bits // 8) or (stored > 0 and message.segment.ByteSize() > 0)


def stored_type(code: int) -> ItemType:
    """For a type that can't be read it is float32, whose reading then says so."""
    return bytes if code == STRING else BY_CODE.get(code, BY_CODE[1]).dtype


class TensorDecoder:
    has_free_names = False

    def discover(self, sample: Sampler, wanted: Collection[str]) -> dict[str, ItemType | None]:
        table = table_for("TensorProto")
        numbers = table.values("data_type"), table.values("segment", "end")
        columns = sample(table.build())
        codes, ends = (columns[number] for number in numbers)
        seen, votes = np.unique(codes.values.view(_INT32), return_counts=True)
        found = {"tensor": stored_type(int(seen[votes.argmax()]) if len(seen) else 1), "name": bytes}
        return {**found, **(_ON_REQUEST if wanted else {"segment": _INT64} if ends.offsets[-1] else {})}

    def program(self, types: Mapping[str, ItemType], takes_all: bool) -> Program:
        dtype = types.get("tensor")
        kind = BY_NAME[dtype.name] if isinstance(dtype, np.dtype) else None
        table = table_for("TensorProto")
        numbers = {name: table.values(name) for name in _FIELDS if name != "raw_data" or kind}
        numbers |= {name: table.values("segment", name) for name in ("begin", "end")}
        if dtype is not None:
            numbers["typed"] = table.values(kind.field if kind else "string_data")

        def extract(columns: list[Column], folder_of: FolderOf) -> dict[str, Stored]:
            tensors = _Tensors({name: columns[number] for name, number in numbers.items()}, folder_of)
            if takes_all and "segment" not in types and (row := first_true(tensors.is_segment)) is not None:
                problem = "is a segment of a larger tensor, unlike those sampled. Add 'segment' to fields=."
                raise RowError(row, problem, "tensor")
            try:
                return {
                    name: tensors.values(kind) if name == "tensor" else tensors.part(name) for name in types
                }
            except RowError as error:
                error.field = "tensor"
                raise

        return Program(table.build(), extract, {"tensor": numbers["raw_data"]} if kind else {})


class _Tensors:
    """Some decoded messages."""

    def __init__(self, columns: dict[str, Column], folder_of: FolderOf) -> None:
        self._columns = columns
        self._folder_of = folder_of
        self._dims = typed(columns["dims"], _INT64)
        self._begins, self._ends = (self._numbers(name, _INT64) for name in ("begin", "end"))
        self.is_segment = columns["begin"].counts + columns["end"].counts > 0
        self._sizes = self._checked_sizes()

    def part(self, name: str) -> Stored:
        if name == "dims":
            return Stored(self._dims)
        if name == "data_type":
            return Stored(or_default(typed(self._columns[name], _INT32), 0))
        if name == "segment":
            bounds = np.stack([self._begins, np.where(self.is_segment, self._ends, self._sizes)], axis=1)
            return Stored(Column(bounds.reshape(-1), 2 * np.arange(len(bounds) + 1)))
        return Stored(or_default(self._columns[name], b""), is_text=True)

    def values(self, kind: NumberType | None) -> Stored:
        """`kind` is None for strings."""
        self._check_type(kind)
        column = self._columns["typed"] if kind is None else self._numbers_of(kind)
        if kind is None:
            self._refuse(~self.is_segment & (column.counts != self._sizes), column.counts, "{:,} strings")
        dims = self._dims
        if self.is_segment.any():
            if (is_hollow := (self._ends > self._begins) & (column.counts == 0)).any():
                raise RowError(int(is_hollow.argmax()), "is a segment with no values. Write it again.")
            rows = np.arange(len(column))
            flat = Column(column.counts, np.arange(len(column) + 1))
            dims = gather([dims, flat], np.where(self.is_segment, len(column) + rows, rows), fresh)
        return Stored(column, dims, is_text=kind is None)

    def _numbers(self, name: str, dtype: np.dtype[np.integer]) -> Numbers:
        return or_default(typed(self._columns[name], dtype), 0).values

    def _checked_sizes(self) -> Numbers:
        dims = self._dims
        # Beside an axis of 0 any size agrees with the data, but no array could have it.
        spans = shape_sizes(Column(np.where(dims.values == 0, 1, dims.values), dims.offsets))
        is_bad = ((dims.counts > 0) & ~(spans <= _MOST_VALUES)) | (dims.counts > MAX_RANK)
        if (row := first_true(is_bad)) is not None:
            problem = f"has dims {self._dims_of(row)}, which no array can have. Write it again."
            raise RowError(row, problem, "tensor")
        if (row := first_true((self._begins < 0) | (self._ends < self._begins))) is not None:
            problem = f"has a segment from {self._begins[row]} to {self._ends[row]}. Write it again."
            raise RowError(row, problem, "tensor")
        return np.where(dims.counts > 0, shape_sizes(dims), 1).astype(np.int64)

    def _check_type(self, kind: NumberType | None) -> None:
        codes = self._numbers("data_type", _INT32)
        if (row := first_true(codes != (kind.code if kind else STRING))) is not None:
            code = int(codes[row])
            problem = f"has data_type {code}, which is undefined or newer than this release. Write it again."
            if code in BY_CODE or code == STRING:
                found, expected = (each.dtype if each else "strings" for each in (BY_CODE.get(code), kind))
                problem = (
                    f"holds {found}, but the schema has {expected}. A field has one type: keep each in a "
                    "dataset of its own, or read these one by one with TensorProto."
                )
            raise RowError(row, problem)

    def _numbers_of(self, kind: NumberType) -> Column:
        is_external = self._numbers("data_location", _INT32) == EXTERNAL
        is_raw = ~is_external & (self._columns["raw_data"].counts > 0)
        homes = [(is_raw, self._raw), (~is_raw & ~is_external, self._typed), (is_external, self._external)]
        columns: list[Column] = []
        rows = np.arange(len(is_raw))
        for is_here, read in homes:
            if is_here.any() or not len(rows):
                rows[is_here] += len(rows) * len(columns)
                columns.append(self._unpack(*read(kind, is_here), kind, is_here))
        return columns[0] if len(columns) == 1 else gather(columns, rows, fresh)

    def _raw(self, kind: NumberType, is_here: Flags) -> tuple[Column, int]:
        return _only(typed(self._columns["raw_data"], _UINT8), is_here), kind.bits

    def _typed(self, kind: NumberType, is_here: Flags) -> tuple[Column, int]:
        entries = _only(typed(self._columns["typed"], kind.field_type), is_here)
        narrowed = entries.values.astype(kind.entry_type, copy=False)
        if narrowed is not entries.values:
            is_lost = (narrowed != entries.values) | (kind.bits == 6) & (narrowed >= 64)
            if (item := first_true(is_lost)) is not None:
                problem = f"has {entries.values[item]} in {kind.field}, which is no {kind.dtype}"
                raise RowError(entries.row_of(item), f"{problem}. Write it again.")
        return Column(narrowed.view(_UINT8), entries.offsets * narrowed.itemsize), kind.entry_bits

    def _external(self, kind: NumberType, is_here: Flags) -> tuple[Column, int]:
        listed, table = self._columns["external_data"], table_for("TensorProto.Entry")
        numbers = table.values("key"), table.values("value")
        parsed = decode_strings(table.build(), listed)
        keys, values = (
            [text.decode(errors="surrogateescape") for text in or_default(parsed[number], b"").byte_strings()]
            for number in numbers
        )
        parts = [fresh(0)] * len(is_here)
        for row in np.flatnonzero(is_here).tolist():
            own = slice(*listed.offsets[row : row + 2])
            entries = dict(zip(keys[own], values[own], strict=True))
            parts[row] = read_external(row, entries, self._folder_of(row))
        offsets = offsets_of([len(part) for part in parts])
        return Column(np.concatenate([fresh(0), *parts]), offsets), kind.bits

    def _unpack(self, data: Column, bits: int, kind: NumberType, is_here: Flags) -> Column:
        # A segment's unit isn't specified, so its bounds settle only what its bytes leave open.
        spans, most = self._ends - self._begins, data.counts * 8 // bits
        in_segment = np.where((spans <= most) & (-(-spans * bits // 8) == data.counts), spans, most)
        counts = np.where(is_here, np.where(self.is_segment, in_segment, self._sizes), 0)
        misfits = data.counts != -(-counts * bits // 8)
        self._refuse(misfits, data.counts * 8 / bits, f"{{:,.15g}} values of {kind.dtype}")
        values = unpacked(data.values, data.offsets[:-1], counts, bits) if bits < 8 else data.values
        column = Column(values.view(kind.dtype), offsets_of(counts))
        if kind.dtype == bool and values.max(initial=0) > 1:
            row = column.row_of(int((values > 1).argmax()))
            raise RowError(row, "has a bool other than 0 and 1. Write it again.")
        return column

    def _refuse(self, misfits: Flags, found: np.typing.NDArray[np.number], wording: str) -> None:
        if (row := first_true(misfits)) is not None:
            raise RowError(
                row,
                f"has dims {self._dims_of(row)}, which need {self._sizes[row]:,} values, but its data is "
                f"{wording.format(found[row])}. Correct the dims or the data.",
            )

    def _dims_of(self, row: int) -> list[int]:
        dims: list[int] = self._dims.numbers(row)[:40].tolist()
        return dims


def _only(column: Column, is_here: Flags) -> Column:
    """With the other rows emptied."""
    if not column.counts[~is_here].any():
        return column
    nothing = Column(column.values[:0], np.zeros(2, np.int64))
    return substituted(column, is_here, nothing, fresh)
