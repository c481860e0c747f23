"""The benchmark's data, made from a fixed seed, in each of the forms that some contender reads."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from benchmark.timing import FLOATS, INTEGERS, WIDE
from loader import Writer
from loader.writing.frames import FRAMINGS
from workers.columns.column import offsets_of
from workers.decoders.descriptors import message_class

FILES = 16

# By feature: a matrix with a row for each record, or a list of rows.
Features: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    """Runs must match the sum of the first value of the first feature."""

    records: int
    draw: Callable[[int, np.random.Generator], Features]
    forms: tuple[str, ...]

    def make(self, folder: Path, records: int, forms: Iterable[str] = ("tfrecord",)) -> int:
        folder.mkdir()
        random, checksum = np.random.default_rng(0), 0
        for number, part in enumerate(np.array_split(np.arange(records), FILES)):
            features = self.draw(len(part), random)
            checksum += sum(int(row[0]) for row in next(iter(features.values())))
            for form in forms:
                _WRITERS[form](folder / f"{number}.{form}", features)
        return checksum


def write_examples(path: Path, records: Iterable[dict[str, Any]]) -> None:
    with Writer(path) as writer:
        writer.write_all(records)


def token_lengths(count: int, random: np.random.Generator) -> Any:
    return np.clip(random.lognormal(np.log(100), 0.7, count).astype(int), 1, 512)


def _pixels(count: int, random: np.random.Generator) -> Features:
    return {
        "image": random.integers(0, 256, (count, 3072), np.uint8),
        "label": random.integers(0, 1000, (count, 1)),
    }


def _tokens(count: int, random: np.random.Generator) -> Features:
    lengths = token_lengths(count, random)
    return {"tokens": np.split(random.integers(1, 50_000, lengths.sum()), np.cumsum(lengths)[:-1])}


def _table(count: int, random: np.random.Generator) -> Features:
    """Like a click log's: categories of which there are from ten to a million, and some measurements."""
    kinds = np.geomspace(1e6, 10, len(INTEGERS)).astype(int)
    return {
        "integers": random.integers(0, kinds, (count, len(INTEGERS))),
        "floats": random.random((count, len(FLOATS)), np.float32),
    }


def _wide(count: int, random: np.random.Generator) -> Features:
    """A tenth of its numbers are null, and its lists have about ten ids each."""
    import pyarrow as pa

    def with_nulls(values: Any) -> Any:
        return pa.array(values, mask=random.random(count) < 0.1)

    def ids() -> Any:
        offsets = offsets_of(random.poisson(10, count))
        return pa.ListArray.from_arrays(offsets, random.integers(0, 100_000, offsets[-1]))

    columns = {name: with_nulls(random.integers(0, 1000, count)) for name in WIDE["i"]}
    columns |= {name: with_nulls(random.random(count, np.float32)) for name in WIDE["f"]}
    table = pa.table(columns | {name: ids() for name in WIDE["ids"]})
    return {"first": table.column(0).fill_null(0).to_numpy()[:, None], "table": table}


def _examples(features: Features) -> Iterator[bytes]:
    example_class = message_class("Example")
    for values in zip(*features.values(), strict=True):
        example = example_class()
        for name, row in zip(features, values, strict=True):
            feature = example.features.feature[name]
            if row.dtype == np.uint8:
                feature.bytes_list.value.append(row.tobytes())
            else:
                (feature.float_list if row.dtype.kind == "f" else feature.int64_list).value.extend(
                    row.tolist()
                )
        yield example.SerializeToString()


def _write_tfrecord(path: Path, features: Features) -> None:
    path.write_bytes(b"".join(FRAMINGS["tfrecord"].frame(payload, b"") for payload in _examples(features)))


def _write_offsets(path: Path, features: Features) -> None:
    """Of the TFRecord file that was just written, as DALI's tfrecord2idx would list them."""
    data, start, lines = path.with_suffix(".tfrecord").read_bytes(), 0, []
    while start < len(data):
        size = 16 + int.from_bytes(data[start : start + 8], "little")
        lines.append(f"{start} {size}\n")
        start += size
    path.write_text("".join(lines))


def _write_parquet(path: Path, features: Features) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    if "table" in features:
        columns = features["table"]
    elif "tokens" in features:
        columns = {"tokens": pa.array(features["tokens"])}
    elif "image" in features:
        image = pa.FixedShapeTensorArray.from_numpy_ndarray(features["image"].reshape(-1, 32, 32, 3))
        columns = {"image": image, "label": features["label"][:, 0]}
    else:
        columns = dict(
            zip([*INTEGERS, *FLOATS], [*features["integers"].T, *features["floats"].T], strict=True)
        )
    pq.write_table(pa.table(columns), path)


def _write_arrays(path: Path, features: Features) -> None:
    for name, rows in features.items():
        np.save(f"{path}.{name}.npy", np.concatenate(rows) if isinstance(rows, list) else rows)
        if isinstance(rows, list):
            np.save(f"{path}.bounds.npy", offsets_of(np.array(list(map(len, rows)))))


_WRITERS = {
    "tfrecord": _write_tfrecord,
    "offsets": _write_offsets,
    "parquet": _write_parquet,
    "arrays": _write_arrays,
}

WORKLOADS = {
    "pixels": Workload(200_000, _pixels, ("tfrecord", "offsets", "parquet", "arrays")),
    "tokens": Workload(400_000, _tokens, ("tfrecord", "offsets", "parquet", "arrays")),
    "table": Workload(2_000_000, _table, ("tfrecord", "offsets", "parquet")),
    "wide": Workload(200_000, _wide, ("parquet",)),
}
