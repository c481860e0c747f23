import functools
import itertools
import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loader import Buckets
from loader.plans.planner import PlainPlanner, Position
from tests.helpers import digest
from tests.loader.model import Model
from tests.loader.planners import KINDS, tokens_of
from workers.orders.shuffle import Order

counts = st.sampled_from([0, 1, 2, 3, 5, 8, 10, 12, 23, 40])
batch_sizes, world_sizes = st.integers(1, 6), st.integers(1, 4)
policies = st.sampled_from(["pad", "discard", "roll_over", "roll_over"])
events = st.one_of(
    st.tuples(st.just("loop"), st.none()),
    st.tuples(st.just("loop"), st.integers(1, 4)),
    st.tuples(st.sampled_from(["to last batch", "peek", "reset", "hard_reset", "save", "iter"]), st.none()),
    st.tuples(st.just("set_epoch"), st.integers(-1, 2)),
    st.tuples(st.just("load"), st.integers(0, 9)),
    st.tuples(st.just("resize"), st.tuples(batch_sizes, world_sizes)),
)


every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


@functools.cache
def units_of_epoch(kind, n, shuffle, epoch):
    """As one trainer gets them, one at a time; which for buckets leaves the order unsorted."""
    if kind == KINDS["plain"]:
        order = Order(n, shuffle, 5).records(epoch, np.arange(n)).tolist()
        return [(((record, 0, len(tokens_of(record))),),) for record in order]
    kind = replace(kind, batching=None) if isinstance(kind.batching, Buckets) else kind
    loader = kind.loader(n, 1, shuffle=shuffle, seed=5)
    loader.set_epoch(epoch)
    return [unit for batch in loader for unit in kind.units(batch)]


def tokens_in(units):
    return [
        100 * record + 1 + i
        for unit in units
        for row in unit
        for record, start, size in row
        for i in range(start, start + size)
    ]


def real_units(kind, batch):
    return kind.units(batch) if batch.mask.all() else kind.units(batch)[: int(batch.mask.sum())]


def check_loop(kind, loaders, model, limit):
    ranks = [
        [(batch, len(each), each.remaining) for batch in itertools.islice(each, limit)] for each in loaders
    ]
    first = []
    for step in zip(*ranks, strict=True) if isinstance(kind.batching, Buckets) else ():
        in_turns = itertools.zip_longest(*(real_units(kind, batch) for batch, _, _ in step))
        first += filter(None, itertools.chain(*in_turns))
    expected = model.loop(limit, first)
    for rank, seen in enumerate(ranks):
        assert len({length for _, length, _ in seen}) <= 1
        for (batch, length, remaining), (epoch, step) in zip(seen, expected, strict=True):
            own, real = step[rank :: len(loaders)], [unit for unit, counts, _ in step if counts]
            mask, carried = ([each[flag] for each in own for _ in each[0]] for flag in (1, 2))
            assert kind.units(batch) == [unit for unit, _, _ in own]
            assert batch.mask.tolist() == mask
            assert (batch.epoch, batch.pad, batch.carried) == (epoch, mask.count(False), sum(carried))
            assert batch.global_count == sum(map(len, real))
            assert batch.global_tokens == (kind.batching and len(tokens_in(real)))
            assert batch.step + 1 + remaining == length


histories = (
    counts,
    batch_sizes,
    world_sizes,
    policies,
    st.booleans(),
    st.lists(events, min_size=4, max_size=16),
)


@pytest.mark.filterwarnings("ignore:next.iter.loader")
@settings(max_examples=1200)
@given(*histories)
def test_any_sequence_of_events_matches_the_list_model(n, b, w, last_batch, shuffle, history):
    check_history(KINDS["plain"], n, b, w, last_batch, shuffle, history)


@pytest.mark.parametrize("name", [name for name in KINDS if name != "plain"])
@pytest.mark.filterwarnings("ignore:next.iter.loader")
@settings(max_examples=100)
@given(*histories)
def test_every_other_planner_matches_it_too(name, n, b, w, last_batch, shuffle, history):
    check_history(KINDS[name], n, b, w, last_batch, shuffle, history)


