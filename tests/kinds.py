"""The same records in every format: each has an id, and tokens that follow from it."""

import bz2
import csv
import gzip
import io
import json
import lzma
import struct
import tempfile
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from loader import Dataset, Field
from tests import writers


def tokens_of(number):
    return [(number * 31 + place) % 50_000 for place in range(number * 7 % 23)]


def _table(ids):
    return pa.table(
        {"id": pa.array(ids, pa.int64()), "tokens": pa.array(map(tokens_of, ids), pa.list_(pa.int64()))}
    )


def _examples(ids):
    return [writers.example(id=[i], tokens=tokens_of(i)) for i in ids]


def _parquet(ids):
    pq.write_table(_table(ids), out := io.BytesIO(), row_group_size=40)
    return out.getvalue()


def _arrow(new, **options):
    def write(ids):
        with new(
            out := io.BytesIO(), _table(ids).schema, options=pa.ipc.IpcWriteOptions(**options)
        ) as writer:
            writer.write_table(_table(ids), max_chunksize=40)
        return out.getvalue()

    return write


def _lmdb(ids):
    with tempfile.TemporaryDirectory() as folder:
        writers.write_lmdb(folder, zip((b"%08d" % i for i in ids), _examples(ids), strict=True))
        return Path(folder, "data.mdb").read_bytes()


def _tar(ids):
    members = (
        pair
        for i in ids
        for pair in (
            (f"{i}.cls", b"%d" % i),
            (f"{i}.npy", writers.npy_bytes(np.array(tokens_of(i), np.int64))),
        )
    )
    return writers.tar_bytes(members)


def _tfrecord(ids):
    return b"".join(map(writers.tfrecord_frame, _examples(ids)))


def _jsonl(ids):
    return "".join(json.dumps({"id": i, "tokens": tokens_of(i)}) + "\n" for i in ids).encode()


def _rows(ids):
    return np.array([[i, i + 1, i + 2] for i in ids], np.int32).reshape(-1, 3)


def _csv(separator):
    def write(ids):
        writer = csv.writer(out := io.StringIO(), delimiter=separator)
        writer.writerows(
            [["a", "note", "b", "c"], *([i, f'"{i}",\n' * (1 + i % 3), i + 1, i + 2] for i in ids)]
        )
        return out.getvalue().encode()

    return write


def _packed(compress, write):
    return lambda ids: compress(write(ids))


WRITERS = {
    "tfrecord": _tfrecord,
    "tfrecord.gz": _packed(gzip.compress, _tfrecord),
    "tfrecord.zz": _packed(zlib.compress, _tfrecord),
    "rec": lambda ids: b"".join(map(writers.recordio_frame, _examples(ids))),
    "parquet": _parquet,
    "parquet.gz": _packed(gzip.compress, _parquet),
    "feather": _arrow(pa.ipc.new_file, compression="zstd"),
    "arrows": _arrow(pa.ipc.new_stream),
    "tar": _tar,
    "tar.xz": _packed(lzma.compress, _tar),
    "jsonl": _jsonl,
    "jsonl.zst": _packed(lambda data: pa.compress(data, "zstd", asbytes=True), _jsonl),
    "jsonl.bz2": _packed(bz2.compress, _jsonl),
    "json": lambda ids: json.dumps([{"id": i, "tokens": tokens_of(i)} for i in ids], indent=1).encode(),
    "csv": _csv(","),
    "tsv.gz": _packed(gzip.compress, _csv("\t")),
    "mdb": _lmdb,
    "npy": lambda ids: writers.npy_bytes(_rows(ids)),
    "f.npy": lambda ids: writers.npy_bytes(np.asfortranarray(_rows(ids))),
    "ubyte.gz": _packed(
        gzip.compress,
        lambda ids: struct.pack(">4B2I", 0, 0, 0x0C, 2, len(ids), 3) + _rows(ids).astype(">i4").tobytes(),
    ),
}
COUNTS = (1, 130, 0, 7, 162)
TOTAL = sum(COUNTS)


def write_kind(folder, kind, counts=COUNTS):
    folder.mkdir(parents=True, exist_ok=True)
    bounds = np.cumsum([0, *counts]).tolist()
    for part in range(len(counts)):
        (folder / f"part-{part}.{kind}").write_bytes(WRITERS[kind](range(bounds[part], bounds[part + 1])))
    return folder


def open_kind(files, kind, **options):
    if kind.startswith("tar"):
        options["fields"] = {"id": Field("cls", dtype="int64"), "tokens": Field("npy", shape=(None,))}
    if kind in ("csv", "tsv.gz"):
        options["fields"] = {"data": Field(["a", "b", "c"], dtype="int32")}
    return Dataset(files, format="recordio/example" if kind == "rec" else None, **options)


def assert_holds_its_records(batch):
    ids = batch.index.tolist()
    if "data" in batch:
        assert batch["data"].tolist() == _rows(ids).tolist()
        return
    assert batch["id"].tolist() == ids
    rows = zip(batch["tokens"], batch.lengths["tokens"], strict=True)
    assert [row[:length].tolist() for row, length in rows] == list(map(tokens_of, ids))
