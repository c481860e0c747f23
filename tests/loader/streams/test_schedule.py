"""Which source each row of a named mix is from."""

import numpy as np
import pytest

from workers.orders.schedule import Phase, Schedule

WEIGHTS = dict(zip("abcde", [0.5, 0.2, 0.15, 0.1, 0.05], strict=True))


def dealt(schedule, rows):
    sources, numbers = np.empty((2, len(rows)), np.int64)
    for source, _, places, own in schedule.dealt(rows):
        sources[places], numbers[places] = source, own
    return sources, numbers


@pytest.mark.parametrize("lanes", [1, 2, 3, 8, 55, 64])
@pytest.mark.parametrize("first", [0, 10**12])
def test_any_100_steps_of_64_rows_have_each_weight_to_within_a_hundredth_of_itself(lanes, first):
    sources, _ = dealt(Schedule([Phase(0, WEIGHTS)], list(WEIGHTS), lanes, 0), first + np.arange(64 * 2000))
    for number, weight in enumerate(WEIGHTS.values()):
        counts = np.r_[0, np.cumsum(sources == number)][::64]
        assert abs((counts[100:] - counts[:-100]) / 6400 / weight - 1).max() <= 0.01


@pytest.mark.parametrize("lanes", [1, 5, 8, 64, 89])
def test_each_lane_numbers_a_sources_rows_in_turn_and_has_its_share(lanes):
    phases = [Phase(0, WEIGHTS), Phase(7001, {"b": 1, "e": 3, "gone": 1}), Phase(7500, WEIGHTS)]
    rows = np.arange(lanes * 400 + 8000)
    sources, numbers = dealt(Schedule(phases, list(WEIGHTS), lanes, 3), rows)
    assert set(sources[7001:7500]) == {1, 4, -1} and min(sources[:7001].min(), sources[7500:].min()) == 0
    for lane in range(lanes):
        own = slice(lane, None, lanes)
        for source in range(5):
            assert numbers[own][sources[own] == source].tolist() == list(range(sum(sources[own] == source)))
        assert abs(np.mean(sources[own][-400:] == 0) - 0.5) < 0.05
    some = np.random.default_rng(0).permutation(rows)[:50]
    assert np.array_equal(
        dealt(Schedule(phases, list(WEIGHTS), lanes, 3), some), (sources[some], numbers[some])
    )
    fresh = Schedule(phases, list(WEIGHTS), lanes, 3)
    assert fresh.counts(0, len(rows[::lanes])) == [sum(sources[::lanes] == each) for each in range(5)]
