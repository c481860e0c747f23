"""Mixes of mixes, and filters and splits of a mix."""

import itertools
import warnings
from collections import Counter

import numpy as np
import pytest

from loader import ConfigError, Dataset, Loader, StateError
from tests.helpers import digests
from tests.kinds import WRITERS, tokens_of

UNTILS = ("first_exhausted", "all_exhausted")


def source(number, count):
    """Its records' ids are in the thousand that `number` names."""
    return Dataset.from_arrays({"id": 1000 * number + np.arange(count)})


def nested(inner_weights=(3, 1), weights=(1, 1), counts=(90, 10, 60), untils=(UNTILS[0], UNTILS[0])):
    a, b, c = itertools.starmap(source, enumerate(counts))
    return Dataset.mix([Dataset.mix([a, b], inner_weights, until=untils[0]), c], weights, until=untils[1])


def drawn(data, epochs=1, **options):
    """The ids that a loader delivers."""
    loader = Loader(data, 16, **{"shuffle": True, "workers": 0} | options)
    return [i for _ in range(epochs) for batch in loader for i in batch["id"][batch.mask].tolist()]


def ids_in(data):
    return [int(record["id"]) for record in data]


def by_source(ids):
    return Counter(i // 1000 for i in ids)


@pytest.mark.parametrize(
    ("untils", "expected"),
    [
        (("first_exhausted", "first_exhausted"), {0: 30, 1: 10, 2: 40}),
        (("first_exhausted", "all_exhausted"), {0: 45, 1: 15, 2: 60}),
        (("all_exhausted", "first_exhausted"), {0: 45, 1: 15, 2: 60}),
        (("all_exhausted", "all_exhausted"), {0: 90, 1: 30, 2: 120}),
    ],
)
def test_an_inner_mix_shares_out_its_weight_and_is_exhausted_by_one_of_its_epochs(untils, expected):
    assert len(data := nested(untils=untils)) == 160
    assert by_source(drawn(data)) == by_source(drawn(data, shuffle=False)) == expected


def test_the_scale_of_an_inner_mixs_weights_makes_no_difference():
    assert drawn(nested((0.75, 0.25))) == drawn(nested((3000, 1000))) != drawn(nested((1, 3)))


def test_mixes_nest_to_any_depth():
    data = source(0, 64)
    for number in range(1, 5):
        data = Dataset.mix([source(number, 64), data])
    assert by_source(drawn(data)) == {4: 64, 3: 32, 2: 16, 1: 8, 0: 8}


def test_a_dataset_that_is_in_two_mixes_gets_both_shares():
    shared = source(0, 100)
    data = Dataset.mix([Dataset.mix([shared, source(1, 20)]), shared])
    assert by_source(drawn(data)) == {0: 60, 1: 20}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"weights": (0, 1)}, {2: 60}),
        ({"weights": (1, 0)}, {0: 30, 1: 10}),
        ({"inner_weights": (1, 0)}, {0: 60, 2: 60}),
        ({"inner_weights": (1, 0), "counts": (90, 0, 60)}, {0: 60, 2: 60}),
    ],
)
def test_weight_0_leaves_out_a_source_or_a_whole_inner_mix(options, expected):
    assert by_source(drawn(nested(**options))) == expected


def test_an_empty_source_of_an_inner_mix_is_refused_with_advice():
    with pytest.raises(ConfigError, match=r"Source 1 .* is empty\. Give it weight 0"):
        drawn(nested(counts=(90, 0, 60)))


def test_the_shares_hold_over_any_consecutive_steps():
    ids = drawn(nested(counts=(300, 100, 400)))
    for start, stop in itertools.combinations(range(0, len(ids) + 1, 16), 2):
        found = by_source(ids[start:stop])
        assert all(abs(found[n] - (stop - start) * share / 8) <= 4 for n, share in enumerate((3, 1, 4)))


def test_an_inner_source_repeats_no_record_until_it_has_given_them_all():
    ids = drawn(nested(), epochs=3)
    assert sorted(i for i in ids if i < 1000) == list(range(90))
    assert sorted([i for i in ids if i >= 2000][:60]) == list(range(2000, 2060))


