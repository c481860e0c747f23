"""The autoscaler's rules, on a model of a service whose clock the test moves."""

import itertools
import math
import random

import pytest

from loader.cluster.autoscaler import Autoscaler, Sample, TrainerTotals, WorkerTotals


class Model:
    """Workers start 5 s after they are asked for. A record takes one of them a second."""

    def __init__(self, least=1, most=64, seed=0):
        self.autoscaler, self._chance = Autoscaler(least, most, 60.0), random.Random(seed)
        self.time, self.count, self.wait, self.prefetched = 0, least, 0.0, 0.0
        self._starts, self._workers, self._trainer = [0] * least, {}, [0.0] * 3

    def run(self, seconds, demand, *, limit=math.inf, phase=None, room=math.inf, usable=1000, overhead=0.02):
        """`limit` is the most records a second that anything but the workers allows.

        `phase` is what the workers count their spare time under, if they do. Gives the counts that it has.
        """
        counts = [self.count]
        for _ in range(seconds):
            self.time += 1
            running = min(sum(start <= self.time for start in self._starts), room)
            rate = min(demand, running, limit)
            taken = min(demand, rate + self.prefetched)
            self.prefetched -= taken - rate
            self.wait = 1 - taken / demand if demand else 0.0
            self._workers = {n: self._workers.get(n, [0.0] * 4) for n in range(running)}
            for totals in self._workers.values():
                share = min(rate / running * self._chance.uniform(0.95, 1.05), 1.0)
                totals[0] += 1 if phase == "working" else share
                totals[1] += (1 - share) * (phase == "reading")
                totals[2] += share / 2
                totals[3] += share
            wait = self.wait + self._chance.uniform(overhead - 0.02, overhead)
            self._trainer = [a + b for a, b in zip(self._trainer, (wait, rate, 100 * taken), strict=True)]
            workers = {n: WorkerTotals(self.time, 4 * self.time, *each) for n, each in self._workers.items()}
            trainers = {0: TrainerTotals(self.time, *self._trainer, usable)} if demand else {}
            self.count = self.autoscaler.decide(Sample(self.time, self.count, workers, trainers))
            self._starts = (self._starts + [self.time + 5] * self.count)[: self.count]
            counts += [self.count] * (self.count != counts[-1])
        return counts

    @property
    def reason(self):
        return self.autoscaler.decision.reason


@pytest.mark.parametrize("demand", [0.7, 1.0, 1.9, 2.5, 3.3, 5.0, 8.0, 13.0])
def test_it_follows_a_demand_that_goes_up_fourfold_and_back(demand):
    model = Model(seed=demand)
    for wanted in (demand, 4 * demand, demand):
        least, before = math.ceil(0.95 * wanted), model.count
        counts = model.run(40, wanted)
        assert model.wait < 0.05
        if wanted == demand < before / 2:
            assert counts == [before]
        counts += model.run(260, wanted)
        assert least <= model.count <= max(least + 1, 1.25 * least)
        assert model.run(1000, wanted) == [model.count] and model.wait < 0.05
        assert counts in (sorted(counts), sorted(counts, reverse=True))


def test_it_stays_between_min_and_max_and_shrinks_by_half_at_most():
    model = Model(3, 40)
    assert model.run(100, 500) == [3, 12, 40] and "max" in model.reason
    assert ["That is the max." in change.reason for change in model.autoscaler.changes] == [False, True]
    counts = model.run(400, 0)
    assert counts[-1] == 3 and "no trainers" in model.reason
    assert all(before / 2 <= after < before for before, after in itertools.pairwise(counts))


@pytest.mark.parametrize(("phase", "reason"), [("reading", "storage"), (None, "trainers or the network")])
def test_it_does_not_grow_when_the_workers_are_not_the_limit(phase, reason):
    model = Model(4)
    assert model.run(600, 50, limit=1.5, phase=phase) == [4] and reason in model.reason


def test_workers_that_wait_for_storage_are_kept():
    model = Model()
    model.run(100, 10)
    assert model.run(600, 50, limit=1.5, phase="reading") == [model.count] and model.count > 10


@pytest.mark.parametrize("phase", ["working", None])
def test_growth_that_gains_nothing_is_undone(phase):
    model = Model(2)
    assert model.run(500, 8, limit=2, phase=phase) == [2, 8, 2] and "no more" in model.reason


def test_new_workers_are_kept_while_the_trainers_find_them():
    model = Model(2)
    assert model.run(35, 7, limit=2) == [2, 8]
    assert model.run(100, 7) == [8] and model.wait < 0.05


def test_it_asks_for_no_more_than_can_be_placed_or_used():
    model = Model(2)
    assert model.run(300, 50, room=3) == [2, 8] and "5 are waiting for room" in model.reason
    assert model.run(300, 50, usable=12)[-1] == 12 and "workers=" in model.reason


def test_a_demand_that_wavers_does_not_make_it_oscillate():
    model = Model()
    model.run(100, 4.4)
    changes = sum(len(model.run(seconds, demand)) - 1 for seconds, demand in [(75, 3.3), (15, 4.4)] * 6)
    assert changes <= 2


@pytest.mark.parametrize("prefetched", range(0, 40, 3))
def test_batches_that_were_prefetched_do_not_hide_what_growing_gains(prefetched):
    model = Model()
    model.run(100, 1.7)
    model.prefetched = prefetched
    counts = model.run(60, 6.8)
    assert counts == sorted(counts) and model.wait < 0.05


@pytest.mark.parametrize("demand", [1.8, 3.6, 6.8, 7.0])
def test_a_wait_that_no_worker_causes_adds_none(demand):
    model = Model()
    counts = model.run(300, demand, overhead=0.05)
    assert counts == sorted(counts) and counts[-1] <= math.ceil(demand) + 1
