"""Damages small files of every format at random, and reads them. Anything but a LoaderError is a finding.

The file being tried is kept as build/fuzz/input, for when a sanitizer ends the process.
"""

import argparse
import os
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from google.protobuf import descriptor_pb2, json_format

from loader import Dataset, Loader, LoaderError, TensorProto, Writer
from loader.writing.frames import FRAMINGS
from workers.decoders.descriptors import message_class
from workers.decoders.tensor_types import BY_CODE
from workers.files import OpenFile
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


def _read(seed: Seed, container: str, rng: random.Random) -> None:
    format = rng.choice([None, container, f"{container}/{seed.payload}" if seed.payload else container])
    data = Dataset(_INPUT, format=format, **seed.options)
    for batch in Loader(data, 3, on_error="skip", workers=0, timeout=0.001):
        batch.to_arrow()
    list(data)


def _on_heap(file: OpenFile) -> Any:
    """A sanitizer sees reads past the end of heap memory, and not of a mapped file."""
    return np.frombuffer(os.pread(file.descriptor, file.stamp.size, 0), np.uint8).copy()


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/fuzz", description=__doc__)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if "sanitized" not in str(kernels.__file__):
        sys.exit(f"{kernels.__file__} is not the sanitized build. Run scripts/fuzz.")

    OpenFile.map = _on_heap  # type: ignore[method-assign, assignment]
    _INPUT.parent.mkdir(parents=True, exist_ok=True)
    rng, outcomes = random.Random(options.seed), Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SHARDLOADER_CACHE_DIR"] = folder
        seeds, deadline = _seeds(Path(folder)), time.monotonic() + options.seconds
        tensor_seeds = [seed for seed in seeds if seed.payload == "tensor"]
        while time.monotonic() < deadline:
            seed = rng.choice(
                rng.choice([tensor_seeds, [seed for seed in seeds if seed.payload != "tensor"]])
            )
            data, container = _file_of(seed, rng)
            _INPUT.write_bytes(data)
            try:
                _read(seed, container, rng)
                outcomes["read"] += 1
            except LoaderError:
                outcomes["refused"] += 1
            except Exception as error:
                error.add_note(f"Reading {_INPUT} as {container}/{seed.payload} {seed.options}")
                raise
    print(f"No findings: {outcomes['read']:,} files read, and {outcomes['refused']:,} refused with an error.")


if __name__ == "__main__":
    main()
