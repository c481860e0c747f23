import gc
import itertools
import pickle

import numpy as np
import pyarrow as pa
import pytest

from loader import Dataset, Field, Loader, LoaderError
from tests.helpers import assert_is_mixed, digest, digests
from tests.writers import example, write_tfrecord

WAYS = [{"workers": 0}, {"workers": 2}, {"workers": 2, "transport": "object_store"}]


def arrays(batch):
    values = [*batch.values(), *batch.lengths.values(), *batch.valid.values(), batch.index, batch.mask]
    return [value for value in values if isinstance(value, np.ndarray)]


@pytest.mark.parametrize("way", WAYS)
def test_arrays_are_contiguous_aligned_and_writable(mixed, way):
    with Loader(mixed, 150, **way) as loader:
        flags = [array.flags for batch in loader for array in arrays(batch)]
    assert all(flag.c_contiguous and flag.aligned and flag.writeable for flag in flags)


@pytest.mark.parametrize("way", WAYS)
def test_kept_batches_outlive_reuse_and_the_loader(mixed, way):
    with Loader(mixed, 300, shuffle=True, **way) as loader:
        kept = [batch for batch in itertools.islice(loader.forever(), 200) if batch.epoch % 7 == batch.step]
        views = [(batch.index[5:].copy(), batch["image"][5:, 0]) for _ in range(3) for batch in loader]
        digests(loader, epochs=10)
    del loader
    gc.collect()
    for batch in kept:
        assert_is_mixed(batch)
    for index, view in views:
        assert np.array_equal(view[0], mixed[index[0]]["image"][0])


@pytest.mark.parametrize("way", WAYS)
def test_changing_a_batch_in_place_affects_no_other(mixed, way):
    expected = digests(Loader(mixed, 150, workers=0), epochs=4)
    seen = []
    with Loader(mixed, 150, **way) as loader:
        for batch in itertools.islice(loader.forever(), len(expected)):
            seen.append(digest(batch))
            for array in arrays(batch):
                array[...] = 0
            batch["tags"][0].append(b"mine")
    assert seen == expected


def test_fields_that_share_a_source_do_not_share_memory(mixed_folder):
    image = Field("image", dtype="uint8")
    batch = next(iter(Loader(Dataset(mixed_folder, fields={"a": image, "b": image}), 500, workers=0)))
    assert np.array_equal(batch["a"], batch["b"]) and not np.shares_memory(batch["a"], batch["b"])


def test_a_batch_is_a_mapping(mixed):
    batch = next(iter(Loader(mixed, 4, workers=0)))
    batch["id"] += 1
    assert dict(batch)["id"].tolist() == [1, 2, 3, 4]
    assert batch.get("absent") is None and "absent" not in batch
    assert digest(pickle.loads(pickle.dumps(batch))) == digest(batch)
    assert "'image': uint8[4, 16, 16, 8]" in repr(batch)
    with pytest.raises(LoaderError, match="Did you mean 'image'"):
        batch["images"]


def test_to_arrow_gives_tensors_without_a_copy(mixed):
    batch = next(iter(Loader(mixed, 6, workers=0)))
    table = batch.to_arrow()
    table.validate(full=True)
    assert table.schema.field("image").type == pa.fixed_shape_tensor(pa.uint8(), [16, 16, 8])
    assert table["image"].storage.values.buffers()[1].address == batch["image"].ctypes.data
    assert table["id"].buffers()[1].address == batch["id"].ctypes.data
    assert np.array_equal(table["tokens"].to_numpy_ndarray(), batch["tokens"])
    assert (table["name"].to_pylist(), table["tags"].to_pylist()) == (batch["name"], batch["tags"])


def test_arrow_output_holds_the_same_values(mixed):
    plain, arrow = (list(Loader(mixed, 500, workers=0, output=output)) for output in ("numpy", "arrow"))
    for expected, batch in zip(plain, arrow, strict=True):
        assert all(isinstance(value, pa.Array) for value in batch.values())
        assert batch.to_arrow().equals(expected.to_arrow())
        assert batch.mask.to_pylist() == expected.mask.tolist()
        assert batch.lengths["tokens"].to_pylist() == expected.lengths["tokens"].tolist()


def test_empty_rows_and_booleans_convert_to_arrow(tmp_path):
    path = write_tfrecord(tmp_path / "data", [example(none=[], flags=[1, 0])] * 2)
    fields = {"none": "none", "flags": Field(dtype=bool), "words": Field(dtype=str, shape=(None,))}
    table = next(iter(Loader(Dataset(path, fields=fields), 2, workers=0))).to_arrow()
    table.validate(full=True)
    assert table.to_pylist() == [{"none": [], "flags": [True, False], "words": []}] * 2
    assert table["words"].type == pa.large_list(pa.large_string())
