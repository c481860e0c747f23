"""Damages small files of every format at random, and reads them. Anything but a LoaderError is a finding.

The file being tried is kept as build/fuzz/input, for when a sanitizer ends the process.
"""

import argparse
import functools
import gzip
import io
import itertools
import json
import os
import random
import struct
import sys
import tarfile
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import lmdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from google.protobuf import descriptor_pb2, json_format

from loader import Dataset, Field, Loader, LoaderError, TensorProto, Writer
from loader.writing.frames import FRAMINGS
from workers.decoders.descriptors import message_class
from workers.decoders.tensor_types import BY_CODE
from workers.files import DiskFile
from workers.native import kernels

_INPUT = Path("build/fuzz/input")
_TELLING_BYTES = (0, 1, 2, 3, 8, 10, 18, 26, 0x7F, 0x80, 0xFF)
_HUGE_VARINTS = (b"\xff\xff\xff\xff\x07", b"\xff" * 9 + b"\x01", b"\x80" * 8 + b"\x40")


class Seed(NamedTuple):
    """Sound payloads, and how to read them."""

    payloads: list[bytes]
    payload: str | None
    options: dict[str, Any]


def _seeds(folder: Path) -> list[Seed]:
    def written(payload: str, records: list[dict[str, Any]]) -> Seed:
        with Writer(folder / "seed", format=f"tfrecord/{payload}", overwrite=True) as writer:
            writer.write_all(records)
        return Seed(
            [record["data"] for record in Dataset(folder / "seed", format="tfrecord/raw")], payload, {}
        )

    images = [np.ones((rows, 3), np.uint8) for rows in (1, 2, 2)]
    seeds = [
        written(
            "example", [{"ids": list(range(-1, 40 * n)), "x": 0.5, "tags": ["a"] * n} for n in (1, 2, 3)]
        ),
        written("image_header", [{"data": b"\xff\xd8\xff\0\x0a\x23\xd7\xce", "label": [1, 2]}] * 3),
        written("record_proto", [{"image": image / 2, "label": 1} for image in images]),
        written("tensor", [{"tensor": [["a", "é"]], "name": "words"}] * 3),
    ]
    for payload in ("record", "early_record", "image_record"):
        seeds.append(written(payload, [{"image": image, "label": 1} for image in images]))
    for kind in BY_CODE.values():
        tensors = [TensorProto.from_numpy(image.astype(kind.dtype), "t") for image in images]
        tensors.append(TensorProto(dims=[1], data_type=kind.code, segment=(0, 2), **{kind.field: [1, 1]}))
        entries = [{"key": "location", "value": _INPUT.name}, {"key": "length", "value": "3"}]
        tensors.append(TensorProto(dims=[1, 3], data_type=kind.code, data_location=1, external_data=entries))
        seeds.append(Seed([tensor._serialised() for tensor in tensors], "tensor", {}))

    steps = [{"int64_list": {"value": list(range(n))}} for n in range(3)]
    lists = {"words": {"feature": steps}, "tags": {"feature": [{"bytes_list": {"value": ["YQ==", ""]}}]}}
    sequence = {"context": {"feature": {"id": steps[1]}}, "feature_lists": {"feature_list": lists}}
    seeds.append(
        Seed(
            [json_format.ParseDict(sequence, message_class("SequenceExample")()).SerializeToString()] * 3,
            "example",
            {},
        )
    )
    described = descriptor_pb2.DescriptorProto()
    message_class("Feature").DESCRIPTOR.CopyToProto(described)
    own = {
        "message": descriptor_pb2.DescriptorProto,
        "fields": ["name", "field.number", "field.options.packed"],
    }
    return [*seeds, Seed([described.SerializeToString()] * 3, None, own)]


