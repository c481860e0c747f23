"""Writes small tables in each columnar format, and reads them back as plain values."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from loader import Dataset, Field, Loader


def write_arrow(new, **options):
    def write(table, path):
        with new(str(path), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
            writer.write_table(table, max_chunksize=3)

    return write


WRITE = {
    "parquet": lambda table, path: pq.write_table(table, path, row_group_size=3, write_page_checksum=True),
    "file": write_arrow(pa.ipc.new_file, compression="lz4"),
    "stream": write_arrow(pa.ipc.new_stream),
}


@pytest.fixture(params=WRITE, name="written")
def written_tables(request, tmp_path):
    """A dataset with a file for each dict of columns."""

    def write(*tables, **options):
        for number, columns in enumerate(tables):
            WRITE[request.param](pa.table(columns), tmp_path / str(number))
        return Dataset([tmp_path / str(number) for number in range(len(tables))], **options)

    write.kind = request.param
    return write


def plain(value):
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def values(data, name):
    return [plain(record[name]) for record in data]


def only_batch(data):
    (batch,) = Loader(data, len(data), workers=0)
    return batch


def followed(error, occurrence=0):
    """The Field that an error advises."""
    return eval(re.findall(r"Field\((?:[^()]|\([^()]*\))*\)", str(error.value))[occurrence], {"Field": Field})