DERIVED = {
    "itself": lambda data: data,
    "filter": lambda data: data.filter(lambda record: record["id"] % 3),
    "split": lambda data: data.split([0.3, 0.7])[1],
    "map": lambda data: data.map(lambda record: record),
    "all": lambda data: data.map(lambda record: record).split([0.8, 0.2])[0].filter(lambda r: r["id"] % 2),
}
each_derived = pytest.mark.parametrize("derive", DERIVED.values(), ids=list(DERIVED))


@each_derived
def test_source_numbers_the_outer_sources_and_index_the_records(derive):
    ids = np.array(ids_in(data := derive(nested())))
    for batch in Loader(data, 16, shuffle=True, workers=0):
        assert batch["id"].tolist() == ids[batch.index].tolist()
        assert batch.source.tolist() == (batch["id"] // 2000).tolist()


@each_derived
@pytest.mark.parametrize("combine", [lambda data: data.select([0]), Dataset.concat, Dataset.zip])
def test_ops_that_would_lose_the_weights_refuse(derive, combine):
    with pytest.raises(ConfigError, match="was given a mix"):
        combine(derive(nested()))


@pytest.mark.parametrize("untils", list(itertools.product(UNTILS, UNTILS)))
def test_a_filter_of_a_mix_is_the_mix_of_its_filtered_sources(untils):
    def keep(record):
        return record["id"] % 5 < 1 + record["id"] // 1000

    a, b, c = (source(*each).filter(keep) for each in enumerate((90, 10, 60)))
    expected = Dataset.mix([Dataset.mix([a, b], [3, 1], until=untils[0]), c], until=untils[1])
    assert drawn(nested(untils=untils).filter(keep), epochs=2) == drawn(expected, epochs=2)


def test_a_mix_keeps_its_weights_through_a_map_and_a_filter_inside_another():
    inner = Dataset.mix([source(0, 90), source(1, 20)], [3, 1]).map_batches(lambda rows: rows)
    data = Dataset.mix([inner.filter(lambda record: record["id"] % 2), source(2, 60)])
    assert by_source(drawn(data)) == {0: 30, 1: 10, 2: 40}


@pytest.mark.parametrize("sizes", [[0.8, 0.2], [None, 32], [128, 32]])
def test_the_parts_of_a_split_are_disjoint_and_have_their_share_of_each_source(sizes):
    train, validation = (data := nested()).split(sizes, seed=4)
    assert sorted(ids_in(train) + ids_in(validation)) == ids_in(data)
    assert by_source(ids_in(validation)) == {0: 18, 1: 2, 2: 12}
    assert by_source(drawn(train)) == {0: 24, 1: 8, 2: 32}
    assert by_source(drawn(validation)) == {0: 6, 1: 2, 2: 8}
    assert set(drawn(train, epochs=3)) == set(ids_in(train))


def test_a_split_depends_on_its_seed_and_not_on_the_weights():
    def validation(data, seed):
        return ids_in(data.split([0.8, 0.2], seed=seed)[1])

    assert validation(nested(), 1) == validation(nested((1, 9), (0, 1)), 1) != validation(nested(), 2)


def test_a_split_of_many_small_sources_gives_each_part_its_share_of_each():
    data = Dataset.mix([source(number, 10 + number) for number in range(30)])
    found = by_source(ids_in(data.split([0.9, 0.1])[1]))
    assert all(abs(found[number] - (10 + number) / 10) < 1 for number in range(30))


@pytest.mark.parametrize("until", UNTILS)
@pytest.mark.parametrize(("emptied", "expected"), [({1}, {0: 60, 2: 60}), ({0, 1}, {2: 60})])
def test_a_source_that_a_filter_empties_drops_out_with_a_warning(until, emptied, expected):
    data = nested(counts=(60, 10, 60), untils=(until, until)).filter(lambda r: r["id"] // 1000 not in emptied)
    with pytest.warns(UserWarning, match=f"filter leaves no records of {len(emptied)} of the sources"):
        assert by_source(drawn(data)) == expected


def test_a_source_too_small_for_a_part_drops_out_of_it_with_a_warning():
    _, validation = Dataset.mix([source(0, 1), source(1, 99)]).split([0.9, 0.1])
    with pytest.warns(UserWarning, match="split leaves no records of 1 of the sources"):
        assert by_source(drawn(validation)) == {1: 10}


def test_emptying_a_source_of_weight_0_gives_no_warning():
    with warnings.catch_warnings(action="error"):
        assert by_source(drawn(nested(weights=(1, 0)).filter(lambda r: r["id"] < 2000))) == {0: 30, 1: 10}


def test_a_filter_that_leaves_only_sources_of_weight_0_is_refused():
    with pytest.raises(ConfigError, match="Only sources with weight 0"):
        drawn(nested(weights=(1, 0)).filter(lambda record: record["id"] >= 2000))


@pytest.mark.filterwarnings("ignore:.*leaves no records")
def test_a_mix_that_is_left_with_no_records_has_no_steps():
    assert drawn(nested().filter(lambda record: False)) == drawn(nested().split([None, 0])[1]) == []


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A mix of mixes whose sources are cached shards of 20 records each."""
    folder, sources = tmp_path_factory.mktemp("nested"), []
    for number, (kind, shards) in enumerate([("tfrecord.gz", 12), ("parquet", 4), ("jsonl.zst", 16)]):
        for shard in range(shards):
            first = 1000 * number + 20 * shard
            (folder / f"{number}-{shard}.{kind}").write_bytes(WRITERS[kind](range(first, first + 20)))
        sources.append(Dataset(f"{folder}/{number}-*"))
    return Dataset.mix([Dataset.mix(sources[:2], [3, 1]), sources[2]])


@pytest.mark.parametrize("name", ["itself", "filter", "split"])
def test_cached_shards_are_read_a_window_at_a_time_with_the_same_shares(stored, name):
    def shards_at_first(ids):
        return len({i // 20 for i in ids[:64]})

    data, options = DERIVED[name](stored), {"shuffle": True, "shuffle_window": 64, "executor": "threads"}
    ids = []
    for batch in Loader(data, 16, workers=2, **options):
        rows = zip(batch["tokens"].tolist(), batch.lengths["tokens"], strict=True)
        assert [row[:length] for row, length in rows] == list(map(tokens_of, batch["id"].tolist()))
        ids += batch["id"][batch.mask].tolist()
    assert len(set(ids)) == len(ids)
    assert by_source(ids) == by_source(unwindowed := drawn(data))
    assert shards_at_first(ids) <= 10 < shards_at_first(unwindowed)


def state_after_a_step(data):
    """With the digests of the steps that follow it."""
    batches = (loader := Loader(data, 8, shuffle=True, workers=0)).forever()
    next(batches)
    return loader.state_dict(), digests(itertools.islice(batches, 12))


@each_derived
def test_a_state_resumes_with_the_same_proportions_however_they_are_written(derive):
    state, rest = state_after_a_step(derive(nested()))
    loader = Loader(derive(nested((0.75, 0.25), (5, 5))), 8, shuffle=True, workers=0)
    loader.load_state_dict(state)
    assert digests(itertools.islice(loader.forever(), 12)) == rest


@each_derived
@pytest.mark.parametrize(
    "change",
    [{"inner_weights": (2, 1)}, {"weights": (2, 1)}, {"untils": ("all_exhausted", "first_exhausted")}],
)
def test_a_state_is_refused_when_the_proportions_or_the_epochs_end_differ(derive, change):
    state, _ = state_after_a_step(derive(nested()))
    with pytest.raises(StateError):
        Loader(derive(nested(**change)), 8, shuffle=True, workers=0).load_state_dict(state)


def test_a_state_is_refused_by_another_part_of_the_same_size():
    first, second = nested().split([0.5, 0.5])
    with pytest.raises(StateError):
        Loader(second, 8, shuffle=True, workers=0).load_state_dict(state_after_a_step(first)[0])
