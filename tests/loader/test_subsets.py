import pickle
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from loader import ConfigError, DataError, Dataset, Field, Image, Loader, LoaderError, RandomCrop, StateError
from tests.helpers import digests
from tests.internals import paths_of
from tests.kinds import open_kind, write_kind
from tests.writers import example, write_tfrecord


def ids(data, **options):
    found = []
    for batch in Loader(data, 7, **{"workers": 0} | options):
        assert batch["id"].tolist() == [data[i]["id"] for i in batch.index]
        found += batch["id"][batch.mask].tolist()
    return found


@pytest.mark.parametrize(
    ("indices", "expected"),
    [
        ([5, 0, 5, -1], [5, 0, 5, 9]),
        (range(2, 5), [2, 3, 4]),
        (slice(None, None, -4), [9, 5, 1]),
        (np.arange(10) % 4 == 0, [0, 4, 8]),
        (np.array([3], np.uint8), [3]),
        ([], []),
    ],
)
def test_select_gives_those_records_in_that_order(numbered, indices, expected):
    assert ids(numbered(10).select(indices)) == expected


@pytest.mark.parametrize("indices", [[10], [-11], [0.5], [[1]], 3, "12", [True], slice(0, 5, 0)])
def test_select_refuses_what_names_no_records(numbered, indices):
    with pytest.raises(LoaderError, match="select was given"):
        len(numbered(10).select(indices))


def test_a_split_is_disjoint_whole_and_the_same_in_every_release(numbered):
    train, validation = numbered(40).split([0.85, 0.15], seed=3)
    assert ids(validation) == [7, 13, 18, 19, 21, 38]
    assert ids(train) == [i for i in range(40) if i not in ids(validation)]
    assert (
        ids(numbered(40).split([None, 6], seed=3)[1])
        == ids(validation)
        != ids(numbered(40).split([34, 6])[1])
    )
    assert list(map(len, numbered(10).split([1 / 3] * 3))) == [3, 4, 3]


@pytest.mark.parametrize("sizes", [0.1, [0.5, 0.4], [8, 3], [None, None], [-1, 11], [1.5], [], [None, 11]])
def test_sizes_that_do_not_add_up_are_refused(numbered, sizes):
    with pytest.raises(ConfigError, match="split"):
        len(numbered(10).split(sizes)[0])


def test_a_filter_is_asked_once_about_each_record_and_reads_only_its_fields(mixed, tmp_path):
    log = tmp_path / "log"

    def test(record):
        with open(log, "a") as file:
            print(",".join(record), file=file)
        return record["id"] % 100 == 0

    kept = mixed.filter(test, fields="id")
    assert not log.exists()
    assert ids(kept) == sorted(ids(kept, shuffle=True)) == list(range(0, 1108, 100))
    assert ids(pickle.loads(pickle.dumps(kept))) == ids(kept)
    assert set(asked := log.read_text().split()) == {"id"}
    assert 1108 <= len(asked) <= 1108 + 32  # with those that a map's schema is sampled from


def test_a_filter_with_a_version_is_cached_but_not_confused_with_another(tmp_path):
    data, log = (
        Dataset(write_tfrecord(tmp_path / "data", [example(id=[i]) for i in range(99)])),
        tmp_path / "log",
    )

    def multiples_of(number):
        def test(record):
            with open(log, "a") as file:
                file.write(".")
            return record["id"] % number == 0

        log.write_text("")
        return len(data.filter(test, version=1)), len(log.read_text()) >= 99

    assert [multiples_of(3), multiples_of(3), multiples_of(11)] == [(33, True), (33, False), (9, True)]


def test_a_random_filter_keeps_the_same_records_everywhere(numbered):
    found = [
        ids(numbered(120).filter(lambda _: random.random() < 0.5), workers=workers) for workers in (0, 2)
    ]
    assert found[0] == found[1]
    assert 40 < len(found[0]) < 80


def test_a_filter_that_fails_names_the_record_or_leaves_it_out(numbered):
    with pytest.raises(DataError, match=r"part-2, record 4, .*<lambda> raised ZeroDivisionError"):
        len(numbered(10).filter(lambda record: 1 / (int(record["id"]) - 7)))
    with pytest.warns(UserWarning, match=r"left out 1 records.*data\[7\]"):
        assert len(numbered(10).filter(lambda record: 1 / (int(record["id"]) - 7), on_error="skip")) == 9
    with pytest.raises(ConfigError, match="Did you mean 'id'"):
        len(numbered(10).filter(bool, fields=["ids"]))


def test_images_are_not_decoded_for_a_filter_and_keep_their_draws_in_a_subset():
    pixels = np.random.default_rng(0).integers(0, 255, (6, 9, 9, 3), np.uint8)
    data = Dataset.from_arrays(
        {"image": pixels, "id": range(6)}, fields={"image": Image("image", RandomCrop(4)), "id": "id"}
    )
    odd = data.filter(lambda record: record["id"] % 2 and list(record) == ["id"])
    (whole,), (part,) = (
        Loader(each, 6, workers=0) for each in (data, Dataset.concat(odd, data.select([0, 2, 4])))
    )
    assert np.array_equal(part["image"], whole["image"][[1, 3, 5, 0, 2, 4]])
    assert np.array_equal(part.crop["image"], whole.crop["image"][[1, 3, 5, 0, 2, 4]])


def test_concat_joins_formats_and_says_where_each_row_is_from(tmp_path):
    kinds = {"parquet": (5,), "tfrecord": (0,), "jsonl.zst": (2, 1)}
    data = Dataset.concat(
        [open_kind(write_kind(tmp_path / kind, kind, counts), kind) for kind, counts in kinds.items()]
    )
    assert ids(data) == [0, 1, 2, 3, 4, 0, 1, 2]
    (batch,) = Loader(data.select([7, 0]), 2, workers=0)
    assert batch.source.tolist() == [2, 0]
    assert next(iter(Loader(Dataset(tmp_path / "parquet"), 2, workers=0))).source is None


