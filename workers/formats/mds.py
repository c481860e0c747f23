"""Mosaic's MDS. The dataset's one file is its index.json, and a shard is opened only when it is read."""

import bz2
import json
import re
from typing import Any, NamedTuple

import numpy as np

from workers.columns.buffers import Memory
from workers.columns.column import Column, Numbers, offsets_of
from workers.common.errors import DamagedShardError, DataError
from workers.decoders.mds_values import UnknownEncodingError, part_of
from workers.io import folders
from workers.io.content import Content
from workers.io.files import open_file
from workers.io.untrusted_paths import Locator
from workers.native import kernels
from workers.protocol.catalog import Index
from workers.readers.blocks import Block, Rows, Wanted
from workers.readers.tables import TableContainer
from workers.readers.text import BLANKS

INDEX_NAME = "index.json"
SHARD_NAME = re.compile(r".*\.mds(\.\w+)?", re.DOTALL)

_CODECS = {"gz": "gzip", "br": "brotli", "zstd": "zstd", "snappy": "snappy"}


class _Shard(NamedTuple):
    name: str
    samples: int
    size: int  # once decompressed
    compression: str
    packed_name: str
    columns: list[tuple[str, str, int | None]]  # the name, encoding and any fixed size of each


def _recognises(content: Content) -> bool:
    opening = BLANKS + rb'\{\s*("version":\s*2,\s*)?"shards":\s*\[\s*\{'
    return re.match(opening, content.head) is not None and b'"column_encodings"' in content.head


