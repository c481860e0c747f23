"""The window shuffle: its order, its place in the state, and the epochs that it gives in every format."""

import hashlib
import json
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from loader import ConfigError, Dataset, Loader, StateError
from tests.helpers import digest, digests, indices
from tests.kinds import TOTAL, WRITERS, assert_holds_its_records, open_kind, write_kind
from workers.orders import shuffle
from workers.orders.layout import SHARD_BYTES, Layout, cut, cut_evenly
from workers.orders.shuffle import Order, default_window

shard_counts = st.lists(st.integers(1, 60), min_size=1, max_size=20)


def layout_of(counts, record_bytes=1, is_cached=True):
    return Layout.of(np.array([[count, count * record_bytes] for count in counts]), is_cached)


def order_of(counts, window, seed=0):
    return Order(sum(counts), True, seed, window, layout_of(counts))


@given(shard_counts, st.integers(1, 300), st.integers(0, 9), st.randoms())
def test_it_is_a_permutation_whose_places_can_be_asked_for_in_any_order(counts, window, epoch, random):
    order, places = order_of(counts, window), np.arange(sum(counts))
    records = order.records(epoch, places)
    assert sorted(records) == places.tolist()
    some = np.array(random.choices(places, k=7))
    assert order.records(epoch, some).tolist() == records[some].tolist()


@given(shard_counts, st.integers(1, 300), st.data())
def test_a_stretch_of_places_draws_only_on_its_spans_and_those_are_few(counts, window, data):
    order = order_of(counts, window)
    start = data.draw(st.integers(0, order.size - 1))
    stop = data.draw(st.integers(start + 1, order.size))
    held = {record for first, end in order.spans(1, start, stop).tolist() for record in range(first, end)}
    assert held >= set(order.records(1, np.arange(start, stop)).tolist())
    assert len(held) <= stop - start + 2 * (window + max(counts))


def test_a_window_of_all_the_records_is_the_global_shuffle():
    places = np.arange(100)
    assert (
        order_of([30, 70], 100).records(2, places).tolist() == Order(100, True, 0).records(2, places).tolist()
    )


def test_a_shard_longer_than_the_window_is_still_drawn_on_from_end_to_end():
    first_window = order_of([80_000], 800).records(0, np.arange(800))
    assert len(set(first_window // 100)) == 8 and np.ptp(first_window) > 30_000


def test_the_order_and_the_shards_never_change():
    records = order_of([5, 900, 17, 64, 300], 200, seed=42).records(7, np.arange(1286))
    assert hashlib.sha256(records.astype("<i8").tobytes()).hexdigest()[:16] == "edd6e2009389e0ce"
    offsets = np.arange(11) * (3 << 20)
    assert cut(offsets).tolist() == [[3, 9 << 20], [2, 6 << 20], [3, 9 << 20], [2, 6 << 20]]
    assert cut(offsets, np.array([0, 0, 0, 4, 4, 4, 4, 4, 4, 4]))[:, 0].tolist() == [8, 12, 8]
    assert cut_evenly(10, 3 << 20)[:, 0].tolist() == [2, 3, 2, 3]


def test_the_default_is_all_records_unless_shards_are_held_and_then_depends_on_the_data_alone():
    assert default_window(layout_of([SHARD_BYTES // 1024] * 1000, 1024, is_cached=False)) == 8192 * 1000
    assert default_window(layout_of([SHARD_BYTES // 1024] * 1000, 1024)) == 2**20  # 1 GiB
    assert default_window(layout_of([2**18] * 1000, 1024)) == 8 * 2**18  # eight large shards
    assert default_window(layout_of([2**21] * 1000, 1024)) == 2**22  # but no more than 4 GiB
    assert default_window(layout_of([10, 20])) == 30


@pytest.mark.parametrize("kind", WRITERS)
def test_every_format_gives_each_record_once_and_the_same_bytes_with_workers(tmp_path, kind):
    data, seen = open_kind(write_kind(tmp_path, kind), kind), []
    for rank in range(3):
        options = {"shuffle": True, "shuffle_window": 60, "rank": rank, "world_size": 3}
        batches = list(Loader(data, 7, workers=0, **options))
        with Loader(data, 7, workers=2, **options) as loader:
            assert digests(loader) == list(map(digest, batches))
        for batch in batches:
            assert_holds_its_records(batch)
            seen += batch.index[batch.mask].tolist()
    assert sorted(seen) == list(range(TOTAL)) != seen


@pytest.fixture
def data(tmp_path):
    return Dataset(write_kind(tmp_path, "parquet", counts=[20] * 12))


@pytest.mark.parametrize("last_batch", ["pad", "discard", "roll_over"])
def test_a_saved_window_wins_over_the_default_at_any_step_and_size(data, last_batch):
    options = {"shuffle": True, "last_batch": last_batch, "workers": 0}
    unbroken = Loader(data, 36, shuffle_window=50, **options)
    batches, states, steps = unbroken.forever(), [], []
    for _ in range(16):
        states.append(json.loads(json.dumps(unbroken.state_dict())))
        steps.append(sorted(next(batches).index.tolist()))
    for step, state in enumerate(states[:-3]):
        ranks = Loader(data, 12, **options).split(3)
        for rank in ranks:
            assert rank.shuffle_window == 240
            next(iter(rank))
            rank.load_state_dict(state)
        ranks[1] = pickle.loads(pickle.dumps(ranks[1]))
        assert [rank.shuffle_window for rank in ranks] == [50] * 3
        streams = [rank.forever() for rank in ranks]
        for expected in steps[step : step + 3]:
            assert sorted(np.concatenate(indices(map(next, streams)))) == expected


def test_a_window_that_was_asked_for_must_be_the_saved_one(data):
    state = Loader(data, 4, shuffle=True, shuffle_window=50).state_dict()
    with pytest.raises(
        StateError, match="saved with shuffle_window=50, but this loader has shuffle_window=60"
    ):
        Loader(data, 4, shuffle=True, shuffle_window=60).load_state_dict(state)
    with pytest.raises(StateError, match="shuffle_window is no number"):
        Loader(data, 4, shuffle=True).load_state_dict(state | {"shuffle_window": 0})
    with pytest.raises(ConfigError, match="shuffle_window is 0"):
        Loader(data, 4, shuffle_window=0)


def test_arrays_take_a_window_too():
    loader = Loader(Dataset.from_arrays(np.arange(1600)), 80, shuffle=True, shuffle_window=80, workers=0)
    batches = indices(loader)
    assert sorted(np.concatenate(batches)) == list(range(1600))
    assert all(len({record // 10 for record in batch}) == 8 for batch in batches)


def test_many_windowed_orders_each_shuffle_their_shards_once_an_epoch(monkeypatch):
    shuffled, shuffle_shards = [], shuffle._shuffle_shards
    monkeypatch.setattr(shuffle, "_shuffle_shards", lambda *key: shuffled.append(key) or shuffle_shards(*key))
    layout = Layout.of(np.full((10, 2), 10))
    orders = [Order(100, True, seed, 20, layout) for seed in range(200)]
    for position in range(3):
        for order in orders:
            order.records(0, np.array([position]))
    assert len(shuffled) == 200
