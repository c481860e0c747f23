"""`Dataset.stream`: what comes, and that it doesn't depend on who reads it."""

import itertools
import pickle
from collections import Counter

import numpy as np
import pytest
from typer.testing import CliRunner

from loader import ConfigError, DataError, Dataset, File, Image, Loader, Packed, RandomResizedCrop
from loader.cli import app
from tests.helpers import digest
from tests.images import encoded, scene
from tests.kinds import TOTAL, WRITERS, open_kind, write_kind
from tests.loader.streams.corpus import (
    FILE,
    RECORD,
    packed_stream,
    ranks_of,
    rows_of,
    write_corpus,
    write_tokens,
)
from tests.stores import Front, files_in


def first(loader, steps):
    with loader:
        return list(map(digest, itertools.islice(loader.forever(), steps)))


@pytest.mark.parametrize("kind", WRITERS)
def test_every_container_gives_each_record_once_in_each_pass(tmp_path, kind):
    data = open_kind(write_kind(tmp_path / "data", kind), kind).stream(block_size=2000)
    data = data.map(lambda record: {"id": record["data"][0] if "data" in record else record["id"]})
    ids = [values for _, values in rows_of(ranks_of(data, TOTAL), 3, "id")]
    passes = [ids[start : start + TOTAL] for start in range(0, 3 * TOTAL, TOTAL)]
    assert all(sorted(each) == list(range(TOTAL)) for each in passes)
    assert passes[0] != passes[1] != sorted(passes[1])
    assert [record["id"] for record in itertools.islice(data, TOTAL + 2)] == [*range(TOTAL), 0, 1]


@pytest.mark.parametrize(("files", "lanes"), [(1, 4), (3, 8), (7, 3), (12, 4), (5, 5)])
@pytest.mark.parametrize("shuffle", [False, True])
def test_the_lanes_passes_have_every_record_once_between_them(tmp_path, files, lanes, shuffle):
    documents = write_corpus(tmp_path / "a", [40 + 9 * each for each in range(files)] + [0])
    data = (
        Dataset(tmp_path / "a")
        .stream(block_size=100)
        .map(lambda record, epoch: {"both": [epoch, record["id"]]})
    )
    rows = [
        values
        for _, values in rows_of(ranks_of(data, lanes, lanes=lanes, shuffle=shuffle), len(documents), "both")
    ]
    for number in range(2):
        assert sorted(id for passes, id in rows if passes == number) == sorted(documents)


