"""Every request reads the version of a remote file that was indexed, or raises."""

import itertools
import os
from email.utils import formatdate

import fsspec
import pytest
from pyarrow import fs

from loader import DataError, Dataset, Loader
from tests.helpers import python_command, run
from tests.stores import Front, files_in, mock_gcs, s3_at
from workers.io.files import open_file

CHANGED = "is no longer the file|was replaced while it was read"


def write(path, x):
    """The versions have one size, and differ only where the index takes no sample."""
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f'{{"x": {x if line == 1000 else 0}}}\n' for line in range(4000)))
    os.utime(path, (x * 10**6,) * 2)


def total(data):
    return sum(int(batch["x"].sum()) for batch in Loader(data, 4000, workers=0, timeout=30))


@pytest.fixture(params=["http", "weak ETag", "no ETag", "s3", "pyarrow's s3", "pyarrow", "fsspec"])
def named(request, tmp_path):
    """Makes a new dataset of the file data/a."""

    def answer(asked):
        status, headers, body = files_in(tmp_path)(asked)
        tag = {"weak ETag": f"W/{headers.get('ETag')}", "no ETag": None}.get(
            request.param, headers.get("ETag")
        )
        return status, headers | {"ETag": tag}, body

    write(tmp_path / "data/a", 1)
    with Front(answer) as front:
        yield {
            "s3": lambda: Dataset(f"s3://anonymous@data/a?endpoint_override=http://{front.address}"),
            "pyarrow's s3": lambda: Dataset("data/a", filesystem=s3_at(front.address)),
            "pyarrow": lambda: Dataset(f"{tmp_path}/data/a", filesystem=fs.LocalFileSystem()),
            "fsspec": lambda: Dataset("data/a", filesystem=fsspec.filesystem("dir", path=str(tmp_path))),
        }.get(request.param, lambda: Dataset(f"http://{front.address}/data/a"))


def test_a_file_that_is_replaced_after_indexing_is_refused_until_a_new_dataset_is_made(named, tmp_path):
    data = named()
    assert data.schema
    write(tmp_path / "data/a", 2)
    with pytest.raises(DataError, match=r"data/a: is no longer the file .* a new Dataset reads it"):
        total(data)
    assert total(named()) == 2
    with pytest.raises(DataError, match="is no longer the file"):  # though the cache now has an index
        total(data)


def test_a_file_that_is_replaced_after_opening_is_not_read(named, tmp_path):
    with open_file(named()._op.paths[0]) as file:
        assert file.read(9000, 9008).tobytes() == b'{"x": 1}'
        write(tmp_path / "data/a", 2)
        with pytest.raises(DataError, match="was replaced while it was read"):
            file.read(9000, 9008)


@pytest.mark.parametrize("requests_before", range(3))
def test_a_loader_gives_the_indexed_content_or_raises_whenever_the_file_is_replaced(
    tmp_path, requests_before
):
    write(tmp_path / "a", 1)
    with Front(files_in(tmp_path)) as front:
        data, count = Dataset(f"http://{front.address}/a"), itertools.count()
        assert data.schema
        front.fault = lambda request: write(tmp_path / "a", 2) if next(count) == requests_before else None
        with pytest.raises(DataError, match=CHANGED):
            assert [total(data), total(data)] == [1, 1]


def test_gcs_is_asked_for_the_generation_that_was_opened(tmp_path):
    write(tmp_path / "bucket/a", 1)
    script = """
        import os, sys
        from loader import DataError
        from workers.io.files import open_file
        from workers.io.stores.open import url_of
        with open_file(url_of(sys.argv[1])) as file:
            print(file.read(9000, 9008).tobytes())
            os.utime(sys.argv[2])
            try:
                file.read(9000, 9008)
            except DataError as error:
                print(error)
    """
    with Front(mock_gcs(tmp_path)) as front:
        url = f"gs://bucket/a?endpoint_override={front.address}&scheme=http"
        said = run(python_command(script, url, tmp_path / "bucket/a"))
    assert '{"x": 1}' in said and "was replaced while it was read" in said


def test_a_server_that_gives_the_present_as_a_files_time_is_read_all_the_same(tmp_path):
    write(tmp_path / "a", 1)
    seconds = itertools.count()

    def answer(request):
        (status, headers, body), now = files_in(tmp_path)(request), formatdate(next(seconds), usegmt=True)
        return status, headers | {"ETag": None, "Date": now, "Last-Modified": now}, body

    with Front(answer) as front:
        assert total(Dataset(f"http://{front.address}/a")) == 1