def check_history(kind, n, b, w, last_batch, shuffle, history):
    def make(b, w):
        model.batch_size, model.world_size = kind.units_per_rank(b), w
        return kind.loader(n, b, shuffle=shuffle, seed=5, last_batch=last_batch).split(w)

    def load(state, place):
        model.load(place)
        for loader in loaders:
            loader.load_state_dict(json.loads(state))

    def save():
        (state,) = {json.dumps(loader.state_dict()) for loader in loaders}
        return state, model.save()

    model = Model(functools.partial(units_of_epoch, kind, n, shuffle), last_batch, b, w)
    loaders = make(b, w)
    saved = [save()]
    for event, value in [*history, ("loop", None), ("loop", None)]:
        if event in ("loop", "peek", "to last batch"):
            check_loop(
                kind, loaders, model, {"loop": value, "peek": 1}.get(event, len(model.steps_left()) or None)
            )
        elif event == "set_epoch":
            epoch = max(model.place.epoch + value, 0)
            for target in (model, *loaders):
                target.set_epoch(epoch)
        elif event == "save":
            saved.append(save())
        elif event == "load":
            load(*saved[value % len(saved)])
        elif event == "resize":
            state = save()
            loaders = make(*value)
            load(*state)
        elif event == "iter":
            iter(loaders[0])
        else:
            for target in (model, *loaders):
                getattr(target, event)()
        assert {(loader.epoch, loader.remaining) for loader in loaders} == {
            (model.place.epoch, len(model.steps_left()))
        }


@pytest.mark.parametrize("name", [name for name, kind in KINDS.items() if not kind.until])
@settings(max_examples=40)
@given(counts, batch_sizes, world_sizes)
def test_a_padded_epoch_has_each_record_and_token_once_in_equal_steps(name, n, b, w):
    kind = KINDS[name]
    loaders = kind.loader(n, b, shuffle=True).split(w)
    steps, ranks = len(loaders[0]), list(map(list, loaders))
    assert {len(batches) for batches in ranks} == {steps}
    units = [unit for batches in ranks for batch in batches for unit in real_units(kind, batch)]
    assert steps == -(-len(units) // (kind.units_per_rank(b) * w))
    assert sorted(record for unit in units for row in unit for record, start, _ in row if not start) == [
        *range(n)
    ]
    assert sorted(tokens_in(units)) == [token for record in range(n) for token in tokens_of(record)]


@every_kind
@settings(max_examples=30)
@given(counts, batch_sizes, world_sizes, st.integers(1, 7))
def test_roll_over_loses_nothing_and_total_steps_counts_it(kind, n, b, w, epochs):
    loaders = kind.loader(n, b, shuffle=True, seed=5, last_batch="roll_over").split(w)
    ranks = [[batch for _ in range(epochs) for batch in loader] for loader in loaders]
    assert {len(batches) for batches in ranks} == {loaders[0].total_steps(epochs)}
    stream = [unit for epoch in range(epochs) for unit in units_of_epoch(kind, n, True, epoch)]
    delivered = Counter(unit for batches in ranks for batch in batches for unit in kind.units(batch))
    assert delivered == Counter(stream[: len(stream) - loaders[0].state_dict()["carry"]])


@every_kind
@pytest.mark.parametrize("last_batch", ["pad", "discard", "roll_over"])
def test_a_state_saved_at_any_step_gives_the_same_bytes(kind, last_batch):
    loader, resumed = (
        kind.loader(23, 2, shuffle=True, last_batch=last_batch, rank=1, world_size=2) for _ in "ab"
    )
    unbroken = [(digest(b), json.dumps(loader.state_dict())) for b in itertools.islice(loader.forever(), 20)]
    assert loader.epoch > 0
    for step, (_, state) in enumerate(unbroken, start=1):
        resumed.load_state_dict(json.loads(state))
        rest = [digest(batch) for batch in itertools.islice(resumed.forever(), 20 - step)]
        assert rest == [expected for expected, _ in unbroken[step:]]


def test_rows_name_the_epoch_whose_order_they_came_from():
    planner = PlainPlanner(Order(3, False, 0), 8, "roll_over", 0, 1)
    assert planner.chunk(Position(2, carry=6), 1).epochs.tolist() == [0, 0, 0, 1, 1, 1, 2, 2]


def test_a_step_deep_in_a_trillion_records_is_planned_directly():
    planner = PlainPlanner(Order(10**12, True, 0), 4, "pad", 1023, 1024)
    run = planner.chunk(Position(9, consumed=10**12 - 4096), 1)
    assert len(set(run.records.tolist())) == 4
    assert run.steps[0].after.ended
