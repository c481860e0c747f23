import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from loader import ConfigError, Dataset, Loader, StateError
from tests.internals import resolved
from tests.kinds import write_kind
from workers.orders.mix import MixOrder, MixSourceOrder
from workers.orders.shuffle import Order


def counting(count):
    return Dataset.from_arrays({"id": np.arange(count)})


def rows_of(loader):
    return [
        pair for b in loader for pair in zip(b.source[b.mask].tolist(), b["id"][b.mask].tolist(), strict=True)
    ]


@pytest.mark.parametrize(
    ("until", "quotas"), [("first_exhausted", [30, 10, 0]), ("all_exhausted", [90, 30, 0])]
)
def test_an_epoch_ends_with_the_first_source_or_the_last(until, quotas):
    mix = Dataset.mix([counting(90), counting(10), counting(5)], [0.75, 0.25, 0], until=until)
    loader = Loader(mix, 8, shuffle=True, workers=0)
    assert (len(mix), len(loader)) == (105, sum(quotas) // 8)
    for batch in loader:
        assert np.bincount(batch.source).tolist() == [6, 2]
        assert [mix[i]["id"] for i in batch.index] == batch["id"].tolist()


sources = st.lists(st.tuples(st.integers(1, 30), st.integers(1, 9)), min_size=1, max_size=5)


@given(
    sources, st.sampled_from(["first_exhausted", "all_exhausted"]), st.booleans(), st.sampled_from([None, 9])
)
def test_proportions_hold_over_any_stretch_and_no_record_repeats_early(sources, until, shuffle, window):
    counts, weights = zip(*sources, strict=True)
    mix = Dataset.mix(list(map(counting, counts)), weights, until=until)
    loader = Loader(mix, 64, shuffle=shuffle, shuffle_window=window, workers=0)
    epochs = [rows_of(loader) for _ in range(4)]
    stream, quotas = list(itertools.chain(*epochs)), Counter(source for source, _ in epochs[0])
    end = (min if until == "first_exhausted" else max)(count / weight for count, weight in sources)
    for source, (count, weight) in enumerate(sources):
        assert abs(quotas[source] - end * weight) <= 0.5001 or quotas[source] == 1
        excess = np.cumsum([0, *((each == source) - quotas[source] / len(epochs[0]) for each, _ in stream)])
        assert np.ptp(excess) <= 2 * np.ceil(np.log2(len(sources)))
        for stretch in (stream, *epochs):
            own = [record for each, record in stretch if each == source]
            rounds = [own[start : start + count] for start in range(0, len(own), count)]
            assert all(len(set(each)) == len(each) for each in rounds)


def test_each_rank_gets_every_source_and_epochs_differ():
    ranks = Loader(Dataset.mix([counting(400), counting(400)]), 4, shuffle=True, workers=0).split(2)
    for rank in ranks:
        first, second = rows_of(rank), rows_of(rank)
        assert 160 < sum(source for source, _ in first) < 240
        assert abs(np.corrcoef([i for _, i in first], [i for _, i in second])[0, 1]) < 0.2


def test_classes_are_balanced_by_mixing_subsets_and_repeats_get_new_draws():
    labels = np.repeat([0, 1, 2], [60, 20, 3])
    data = Dataset.from_arrays({"label": labels}).map(lambda record, rng: record | {"draw": rng.random()})
    classes = [data.filter(lambda record, k=k: record["label"] == k) for k in range(3)]
    batches = list(Loader(Dataset.mix(classes, until="all_exhausted"), 12, shuffle=True, workers=0))
    assert {tuple(np.bincount(batch["label"])) for batch in batches} == {(4, 4, 4)}
    assert all(np.array_equal(batch.source, batch["label"]) for batch in batches)
    assert len({draw for batch in batches for draw in batch["draw"]}) == 180


def test_a_map_keeps_a_mix_and_what_would_lose_it_is_refused():
    mix = Dataset.mix([counting(9), counting(3)]).map(lambda record: {"id": record["id"] + 100})
    assert sorted(rows_of(Loader(mix, 4, workers=0))) == [(s, i) for s in (0, 1) for i in (100, 101, 102)]
    for use in (lambda: mix.select([0]), lambda: Dataset.zip(a=mix), lambda: Dataset.concat(mix)):
        with pytest.raises(ConfigError, match="weights would be lost"):
            use()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1, -1]}, "-1 for dataset 1"),
        ({"weights": [float("nan"), 1]}, "nan for dataset 0"),
        ({"weights": [0, 0.0]}, "all 0"),
        ({"weights": [1]}, "each of the 2 datasets"),
        ({"weights": [1, 1e-30], "until": "all_exhausted"}, "never end"),
        ({"until": "all"}, "'all_exhausted'"),
        ({"datasets": [counting(3), counting(0)]}, "Source 1 .* is empty"),
        ({"datasets": counting(3)}, "takes datasets"),
    ],
)
def test_a_mix_that_makes_no_sense_is_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        len(Loader(Dataset.mix(**{"datasets": [counting(3), counting(4)]} | options), 2, workers=0))


def test_a_state_fits_the_same_proportions_and_no_others():
    def make(weights):
        return Loader(Dataset.mix([counting(70), counting(50)], weights), 4, workers=0)

    state = make([7, 3]).state_dict()
    make([0.7, 0.3]).load_state_dict(state)
    with pytest.raises(StateError, match="other weights"):
        make([3, 7]).load_state_dict(state)


def test_a_place_deep_in_a_trillion_records_is_found_directly():
    sizes = [7 * 10**11 + 1, 3 * 10**11]
    order = MixOrder(
        [MixSourceOrder(Order(n, True, 0), n, k * sizes[0], 0) for k, n in enumerate(sizes)], True, 0
    )
    records, _ = order.draws(5, order.size - 1000 + np.arange(1000))
    assert len(set(records.tolist())) == 1000
    assert abs(np.count_nonzero(records < sizes[0]) - 700) <= 2


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_spans_to_hold_cover_the_records_and_little_else(tmp_path, shuffle):
    first, second = (Dataset(write_kind(tmp_path / name, "tfrecord.gz", [10] * 40)) for name in "ab")
    mix = Dataset.mix([first.select(slice(None, None, -2)), second, first.select(range(200))], [1, 3, 1])
    order, layout = resolved(mix).order(shuffle, 0, 40), resolved(mix).layout
    for epoch, start in itertools.product(range(3), range(0, order.size - 30, 50)):
        held = set(layout.overlapping(order.spans(epoch, start, start + 30)).tolist())
        assert set(layout.shards_of(order.draws(epoch, start + np.arange(30))[0]).tolist()) <= held
        assert len(held) < 30
