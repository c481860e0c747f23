"""Replacing bad records, budgets for them, bad files and damaged shards."""

import gzip
import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from loader import Buckets, ConfigError, DataError, Dataset, Field, Loader, Packed, StateError
from tests.helpers import digests
from tests.writers import example, write_tfrecord


def failing(bad, count=60):
    def change(record, rng):
        n = int(record["id"])
        return {"id": n // (n not in bad), "tokens": [n] * (n % 5), "noise": rng.random()}

    return Dataset.from_arrays({"id": np.arange(count)}).map(change, version=str(bad))


def rows(*loaders):
    return sorted(
        (i, x) for each in loaders for b in each for i, x in zip(b["id"][b.mask], b["noise"], strict=False)
    )


def test_a_bad_record_is_replaced_by_the_next_good_one_whatever_the_ranks_and_workers():
    data, options = failing({3, 4, 59}), {"on_error": "replace", "shuffle": True}
    expected = rows(alone := Loader(data, 60, workers=0, **options))
    assert sorted(n for n, _ in expected) == sorted([*range(3), *range(5, 59), 5, 5, 0])
    assert len({noise for _, noise in expected}) == 60
    stats = alone.stats()
    assert {entry["index"]: entry["substitute"] for entry in stats["skipped"]} == {3: 5, 4: 5, 59: 0}
    assert (stats["skipped_records"], stats["records"]) == (3, 60)
    assert rows(*Loader(data, 1, workers=2, **options).split(3)) == expected
    assert all(np.array_equal(batch["id"], batch.index) and batch.mask.all() for batch in alone)


def test_with_batching_a_good_row_of_the_same_batch_is_repeated():
    data, options = failing({7, 20}), {"on_error": "replace", "batching": Buckets("tokens"), "shuffle": True}
    with Loader(data, 6, workers=2, **options) as loader:
        batches = list(loader)
        assert digests(loader) == digests(Loader(data, 6, workers=0, **options), 2)[10:]
    assert all(batch.mask.all() and np.array_equal(batch["id"], batch.index) for batch in batches)
    assert {n for batch in batches for n in batch.index.tolist()} == {*range(60)} - {7, 20}
    for ids in Loader(data, 6, workers=0, collate=lambda records: [r.pop("id") for r in records], **options):
        assert len(ids) == 6 and not {7, 20} & set(ids)
    with pytest.raises(ConfigError, match="Give 'skip'"):
        Loader(data, 6, on_error="replace", batching=Packed("tokens", 9))


@pytest.mark.parametrize(("most", "fits"), [(0.1, True), (0.09, False), (None, True), (6, True), (5, False)])
def test_max_skipped_is_a_number_a_share_of_the_ranks_records_or_none(most, fits):
    data = failing(set(range(0, 24, 4)), 120)
    loader = Loader(data, 5, on_error="skip", max_skipped=most, workers=0, rank=0, world_size=2)
    if fits:
        assert len(rows(loader)) == len(rows(loader)) == 54
    else:
        with pytest.raises(DataError, match=f"record 20.*\n(?s:.*)more than max_skipped={most}"):
            list(loader)


@pytest.mark.parametrize("most", [1.5, -1, "all", True])
def test_any_other_max_skipped_is_refused(most):
    with pytest.raises(ConfigError, match=r"max_skipped is .* a share"):
        Loader(failing(()), 1, max_skipped=most)


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "data").mkdir()
    for part in range(4):
        write_tfrecord(folder / f"{part}.tfrecord", [example(id=[10 * part + n]) for n in range(10)])
    return folder


@pytest.mark.parametrize("workers", [0, 2])
def test_files_that_cannot_be_indexed_are_left_out_listed_and_named_in_the_state(folder, workers):
    whole = (cut := folder / "1.tfrecord").read_bytes()
    cut.write_bytes(whole[:-3])
    (folder / "2.tfrecord").write_bytes(gzip.compress(whole)[:-20])
    with pytest.raises(DataError, match=r"1\.tfrecord"):
        len(Dataset(folder))
    data = Dataset(folder, on_bad_file="skip")
    with (
        pytest.warns(UserWarning, match="Left out 2 of 4 files"),
        Loader(data, 20, workers=workers) as loader,
    ):
        assert [batch["id"].tolist() for batch in loader] == [[*range(10), *range(30, 40)]]
    assert (
        list(data.bad_files) == [str(cut), str(folder / "2.tfrecord")]
        and "cut off" in data.bad_files[str(cut)]
    )
    assert pickle.loads(pickle.dumps(data)).bad_files == data.bad_files
    state = loader.state_dict()
    assert "'1.tfrecord', '2.tfrecord'" in json.dumps(state)
    cut.write_bytes(whole)
    with (
        pytest.warns(UserWarning),
        pytest.raises(StateError, match=r"d' then, and '2\.tfrecord' now"),
    ):
        Loader(Dataset(folder, on_bad_file="skip"), 20, workers=0).load_state_dict(state)


def test_a_file_that_cannot_be_read_just_now_is_not_left_out_nor_are_all_files(folder):
    data = Dataset(folder, on_bad_file="skip")
    (folder / "0.tfrecord").unlink()
    with pytest.raises(DataError, match=r"0\.tfrecord"):
        len(data)
    (folder / "1.tfrecord").write_bytes(b"\x01" * 50)
    with pytest.raises(DataError, match=r"1\.tfrecord"):
        len(Dataset(folder / "1.tfrecord", on_bad_file="skip"))


def damaged_parquet(folder):
    for part in range(3):
        pq.write_table(
            pa.table({"id": range(40 * part, 40 * part + 40)}), folder / f"{part}", compression="gzip"
        )
    start = pq.read_metadata(folder / "1").row_group(0).column(0).dictionary_page_offset
    with open(folder / "1", "r+b") as file:
        file.seek(start + 30)
        file.write(b"\xff" * 40)
    return Dataset(folder)


def damaged_gzip(folder):
    """After it was indexed, and away from the bytes that identify it."""
    for part in range(3):
        noise = np.random.default_rng(part)
        lines = (json.dumps({"id": 40 * part + n, "x": noise.bytes(20_000).hex()}) for n in range(40))
        (folder / f"{part}").write_bytes(gzip.compress("\n".join(lines).encode()))
    data = Dataset(folder, fields={"id": Field(dtype="int64")})
    assert len(data) == 120
    with open(folder / "1", "r+b") as file:
        file.seek((folder / "1").stat().st_size // 5)
        file.write(b"\xff" * 40)
    return data


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("damaged", [damaged_parquet, damaged_gzip])
def test_a_damaged_shard_is_skipped_or_replaced_like_its_records(tmp_path, damaged, workers):
    data, options = damaged(tmp_path), {"shuffle": True, "workers": workers}
    with Loader(data, 8, **options) as loader, pytest.raises(DataError, match="damaged"):
        list(loader)
    for on_error, count in (("skip", 80), ("replace", 120)):
        with Loader(data, 8, on_error=on_error, **options) as loader:
            ids = [n for batch in loader for n in batch["id"][batch.mask].tolist()]
            skipped = loader.stats()["skipped"]
        assert len(ids) == count and set(ids) == {*range(40), *range(80, 120)}
        assert sorted((each["path"], each["record"]) for each in skipped) == [
            (str(tmp_path / "1"), n) for n in range(40)
        ]
