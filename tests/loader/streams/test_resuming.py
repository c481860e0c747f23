"""Resuming streams and named mixes, with and without changes."""

import itertools
import json
import pickle
import warnings
from collections import Counter

import numpy as np
import pytest

from loader import Buckets, ConfigError, DataError, Dataset, Loader, Packed, StateError
from tests.helpers import digest, digests
from tests.loader.streams.corpus import (
    FILE,
    flat,
    packed_stream,
    ranks_of,
    rows_of,
    tokenise,
    write_corpus,
    write_tokens,
)
from tests.loader.streams.test_streams import mixed

pytestmark = pytest.mark.filterwarnings("ignore:The state doesn't say where")
CHANGES = {"allow_changes": True}


def test_a_state_from_every_step_goes_on_with_the_same_batches(tmp_path, forget):
    loader, states, expected = Loader(data := mixed(tmp_path), 7, shuffle=True, lanes=2, workers=0), [], []
    for batch in itertools.islice(loader, 56):
        expected.append(digest(batch))
        states.append(loader.state_dict())
    forget()
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # so none is a replay
        for step, state in enumerate(states[:-6], 1):
            (resumed,) = ranks_of(data, 7, state=state)
            assert list(map(digest, itertools.islice(resumed, 6))) == expected[step : step + 6]
            forget()


@pytest.mark.parametrize("seed", range(12))
def test_any_ranks_state_resumes_at_any_size(tmp_path, forget, seed):
    random, data = np.random.default_rng(seed), mixed(tmp_path)
    options = {"lanes": int(random.choice([1, 3, 4, 8])), "shuffle": bool(seed % 3)}
    rows, state = [], None
    for _ in range(5):
        ranks = ranks_of(data, int(random.integers(1, 8)), int(random.integers(1, 5)), state, **options)
        rows += rows_of(ranks, int(random.integers(1, 20)))
        states = [loader.state_dict() for loader in ranks]
        assert all(each | {"marks": 0} == states[0] | {"marks": 0} for each in states)
        state = states if random.integers(2) else states[random.integers(len(states))]
        if random.integers(2):
            forget()
    assert rows == rows_of(ranks_of(data, len(rows), **options), 1)


class Counting:
    """Notes each call, which is a block."""

    calls = 0

    def __reduce__(self):
        raise TypeError("so that it isn't copied")

    def __call__(self, rows):
        Counting.calls += 1
        return tokenise(rows)


@pytest.mark.parametrize("way", ["list", "cache", "pickle", "one"])
def test_resuming_takes_two_blocks_a_lane_if_it_has_the_marks_and_else_warns(tmp_path, forget, way):
    write_corpus(tmp_path / "a", [300] * 8)
    data = (
        packed_stream(tmp_path / "a", function=Counting(), block_size=100)
        if way != "pickle"
        else packed_stream(tmp_path / "a")
    )
    rows_of(ranks := ranks_of(data, 4, 4), 100)
    states = [loader.state_dict() for loader in ranks]
    copies = pickle.loads(pickle.dumps(ranks)) if way == "pickle" else None
    expected = rows_of(ranks, 1)
    if way != "cache":
        forget()
    resumed = copies or ranks_of(data, 8, 2, states if way == "list" else states[1])
    Counting.calls = 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert rows_of(resumed, 1) == expected
    assert ["a list of all the ranks' states" in str(each.message) for each in caught] == [True] * 2 * (
        way == "one"
    )
    assert Counting.calls > 40 if way == "one" else Counting.calls <= 2 * 4


