"""Describes framed files from a sample of their records."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from workers.columns.buffers import Memory, fresh
from workers.columns.column import Column, Numbers
from workers.common.errors import DataError, RowError
from workers.decoders import REFINERS, decoder_of
from workers.decoders.base import Program
from workers.decoders.plain import RAW
from workers.decoders.tensor import is_tensor
from workers.native import kernels
from workers.readers.files import CatalogFiles
from workers.schema.common_types import check_read_alike
from workers.schema.conform import Stored
from workers.schema.field import Field, ItemType
from workers.schema.infer import check_sources, infer_schema, with_step_lengths
from workers.schema.schema import Schema, Selection

Result = TypeVar("Result")


@dataclass
class Sample:
    """Leaves out bad records, which raise later, when a loader reads them. Raises if all are bad."""

    files: CatalogFiles
    records: Numbers
    run_kernel: Callable[[kernels.Decoder, Numbers, list[Memory]], list[Column]]
    place: Callable[[RowError, int], DataError]
    _first_error: DataError | None = None

    def decode(self, kernel: kernels.Decoder) -> list[Column]:
        return self._attempt(lambda: self._decode_all(kernel))

    def values(self, program: Program) -> dict[str, Stored]:
        return self._attempt(lambda: program.extract(self._decode_all(program.kernel), self._folder_of))

    def _decode_all(self, kernel: kernels.Decoder) -> list[Column]:
        return self.run_kernel(kernel, self.records, [fresh(0)] * (len(kernel.widths) + 1))

    def _folder_of(self, row: int) -> str:
        return self.files.folder_of(self.records[row])

    def _attempt(self, read: Callable[[], Result]) -> Result:
        while True:
            try:
                return read()
            except RowError as bad_row:
                error = self.place(bad_row, self.records[bad_row.row])
                # A file may be unreadable only for a while, and leaving it out could change the schema.
                if error.record is None:
                    raise error from None
                self._first_error = self._first_error or error
                self.records = np.delete(self.records, bad_row.row)
                if len(self.records) == 0:
                    raise self._first_error from None


def describe(sample: Sample, selection: Selection, guess: Callable[[list[bytes]], list[str]]) -> Schema:
    catalog = sample.files.catalog
    check_read_alike((selection.fields or {}).values())
    wanted = [str(field.source) for field in (selection.fields or {}).values()]
    payload = selection.payload or _detect_payload(sample, guess, wanted)
    if isinstance(payload, str) and payload in REFINERS:
        payload = REFINERS[payload](sample.decode, list((selection.fields or {}).values()), catalog.limits)
    decoder = decoder_of(payload)
    found = decoder.discover(sample.decode, wanted)

    fields = selection.fields
    if fields is None:
        fields = {name: Field(name) for name in found}
    elif catalog.count or not decoder.has_free_names:
        check_sources(fields, list(found), decoder.has_free_names)
    types: dict[str, ItemType] = {}
    for field in fields.values():
        assert field.source is not None
        stored_type = found.get(field.source)
        types[field.source] = _assumed_type(field) if stored_type is None else stored_type

    values = sample.values(decoder.program(types, takes_all=False))
    if selection.fields is None and decoder.has_free_names and payload != "example":
        fields = with_step_lengths(fields, values)
    return infer_schema(payload, fields, values, takes_all=selection.fields is None)


def _detect_payload(sample: Sample, guess: Callable[[list[bytes]], list[str]], wanted: list[str]) -> str:
    payloads = sample.decode(RAW.kernel)[0].byte_strings()
    if not payloads:
        return "example"  # which has no fields of its own, and accepts any
    candidates = guess([payload for payload in payloads if payload])
    # A tensor may be in any container. Whoever asks for `data` wants the bytes all the same.
    if "raw" in candidates and "data" not in wanted and 2 * sum(map(is_tensor, payloads)) > len(payloads):
        return "tensor"
    if len(candidates) > 1:
        catalog = sample.files.catalog
        choices = " or ".join(f"format='{catalog.container}/{name}'" for name in candidates)
        path = next(file.path for file in catalog.files if file.count)
        raise DataError(f"the bytes don't tell what the records hold. Choose {choices}.", path=path)
    return candidates[0]


def _assumed_type(field: Field) -> ItemType:
    """For a feature that the sample doesn't show: the kind of list that suits the field's dtype."""
    if not isinstance(field.dtype, np.dtype):
        return bytes
    return np.dtype("float32" if field.dtype.kind == "f" else "int64")
