"""Finds where a file's tokens and documents lie, from its header or from the files beside it."""

import re
import struct
from typing import Any, NamedTuple

import numpy as np

from workers.columns.column import Numbers, offsets_of
from workers.common.errors import DataError
from workers.decoders.npy import NPY_MAGIC, npy_header
from workers.io import folders
from workers.io.compression import compression_of
from workers.io.content import Content
from workers.io.files import open_file

MASK_SUFFIX = ".loss"

# Of the files that lie beside those of tokens.
COMPANION = re.compile(r".*(\.idx|\.ds\.(index|loss|metadata)|\.csv\.gz|\.json|\.pkl|\.txt|\.py)", re.DOTALL)

_MEGATRON = struct.Struct("<9sQBQQ")  # magic, version, type, sequences, and documents plus one
_MEGATRON_TYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
_LLMC_TYPES = {(20240520, 1): "uint16", (20240801, 7): "uint32"}
_LLMC_EVALUATION, _LLMC_HEADER_BYTES = 20240522, 1024
_COMPRESSED = re.compile(r".*\.(gz|zst|zstd|bz2|xz|lz4)", re.DOTALL)


class Found(NamedTuple):
    """What the format says. `bounds` are each document's first token, then the number of `tokens`."""

    dtype: str | None = None
    tokens: int | None = None
    start: int = 0  # in bytes
    bounds: Numbers | None = None
    has_mask: bool = False
    eos_opens: bool = False  # a document, rather than ending it
    companion: tuple[str, str] | None = None  # as in `Index`


def find_layout(content: Content, wants_bounds: bool) -> Found:
    """It may leave out the bounds unless they are wanted."""
    name, head = folders.name_of(content.path), content.file.head
    if _COMPRESSED.fullmatch(name) and compression_of(head):
        raise DataError("is compressed, and tokens are read in place. Decompress it.", path=content.path)
    if head.startswith(NPY_MAGIC):
        return _npy(content)
    if found := _llmc(content):
        return found
    if name.endswith(".bin") and (index := _beside(content, name.removesuffix("bin") + "idx")):
        return _megatron(index, wants_bounds)
    if name.endswith(".ds"):
        return _datatrove(content, name, wants_bounds)
    if name.endswith(".npy") and wants_bounds and (table := _beside(content, name[:-3] + "csv.gz")):
        return _dolma(content, table)
    return Found()


def _beside(content: Content, name: str) -> str | None:
    found = folders.look(folders.sibling(content.path, name), may_be_denied=True)
    return found.path if found and not found.is_folder else None


def _npy(content: Content) -> Found:
    """The rows of a matrix are documents."""
    try:
        dtype, shape, is_fortran, size = npy_header(content.file.head)
    except ValueError as error:
        raise DataError(f"can't be read: {error}. Save it again.", path=content.path) from None
    if dtype.kind not in "biu" or not dtype.isnative or len(shape) not in (1, 2) or is_fortran:
        problem = f"holds {dtype} of shape {shape}{' by columns' * is_fortran}, which are no run of tokens"
        raise DataError(f"{problem}. Save a plain array of integers, or use Dataset.", path=content.path)
    bounds = np.arange(shape[0] + 1) * shape[1] if len(shape) == 2 and shape[1] else None
    return Found(dtype.name, int(np.prod(shape)), size, bounds)


def _llmc(content: Content) -> Found | None:
    head = content.file.head
    if len(head) < _LLMC_HEADER_BYTES:
        return None
    magic, version, count = struct.unpack_from("<iiI", head)
    if magic == _LLMC_EVALUATION:
        problem = "is an evaluation file of llm.c's, which has no run of tokens"
        raise DataError(f"{problem}. Leave it out with a narrower pattern.", path=content.path)
    dtype = _LLMC_TYPES.get((magic, version))
    return Found(dtype, count, _LLMC_HEADER_BYTES, eos_opens=True) if dtype else None


