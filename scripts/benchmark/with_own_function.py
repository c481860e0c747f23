"""Shardloader with a function that changes nothing, or with none."""

from benchmark.timing import CORES, Job, report
from benchmark.with_shardloader import is_past_start
from loader import Dataset, Loader

_TABLE_BATCH_SIZE = 4096


def main() -> None:
    job = Job.from_command_line()
    is_table, workers = job.workload == "map_batches", 0 if "workers=0" in job.variant else CORES
    data = Dataset(job.files("parquet")) if is_table else Dataset(job.files("tfrecord"), fields=["tokens"])
    if job.variant.startswith("map"):
        data = data.map_batches(lambda rows: rows) if is_table else data.map(lambda record: record)
    name, rows = ("id", _TABLE_BATCH_SIZE) if is_table else ("tokens", job.batch_size)
    with Loader(data, rows, shuffle=True, workers=workers) as loader:
        batches = (batch[name][: rows - batch.pad] for batch in loader.forever())
        report(job, batches, lambda: not workers or is_past_start(loader))


if __name__ == "__main__":
    main()
