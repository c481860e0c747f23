"""Wide tables, whose narrow columns the workers keep row by row."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from loader import DataError, Dataset, Field, Loader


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