def _megatron(path: str, wants_bounds: bool) -> Found:
    with open_file(path) as file:
        magic, version, code, sequences, entries = _MEGATRON.unpack_from(file.head.ljust(_MEGATRON.size))
        if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_TYPES:
            problem = "is no index of Megatron's of the mmap kind, with integer tokens"
            raise DataError(f"{problem}. Write it again; or move it away, and give dtype=.", path=path)
        places = [_MEGATRON.size + width * sequences for width in (0, 4, 12)]  # of its three arrays
        if file.stamp.size - places[2] - 8 * entries not in (0, sequences):  # which have modes
            raise _damaged(path)
        dtype, companion = np.dtype(_MEGATRON_TYPES[code]), (folders.name_of(path), file.digest.hex())

        def numbers(kind: str, start: int, stop: int) -> Any:
            return file.read(start, stop).view(kind)

        last = (numbers("<i4", places[1] - 4, places[1]), numbers("<i8", places[2] - 8, places[2]))
        count = int(last[0][0]) + int(last[1][0]) // dtype.itemsize if sequences else 0
        if not wants_bounds:
            return Found(dtype.name, count, companion=companion)
        firsts = offsets_of(numbers("<i4", places[0], places[1]).astype(np.int64))
        documents = numbers("<i8", places[2], places[2] + 8 * entries)
    if firsts[-1] != count or documents.min(initial=0) < 0 or documents.max(initial=0) > sequences:
        raise _damaged(path)
    # Sequences after the last entry are a document that was never ended.
    unended = [sequences] * bool(documents.max(initial=0) < sequences)
    bounds = firsts[np.concatenate([[0], documents[1:], unended]).astype(np.int64)]
    return Found(dtype.name, count, bounds=_ascending(bounds, path), companion=companion)


def _datatrove(content: Content, name: str, wants_bounds: bool) -> Found:
    found = Found()
    if path := _beside(content, f"{name}.index"):
        with open_file(path) as file:
            if file.stamp.size % 8:
                raise _damaged(path)
            ends = file.read(0 if wants_bounds else max(file.stamp.size - 8, 0), file.stamp.size).view("<i8")
            found = _from_ends(content, ends, path, file.digest)
        found = found if wants_bounds else found._replace(bounds=None)
    elif path := _beside(content, f"{name}.metadata"):
        with open_file(path) as file:
            width = re.match(rb".*\|([24])\r?\n", file.head)
        found = Found(f"uint{8 * int(width[1])}" if width else None)
    return found._replace(has_mask=_beside(content, name + MASK_SUFFIX) is not None)


def _dolma(content: Content, path: str) -> Found:
    import pyarrow as pa
    from pyarrow import csv

    with open_file(path) as file:
        text, digest = Content(file, compression_of(file.head), content.limits).whole(), file.digest
    if not len(text):
        return Found(tokens=0)
    try:
        table = csv.read_csv(
            pa.BufferReader(pa.py_buffer(text)),
            csv.ReadOptions(autogenerate_column_names=True, use_threads=False),
            csv.ParseOptions(newlines_in_values=True),
            csv.ConvertOptions(include_columns=["f1"], column_types={"f1": pa.int64()}, null_values=[]),
        )
    except pa.ArrowException:
        raise _damaged(path) from None
    return _from_ends(content, table["f1"].to_numpy(), path, digest)


def _from_ends(content: Content, ends: Numbers, path: str, digest: bytes) -> Found:
    """The file's size then tells that of a token."""
    bounds, size = _ascending(np.concatenate([[0], ends]).astype(np.int64), path), content.file.stamp.size
    count = int(bounds[-1])
    dtype = next((f"uint{8 * width}" for width in (2, 4, 1, 8) if size == width * count), None)
    if dtype is None:
        problem = f"has {size:,} bytes, but {folders.name_of(path)} counts {count:,} tokens"
        raise DataError(f"{problem}, so one is cut off. Copy both again.", path=content.path)
    return Found(dtype, count, bounds=bounds, companion=(folders.name_of(path), digest.hex()))


def _ascending(bounds: Numbers, path: str) -> Numbers:
    if (np.diff(bounds) < 0).any():
        raise _damaged(path)
    return bounds


def _damaged(path: str) -> DataError:
    return DataError("is cut off or damaged, so its tokens can't be read. Copy it again.", path=path)