def test_marks_that_are_damaged_or_stale_change_nothing(tmp_path, forget):
    write_corpus(tmp_path / "a", [100] * 3)
    lengths = tmp_path / "length"
    lengths.write_text("5")
    data = packed_stream(
        tmp_path / "a",
        function=lambda rows: tokenise(rows | {"length": rows["length"] % int(lengths.read_text())}),
    )
    rows_of(ranks := ranks_of(data, 2), 12)
    state = ranks[0].state_dict()
    bare, expected = state | {"marks": {}}, rows_of(ranks, 3)
    (log,) = (tmp_path / ".cache/marks-v1").iterdir()
    log.write_bytes(bytes(each ^ (place % 97 == 0) for place, each in enumerate(log.read_bytes()))[:-3])
    assert rows_of(ranks_of(data, 2, state=bare), 3) == expected
    lengths.write_text("7")
    with pytest.raises(StateError, match="gives other records than it did when its place was saved"):
        rows_of(ranks_of(data, 2, state=state), 3)
    found = rows_of(ranks_of(data, 2, state=bare), 3)
    forget()
    assert found == rows_of(ranks_of(data, 2), 15)[24:]


def test_a_ranks_keys_never_change(tmp_path):
    data = mixed(tmp_path)
    for options in ({}, {"lanes": 6}):
        ranks = ranks_of(data, 2, 4, **options)
        before = [(list(state), list(state["marks"])) for state in map(Loader.state_dict, ranks)]
        rows_of(ranks, 9)
        assert [(list(state), list(state["marks"])) for state in map(Loader.state_dict, ranks)] == before
        assert {key for _, keys in before for key in keys} == set(map(str, range(1024)))


def sources_in(tmp_path, kind):
    """Three, each with so many tokens that none is used up."""
    sources = {}
    for number, name in enumerate("abc"):
        if kind == "counted" or name == "b":
            paths = [write_tokens(tmp_path / name / f"{n}.bin", 10 * number + n, 4000) for n in range(1, 7)]
            sources[name] = Dataset.tokens(paths, 32, dtype="int64")
        else:
            write_corpus(tmp_path / name, [300] * 6, first_file=10 * number + 1)
            sources[name] = packed_stream(tmp_path / name, 32, kind, 300)
    return sources


def by_source(ranks, steps, names):
    """Each source's rows. Their first tokens tell them apart."""
    found = {name: [] for name in names}
    for source, values in rows_of(ranks, steps):
        found[names[source]].append(values)
    return found