def _whole_files(folder: Path) -> list[tuple[bytes, dict[str, Any]]]:
    """Of the formats that aren't payloads in frames, each with the options to read it by."""
    rows = [{"id": n, "boxes": [[0.5, n]] * n, "meta": {"tag": "é" * n, "on": None}} for n in range(4)]
    table, found = pa.Table.from_pylist(rows), []

    def add(write: Callable[[io.BytesIO], object], **options: Any) -> None:
        write(out := io.BytesIO())
        found.append((out.getvalue(), options))

    def write_arrow(new: Any, compression: str | None, out: io.BytesIO) -> None:
        with new(out, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
            writer.write_table(table, max_chunksize=2)

    def write_tar(format: int, out: io.BytesIO) -> None:
        members = {"cls": b"3", "npy": found[0][0], "json": json.dumps(rows[1]).encode()}
        with tarfile.open(fileobj=out, mode="w", format=format) as archive:
            for key, (name, content) in itertools.product(("a", "d/" + "é" * 60), members.items()):
                (info := tarfile.TarInfo(f"{key}.{name}")).size = len(content)
                archive.addfile(info, io.BytesIO(content))

    grid = np.arange(12, dtype=">i2").reshape(3, 2, 2)
    for array in (grid, np.asfortranarray(grid), np.array([(1, "a")] * 2, "i4,U2"), np.ones(2, "i1,(2,)f4")):
        add(functools.partial(np.save, arr=array))
    add(lambda out: out.write(struct.pack(">4B3I", 0, 0, 0x0B, 3, *grid.shape) + grid.tobytes()))
    add(lambda out: out.write("\r\n\n".join(map(json.dumps, rows)).encode("utf-8-sig")))
    add(lambda out: pq.write_table(table, out, row_group_size=2, compression="none"))
    for new, compression in itertools.product((pa.ipc.new_file, pa.ipc.new_stream), (None, "lz4")):
        add(functools.partial(write_arrow, new, compression))
    decoded = {"y": Field("cls", dtype="int8"), "x": Field("npy", dtype="int32"), "tag": "json.meta.tag"}
    for format, fields in itertools.product((tarfile.GNU_FORMAT, tarfile.PAX_FORMAT), (None, decoded)):
        add(functools.partial(write_tar, format), fields=fields)
    with lmdb.open(str(folder / "lmdb")) as database, database.begin(write=True) as writing:
        for number in range(40):
            side = 70 if number == 0 else 9  # the first takes pages of its own
            datum = message_class("Datum")(channels=1, height=side, width=side, data=bytes(side * side))
            writing.put(b"%08d" % number, datum.SerializeToString())
    return [*found, ((folder / "lmdb/data.mdb").read_bytes(), {})]


def _overwritten(data: bytes, rng: random.Random) -> bytes:
    """Keeps everything in its place, and aims at the bytes that aren't padding."""
    damaged, places = bytearray(data), np.flatnonzero(np.frombuffer(data, np.uint8)).tolist()
    for _ in range(rng.randint(1, 3)):
        place = min(rng.choice(places) + rng.choice([0, 0, 1, 3, 7]), len(data) - 1)
        damaged[place] = rng.choice([*_TELLING_BYTES, rng.randrange(256), rng.choice(b"0179 ")])
    for start in range(0, len(data) - 511, 512):
        if data[start + 257 : start + 262] == b"ustar":  # or a tar header's checksum would catch it all
            damaged[start + 148 : start + 156] = b" " * 8
            damaged[start + 148 : start + 155] = b"%06o\0" % sum(damaged[start : start + 512])
    return bytes(damaged)


def _damaged(data: bytes, rng: random.Random) -> bytes:
    for _ in range(rng.randint(1, 3)):
        start = rng.randint(0, len(data))
        other = rng.randint(0, len(data))
        new = rng.choice(
            [
                b"",
                bytes([rng.choice(_TELLING_BYTES)]),
                rng.randbytes(1),
                rng.choice(_HUGE_VARINTS),
                data[other : other + 9],
            ]
        )
        data = data[:start] + new + data[start + rng.choice([0, 1, 1, 1, len(new), len(data)]) :]
    return data


def _file_of(seed: Seed, rng: random.Random) -> tuple[bytes, str]:
    """Payloads are damaged before framing, or checksums would keep most of that from the decoders."""
    payloads = [_damaged(each, rng) or b"\0" if rng.random() < 0.4 else each for each in seed.payloads]
    container = rng.choice([*FRAMINGS, "onnx", "onnx_sequence"])
    if container == "onnx":
        data = rng.choice(payloads)
    elif container == "onnx_sequence":
        data = b"\x10\x01" + b"".join(
            b"\x1a" + bytes([len(p) & 0x7F | 0x80, len(p) >> 7]) + p for p in payloads
        )
    else:
        data = b"".join(FRAMINGS[container].frame(payload, b"key") for payload in payloads)
    return _damaged(data, rng) if rng.random() < 0.25 else data, container


def _trial(
    seeds: list[Seed], wholes: list[tuple[bytes, dict[str, Any]]], rng: random.Random
) -> tuple[bytes, dict[str, Any]]:
    """A damaged file, and the options to read it by."""
    if rng.random() < 0.6:
        data, options = rng.choice(wholes)
        data = (_overwritten if rng.random() < 0.8 else _damaged)(data, rng)
    else:
        wants_tensor = rng.random() < 0.5
        seed = rng.choice([seed for seed in seeds if (seed.payload == "tensor") == wants_tensor])
        data, container = _file_of(seed, rng)
        format = rng.choice([None, container, f"{container}/{seed.payload}" if seed.payload else container])
        options = {"format": format, **seed.options}
    if rng.random() < 0.2:
        data = gzip.compress(data, 1, mtime=0)
        data = _damaged(data, rng) if rng.random() < 0.1 else data
    return data, options


def _read(options: dict[str, Any]) -> None:
    data = Dataset(_INPUT, **options)
    for batch in itertools.islice(Loader(data, 3, on_error="skip", workers=0, timeout=0.001), 20):
        batch.to_arrow()
    list(itertools.islice(data, 50))


def _on_heap(file: DiskFile) -> Any:
    """A sanitizer sees reads past the end of heap memory, and not of a mapped file."""
    return file.read(0, file.stamp.size)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/fuzz", description=__doc__)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if "sanitized" not in str(kernels.__file__):
        sys.exit(f"{kernels.__file__} is not the sanitized build. Run scripts/fuzz.")

    DiskFile.map = _on_heap  # type: ignore[method-assign, assignment]
    warnings.filterwarnings("ignore", category=UserWarning)
    _INPUT.parent.mkdir(parents=True, exist_ok=True)
    rng, outcomes = random.Random(options.seed), Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SHARDLOADER_CACHE_DIR"] = folder
        seeds, deadline = _seeds(Path(folder)), time.monotonic() + options.seconds
        wholes = _whole_files(Path(folder))
        while time.monotonic() < deadline:
            data, reading = _trial(seeds, wholes, rng)
            _INPUT.write_bytes(data)
            try:
                _read(reading)
                outcomes["read"] += 1
            except LoaderError:
                outcomes["refused"] += 1
            except Exception as error:
                error.add_note(f"Reading {_INPUT} with {reading}")
                raise
    print(f"No findings: {outcomes['read']:,} files read, and {outcomes['refused']:,} refused with an error.")


if __name__ == "__main__":
    main()
