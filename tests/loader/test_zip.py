import gzip
import pickle

import numpy as np
import pytest

from loader import ConfigError, DataError, Dataset, Field, Loader, StateError
from tests.helpers import digests
from tests.kinds import TOTAL, assert_holds_its_records, write_kind
from tests.writers import npy_bytes


@pytest.fixture
def members(tmp_path):
    """Held shards, a mapped file and an array in memory, cut at different places."""
    (tmp_path / "labels.gz").write_bytes(gzip.compress(npy_bytes(np.arange(TOTAL) % 7)))
    (tmp_path / "weights").write_bytes(npy_bytes(np.arange(TOTAL) / 2))
    named = {
        name: Dataset(tmp_path / file) for name, file in {"label": "labels.gz", "weight": "weights"}.items()
    }
    rest = Dataset.from_arrays({"a": np.arange(TOTAL), "b": [str(i) for i in range(TOTAL)]})
    return Dataset(write_kind(tmp_path / "text", "parquet")), named | {"rest": rest}


@pytest.mark.parametrize("shuffle_window", [None, 40])
def test_records_are_joined_by_position(members, shuffle_window):
    data = pickle.loads(pickle.dumps(Dataset.zip(members[0], **members[1])))
    assert (len(data), list(data.schema)) == (TOTAL, ["id", "tokens", "label", "weight", "rest.a", "rest.b"])
    assert (data[-1]["label"], [record["rest.b"] for record in data][-1]) == (299 % 7, "299")
    options = {"shuffle": True, "shuffle_window": shuffle_window}
    for batch in Loader(data, 32, workers=0, **options):
        assert_holds_its_records(batch)
        assert np.array_equal(batch["label"], batch.index % 7) and np.array_equal(
            batch["weight"], batch.index / 2
        )
        assert batch["rest.b"] == list(map(str, batch.index))
    with Loader(data, 32, workers=2, **options) as loader:
        assert digests(loader, 2) == digests(Loader(data, 32, workers=0, **options), 2)


def test_a_list_a_dict_and_a_zip_can_be_zipped(members):
    text, named = members
    assert list(Dataset.zip([Dataset.zip({"y": named["label"]}), text]).schema) == ["y", "id", "tokens"]


def test_a_record_that_is_bad_in_one_is_bad_in_all(members):
    narrow = Dataset.from_arrays(
        np.where(np.arange(TOTAL) == 12, 999, 1), fields={"n": Field("data", dtype="int8")}
    )
    data, seen = Dataset.zip(members[0], narrow), []
    with pytest.raises(DataError, match="record 12, field 'n': 999 does not fit"):
        seen.extend(Loader(data, 5, workers=0))
    assert len(seen) == 2
    batch = list(Loader(data, 5, workers=0, on_error="skip"))[2]
    assert (batch["id"].tolist(), batch.mask.tolist()) == ([10, 11, 0, 13, 14], [1, 1, 0, 1, 1])


def test_a_state_knows_every_member(members):
    text, named = members
    state = Loader(Dataset.zip(text, y=named["label"]), 5).state_dict()
    Loader(Dataset.zip(named["label"], text), 5).load_state_dict(state)
    with pytest.raises(StateError, match="other data"):
        Loader(Dataset.zip(text, y=named["weight"]), 5).load_state_dict(state)


def test_what_does_not_fit_together_is_explained(members):
    text, named = members
    with pytest.raises(
        DataError, match=r"part-0.parquet' and 4 more has 300 records and arrays 'data' has 2"
    ):
        len(Dataset.zip(text, Dataset.from_arrays([1, 2])))
    with pytest.raises(ConfigError, match=r"have a field 'data'. Name them, as in Dataset.zip\(image="):
        Dataset.zip(named["label"], named["weight"])[0]
    with pytest.raises(ConfigError, match="zip takes datasets"):
        Dataset.zip("images", "labels")


def test_a_config_can_zip(members, tmp_path):
    config = "dataset:\n  zip:\n    y: {files: labels.gz}\n    w: {files: weights}\nbatch_size: 3\nworkers: 0"
    (tmp_path / "c.yaml").write_text(config)
    batch = next(iter(Loader.from_config(tmp_path / "c.yaml")))
    assert {name: value.tolist() for name, value in batch.items()} == {"y": [0, 1, 2], "w": [0, 0.5, 1]}
