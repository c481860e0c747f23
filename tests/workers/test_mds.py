import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from loader import DataError, Dataset, Image, Loader
from tests.fixtures.write_mds import COUNT, decoded, values
from tests.helpers import digests
from tests.stores import Front, files_in

FIXTURES = Path(__file__).parents[1] / "fixtures/mds"


@pytest.fixture
def merged(tmp_path):
    return shutil.copytree(FIXTURES / "merged", tmp_path / "merged")


def test_every_encoding_gives_what_was_written():
    records = list(Dataset(FIXTURES / "encodings"))
    assert len(records) == COUNT
    for n, record in enumerate(records):
        record["png"], record["list[png]"] = decoded(record["png"]), list(map(decoded, record["list[png]"]))
        assert record.keys() == values(n).keys()
        for name, value in values(n).items():
            assert np.array_equal(record[name], value), name
            assert not hasattr(value, "dtype") or record[name].dtype == value.dtype


def test_its_images_are_decoded():
    record = Dataset(FIXTURES / "encodings", fields={"pil": Image(), "png": Image()})[3]
    assert np.array_equal(record["pil"], record["png"])


@pytest.mark.parametrize("pattern", ["", "index.json", "*", "*/index.json"])
def test_a_merged_index_gives_each_record_once_in_every_compression(merged, pattern):
    assert list(Dataset(merged / pattern)) == [{"id": n, "text": str(n) * n} for n in range(5 * COUNT)]


def test_it_is_counted_from_its_index_and_gives_the_same_batches_from_a_server(merged):
    with Front(files_in(merged)) as server:
        data = Dataset(f"http://{server.address}/index.json")
        assert len(data) == 5 * COUNT and list(server.sent) == ["/index.json"]
        options = {"batch_size": 7, "shuffle": True, "shuffle_window": 20}
        assert digests(Loader(data, workers=1, **options), 2) == digests(
            Loader(Dataset(merged), workers=0, **options), 2
        )


def test_pickles_are_never_loaded():
    with pytest.raises(DataError, match=r"field 'thing': holds pickles.*List the other columns"):
        Dataset(FIXTURES / "pickled")[0]
    assert Dataset(FIXTURES / "pickled", fields=["id"])[0] == {"id": 7}


def test_a_damaged_shard_has_bad_records_and_a_missing_one_is_never_skipped(merged):
    shard = merged / "3/shard.00000.mds.zstd"
    shard.write_bytes(shard.read_bytes()[:-9])
    (batch,) = Loader(Dataset(merged), 60, workers=0, on_error="skip")
    assert np.flatnonzero(~batch.mask).tolist() == list(range(36, 48))
    shard.unlink()
    with pytest.raises(DataError, match=r"3/shard\.00000\.mds\.zstd: can't be read"):
        list(Loader(Dataset(merged), 60, workers=0, on_error="skip"))


def test_an_index_may_name_nothing_outside_its_folder(merged):
    index = json.loads((merged / "0/index.json").read_text())
    index["shards"][0]["zip_data"]["basename"] = "../1/shard.00000.mds.bz2"
    (merged / "0/index.json").write_text(json.dumps(index))
    with pytest.raises(DataError, match="leads outside its folder"):
        Dataset(merged / "0")[0]


def test_shards_alone_are_refused_with_the_remedy():
    with pytest.raises(DataError, match=r"a shard of MDS. Name its folder"):
        len(Dataset(FIXTURES / "encodings/*.mds"))
