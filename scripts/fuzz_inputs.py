"""Small files of every format for the fuzzer, and ways to damage them."""

import functools
import gzip
import io
import itertools
import json
import random
import struct
import tarfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import av
import lmdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile
from google.protobuf import descriptor_pb2, json_format
from PIL import Image as Pillow

from loader import (
    Audio,
    CenterCrop,
    ColorJitter,
    Dataset,
    Field,
    GaussianBlur,
    Image,
    RandAugment,
    RandomCrop,
    RandomErasing,
    RandomFlip,
    RandomResizedCrop,
    Resize,
    TensorProto,
    TrivialAugmentWide,
    Video,
    Writer,
)
from loader.writing.frames import FRAMINGS
from workers.decoders.descriptors import message_class
from workers.decoders.tensor_types import BY_CODE

INPUT = Path("build/fuzz/input")
_TELLING_BYTES = (0, 1, 2, 3, 8, 10, 18, 26, 0x7F, 0x80, 0xFF)
_HUGE_VARINTS = (b"\xff\xff\xff\xff\x07", b"\xff" * 9 + b"\x01", b"\x80" * 8 + b"\x40")


class Seed(NamedTuple):
    """Sound payloads, and how to read them."""

    payloads: list[bytes]
    payload: str | None
    options: dict[str, Any]


def make_seeds(folder: Path) -> list[Seed]:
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
        entries = [{"key": "location", "value": INPUT.name}, {"key": "length", "value": "3"}]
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


def whole_files(folder: Path) -> list[tuple[bytes, dict[str, Any]]]:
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
    add(lambda out: out.write(json.dumps(rows, indent=1).encode()))
    box = {"id": 1, "image_id": 1, "category_id": 2, "bbox": [1, 2, 3.5, 4], "segmentation": [[1, 2]]}
    coco = {"images": [{"id": n, "file_name": "a"} for n in (1, 2)], "annotations": [box, box]}
    add(lambda out: out.write(json.dumps(coco).encode()))
    text = 'Title\n\nid,x,text,hex\r\n007,1.5,"a ""b""\nc",0f\n,,,\n8,,é,\n9,2e3,true,10\n'
    stacked = {"ids": Field(["hex", "id"], dtype="uint8", base=16), "x": "x"}
    readings: list[dict[str, Any]] = [{}, {"header": False}, {"fields": stacked, "default": 0}]
    for separator, reading in itertools.product(",;\t", readings):
        found.append((text.replace(",", separator).encode(), {"format": "csv", **reading}))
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


def image_trial(images: list[bytes], rng: random.Random) -> tuple[bytes, dict[str, Any]]:
    def size() -> tuple[int, int]:
        return rng.randint(1, 70), rng.randint(1, 70)

    def op() -> Any:
        interpolation: Any = rng.choice(["nearest", "bilinear", "bicubic"])
        resizes = [Resize(size(), interpolation, antialias=rng.random() < 0.7), RandomResizedCrop(size())]
        crops = [CenterCrop(size()), RandomCrop(size(), rng.randint(0, 40), pad_if_needed=True)]
        return rng.choice([*resizes, *crops, RandomFlip(vertical=rng.random() < 0.5)])

    def edit() -> Any:
        warps = [RandAugment(3, 30), TrivialAugmentWide(interpolation="bilinear")]
        blur = GaussianBlur([side | 1 for side in size()], (0.1, 20))
        return rng.choice([*warps, blur, ColorJitter(9, 9, 9, 0.5), RandomErasing(1, value="random")])

    choices = {
        "mode": ["RGB", "L", "RGBA", "P"],
        "layout": ["HWC", "CHW"],
        "dtype": ["uint8", "float16", "int64"],
    }
    style: dict[str, Any] = {name: rng.choice(each) for name, each in choices.items()}
    style["exif"] = rng.random() < 0.3
    kinds = [op] if style["mode"] == "P" else [op, edit]
    ops = [rng.choice(kinds)() for _ in range(rng.randint(0, 3))]
    if edit in kinds and rng.random() < 0.3:
        ops.insert(0, RandomResizedCrop(rng.randint(1, 12)))
        style |= {"reduce": True, "views": rng.choice([None, 3])}
    image = Image("data", *ops, **style)
    if rng.random() < 0.2:
        pixels = np.zeros(
            rng.choice([(2, *size()), (2, *size(), 2), (2, *size(), 4), (2, 3, *size())]), np.uint8
        )
        np.save(out := io.BytesIO(), pixels)
        return out.getvalue(), {"fields": {"image": image}}
    payloads = rng.sample(images, 3)
    payloads[1] = rng.choice([_overwritten, _damaged])(payloads[1], rng)
    data = b"".join(FRAMINGS["tfrecord"].frame(payload, b"") for payload in payloads)
    return data, {"format": "tfrecord/raw", "fields": {"image": image}}


def mds_trial(rng: random.Random) -> tuple[bytes, dict[str, Any]]:
    """Its index, beside which it leaves the shards. One of them all is damaged."""
    files = {path.name: path.read_bytes() for path in sorted(Path("tests/fixtures/mds/encodings").iterdir())}
    name = rng.choice(list(files))
    files[name] = _overwritten(files[name], rng)
    for name, data in files.items():
        INPUT.with_name(name).write_bytes(data)
    return files["index.json"], {}


def media_trial(media: list[tuple[bytes, Any]], rng: random.Random) -> tuple[bytes, dict[str, Any]]:
    data, codec = rng.choice(media)
    framed = FRAMINGS["tfrecord"].frame(rng.choice([_overwritten, _damaged])(data, rng), b"")
    return framed, {"format": "tfrecord/raw", "fields": {"data": codec}}


def make_media() -> list[tuple[bytes, Any]]:
    found: list[tuple[bytes, Any]] = []
    for format in ("WAV", "FLAC", "OGG", "MP3"):
        soundfile.write(out := io.BytesIO(), np.sin(np.arange(4000).reshape(-1, 2)) / 2, 8000, format=format)
        found += [(out.getvalue(), each) for each in (Audio(mono=False), Audio(sample_rate=6000, crop=0.1))]
    for format, codec in (("mp4", "libx264"), ("matroska", "libx264"), ("avi", "mpeg4")):
        with av.open(out := io.BytesIO(), "w", format) as container:
            stream = container.add_stream(codec, 25, {"g": "4", "bf": "2"}, width=16, height=16)
            for shade in range(10):
                frame = av.VideoFrame.from_ndarray(np.full((16, 16, 3), 20 * shade, np.uint8), "rgb24")
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
        found.append((out.getvalue(), Video(None, RandomResizedCrop(5), frames=2, clips=2)))
    return found


def make_images() -> list[bytes]:
    image, found = Pillow.effect_mandelbrot((53, 37), (-2, -1, 1, 1), 50), []
    for mode, subsampling, progressive in itertools.product(("RGB", "L", "CMYK"), (0, 1, 2), (False, True)):
        image.convert(mode).save(
            out := io.BytesIO(), "JPEG", subsampling=subsampling, progressive=progressive
        )
        found.append(out.getvalue())
    (exif := Pillow.Exif())[0x0112] = 6  # on its side
    for format in ("PNG", "GIF", "BMP", "WEBP", "JPEG"):
        image.save(out := io.BytesIO(), format, exif=exif)
        found.append(out.getvalue())
    return found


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


def trial(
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