def _index(content: Content) -> Index:
    """Its blob has a JSON list for each shard, and its numbers are where each of those starts."""
    content.check_decompressed(content.size)
    try:
        listed = json.loads(content.whole().tobytes())["shards"]
        shards = [shard for shard in map(_shard_of, listed) if shard.samples]
        sizes = np.array([(shard.samples, shard.size) for shard in shards], np.int64).reshape(-1, 2)
        if (sizes[:, 0] < 0).any() or (sizes[:, 0] > sizes[:, 1] // 4).any():
            raise ValueError("a shard has more samples than its size allows")
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        problem = f"can't be read as the index of MDS shards: {error!r:.200}. Copy or write it again."
        raise DataError(problem, path=content.path) from None
    content.check_decompressed(int(sizes[:, 1].max(initial=0)))
    texts = [json.dumps(shard).encode() for shard in shards]
    return Index(offsets_of(list(map(len, texts))), sizes, np.frombuffer(b"".join(texts), np.uint8), False)


def _shard_of(entry: dict[str, Any]) -> _Shard:
    if entry["format"] != "mds":
        raise ValueError(f"its shards are {entry['format']}, and only mds is read")
    sizes = [None if size is None else abs(int(size)) for size in entry["column_sizes"]]
    columns = zip(map(str, entry["column_names"]), map(str, entry["column_encodings"]), sizes, strict=True)
    raw, compression = entry["raw_data"], (entry["compression"] or "").partition(":")[0]
    packed = str(entry["zip_data"]["basename"]) if compression else ""
    return _Shard(
        str(raw["basename"]), int(entry["samples"]), int(raw["bytes"]), compression, packed, list(columns)
    )


def _load(content: Content, index: Index, records: range, wanted: Wanted) -> Rows:
    if not len(index.shards):
        return Rows([Block(0, {})], [], [], {})
    number = int(np.searchsorted(offsets_of(index.shards[:, 0])[:-1], records.start, side="right")) - 1
    shard = _Shard(*json.loads(index.blob[index.numbers[number] : index.numbers[number + 1]].tobytes()))
    names = [name for name, _, _ in shard.columns]
    chosen = set(names) if wanted.with_defaults else set(dict(wanted.names))
    for name in (name for name, encoding, _ in shard.columns if encoding == "pkl" and name in chosen):
        problem = (
            "holds pickles, which could run code and are never loaded. List the other columns in fields=."
        )
        raise DataError(problem, path=content.path, field=name)
    path, data = _bytes_of(content, shard) if records else (content.path, np.zeros(0, np.uint8))
    try:
        spans = _spans(data, shard, len(records))
    except ValueError as error:
        raise DamagedShardError(f"is damaged: {error}. Copy it again.", path=path) from None
    parts = {}
    for (name, encoding, _), (starts, sizes) in zip(shard.columns, spans, strict=True):
        if name in chosen:
            try:
                parts[name] = part_of(encoding, _picked(data, starts, sizes))
            except UnknownEncodingError:
                problem = (
                    f"has the encoding {encoding!r}, which isn't known. List the other columns in fields=."
                )
                raise DataError(problem, path=content.path, field=name) from None
    return Rows([Block(records.start, parts)], names, names, {})


def _bytes_of(content: Content, shard: _Shard) -> tuple[str, Memory]:
    """From its plain file if there is one, since Mosaic's reader replaces the compressed file with that."""

    def path_of(name: str) -> str:
        try:
            return Locator(()).locate(name, folders.parent(content.path))
        except DataError:
            problem = f"names the shard {name!r:.200}, which leads outside its folder. Copy the shard there."
            raise DataError(problem, path=content.path) from None

    is_packed = bool(shard.compression) and not folders.look(path_of(shard.name))
    with open_file(path := path_of(shard.packed_name if is_packed else shard.name)) as file:
        content.check_decompressed(file.stamp.size)
        data = file.read(0, file.stamp.size)
    content.file.bytes_read += len(data)  # which limits how many shards are sampled
    if is_packed:
        data = _decompressed(data, shard, path)
    if len(data) != shard.size:
        problem = f"has {len(data):,} bytes, and {INDEX_NAME} says {shard.size:,}. Copy it again."
        raise DamagedShardError(problem, path=path)
    return path, data


def _decompressed(data: Memory, shard: _Shard, path: str) -> Memory:
    import pyarrow as pa

    try:
        if shard.compression == "bz2":
            return np.frombuffer(bz2.BZ2Decompressor().decompress(data.data, shard.size + 1), np.uint8)
        return np.frombuffer(pa.decompress(data, shard.size, _CODECS[shard.compression]), np.uint8)
    except (OSError, ValueError, KeyError) as error:
        problem = f"is cut off or damaged: it can't be read as {shard.compression} ({error}). Copy it again."
        raise DamagedShardError(problem, path=path) from None


def _spans(data: Memory, shard: _Shard, count: int) -> list[tuple[Numbers, Numbers]]:
    """For each column, the starts and sizes of its values in the first samples."""
    if not count:
        return [(np.zeros(0, np.int64),) * 2] * len(shard.columns)
    header = data[: 4 * (count + 2)].view("<u4").astype(np.int64)
    stated, offsets, varying = header[0], header[1:], sum(size is None for _, _, size in shard.columns)
    if stated != shard.samples or len(offsets) <= count:
        raise ValueError(f"it has {stated:,} samples, and {INDEX_NAME} says {shard.samples:,}")
    if offsets[-1] > len(data) or (np.diff(offsets) < 4 * varying).any():
        raise ValueError("the offsets of its samples are out of order")
    listed = iter(
        _picked(data, offsets[:-1], np.full(count, 4 * varying)).values.view("<u4").reshape(count, varying).T
    )
    spans, starts = [], offsets[:-1] + 4 * varying
    for _, _, size in shard.columns:
        sizes = next(listed).astype(np.int64) if size is None else np.full(count, min(size, len(data)))
        spans.append((starts, sizes))
        starts = starts + sizes
    if (starts != offsets[1:]).any():
        raise ValueError("the sizes of a sample's values don't add up")
    return spans


def _picked(data: Memory, starts: Numbers, sizes: Numbers) -> Column:
    out = np.empty(int(sizes.sum()), np.uint8)
    kernels.gather([data], np.zeros_like(starts), starts, sizes, out)
    return Column(out, np.arange(len(starts) + 1), offsets_of(sizes))


MDS = TableContainer("mds", _recognises, _index, _load)
