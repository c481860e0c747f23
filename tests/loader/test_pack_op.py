"""`Dataset.pack` on counted data."""

import json

import numpy as np
import pytest

from loader import ConfigError, DataError, Dataset, Field, Loader, Packed
from tests.fixtures.write_tokens import FOLDER
from tests.helpers import digests
from tests.stores import Front, files_in
from workers.orders import layout

LENGTHS = np.random.default_rng(0).integers(0, 30, 300).tolist()
DOCUMENTS = [[1000 * number + place + 1 for place in range(size)] for number, size in enumerate(LENGTHS)]
OUTPUTS = ("segment_ids", "positions", "cu_seqlens", "max_seqlen")


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDLOADER_CACHE_DIR", str(tmp_path / ".cache"))
    monkeypatch.setattr(layout, "SHARD_BYTES", 2000)
    for part in range(3):
        records = (
            {"tokens": each, "labels": [-n for n in each], "id": 1} for each in DOCUMENTS[100 * part :][:100]
        )
        (tmp_path / f"{part}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    return Dataset(tmp_path / "*.jsonl", fields={"tokens": "tokens", "labels": Field(pad=-100), "id": "id"})


def test_concat_gives_what_packed_batching_does(data):
    data = data.select([number for number, size in enumerate(LENGTHS) if size])
    ours = Loader(data.pack("tokens", 16), 1, workers=0)
    theirs = Loader(data, 1, batching=Packed("tokens", 16, method="concat"), workers=0)
    for one, other in zip(ours, theirs, strict=True):
        assert list(one) == ["tokens", "labels"]
        assert all(np.array_equal(one[name], other[name]) for name in one)
        assert all(np.array_equal(one.lengths[name], other.lengths[name]) for name in one)
        assert all(np.array_equal(getattr(one, n), getattr(other, n)) for n in (*OUTPUTS, "segment_offsets"))


@pytest.mark.parametrize("method", ["concat", "best_fit"])
def test_each_token_comes_once_and_can_be_located(data, method, tmp_path):
    packed, seen = data.pack("tokens", 32, method=method), []
    for batch in Loader(packed, 7, shuffle=True, workers=0):
        for row in np.flatnonzero(batch.mask):
            seen += (tokens := batch["tokens"][row][batch.segment_ids[row] > 0]).tolist()
            numbers = list(dict.fromkeys((tokens // 1000).tolist()))
            assert [each[:2] for each in packed.locate(batch.index[row])] == [
                (str(tmp_path / f"{number // 100}.jsonl"), number % 100) for number in numbers
            ]
            assert method == "concat" or len(tokens) == sum(LENGTHS[number] for number in numbers)
    assert sorted(seen) == [token for each in DOCUMENTS for token in each]
    assert len(seen) > 0.95 * 32 * len(packed)


@pytest.mark.parametrize("method", ["concat", "best_fit"])
def test_remote_shards_and_a_cache_give_the_same_bytes(data, method, tmp_path):
    def read(source, change=lambda packed: packed, **options):
        packed = change(source.select(slice(None, None, -2)).pack("tokens", 32, method=method, companions=[]))
        return digests(Loader(packed, 3, shuffle=True, shuffle_window=10, **{"workers": 0} | options), 2)

    expected = read(data)
    assert read(data, Dataset.cache) == expected
    with Front(files_in(tmp_path)) as front:
        assert (
            read(Dataset(f"http://{front.address}/{{0..2}}.jsonl"), workers=2, executor="threads") == expected
        )


def test_a_cache_tells_apart_the_rows_of_one_long_record(data):
    packed = data.pack("tokens", 4).cache()
    assert [row["tokens"].tolist() for row in packed] == [
        row["tokens"].tolist() for row in data.pack("tokens", 4)
    ]
    assert digests(Loader(packed, 50, workers=0)) == digests(Loader(data.pack("tokens", 4), 50, workers=0))


def test_packed_rows_mix_with_token_files_of_another_type_and_with_masks(data):
    sources = [data.pack("tokens", 10, companions=[]), Dataset.tokens(FOLDER / "datatrove-masked.ds", 10)]
    for batch in Loader(Dataset.mix(sources, until="all_exhausted"), 8, shuffle=True, workers=0):
        assert batch["tokens"].dtype == np.int64
        for row, (source, index) in enumerate(zip(batch.source, batch.index, strict=True)):
            record = sources[source][index - source * len(sources[0])]
            assert (batch["tokens"][row] == record["tokens"]).all()
            assert (batch["loss_mask"][row] == record.get("loss_mask", batch.segment_ids[row] > 0)).all()


def test_a_map_keeps_the_bounds_only_if_it_keeps_the_length(data):
    def first(function):
        return next(iter(Loader(data.pack("tokens", 16).map(function), 4, workers=0)))

    assert np.array_equal(first(lambda row: {"tokens": row["tokens"] + 1}).positions, first(dict).positions)
    assert first(dict).positions.max() > 0
    assert first(lambda row: {"tokens": row["tokens"][1:]}).positions is None


def test_mistakes_are_explained(data):
    with pytest.raises(DataError, match=r"0.jsonl, record 0, .*has 25 items, but a packed row holds 8"):
        len(data.pack("tokens", 8, method="best_fit"))
    with pytest.raises(DataError, match=r"field 'labels': has 1 items, but 'tokens' has 25.*companions="):
        data.map(lambda record: record | {"labels": [1]}).pack("tokens", 8)[0]
    cut = data.map(lambda record, rng: {"tokens": record["tokens"][: rng.integers(30)].tolist()})
    with pytest.raises(DataError, match=r"when the rows were counted.*call stream before pack"):
        digests(Loader(cut.pack("tokens", 8), 4, workers=0), 2)
    with pytest.raises(ConfigError, match="'id' is to be packed"):
        len(data.pack("id", 8))
    with pytest.raises(ConfigError, match="Use pack first, and then mix"):
        Dataset.mix([data, data]).pack("tokens", 8)


@pytest.mark.parametrize("stream", [False, True])
def test_sources_whose_documents_would_be_lost_are_not_mixed(stream):
    def source(*names):
        data = Dataset.from_arrays({name: [[1] * (2 + n % 3) for n in range(20)] for name in names})
        return data.stream() if stream else data

    def first(other):
        return next(iter(Loader(Dataset.mix([source("a").pack("a", 4), other]), 4, workers=0)))

    for other, advice in [
        (source("a"), r"Call pack\('a', 4\) on the other"),
        (source("b").pack("b", 4), "packed by 'a', and the other's by 'b'"),
        (source("a").pack("a", 5), "Give both one length"),
        (source("a", "mask").pack("a", 4), r"only one has 'mask'. Give pack companions=\[\]"),
    ]:
        with pytest.raises(ConfigError, match=advice):
            first(other)
    assert first(source("a", "mask").pack("a", 4, companions=[])).positions.shape == (4, 4)
