"""The loaders that the tests' services hold. The tests make the same ones to compare with."""

import collections
import json
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from loader import Dataset, Field, Image, Loader, RandomResizedCrop
from tests.helpers import MIXED_FIELDS
from tests.images import encoded, scene
from tests.writers import example, mixed_record, write_tfrecord

TOKEN = "a-secret-that-no-log-may-show"
RECORDS = 150

OBJECTS = [
    None,
    {"a": [1, 2.5, True], "$": "array", 3: (b"\0\xff", "\udc80é")},
    {"$": "tuple"},
    (float("inf"), -0.0, 2**70, ()),
    [
        np.arange(6, dtype=">i2").reshape(2, 3).T,
        np.float16(2),
        np.array(["ab"]),
        np.zeros((0, 2)),
        np.array(7),
    ],
]


def write_data(folder):
    folder.mkdir(exist_ok=True)
    write_tfrecord(folder / "mixed.tfrecord", [example(**mixed_record(i)) for i in range(RECORDS)])
    write_tfrecord(folder / "bad.tfrecord", [example(x=[1] * (2 + (i in (13, 14, 40)))) for i in range(60)])
    for part in range(4):
        rows = [{"id": 50 * part + i, "tokens": [part + 1] * (1 + i * 7 % 11)} for i in range(50)]
        pq.write_table(pa.Table.from_pylist(rows), folder / f"{part}.parquet")
        (folder / f"{part}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def with_noise(record, rng):
    return {"id": record["id"], "noise": rng.random(3).astype(np.float32), "group": record["id"] % 3}


def with_object(record):
    return {"thing": OBJECTS[record["id"] % len(OBJECTS)]}


def with_set(record):
    return {"thing": {record["id"]} if record["id"] == 9 else None}


def slowly(record):
    time.sleep(0.02)
    return record


def as_pair(records):
    return np.array([each["id"] for each in records]), {"names": [each["name"] for each in records]}


def as_counter(records):
    return collections.Counter(each["id"] for each in records)


def arguments(folder):
    """Each loader's, by name."""
    mixed = Dataset(folder / "mixed.tfrecord", fields=MIXED_FIELDS)
    table, lines = Dataset(f"{folder}/*.parquet"), Dataset(f"{folder}/*.jsonl")
    ids, images = Dataset.from_arrays({"id": np.arange(40)}), [encoded(scene(20, 30, n)) for n in range(9)]
    kinds = {"$": np.arange(20) % 2 == 0, "complex": np.arange(20) * 1j, "half": np.arange(20.0)}
    ragged = {"tokens": Field(shape=(None,), ragged=True)}
    datasets = {
        "mixed": mixed,
        "table": table,
        "ragged": Dataset(f"{folder}/*.parquet", fields=ragged),
        "kinds": Dataset.from_arrays(
            kinds, fields={"$": "$", "complex": "complex", "half": Field(dtype="bfloat16")}
        ),
        "large": Dataset.from_arrays({"x": np.arange(40 * 20_000, dtype=np.float64).reshape(40, -1)}),
        "images": Dataset.from_arrays(
            {"image": images}, fields={"image": Image("image", RandomResizedCrop(8))}
        ),
        "noisy": mixed.map(with_noise, version=1),
        "objects": ids.map(with_object, fields={"thing": Field(dtype=object)}),
        "sets": ids.map(with_set, fields={"thing": Field(dtype=object)}),
        "bad": Dataset(folder / "bad.tfrecord", fields={"x": Field(shape=(2,))}),
        "mix": Dataset.mix({"table": table, "lines": lines}, {"table": 1, "lines": 2}),
        "stream": lines.stream(block_size=600).pack("tokens", 16),
    }
    found = {
        name: {"dataset": data, "batch_size": 8, "shuffle": name not in ("bad", "sets")}
        for name, data in datasets.items()
    }
    return found | {
        "pairs": {"dataset": mixed, "batch_size": 8, "collate": as_pair},
        "counters": {"dataset": ids, "batch_size": 8, "collate": as_counter},
    }


def loaders(folder, *names):
    return {name: Loader(**each) for name, each in arguments(folder).items() if name in names or not names}


def content(value):
    """All of a batch, or of any value in one, with its types."""
    if hasattr(value, "global_count"):
        return content(value.__getstate__())
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return {key: content(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value), list(map(content, value))
    return value if isinstance(value, frozenset) else repr(value)
