"""The peers other than tf.data on records and tables, each with a worker or thread for every core.

DataLoader, SPDL and Grain read none of these formats, so they are given a function that makes a batch.
"""

import itertools
import mmap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmark.peer_grain import shuffled_tasks, through_grain
from benchmark.peer_ray import quiet_ray
from benchmark.timing import CORES, FLOATS, INTEGERS, SHUFFLE_BUFFER, Job, report

_TABLES = ("table", "wide")
_DESCRIPTORS = Path(__file__).parents[2] / "workers/decoders/messages.binpb"


def _padded(values: Any, lengths: Any) -> Any:
    rows = np.zeros((len(lengths), lengths.max()), values.dtype)
    rows[np.arange(rows.shape[1]) < lengths[:, None]] = values
    return rows


class Examples:
    """TFRecord by its offsets, parsed by the protobuf runtime. No checksum is checked."""

    def __init__(self, job: Job) -> None:
        from google.protobuf import descriptor_pb2, message_factory

        files = descriptor_pb2.FileDescriptorSet.FromString(_DESCRIPTORS.read_bytes()).file
        self._parse: Any = message_factory.GetMessages(files)["shardloader.Example"].FromString
        self._job, self._places = job, []
        for path in map(Path, job.files("tfrecord")):
            with path.open("rb") as file:
                data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            frames = np.loadtxt(path.with_suffix(".offsets"), np.int64).tolist()
            self._places += [(data, start + 12, start + size - 4) for start, size in frames]

    def __reduce__(self) -> tuple[Any, ...]:
        return Examples, (self._job,)

    def __getitem__(self, records: Any) -> tuple[Any, ...]:
        places = map(self._places.__getitem__, records)
        features = [self._parse(data[start:stop]).features.feature for data, start, stop in places]
        if "tokens" in features[0]:
            lists = [np.asarray(each["tokens"].int64_list.value, np.int64) for each in features]
            return (_padded(np.concatenate(lists), np.array(list(map(len, lists)))),)
        images = bytearray().join(each["image"].bytes_list.value[0] for each in features)
        labels = np.array([each["label"].int64_list.value[0] for each in features])
        return np.frombuffer(images, np.uint8).reshape(-1, 32, 32, 3), labels


class Arrays:
    """NumPy arrays in memory, with nothing to parse or check."""

    def __init__(self, job: Job) -> None:
        def joined(name: str, change: Callable[[Any], Any] = np.asarray) -> Any:
            return np.concatenate([change(np.load(path)) for path in job.files(f"{name}.npy")])

        self._is_tokens = job.workload == "tokens"
        if self._is_tokens:
            self._values, self._lengths = joined("tokens"), joined("bounds", np.diff)
            self._starts = np.cumsum(self._lengths) - self._lengths
        else:
            self._values, self._labels = joined("image").reshape(-1, 32, 32, 3), joined("label")

    def __getitem__(self, records: Any) -> tuple[Any, ...]:
        if not self._is_tokens:
            return self._values.take(records, axis=0), self._labels[records]
        lengths = self._lengths[records]
        rows = np.zeros((len(records), lengths.max()), np.int64)
        for row, start, length in zip(rows, self._starts[records].tolist(), lengths.tolist(), strict=True):
            row[:length] = self._values[start : start + length]
        return (rows,)


class Tables:
    """A whole Parquet file at a time, shuffled within itself. Its batches are slices of that."""

    def __getitem__(self, path: str) -> tuple[Any, ...]:
        import pyarrow.parquet as pq

        table = pq.ParquetFile(path).read(use_threads=False)
        order = np.random.default_rng().permutation(table.num_rows)
        return tuple(array for column in table.columns for array in _shuffled(column, order))


def _shuffled(column: Any, order: Any) -> tuple[Any, ...]:
    """Lists give their offsets and their values."""
    if hasattr(column.type, "value_type"):
        lists = column.combine_chunks().take(order)
        return lists.offsets.to_numpy(), lists.values.to_numpy()
    return ((column.fill_null(0) if column.null_count else column).to_numpy().take(order),)


def _tasks(job: Job) -> tuple[Any, Iterator[Any]]:
    """What makes a batch, and an endless series of things to give it."""
    random = np.random.default_rng(0)
    if job.workload in _TABLES:
        return Tables(), (
            str(path) for _ in itertools.count() for path in random.permutation(job.files("parquet"))
        )
    cuts = range(job.batch_size, job.records, job.batch_size)
    maker = Arrays(job) if job.variant.endswith("arrays") else Examples(job)
    return maker, (
        records for _ in itertools.count() for records in np.split(random.permutation(job.records), cuts)
    )