@pytest.mark.parametrize("kind", ["counted", "concat", "best_fit"])
@pytest.mark.parametrize("lanes", [1, 4])
def test_every_source_goes_on_where_it_was_through_changes(tmp_path, forget, kind, lanes):
    sources, state, seen = sources_in(tmp_path, kind), None, {name: [] for name in "abc"}
    for weights in ({"a": 3, "b": 1}, {"b": 1, "a": 1}, {"c": 2, "b": 1}, {"c": 1, "b": 0, "a": 4}):
        mix = Dataset.mix({name: sources[name] for name in weights}, weights)
        if state:
            with pytest.raises(StateError, match=r"another mix: .*the weights were .*allow_changes=True"):
                ranks_of(mix, 4, state=state)
        ranks = ranks_of(mix, 4, 2, state, CHANGES, lanes=lanes, last_batch="roll_over")
        for _ in range(2):
            found = by_source(ranks, 10, list(weights))
            for name, rows in found.items():
                assert abs(len(rows) - 80 * weights[name] / sum(weights.values())) <= 3
                seen[name] += rows
            forget()
            ranks = ranks_of(mix, 8, 1, state := ranks[-1].state_dict(), last_batch="roll_over")
    for name, rows in seen.items():
        alone = {name: sources[name], "z": sources["a"]}
        ranks = ranks_of(Dataset.mix(alone, {name: 1, "z": 0}), lanes, lanes=lanes, last_batch="roll_over")
        expected = by_source(ranks, 400 // lanes, list(alone))[name]
        # So each lane has given the first rows of its own, in order.
        for lane in range(lanes):
            own = [row for row in rows if row in expected[lane::lanes]]
            assert own and sorted(own) == sorted(expected[lane::lanes][: len(own)])
        assert all(row in expected for row in rows)


@pytest.mark.parametrize("kind", ["counted", "concat", "best_fit"])
@pytest.mark.parametrize("lanes", [1, 2])
def test_excluded_files_stop_at_once_and_the_rest_has_no_gap(tmp_path, forget, kind, lanes):
    sources = sources_in(tmp_path, kind)
    mix, options = Dataset.mix({"a": sources["a"], "b": sources["b"]}), {"last_batch": "roll_over"}
    whole = rows_of(ranks_of(mix, 8, lanes=lanes, **options), 150)
    rows = rows_of(ranks := ranks_of(mix, 8, lanes=lanes, **options), 5)
    excluded = set()
    for round_number in range(2):
        files = {flat(whole[len(rows) :], source)[0] // FILE for source in range(2)} - excluded
        files = files or {min({token // FILE for token in flat(whole)} - excluded)}
        excluded |= files
        patterns = [
            tmp_path / "ab"[file // 10] / f"{file if kind != 'counted' and file < 10 else file % 10}.*"
            for file in files
        ]
        ranks = ranks_of(mix, 4, 2, ranks[0].state_dict(), CHANGES | {"exclude": patterns}, **options)
        later = rows_of(ranks, 3 + round_number)
        state, expected = ranks[0].state_dict(), rows_of(ranks, 10)
        for each in (state, state | {"marks": {}} if "marks" in state else state):
            forget()
            assert rows_of(ranks_of(mix, 8, 1, each, **options), 10) == expected
        assert not {token // FILE for token in flat(later + expected)} & excluded
        rows += later + expected
    for source in range(2):
        kept = [token for token in flat(rows, source) if token // FILE not in excluded]
        due = [token for token in flat(whole, source) if token // FILE not in excluded]
        assert len(set(kept)) == len(kept)
        if lanes == 1 and (kind != "best_fit" or source):
            assert kept == due[: len(kept)]
        assert set(due[: len(kept) // 3]) <= set(kept)


def test_a_damaged_file_can_be_excluded_when_it_stops_a_run(tmp_path):
    documents = write_corpus(tmp_path / "a", [60] * 9)
    (bad := tmp_path / "a/6.jsonl.gz").write_bytes(bad.read_bytes()[:100])
    (loader,), seen = ranks_of(data := packed_stream(tmp_path / "a"), 2, seed=1), []
    with pytest.raises(DataError, match=r"6\.jsonl\.gz"):
        for batch in loader:
            seen += batch["tokens"].ravel().tolist()
    resumed = ranks_of(data, 2, state=loader.state_dict(), load=CHANGES | {"exclude": bad}, seed=1)
    expected = sorted(token for id, tokens in documents.items() for token in tokens if token // FILE != 6)
    assert seen and sorted((seen + flat(rows_of(resumed, 300)))[: len(expected)]) == expected


def test_refusals_say_what_differs(tmp_path):
    sources = sources_in(tmp_path, "concat")
    mix = Dataset.mix({"a": sources["a"], "b": sources["b"]})
    rows_of(ranks := ranks_of(mix, 4, lanes=2), 3)
    state, counted = ranks[0].state_dict(), Dataset.mix({"b": sources["b"]})
    for data, options, load, message in [
        (Dataset.mix({"a": sources["a"], "c": sources["c"]}), {}, {}, "'c' is new; source 'b' is gone"),
        (Dataset.mix({"a": sources["c"]}), {}, CHANGES, "source 'a' had other files.*a new name"),
        (Dataset.mix({"a": packed_stream(tmp_path / "a", 8)}), {}, CHANGES, r"had .*pack\('tokens', 32,"),
        (mix, {"seed": 1}, CHANGES, "seed=0, but this loader has seed=1"),
        (mix, {"lanes": 3}, CHANGES, "lanes=2, but this loader has lanes=3"),
        (counted, {}, CHANGES, "saved on a stream, and this is a counted mix"),
        (sources["b"], {}, {}, "saved on a stream or a mix with names"),
        (mix, {}, {"exclude": "x"}, "allow_changes=True as well"),
        (mix, {}, CHANGES | {"exclude": "1.bin"}, "none of the dataset's files. Give a whole path"),
        (mix, {}, CHANGES | {"exclude": tmp_path / "b/*"}, "every file of source 'b'"),
    ]:
        with pytest.raises((StateError, ConfigError), match=message):
            ranks_of(data, 4, state=state, load=load, **options)
    for damaged in ({"mix": "{}"}, {"mix": None}, {"steps": -1}, {"marks": {"0": "[]"}}, {"lanes": 0}):
        with pytest.raises(StateError, match="This is not a loader's state"):
            ranks_of(mix, 4, state=state | damaged)
    with pytest.raises(StateError, match="aren't those of one step"):
        ranks_of(mix, 4, state=[state, state | {"steps": 9}])
    with pytest.raises(StateError, match="saved on a counted mix, and this is a stream"):
        ranks_of(mix, 4, state=ranks_of(counted, 4)[0].state_dict(), load=CHANGES)
    with pytest.raises(StateError, match="Only a stream, or a mix whose sources have names, can change"):
        ranks_of(sources["b"].select([1]), 4, state=ranks_of(sources["b"], 4)[0].state_dict(), load=CHANGES)


def test_a_counted_named_mix_has_epochs_and_batches_by_length(tmp_path):
    lists = {
        name: Dataset.from_arrays({"x": [[n] * (1 + n % 5) for n in range(size)]})
        for name, size in (("a", 30), ("b", 70))
    }
    mix = Dataset.mix(lists, {0: {"a": 3, "b": 7}, 100: {"a": 1, "b": 0}})
    loader = Loader(mix, 8, shuffle=True, workers=0)
    one, two = ([i for batch in loader for i in batch.index[batch.mask].tolist()] for _ in range(2))
    assert len(one) == len(two) == len(mix) and len(set(one)) >= 98
    assert set(Counter(i for i in one + two if i < 30).values()) <= {4, 5} and max(two) < 30
    for batching in (Buckets("x"), Packed("x", 8)):
        loader = Loader(mix, 4, shuffle=True, lanes=2, batching=batching, workers=0)
        list(itertools.islice(batches := iter(loader), 3))
        resumed = Loader(mix, 4, shuffle=True, batching=batching, workers=0)
        resumed.load_state_dict(state := json.loads(json.dumps(loader.state_dict())))
        assert digests(resumed) == list(map(digest, batches))
        with pytest.raises(StateError, match="can't change under batching"):
            Loader(Dataset.mix(lists), 4, shuffle=True, batching=batching, workers=0).load_state_dict(
                state, **CHANGES
            )


def test_the_last_step_of_an_epoch_is_padded_without_a_source_that_has_gone(tmp_path):
    sources = sources_in(tmp_path, "counted")
    rows_of(ranks := ranks_of(Dataset.mix(sources, epoch_size=30), 8), 2)
    (resumed,) = ranks_of(Dataset.mix({"c": sources["c"]}), 8, state=ranks[0].state_dict(), load=CHANGES)
    assert [batch.pad for batch in resumed] == [0, 2]
    with pytest.raises(StateError, match="a source that the mix no longer has"):
        resumed.batch_at(0)


def test_a_ramp_up_of_the_batch_size_keeps_the_rows_and_the_count_of_steps(tmp_path):
    data, state, rows = mixed(tmp_path), None, []
    for number, batch_size in enumerate((1, 2, 4)):
        ranks = ranks_of(data, batch_size, 3, state)
        assert ranks[0].batch_at(5 * number).index[0] == len(rows)
        rows += rows_of(ranks, 5)
        state = ranks[0].state_dict()
    assert state["steps"] == 15 and rows == rows_of(ranks_of(data, 105, lanes=3), 1)


def test_a_schedules_rows_may_be_written_as_floats():
    sources = {name: Dataset.from_arrays(np.arange(40)) for name in "ab"}
    mix = Dataset.mix(sources, {0: {"a": 1, "b": 0}, 1e1: {"a": 0, "b": 1}})
    assert next(iter(Loader(mix, 12, workers=0))).source.tolist() == [0] * 10 + [1] * 2
    with pytest.raises(ConfigError, match=r"rows \[0, 0.5\].*whole rows"):
        Dataset.mix(sources, {0: [1, 0], 0.5: [0, 1]})
