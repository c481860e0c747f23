"""Writes the formats by hand, sharing no code with what reads them."""

import functools
import io
import struct
import tarfile

import google_crc32c
import numpy as np

RECORDIO_MAGIC = bytes.fromhex("0a23d7ce")
JPEG = b"\xff\xd8\xff\xe0 not much of an image"


@functools.lru_cache(1 << 16)
def varint(value):
    value, out = int(value) % 2**64, bytearray()
    while value >= 0x80:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*out, value])


def number(field, value):
    return varint(field << 3) + varint(value)


def nested(field, body):
    return varint(field << 3 | 2) + varint(len(body)) + body


def feature(items):
    """None has no kind. An empty list is of integers."""
    if items is None:
        return b""
    if items and isinstance(items[0], bytes):
        return nested(1, b"".join(nested(1, item) for item in items))
    if items and isinstance(items[0], float):
        return nested(2, nested(1, struct.pack(f"<{len(items)}f", *items)))
    return nested(3, nested(1, b"".join(map(varint, items))))


def example(**features):
    entries = (nested(1, name.encode()) + nested(2, feature(items)) for name, items in features.items())
    return nested(1, b"".join(nested(1, entry) for entry in entries))


def sequence_example(context, **lists):
    """Each list has a list of items for each step."""
    entries = (
        nested(1, name.encode()) + nested(2, b"".join(nested(1, feature(step)) for step in steps))
        for name, steps in lists.items()
    )
    return example(**context) + nested(2, b"".join(nested(1, entry) for entry in entries))


def masked_crc(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def tfrecord_frame(payload, claimed_length=None):
    length = struct.pack("<Q", len(payload) if claimed_length is None else claimed_length)
    return length + masked_crc(length) + payload + masked_crc(payload)


def recordio_frame(payload):
    parts, start = [], 0
    for at in range(0, len(payload) - 3, 4):
        if payload[at : at + 4] == RECORDIO_MAGIC:
            parts.append(payload[start:at])
            start = at + 4
    parts.append(payload[start:])
    flags = [0] if len(parts) == 1 else [1, *[2] * (len(parts) - 2), 3]
    return b"".join(
        RECORDIO_MAGIC + struct.pack("<I", flag << 29 | len(part)) + part + bytes(-len(part) % 4)
        for flag, part in zip(flags, parts, strict=True)
    )


def with_image_header(body, label=0.0, id=0, id2=0):
    if isinstance(label, list):
        return struct.pack(f"<IfQQ{len(label)}f", len(label), 0, id, id2, *label) + body
    return struct.pack("<IfQQ", 0, label, id, id2) + body


def singa_image(array, label=None, shape=None):
    body = b"".join(number(1, size) for size in (array.shape if shape is None else shape))
    body += b"" if label is None else number(2, label)
    return body + nested(3 if array.dtype == np.uint8 else 4, array.tobytes())


def singa_frame(value, key=b"key"):
    return struct.pack("<Q", len(key)) + key + struct.pack("<Q", len(value)) + value


def write_frames(path, frames):
    path.write_bytes(b"".join(frames))
    return path


def write_tfrecord(path, payloads):
    return write_frames(path, map(tfrecord_frame, payloads))


def mixed_record(i):
    random = np.random.default_rng(i)
    features = {
        "id": [i],
        "image": [random.bytes(2048)],
        "tokens": random.integers(0, 70_000, i * 7 % 90).tolist(),
        "name": [f"nº {i}".encode()],
    }
    if i % 3:
        features["tags"] = [b"t" * size for size in range(i % 3)]
    if i % 5:
        features["weight"] = [i / 4]
    return features


def tar_bytes(members, format=tarfile.PAX_FORMAT):
    """Of (name, content) pairs. A content of None is a folder, and one of text is a link to that."""
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", format=format) as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            if isinstance(content, bytes):
                info.size = len(content)
            else:
                info.type, info.linkname = (tarfile.SYMTYPE, content) if content else (tarfile.DIRTYPE, "")
            archive.addfile(info, io.BytesIO(content) if info.size else None)
    return out.getvalue()


def npy_bytes(array, **options):
    out = io.BytesIO()
    np.lib.format.write_array(out, np.asanyarray(array), **options)
    return out.getvalue()


def datum(array=None, label=0, encoded=None):
    if encoded:
        return nested(4, encoded) + number(5, label) + number(7, 1)
    sizes = b"".join(number(axis + 1, size) for axis, size in enumerate(array.shape))
    return sizes + nested(4 if array.dtype == np.uint8 else 6, array.tobytes()) + number(5, label)


def write_lmdb(folder, items, **options):
    import lmdb

    with (
        lmdb.open(str(folder), map_size=1 << 30, **options) as database,
        database.begin(write=True) as writing,
    ):
        for key, value in items:
            writing.put(key, value)
    return folder