@pytest.mark.parametrize("method", ["concat", "best_fit"])
@pytest.mark.parametrize("is_counted", [False, True])
def test_each_token_comes_once_in_a_pass_and_its_document_can_be_located(tmp_path, method, is_counted):
    documents = write_corpus(tmp_path / "a", [30, 50, 0, 20, 44, 31])
    source = Dataset(tmp_path / "a").select(slice(None)) if is_counted else Dataset(tmp_path / "a")
    data = source.stream(block_size=400 if is_counted else 64).map(lambda r: {"tokens": documents[r["id"]]})
    loader = Loader(data.pack("tokens", 32, method=method), 3, shuffle=True, workers=0)
    expected, seen = sorted(token for each in documents.values() for token in each), []
    for batch in itertools.islice(loader, 80):
        for row in range(3):
            seen += (tokens := batch["tokens"][row][batch.segment_ids[row] > 0]).tolist()
            opens = tokens[batch.positions[row][: len(tokens)] == 0].tolist()
            assert [each[:2] for each in batch.locate(row)] == [
                (str(tmp_path / f"a/{token // FILE}.jsonl.gz"), token % FILE // RECORD) for token in opens
            ]
            assert batch.segment_offsets[row][: len(opens)].tolist() == [token % RECORD for token in opens]
    assert sorted(seen[: len(expected)]) == sorted(seen[len(expected) : 2 * len(expected)]) == expected
    stats = loader.stats()["sources"]["0"]
    assert (stats["rows"], stats["tokens"]) == (240, len(seen))
    assert stats["passes"] == pytest.approx(len(seen) / len(expected), abs=0.15)


def mixed(tmp_path, url=None):
    write_corpus(tmp_path / "web", [30, 50, 20, 44, 31, 60, 9])
    write_corpus(tmp_path / "code", [200], "jsonl", first_file=20)
    write_tokens(tmp_path / "books/0.bin", 30, 5000)

    def halves(record, rng):
        for _ in range(rng.integers(3)):
            yield {"tokens": (record["id"] * RECORD + np.arange(rng.integers(40))).tolist()}

    root = url or tmp_path
    code = Dataset(f"{root}/code/20.jsonl").stream(block_size=500).filter(lambda record: record["id"] % 3)
    sources = {
        "web": packed_stream(f"{root}/web/{{1..7}}.jsonl.gz"),
        "code": code.flat_map(halves)
        .pack("tokens", 16)
        .map(lambda row, rng: {"tokens": row["tokens"] + rng.integers(2)}),
        "books": Dataset.tokens(f"{root}/books/0.bin", 16, dtype="int64"),
    }
    weights = {0: {"web": 5, "code": 3, "books": 2}, 300: {"web": 1, "code": 0, "books": 1}}
    return Dataset.mix(sources, weights)


def test_global_batches_do_not_depend_on_the_number_of_ranks(tmp_path):
    data = mixed(tmp_path)
    expected = rows_of(ranks_of(data, 12, lanes=4), 40)
    for world_size in (2, 3, 4, 12):
        assert rows_of(ranks_of(data, 12 // world_size, world_size, lanes=4), 40) == expected
    assert rows_of(ranks_of(data, 3, 4), 40) == expected  # whose lanes are its ranks
    early, late = (Counter(source for source, _ in rows) for rows in (expected[:300], expected[300:]))
    assert all(abs(early[source] - share * 30) <= 2 for source, share in enumerate((5, 3, 2)))
    assert (late[1], abs(late[0] - late[2]) <= 4) == (0, True)
    assert rows_of(ranks_of(data, 12, lanes=4, seed=1), 40) != expected


def test_every_executor_gives_the_same_bytes_from_a_disk_or_a_server(tmp_path):
    options = {"shuffle": True, "lanes": 3, "shuffle_window": 50}
    expected = first(Loader(mixed(tmp_path), 8, workers=0, **options), 60)
    with Front(files_in(tmp_path)) as front:
        for data in (mixed(tmp_path), pickle.loads(pickle.dumps(mixed(tmp_path, f"http://{front.address}")))):
            for executor in ("inline", "threads", "ray"):
                assert first(Loader(data, 8, workers=2, executor=executor, **options), 60) == expected


def test_the_first_batch_opens_few_files_of_many(tmp_path):
    write_corpus(tmp_path / "a", [100] * 200)
    with Front(files_in(tmp_path)) as front:
        data = packed_stream(f"http://{front.address}/a/{{1..200}}.jsonl.gz", block_size=500)
        front.requests.clear()
        first(Loader(data, 4, shuffle=True, workers=0), 1)
        assert len(set(front.requests)) == 1 + 4  # the schema's, and one group


@pytest.mark.parametrize("kind", ["jsonl.zst", "tar", "parquet"])
@pytest.mark.parametrize("has_manifest", [False, True])
def test_a_file_is_fetched_once_for_its_index_and_its_records(tmp_path, monkeypatch, kind, has_manifest):
    folder = write_kind(tmp_path / "data", kind, [6000 if kind != "tar" else 300] * 8)
    sizes = {path.name: path.stat().st_size for path in folder.iterdir()}
    assert (
        CliRunner().invoke(app, ["index", str(folder), "-o", f"{folder}/a.manifest", "--workers=0"]).exit_code
        == 0
    )
    with Front(files_in(folder)) as front:
        data = open_kind(
            f"http://{front.address}/" + ("a.manifest" if has_manifest else f"part-{{0..7}}.{kind}"), kind
        )
        local = open_kind(folder / "part-*", kind)
        options = {"batch_size": len(local) // 8, "shuffle": True, "workers": 0}
        monkeypatch.setenv("SHARDLOADER_CACHE_DIR", str(tmp_path / "cold"))
        assert first(Loader(data.stream(), **options), 4) == first(Loader(local.stream(), **options), 4)
    for name, size in sizes.items():
        sent = sum(count for path, count in front.sent.items() if name in path)
        assert name.startswith("part-0") or sent < size + 100_000  # but for the schema's sample


def test_each_document_is_tokenised_once(tmp_path):
    documents, calls = write_corpus(tmp_path / "a", [100] * 6), Counter()

    class Counting:
        def __reduce__(self):
            raise TypeError("so that it isn't copied")

        def __call__(self, rows):
            calls.update(rows["id"].tolist())
            return {"tokens": [documents[id] for id in rows["id"]]}

    loader = Loader(packed_stream(tmp_path / "a", function=Counting()), 4, shuffle=True, workers=0)
    loader.describe()
    calls.clear()
    first(loader, 100)
    assert len(calls) > 400 and set(calls.values()) == {1}


def test_pictures_are_decoded_with_draws_of_their_own_in_each_pass(tmp_path):
    for number in range(6):
        (tmp_path / f"{number}.jpg").write_bytes(encoded(scene(40 + number, 50)))
    (tmp_path / "list.csv").write_text("path,id\n" + "".join(f"{n}.jpg,{n}\n" for n in range(6)))
    image = Image(File("path"), RandomResizedCrop(8))
    before = Dataset(tmp_path / "list.csv").decode(image=image).stream()
    one, two = itertools.islice(Loader(before, 6, workers=0), 2)
    assert one["id"].tolist() == two["id"].tolist() == list(range(6))
    assert one["image"].shape == (6, 8, 8, 3) and not np.array_equal(one.crop["image"], two.crop["image"])
    after = Dataset(tmp_path / "list.csv").stream().decode(image=image)
    assert first(Loader(after, 6, workers=2), 2) == [digest(one), digest(two)]


def test_collate_gets_a_streams_records(tmp_path):
    write_corpus(tmp_path / "a", [30, 30])
    data, options = Dataset(tmp_path / "a").stream(), {"shuffle": True, "workers": 2}
    loader = Loader(data, 5, collate=lambda records: [int(each["id"]) for each in records], **options)
    for ids, batch in zip(itertools.islice(loader, 20), Loader(data, 5, **options), strict=False):
        assert ids == batch["id"].tolist() and loader.current.locate(4) == batch.locate(4)


def test_nested_mixes_share_out_their_weights_and_a_map_goes_to_every_source():
    def constant(value):
        return Dataset.from_arrays({"x": np.full(7, value)})

    inner = Dataset.mix({"a": constant(1).stream(), "b": constant(2)}, {"a": 3, "b": 1})
    data = Dataset.mix([inner, constant(3)], [4, 1]).map(lambda record: {"y": 10 * record["x"]})
    loader = Loader(data, 1000, workers=0, output="numpy")
    batch = next(iter(loader))
    assert np.array_equal(batch.source, batch["y"] == 30)
    rows = {name: each["rows"] for name, each in loader.stats()["sources"].items()}
    assert rows == pytest.approx({"0/a": 600, "0/b": 200, "1": 200}, abs=2)


def test_epochs_are_cuts_in_the_stream_and_a_reset_loses_no_row(tmp_path):
    write_corpus(tmp_path / "a", [30, 30])
    loader = Loader(Dataset(tmp_path / "a").stream(), 2, steps_per_epoch=3, workers=0)

    def steps(count=None):
        return [(batch.epoch, batch.step, batch.index[0]) for batch in itertools.islice(loader, count)]

    assert (len(loader), loader.total_steps(4)) == (3, 12)
    assert steps() == [(0, 0, 0), (0, 1, 2), (0, 2, 4)]
    assert steps(2) == [(1, 0, 6), (1, 1, 8)]
    assert steps(2) == [(2, 0, 10), (2, 1, 12)]
    loader.set_epoch(2)
    assert steps(2) == [(2, 0, 10), (2, 1, 12)]
    loader.hard_reset()
    assert (loader.remaining, steps(2)) == (3, [(3, 0, 14), (3, 1, 16)])
    loader.set_epoch(4)
    assert steps(2)[0] == (4, 0, 18)
    loader.set_epoch(10)
    assert steps(2)[0] == (10, 0, 60)


def test_an_endless_stream_goes_on_from_loop_to_loop_and_has_no_length(tmp_path):
    write_corpus(tmp_path / "a", [30])
    loader = Loader(data := Dataset(tmp_path / "a").stream(), 2, workers=0)
    assert next(iter(loader)).step == 0  # which is only a peek
    for epoch in range(3):
        loader.set_epoch(epoch)
        assert [(b.epoch, b.step) for b in itertools.islice(loader, 2)] == [
            (0, 2 * epoch),
            (0, 2 * epoch + 1),
        ]
        loader.reset()
    for ask in (lambda: len(loader), lambda: len(data), lambda: data[0], lambda: loader.remaining):
        with pytest.raises(TypeError, match="steps_per_epoch="):
            ask()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_bad_record_is_named_or_dropped(tmp_path, workers):
    write_corpus(tmp_path / "a", [20, 20], "jsonl")
    path = tmp_path / "a/2.jsonl"
    path.write_text(path.read_text().replace('{"id": 2015', '{"id" 2015'))
    data = (
        Dataset(tmp_path / "a")
        .stream(block_size=100)
        .map(lambda r: {"id": r["id"] + 0 // (r["id"] != 2017 or None)})
    )
    delivered = []
    with pytest.raises(DataError, match=r"2.jsonl, record 15, line 16"):
        delivered.extend(batch["id"][0] for batch in Loader(data, 1, workers=workers))
    assert 30 < len(delivered) <= 35
    loader = Loader(data, 38, workers=workers, on_error="skip")
    assert next(iter(loader))["id"].tolist() == [*range(1000, 1020), *range(2000, 2015), 2016, 2018, 2019]
    assert [(each["path"], each["record"]) for each in loader.stats()["skipped"]] == [
        (str(path), 15),
        (str(path), 17),
    ]
    with pytest.raises(DataError, match="more than max_skipped=1 bad records"):
        next(iter(Loader(data, 38, workers=workers, on_error="skip", max_skipped=1)))


def test_a_bad_file_is_named_or_left_out(tmp_path):
    write_corpus(tmp_path / "a", [20, 20, 20])
    (tmp_path / "a/1.jsonl.gz").write_bytes((tmp_path / "a/1.jsonl.gz").read_bytes()[:-20])
    with pytest.raises(DataError, match=r"1.jsonl.gz: .*cut off"):
        next(iter(Loader(Dataset(tmp_path / "a").stream(), 4, workers=0)))
    with pytest.warns(UserWarning, match=r"leaves out a file that can't be indexed: .*1.jsonl.gz"):
        rows = rows_of(ranks_of(Dataset(tmp_path / "a", on_bad_file="skip").stream(), 40), 1, "id")
    assert sorted(id for _, id in rows) == [*range(2000, 2020), *range(3000, 3020)]


def test_a_filter_that_keeps_none_of_the_first_records_still_gives_a_schema(tmp_path):
    write_corpus(tmp_path / "a", [100, 10])
    data = (
        Dataset(tmp_path / "a")
        .filter(lambda record: record["id"] >= 2000)
        .map(lambda r: {"n": r["id"]})
        .stream()
    )
    assert [record["n"] for record in itertools.islice(data, 11)] == [*range(2000, 2010), 2000]


def test_mistakes_are_explained(tmp_path):
    write_corpus(tmp_path / "a", [5])
    stream, packed = (data := Dataset(tmp_path / "a")).stream(), packed_stream(tmp_path / "a")
    for make, message in [
        (lambda: stream.split([0.5, 0.5]), "Use split first, and then stream"),
        (lambda: Dataset.concat(stream, data), "Use mix instead"),
        (stream.cache, "Use cache first"),
        (lambda: data.flat_map(list), "Call stream first"),
        (lambda: packed.filter(bool), "comes after a stream's pack"),
        (lambda: Dataset.mix([stream, data]).pack("x", 3), "comes after a stream's mix"),
        (lambda: Dataset.mix([stream, data], epoch_size=3), "steps_per_epoch="),
        (lambda: Dataset.mix({"a": data}, {"b": 1}), "weights has 'b', which is none"),
        (lambda: Dataset.mix({"a": data}, {5: {"a": 1}}), "from row 0"),
        (lambda: Dataset.mix([data], {"a": 1}), "name the datasets too"),
        (
            lambda: Dataset.mix({"a": stream, "b": packed}).schema,
            "fields of source 'a' and source 'b' disagree",
        ),
        (lambda: Loader(stream, 1, batching=Packed("x", 3)), "Call the stream's pack"),
        (lambda: Loader(data, 1, steps_per_epoch=3), "is for streams"),
        (lambda: next(iter(stream.filter(lambda record: False))), "no records in 16 passes"),
        (lambda: next(iter(Loader(data, 1, workers=0))).locate(0), r"data.locate\(batch.index"),
    ]:
        with pytest.raises(ConfigError, match=message):
            make()
    with pytest.raises(DataError, match=r"1.jsonl.gz, record 0.*Return or yield a dict for each"):
        next(iter(stream.flat_map(dict)))
    with pytest.raises(DataError, match=r"1.jsonl.gz, record \d.*but a packed row holds 4"):
        next(iter(packed_stream(tmp_path / "a", 4, "best_fit")))
