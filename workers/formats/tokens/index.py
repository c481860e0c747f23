"""The index of a token file. Its numbers are the bounds of its documents, if those are known and wanted."""

import json
from typing import NamedTuple, Self

import numpy as np

from workers.common.errors import DataError
from workers.formats.tokens.layouts import MASK_SUFFIX, Found, find_layout
from workers.formats.tokens.options import TokenOptions, parsed
from workers.io import folders
from workers.io.content import Content
from workers.io.files import open_file
from workers.orders.layout import cut, cut_evenly
from workers.protocol.catalog import Index
from workers.readers.scanning import too_large

_LEAST_TO_JUDGE, _MOST_TOKEN = 256, 1 << 24


class Header(NamedTuple):
    """The index's blob. `start` is in bytes."""

    dtype: str
    start: int
    has_mask: bool
    eos_opens: bool

    @classmethod
    def of(cls, index: Index) -> Self:
        return cls(*json.loads(index.blob.tobytes()))


def index_of(content: Content) -> Index:
    options = parsed(content.options)
    found = find_layout(content, wants_bounds=options.eos is None or options.dtype is None)
    dtype = _type_of(found, options, content.path)
    count, bounds = _count(found, dtype, content), found.bounds if options.eos is None else None
    if found.has_mask:
        _check_mask(content.path, count)
    if options.length and options.stride:
        windows = (count - options.length) // options.stride + 1 if count >= options.length else 0
        shards, largest = cut_evenly(windows, options.stride * dtype.itemsize), options.length
    elif bounds is not None:
        shards, largest = cut(bounds * dtype.itemsize), int(np.diff(bounds).max(initial=0))
    else:
        raise DataError("doesn't say where its documents are. Give length=, for windows.", path=content.path)
    if (largest := largest * dtype.itemsize) > content.limits.record_size:
        raise too_large(content, largest, 0, found.start)
    header = Header(dtype.name, found.start, found.has_mask, found.eos_opens)
    note = "" if found.dtype else _doubt(content, dtype)
    if not len(shards) and options.length:
        note = f"{content.path} has {count:,} tokens, which are too few for a window of {options.length:,}."
    return Index(
        np.zeros(0, np.int64) if bounds is None else bounds,
        shards,
        np.frombuffer(json.dumps(header).encode(), np.uint8),
        largest=largest,
        note=note,
        companion=found.companion,
    )


def _type_of(found: Found, options: TokenOptions, path: str) -> np.dtype[np.generic]:
    if not (name := found.dtype or options.dtype):
        raise DataError(
            "doesn't say what type its tokens are. Give dtype=, which is usually 'uint16' for a vocabulary "
            "of up to 65,536, and 'uint32' for a larger one.",
            path=path,
        )
    if options.dtype and np.dtype(options.dtype).itemsize != np.dtype(name).itemsize:
        raise DataError(f"has tokens of {name}, but dtype is {options.dtype!r}. Leave that out.", path=path)
    return np.dtype(options.dtype or name)


def _count(found: Found, dtype: np.dtype[np.generic], content: Content) -> int:
    size = content.file.stamp.size - found.start
    if found.tokens is None and size % dtype.itemsize:
        problem = f"has {size:,} bytes, which are no whole number of {dtype} tokens"
        raise DataError(f"{problem}. Check dtype=, or copy the file again.", path=content.path)
    if found.tokens is not None and size != found.tokens * dtype.itemsize:
        problem = f"has {size:,} bytes of tokens, but should have {found.tokens * dtype.itemsize:,}"
        raise DataError(f"{problem}. Copy it again, with the files beside it.", path=content.path)
    return size // dtype.itemsize


def mask_path(path: str) -> str:
    return folders.sibling(path, folders.name_of(path) + MASK_SUFFIX)


def _check_mask(path: str, count: int) -> None:
    with open_file(mask_path(path)) as file:
        if file.stamp.size != count:
            problem = f"has {file.stamp.size:,} flags for {count:,} tokens"
            raise DataError(f"{problem}. Copy it again, or move it away.", path=file.path)


def _doubt(content: Content, dtype: np.dtype[np.generic]) -> str:
    """Tokens that are read as the wrong type give no error, and a model would train on them."""
    head = content.file.head
    tokens = np.frombuffer(head[: len(head) // 8 * 8], dtype)
    if len(tokens) < _LEAST_TO_JUDGE:
        return ""
    if dtype.itemsize == 2 and tokens[1::2].max() < 8 < tokens[::2].max():
        return (
            f"{content.path} was read as {dtype}, but every other token is near 0. Should dtype be 'uint32'?"
        )
    if dtype.itemsize == 4 and tokens.view(np.uint32).max() >= _MOST_TOKEN:
        return f"{content.path} was read as {dtype}, but has huge tokens. Should dtype be 'uint16'?"
    return ""
