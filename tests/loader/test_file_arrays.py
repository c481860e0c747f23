"""`from_arrays` of memory maps, HDF5 and Zarr, which stay in their files."""

import os
import pickle

import h5py
import numpy as np
import pytest
import zarr

from loader import DataError, Dataset, Loader
from tests.helpers import digests
from tests.internals import resolved
from workers.readers.file_arrays import ChunkedArray

ROWS = np.arange(5_000 * 1_024, dtype=np.int32).reshape(5_000, 32, 32)


def memmap(folder, mode="r"):
    np.save(folder / "x.npy", ROWS)
    return np.load(folder / "x.npy", mmap_mode=mode)


def hdf5(folder, **options):
    return h5py.File(folder / "x.h5", "w").create_dataset("group/x", data=ROWS, **options)


KINDS = {
    "memmap": memmap,
    "view": lambda folder: np.asarray(memmap(folder))[::-1][7:, 3:],
    "hdf5": lambda folder: hdf5(folder, dtype=">i4"),
    "chunked hdf5": lambda folder: hdf5(folder, chunks=(300, 16, 32), compression="lzf"),
    "zarr": lambda folder: zarr.create_array(os.path.relpath(folder / "x"), data=ROWS, chunks=(300, 32, 32)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_not_copied_and_gives_the_batches_and_state_of_a_copy(tmp_path, kind):
    array = KINDS[kind](tmp_path)
    data, copy = (
        Dataset.from_arrays({"x": x, "n": np.arange(array.shape[0])}) for x in (array, np.array(array))
    )
    assert len(pickle.dumps(data)) < 100_000 and data.schema == copy.schema
    assert np.array_equal(pickle.loads(pickle.dumps(data))[4_321]["x"], array[4_321])
    expected = digests(of_copy := Loader(copy, 700, shuffle=True, workers=0))
    for options in ({"workers": 0}, {"executor": "threads"}, {"workers": 2}):
        loader = Loader(data, 700, shuffle=True, **options)
        assert digests(loader) == expected
        loader.load_state_dict(of_copy.state_dict())


@pytest.mark.parametrize("kind", ["chunked hdf5", "zarr"])
def test_with_a_window_whole_chunks_are_shuffled_and_each_is_read_once(tmp_path, kind, monkeypatch):
    data, read, real = Dataset.from_arrays(KINDS[kind](tmp_path)), [], ChunkedArray.rows
    assert resolved(data).layout.bounds.tolist() == [0, 1_800, 3_600, 5_000]
    loader = Loader(data, 100, shuffle=True, shuffle_window=1_800, workers=0)
    loader.state_dict()
    monkeypatch.setattr(ChunkedArray, "rows", lambda self, rows: read.append(rows) or real(self, rows))
    batches = list(loader)
    assert all(np.array_equal(batch["data"], ROWS[batch.index]) for batch in batches)
    assert sorted(np.concatenate([batch.index for batch in batches])) == list(range(5_000))
    assert sorted((rows.start, rows.stop) for rows in read) == [(0, 1_800), (1_800, 3_600), (3_600, 5_000)]


def test_the_users_file_may_be_closed(tmp_path):
    data = Dataset.from_arrays(array := KINDS["chunked hdf5"](tmp_path))
    array.file.close()
    assert np.array_equal(data[-1]["data"], ROWS[-1])


def test_what_its_file_does_not_hold_is_copied(tmp_path):
    (changed := memmap(tmp_path, "c"))[2_000] = 0
    assert not pickle.loads(pickle.dumps(Dataset.from_arrays(changed)))[2_000]["data"].any()
    (tmp_path / "x.npy").unlink()
    deleted = memmap(tmp_path)
    (tmp_path / "x.npy").unlink()
    assert np.array_equal(pickle.loads(pickle.dumps(Dataset.from_arrays(deleted)))[9]["data"], ROWS[9])


@pytest.mark.parametrize(
    "change", [os.unlink, lambda path: os.truncate(path, 9_000), lambda path: np.save(path, -ROWS)]
)
def test_a_file_that_has_gone_or_changed_is_named_and_never_skipped(tmp_path, change):
    pickled = pickle.dumps(Dataset.from_arrays(memmap(tmp_path)))
    change(tmp_path / "x.npy")
    with pytest.raises(DataError, match=r"x\.npy: .*np\.array\(x\)"):
        list(Loader(pickle.loads(pickled), 5, workers=0, on_error="skip"))


def test_a_file_that_shrinks_while_it_is_mapped_raises(tmp_path):
    data = Dataset.from_arrays(memmap(tmp_path))
    data[0]
    os.truncate(tmp_path / "x.npy", 9_000)
    with pytest.raises(DataError, match=r"x\.npy: .*changed during a read"):
        data[4_000]


def test_the_rows_of_a_damaged_chunks_shard_are_bad_records(tmp_path):
    data = Dataset.from_arrays(KINDS["zarr"](tmp_path))
    (tmp_path / "x/c/13/0/0").write_bytes(b"damaged")
    batches = Loader(data, 100, workers=0, on_error="skip", max_skipped=None)
    assert sum(batch.mask.sum() for batch in batches) == 3_600


def test_a_zarr_group_gives_its_arrays(tmp_path):
    (group := zarr.open_group(tmp_path / "group")).create_array("x", data=np.arange(3))
    assert Dataset.from_arrays(group)[2] == {"x": 2}
