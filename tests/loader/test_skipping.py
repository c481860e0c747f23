import itertools
import os

import pytest

from loader import DataError, Dataset, Field, Loader
from tests.helpers import MIXED_FIELDS, digests
from tests.writers import example, mixed_record, tfrecord_frame, write_frames, write_tfrecord

FIELDS = MIXED_FIELDS | {"id": Field(shape=())}
DAMAGE = {
    0: lambda record: tfrecord_frame(example(**record))[:-4] + bytes(4),
    1: lambda record: tfrecord_frame(b""),
    17: lambda record: tfrecord_frame(example(**record)[:-3]),
    18: lambda record: tfrecord_frame(example(**record | {"image": [b""]})),
    90: lambda record: tfrecord_frame(example(**record | {"tokens": [0.5]})),
    91: lambda record: tfrecord_frame(example(**record | {"tokens": [2**40]})),
    202: lambda record: tfrecord_frame(example(**record | {"name": [b"\xff"]})),
}


@pytest.fixture
def damaged(tmp_path):
    def frame(i):
        return DAMAGE[i](mixed_record(i)) if i in DAMAGE else tfrecord_frame(example(**mixed_record(i)))

    return Dataset(write_frames(tmp_path / "data", map(frame, range(203))), fields=FIELDS)


def test_bad_records_become_blank_masked_rows_and_ranks_stay_in_step(damaged, mixed):
    loaders = Loader(damaged, 8, on_error="skip", workers=0).split(3)
    ranks = [list(loader) for loader in loaders]
    assert [len(batches) for batches in ranks] == [9, 9, 9]

    counted = []
    for batch in itertools.chain(*ranks):
        counted += batch["id"][batch.mask].tolist()
        for row, index in enumerate(batch.index.tolist()):
            length = batch.lengths["tokens"][row]
            if index in DAMAGE:
                assert not (batch.mask[row] or batch.valid["weight"][row] or batch["image"][row].any())
                assert (batch["id"][row], length, batch["name"][row], batch["tags"][row]) == (0, 0, "", [])
            else:
                record = mixed[index]
                assert (batch["image"][row] == record["image"]).all()
                assert batch["tokens"][row, :length].tolist() == record["tokens"].tolist()
                assert (batch["name"][row], batch["tags"][row]) == (record["name"], record["tags"])
    assert sorted(counted) == [i for i in range(203) if i not in DAMAGE]

    # Records 0 and 1 are filler in the last step too, where they are not counted again.
    listed = [entry for loader in loaders for entry in loader.stats()["skipped"]]
    assert sorted(entry["index"] for entry in listed) == list(DAMAGE)
    assert "CRC" in listed[0]["problem"] and (listed[0]["record"], listed[0]["offset"]) == (0, 0)
    assert sum(loader.stats()["records"] for loader in loaders) == len(counted)


@pytest.mark.parametrize("way", [{}, {"transport": "object_store"}, {"prefetch": 1}])
def test_what_is_skipped_does_not_depend_on_the_workers(damaged, way):
    alone = Loader(damaged, 16, shuffle=True, on_error="skip", workers=0)
    with Loader(damaged, 16, shuffle=True, on_error="skip", workers=3, **way) as loader:
        assert digests(loader, epochs=2) == digests(alone, epochs=2)
        assert loader.stats()["skipped"] == alone.stats()["skipped"]


def test_the_budget_is_per_epoch_and_a_peek_does_not_spend_it_twice(damaged):
    loader = Loader(damaged, 50, on_error="skip", max_skipped=7, workers=0)
    next(iter(loader))
    digests(loader, epochs=2)
    assert [entry["epoch"] for entry in loader.stats()["skipped"]] == [0] * 7 + [1] * 7


def test_one_record_over_the_budget_raises_at_its_step(damaged):
    loader = Loader(damaged, 50, on_error="skip", max_skipped=5, workers=0)
    batches = iter(loader)
    next(batches)
    for _ in range(2):
        with pytest.raises(DataError, match=r"record 91, .*does not fit.*more than max_skipped=5"):
            next(batches)
    assert (loader.state_dict()["consumed"], len(loader.stats()["skipped"])) == (50, 4)


def test_a_batch_of_nothing_but_bad_records_is_all_masked(tmp_path):
    path = write_tfrecord(tmp_path / "data", [example(x=[1, 2])] * 4)
    (batch,) = Loader(Dataset(path, fields={"x": Field(shape=3)}), 4, on_error="skip", workers=0)
    assert (batch["x"].tolist(), batch.mask.any()) == ([[0, 0, 0]] * 4, False)


def test_a_missing_file_is_not_skipped(tmp_path):
    paths = [write_tfrecord(tmp_path / f"{i}", [example(id=[i])] * 4) for i in range(3)]
    batches = iter(Loader(Dataset(paths), 4, on_error="skip", workers=0, timeout=3))
    next(batches)
    os.remove(paths[2])
    assert next(batches)["id"].tolist() == [1] * 4
    with pytest.raises(DataError, match="No such file"):
        next(batches)
