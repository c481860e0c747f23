"""A trainer outside the cluster, whose service is on the same cores."""

from benchmark.served import served
from benchmark.timing import Job, report
from benchmark.with_shardloader import FIELDS
from loader import Dataset, Loader, connect


def main() -> None:
    job = Job.from_command_line()
    rows, fields = job.batch_size, FIELDS[job.workload]
    held = Loader(Dataset(job.files("tfrecord"), fields=fields), rows, shuffle=True)
    with served(held) as service, connect(service.url, "train") as loader:
        name = next(iter(fields))
        report(job, (batch[name][: rows - batch.pad] for batch in loader.forever()), lambda: loader.epoch > 2)


if __name__ == "__main__":
    main()
