"""Wide tables, whose narrow columns the workers keep row by row."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from loader import DataError, Dataset, Field, Loader
from workers.columns.buffers import Pool


def columns_of(ids):
    return {
        "id": ids,
        "half": (ids / 2).astype(np.float32),
        "small": (ids % 100).astype(np.int8),
        "is_odd": ids % 2 == 1,
        "twice": 2 * ids,
        "pair": np.stack([ids, -ids], axis=1).astype(np.int16),
    }


def write(path, ids, **changes):
    columns = columns_of(ids)
    columns["pair"] = pa.FixedSizeListArray.from_arrays(columns["pair"].ravel(), 2)
    pq.write_table(pa.table(columns | {"name": list(map(str, ids))} | changes), path, row_group_size=40)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "odd_one",
    [{}, {"small": np.arange(100, 200) % 100 * np.int64(1)}, {"twice": [None, *range(202, 400, 2)]}],
    ids=["alike", "another type", "a null"],
)
def test_every_column_stays_with_its_row(tmp_path, workers, odd_one):
    for part in range(5):
        write(tmp_path / f"{part}.parquet", 100 * part + np.arange(100), **(odd_one if part == 1 else {}))
    fields = {name: name for name in [*columns_of(np.arange(1)), "name"]}
    fields |= {"again": "id", "cast": Field("id", dtype="float64"), "twice": Field(default=200)}
    with Loader(Dataset(tmp_path, fields=fields), 64, shuffle=True, workers=workers) as loader:
        batches = [*loader, *loader]
    for batch in batches:
        for name, expected in (columns_of(batch.index) | {"again": batch.index, "cast": batch.index}).items():
            assert batch[name].tolist() == expected.tolist()
        assert batch["name"] == list(map(str, batch.index))
        assert not np.shares_memory(batch["id"], batch["again"])


def test_a_value_that_does_not_fit_is_still_named_or_skipped(tmp_path):
    write(tmp_path / "0.parquet", np.arange(129))
    data = Dataset(
        tmp_path, fields={"id": Field(dtype="int8"), **{name: name for name in ("half", "small", "twice")}}
    )
    with pytest.raises(DataError, match="record 128, field 'id'"):
        list(Loader(data, 129, workers=0))
    (batch,) = Loader(data, 129, workers=0, on_error="skip")
    assert batch["twice"].tolist() == [*range(0, 256, 2), 0]


def nullable(ids, kind, period):
    return pa.array(ids.astype(kind), mask=ids % period == 0)


@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 2}, {"executor": "threads"}], ids=str)
def test_nulls_lists_and_text_stay_with_their_rows(tmp_path, options):
    kinds = {
        "a": ("int64", 3),
        "b": ("float32", 7),
        "c": ("int16", 150),
        "d": ("float64", 1000),
        "e": ("uint16", 2),
    }
    for part in range(5):
        ids = 100 * part + np.arange(1, 101)
        columns = {name: nullable(ids, *kind) for name, kind in kinds.items()}
        columns["ids"] = [[n] * (n % 4) if n % 401 else None for n in ids.tolist()]
        columns["text"] = [str(n) if n % 5 else None for n in ids.tolist()]
        pq.write_table(pa.table(columns), tmp_path / f"{part}.parquet", row_group_size=30)
    fields = {name: Field(default=9 + n) for n, name in enumerate(kinds)}
    fields |= {
        "e": Field(dtype="int64", default=13),
        "b_again": Field("b", default=-1),
        "text": Field(default="-"),
    }
    fields |= {"ids": Field(shape=(None,), ragged=True)}
    with Loader(Dataset(tmp_path, fields=fields), 50, shuffle=True, shuffle_window=120, **options) as loader:
        batches = [*loader, *loader]
    for batch in batches:
        ids = batch.index + 1
        for n, (name, (_, period)) in enumerate(kinds.items()):
            assert batch[name].tolist() == np.where(ids % period, ids, 9 + n).tolist()
            assert batch.valid[name].tolist() == (ids % period > 0).tolist()
        assert batch["b_again"].tolist() == np.where(ids % 7, ids, -1).tolist()
        assert batch["text"] == [str(n) if n % 5 else "-" for n in ids]
        assert batch["ids"].values.tolist() == np.repeat(ids, ids % 4 * (ids != 401)).tolist()


def test_a_null_with_no_default_is_still_named(tmp_path):
    write(tmp_path / "0.parquet", np.arange(100), twice=nullable(np.arange(1, 101), "int64", 78))
    data = Dataset(tmp_path, fields=["id", "half", "small", "twice"])
    with pytest.raises(DataError, match=r"record 77, field 'twice'.*is missing"):
        list(Loader(data, 100, workers=0))


def test_a_pool_lends_a_block_again_only_when_its_views_are_gone():
    pool, size = Pool(), 2 << 20
    first = pool.allocate(size)
    address, view = first.ctypes.data, first[9:].view(bool)
    del first
    other = pool.allocate(size)
    assert pool.unused_bytes == 0 and not np.shares_memory(view, other)
    del view
    assert pool.allocate(size + 9).ctypes.data == address
    del other
    assert pool.unused_bytes >= 2 * size
    kept = pool.allocate(3 * size)
    assert (len(kept), pool.unused_bytes) == (3 * size, 0)
