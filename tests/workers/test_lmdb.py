import os

import lmdb
import numpy as np
import pytest

from loader import DataError, Dataset, Loader
from tests.writers import JPEG, datum, write_lmdb


def test_a_deep_tree_with_stale_pages_reads_as_the_library_reads_it(tmp_path):
    noise = np.random.default_rng(0)
    items = [(noise.bytes(300), noise.bytes(noise.choice([0, 10, 3000, 9000]))) for _ in range(1500)]
    write_lmdb(tmp_path, items)
    with lmdb.open(str(tmp_path), map_size=1 << 30) as database:
        with database.begin(write=True) as writing:
            for (gone, _), (changed, _) in zip(items[:200], items[200:], strict=False):
                writing.delete(gone)
                writing.put(changed, b"changed")
        with database.begin() as reading:
            expected = [{"data": value, "key": key} for key, value in reading.cursor()]
        assert database.stat()["depth"] >= 3
    os.remove(tmp_path / "lock.mdb")
    assert list(Dataset(tmp_path)) == list(Dataset(tmp_path / "data.mdb")) == expected
    assert os.listdir(tmp_path) == ["data.mdb"]


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_a_datum_is_a_shaped_image_a_label_and_a_key(tmp_path, dtype):
    images = np.arange(2 * 3 * 4 * 5).reshape(2, 3, 4, 5).astype(dtype)
    write_lmdb(tmp_path, [(b"%08d" % i, datum(images[i], label=i)) for i in range(2)])
    (batch,) = Loader(Dataset(tmp_path), 2, workers=0)
    assert batch["image"].dtype == dtype and np.array_equal(batch["image"], images)
    assert (batch["label"].tolist(), batch["key"]) == ([0, 1], [b"00000000", b"00000001"])


def test_an_encoded_datum_is_bytes_and_one_of_another_kind_is_named(tmp_path):
    pixels = datum(np.ones((1, 1, 1), np.uint8))
    data = Dataset(
        write_lmdb(tmp_path, [(b"a", datum(encoded=JPEG)), (b"b", datum(encoded=JPEG)), (b"c", pixels)])
    )
    assert data[0]["image"] == JPEG
    with pytest.raises(DataError, match=r"record 2, .*has pixel bytes, but the schema has an encoded image"):
        data[2]


def test_an_empty_database_has_no_records(tmp_path):
    assert len(Dataset(write_lmdb(tmp_path, []))) == 0


def test_a_cut_off_database_and_named_ones_are_refused(tmp_path):
    path = write_lmdb(tmp_path / "cut", [(b"%d" % i, bytes(5000)) for i in range(9)]) / "data.mdb"
    os.truncate(path, path.stat().st_size - 6000)
    with pytest.raises(DataError, match=r"data.mdb: is cut off or damaged"):
        len(Dataset(path))
    with lmdb.open(str(tmp_path / "named"), max_dbs=1) as database:
        database.open_db(b"train")
    with pytest.raises(DataError, match="named databases"):
        len(Dataset(tmp_path / "named"))
