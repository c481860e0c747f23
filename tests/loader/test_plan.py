import itertools
import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loader import Loader
from loader.order import Order
from loader.plan import PlainPlanner, Position
from tests.loader.model import Model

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


def check_loop(loaders, model, limit):
    expected = model.loop(limit)
    for rank, loader in enumerate(loaders):
        seen = [(batch, len(loader), loader.remaining) for batch in itertools.islice(loader, limit)]
        assert len(seen) == len(expected)
        assert len({length for _, length, _ in seen}) <= 1
        for (batch, length, remaining), (epoch, step) in zip(seen, expected, strict=True):
            records, mask, carried = map(list, zip(*step[rank :: len(loaders)], strict=True))
            assert batch.index.tolist() == batch["id"].tolist() == records
            assert batch.mask.tolist() == mask
            assert (batch.epoch, batch.pad, batch.carried) == (epoch, mask.count(False), sum(carried))
            assert batch.global_count == sum(real for _, real, _ in step)
            assert batch.step + 1 + remaining == length


@pytest.mark.filterwarnings("ignore:next.iter.loader")
@settings(max_examples=1200)
@given(counts, batch_sizes, world_sizes, policies, st.booleans(), st.lists(events, min_size=4, max_size=16))
def test_any_sequence_of_events_matches_the_list_model(numbered, n, b, w, last_batch, shuffle, history):
    def make(b, w):
        return Loader(numbered(n), b, shuffle=shuffle, seed=5, last_batch=last_batch, workers=0).split(w)

    def load(state, place):
        model.load(place)
        for loader in loaders:
            loader.load_state_dict(json.loads(state))

    def save():
        (state,) = {json.dumps(loader.state_dict()) for loader in loaders}
        return state, model.save()

    model = Model(lambda epoch: Order(n, shuffle, 5).records(epoch, np.arange(n)).tolist(), last_batch, b, w)
    loaders = make(b, w)
    saved = [save()]
    for event, value in [*history, ("loop", None), ("loop", None)]:
        if event in ("loop", "peek", "to last batch"):
            check_loop(loaders, model, {"loop": value, "peek": 1}.get(event, len(model.steps_left()) or None))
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
            model.batch_size, model.world_size = value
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


@given(counts, batch_sizes, world_sizes)
def test_a_padded_epoch_has_each_record_once_in_equal_steps(numbered, n, b, w):
    ranks = [list(loader) for loader in Loader(numbered(n), b, shuffle=True, workers=0).split(w)]
    assert {len(batches) for batches in ranks} == {-(-n // (b * w))}
    assert sorted(i for batches in ranks for batch in batches for i in batch["id"][batch.mask]) == list(
        range(n)
    )


@given(counts, batch_sizes, world_sizes, st.integers(1, 7))
def test_roll_over_loses_nothing_and_total_steps_counts_it(numbered, n, b, w, epochs):
    loaders = Loader(numbered(n), b, shuffle=True, last_batch="roll_over", workers=0).split(w)
    ranks = [[batch for _ in range(epochs) for batch in loader] for loader in loaders]
    assert {len(batches) for batches in ranks} == {loaders[0].total_steps(epochs)}
    stream = [i for epoch in range(epochs) for i in Order(n, True, 0).records(epoch, np.arange(n))]
    delivered = Counter(i for batches in ranks for batch in batches for i in batch["id"])
    assert delivered == Counter(stream[: len(stream) - loaders[0].state_dict()["carry"]])


def test_rows_name_the_epoch_whose_order_they_came_from():
    planner = PlainPlanner(Order(3, False, 0), 8, "roll_over", 0, 1)
    assert planner.run(Position(2, carry=6), 1).epochs.tolist() == [0, 0, 0, 1, 1, 1, 2, 2]


def test_a_step_deep_in_a_trillion_records_is_planned_directly():
    planner = PlainPlanner(Order(10**12, True, 0), 4, "pad", 1023, 1024)
    run = planner.run(Position(9, consumed=10**12 - 4096), 1)
    assert len(set(run.records.tolist())) == 4
    assert run.steps[0].after.ended