def test_a_field_varies_or_has_a_default_if_it_does_in_any_source():
    even = Dataset.from_arrays({"x": [[1, 2], [3, 4]], "id": [0, 1]})
    ragged = Dataset.from_arrays(
        {"id": [2, 3], "x": [[5], [6, 7, 8]]}, fields={"id": Field(default=0), "x": "x"}
    )
    first, second = Loader(Dataset.concat(even, ragged).select([0, 1, 3, 0]), 2, workers=0)
    assert (first.lengths["x"].tolist(), first.valid["id"].tolist()) == ([2, 2], [True, True])
    assert second["x"].tolist() == [[6, 7, 8], [1, 2, 0]]


@pytest.mark.parametrize("join", [Dataset.concat, Dataset.mix])
@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"y": Field("x")}, "only one has 'x', 'y'"),
        ({"x": Field(dtype="int32")}, "int64 in one and int32"),
        ({"x": Field(shape=(1, 2))}, r"shape \(2,\) in one and \(1, 2\)"),
        ({"x": Field(pad_to=3)}, "Pad both alike"),
    ],
)
def test_sources_whose_fields_disagree_are_refused(join, other, message):
    arrays = {"x": [[1, 2]]}
    with pytest.raises(ConfigError, match=f"The fields of .* disagree: .*{message}"):
        next(
            iter(
                Loader(
                    join([Dataset.from_arrays(arrays), Dataset.from_arrays(arrays, fields=other)]),
                    1,
                    workers=0,
                )
            )
        )


def test_class_folders_that_number_their_classes_differently_are_refused(tmp_path):
    for name in ("a/cat", "a/dog", "b/cat", "b/cow"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "1.jpg").write_bytes(b"\xff\xd8\xff")
    with pytest.raises(ConfigError, match="label 1 is class 'dog' in one and 'cow'"):
        Dataset.concat(Dataset(tmp_path / "a"), Dataset(tmp_path / "b"))[0]


def test_a_zip_has_its_first_members_classes_and_a_concatenation_all_of_them(tmp_path):
    for name in ("a/cat/1", "a/cat/2", "b/cat/1", "b/dog/1"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / f"{name}.jpg").write_bytes(b"\xff\xd8\xff")
    few, more = Dataset(tmp_path / "a"), Dataset(tmp_path / "b")
    assert Dataset.zip(x=few, y=more).classes == ["cat"]
    assert Dataset.concat(few, more).map(lambda record: record).classes == ["cat", "dog"]


def test_a_bad_record_is_named_in_its_own_file_and_ends_the_rows_before_it(tmp_path):
    fields = {"id": Field(dtype="int8")}
    good, bad = (
        write_tfrecord(tmp_path / n, [example(id=[i]) for i in v])
        for n, v in (("good", [1, 2]), ("bad", [3, 999]))
    )
    data = Dataset.concat(Dataset(good, fields=fields), Dataset(bad, fields=fields)).select([2, 0, 3, 1])
    batches = iter(Loader(data, 2, workers=0))
    assert next(batches)["id"].tolist() == [3, 1]
    with pytest.raises(DataError, match="bad, record 1"):
        next(batches)
    assert [b["id"].tolist() for b in Loader(data, 4, workers=0, on_error="skip")] == [[3, 1, 0, 2]]


def test_a_state_fits_the_same_subset_and_no_other(numbered):
    loader = Loader(numbered(10).select([1, 3, 5]), 1, workers=0)
    next(iter(loader))
    same = Loader(numbered(10).filter(lambda record: record["id"] in (1, 3, 5)), 2, workers=0)
    same.load_state_dict(loader.state_dict())
    assert [batch["id"].tolist() for batch in same] == [[3, 5]]
    with pytest.raises(StateError, match="another subset"):
        Loader(numbered(10).select([1, 3, 6]), 1).load_state_dict(loader.state_dict())


@pytest.fixture(scope="module")
def held(tmp_path_factory):
    return Dataset(write_kind(tmp_path_factory.mktemp("held"), "tfrecord.gz", (6, 9, 5, 8, 2)), fields=["id"])


picks = st.lists(st.integers(0, 999), max_size=25)


@given(picks, picks, st.booleans(), st.sampled_from([None, 1, 4, 11]))
def test_subsets_of_joined_subsets_are_exact_in_any_window(held, numbered, inner, outer, is_sorted, window):
    inner = [i % 30 for i in (sorted(inner) if is_sorted else inner)]
    whole = [*range(5), *inner, *range(30)]
    outer = [i % len(whole) for i in outer]
    data = Dataset.concat(numbered(5), held.select(inner), Dataset(paths_of(held), fields=["id"]))
    assert sorted(ids(data, shuffle=True, shuffle_window=window)) == sorted(whole)
    assert ids(data.select(outer), shuffle_window=window) == [whole[i] for i in outer]
    zipped = Dataset.zip(data.select(outer), place=Dataset.from_arrays(np.arange(len(outer))))
    assert sorted(ids(zipped, shuffle=True, shuffle_window=window)) == sorted(whole[i] for i in outer)


def test_workers_give_the_same_bytes_for_subsets(held, numbered):
    def make(workers):
        data = Dataset.concat(held.filter(lambda record: record["id"] % 3), numbered(10).select([4, 2]))
        return Loader(
            data.split([0.8, 0.2])[0].map(lambda r: {"id": -r["id"]}), 4, shuffle=True, workers=workers
        )

    with make(2) as loader:
        assert digests(loader, 2) == digests(make(0), 2)