def _in_batches(job: Job, results: Iterator[Any]) -> Iterator[Any]:
    for columns in results:
        for start in range(0, len(columns[0]), job.batch_size):
            yield [column[start : start + job.batch_size] for column in columns][0]  # noqa: RUF015


def dataloader(job: Job) -> Iterator[Any]:
    """Whole batches from the dataset, which spares it a call and a collation for each record."""
    import torch

    maker, tasks = _tasks(job)
    results = torch.utils.data.DataLoader(maker, batch_size=None, sampler=tasks, num_workers=CORES)
    return _in_batches(job, ([tensor.numpy() for tensor in tensors] for tensors in results))


def spdl(job: Job) -> Iterator[Any]:
    from spdl.pipeline import PipelineBuilder

    maker, tasks = _tasks(job)
    builder = (
        PipelineBuilder().add_source(tasks).pipe(maker.__getitem__, concurrency=CORES, output_order="input")
    )
    pipeline = builder.add_sink(3).build(num_threads=CORES)
    with pipeline.auto_stop():
        yield from _in_batches(job, iter(pipeline))


def grain(job: Job) -> Iterator[Any]:
    maker, files = _tasks(job)[0], job.files("parquet")
    if job.workload in _TABLES:
        tasks = shuffled_tasks(len(files), 1, lambda some: maker[files[some[0]]])
    else:
        tasks = shuffled_tasks(job.records, job.batch_size, maker.__getitem__)
    return _in_batches(job, through_grain(tasks, job.variant))


def dali(job: Job) -> Iterator[Any]:
    from nvidia.dali import fn, pipeline_def, tfrecord

    features = {
        "pixels": {
            "image": tfrecord.FixedLenFeature((), tfrecord.string, ""),
            "label": tfrecord.FixedLenFeature([1], tfrecord.int64, 0),
        },
        "tokens": {"tokens": tfrecord.VarLenFeature(tfrecord.int64, 0)},
        "table": {
            "integers": tfrecord.FixedLenFeature([len(INTEGERS)], tfrecord.int64, 0),
            "floats": tfrecord.FixedLenFeature([len(FLOATS)], tfrecord.float32, 0.0),
        },
    }[job.workload]

    def graph() -> Any:
        read = fn.readers.tfrecord(
            path=job.files("tfrecord"),
            index_path=job.files("offsets"),
            features=features,
            random_shuffle=True,
            initial_fill=SHUFFLE_BUFFER,
            tensor_init_bytes=4096,
        )
        if job.workload == "pixels":
            return fn.reshape(read["image"], shape=[32, 32, 3]), read["label"]
        return fn.pad(read["tokens"]) if job.workload == "tokens" else (read["integers"], read["floats"])

    pipeline = pipeline_def(graph)(batch_size=job.batch_size, num_threads=CORES, device_id=None)
    pipeline.build()
    while True:
        yield [np.asarray(each.as_tensor()) for each in pipeline.run()][0]  # noqa: RUF015


def ray_data(job: Job) -> Iterator[Any]:
    """From Parquet, with shuffled files and a local buffer, which its guide puts ahead of a full shuffle."""
    ray = quiet_ray(Path(job.folder).parent)
    data, is_tokens = ray.data.read_parquet(job.files("parquet"), shuffle="files"), job.workload == "tokens"
    while True:
        for batch in data.iter_batches(
            batch_size=job.batch_size,
            batch_format="pyarrow" if is_tokens else "numpy",
            local_shuffle_buffer_size=max(SHUFFLE_BUFFER, 8 * job.batch_size),
            prefetch_batches=2,
        ):
            if is_tokens:
                lists = batch["tokens"].combine_chunks()
                yield _padded(lists.flatten().to_numpy(), lists.value_lengths().to_numpy())
            else:
                yield batch["image" if job.workload == "pixels" else INTEGERS[0]]


PEERS: dict[str, Callable[[Job], Iterator[Any]]] = {
    "DataLoader": dataloader,
    "SPDL": spdl,
    "DALI": dali,
    "Ray Data": ray_data,
    "Grain, threads": grain,
    "Grain, processes": grain,
    "DataLoader, arrays": dataloader,
    "SPDL, arrays": spdl,
}

if __name__ == "__main__":
    job = Job.from_command_line()
    report(job, PEERS[job.variant](job))
