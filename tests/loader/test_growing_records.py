"""Records that turn out far larger than those before them don't take more memory than was planned for."""

import io
import json
import tarfile

import numpy as np
import pyarrow.parquet
import pytest

from loader import Buckets, Dataset, Field, Loader
from tests.helpers import digests
from tests.writers import example, write_tfrecord
from workers.runtime.worker import OpenTree

SMALL, LARGE, LARGE_BYTES = 6000, 200, 1 << 18
PREFETCH = 4 << 20


def size_of(number):
    return 8 if number < SMALL else LARGE_BYTES


@pytest.fixture
def stored(tmp_path):
    records = (example(id=[n], body=[bytes([n % 256]) * size_of(n)]) for n in range(SMALL + LARGE))
    return Dataset(
        write_tfrecord(tmp_path / "data", records), fields={"id": "id", "body": Field(dtype=bytes)}
    )


@pytest.fixture
def enlarged():
    def enlarge(record):
        return record | {"body": bytes([record["id"] % 256]) * size_of(record["id"])}

    data = Dataset.from_arrays({"id": np.arange(SMALL + LARGE)})
    return data.map(enlarge, version=1)


@pytest.fixture
def result_bytes(monkeypatch):
    sizes, read = [], OpenTree.read

    def noting(*arguments):
        sizes.append((result := read(*arguments)).nbytes)
        return result

    monkeypatch.setattr(OpenTree, "read", noting)
    return sizes


def assert_is_whole(records):
    assert records == [(n, bytes([n % 256]) * size_of(n)) for n in range(SMALL + LARGE)]


@pytest.mark.parametrize("executor", ["inline", "threads"])
@pytest.mark.parametrize("source", ["stored", "enlarged"])
def test_a_chunk_stops_at_its_budget(request, source, executor, result_bytes):
    data = request.getfixturevalue(source)
    assert data.schema and not result_bytes.clear()
    with Loader(data, 4, executor=executor, prefetch=PREFETCH) as loader:
        assert_is_whole([pair for batch in loader for pair in zip(batch["id"], batch["body"], strict=True)])
    assert max(result_bytes) < 2 * PREFETCH


@pytest.mark.parametrize("options", [{"on_error": "skip"}, {"rank": 1, "world_size": 3}])
def test_rays_batches_are_the_same_when_chunks_are_stopped(stored, options):
    with Loader(stored, 4, workers=2, prefetch=PREFETCH, **options) as loader:
        loader._session.await_workers()
        assert digests(loader, 2) == digests(Loader(stored, 4, workers=0, **options), 2)


def test_iterating_reads_only_so_far_ahead(enlarged, result_bytes, monkeypatch):
    monkeypatch.setattr("loader.datasets.records._MOST_BYTES_AHEAD", PREFETCH)
    assert enlarged.schema and not result_bytes.clear()
    assert_is_whole([(record["id"], record["body"]) for record in enlarged])
    assert max(result_bytes) < PREFETCH


def test_a_scan_reads_only_so_much_at_once(stored, monkeypatch):
    monkeypatch.setattr("loader.datasets.scan._MOST_CALL_BYTES", PREFETCH)
    data = stored.map_batches(
        lambda rows: (
            {"x": [[0] * (len(body) % 7) for body in rows["body"]]}
            if sum(map(len, rows["body"])) < 3 * PREFETCH
            else {"x": [[0] * 99] * len(rows["body"])}
        ),
        version=1,
    )
    assert Loader(data, 4, batching=Buckets("x"), workers=0).default_bucket_key == 1


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "arrays", "tar"])
def test_a_chunk_of_any_format_stops_at_its_budget(tmp_path, kind, result_bytes):
    texts = [chr(97 + n % 26) * size_of(n) for n in range(SMALL + LARGE)]
    path = tmp_path / f"data.{kind}"
    if kind == "parquet":
        pyarrow.parquet.write_table(pyarrow.table({"txt": texts}), path, row_group_size=50)
    elif kind == "jsonl":
        path.write_text("".join(json.dumps({"txt": text}) + "\n" for text in texts))
    elif kind == "tar":
        with tarfile.open(path, "w") as tar:
            for number, text in enumerate(texts):
                member = tarfile.TarInfo(f"{number}.txt")
                member.size = len(text)
                tar.addfile(member, io.BytesIO(text.encode()))
    data = (
        Dataset.from_arrays({"txt": texts})
        if kind == "arrays"
        else Dataset(path, fields={"txt": Field(dtype=str)})
    )
    with Loader(data, 4, executor="threads", prefetch=PREFETCH) as loader:
        assert [text for batch in loader for text in batch["txt"]] == texts
    assert max(result_bytes) < 2 * PREFETCH
