"""A loader outside the cluster is as one with `workers=0`, in its batches, its states and its errors."""

import gc
import itertools
import json
import os
import pickle
import random
import warnings

import numpy as np
import pytest

from loader import Buckets, ConfigError, DataError, GroupBy, LoaderError, Packed, StateError, TokenBudget
from loader.flight.client.routes import Routes
from tests.helpers import digests, eventually, python_command, run
from tests.loader.outside.conftest import Served
from tests.loader.outside.held import RECORDS, TOKEN, content
from tests.remote import Remote

pytestmark = pytest.mark.ray

CASES = {
    "pad": ("mixed", {}),
    "discard": ("mixed", {"last_batch": "discard", "shuffle": False}),
    "roll_over": ("mixed", {"last_batch": "roll_over", "batch_size": np.int64(11), "seed": 2**64 - 1}),
    "buckets": ("mixed", {"batching": Buckets("tokens", window_steps=3), "last_batch": "roll_over"}),
    "budget": ("mixed", {"batching": TokenBudget("tokens", 200)}),
    "packed": ("table", {"batching": Packed("tokens", 24), "batch_size": 3, "last_batch": "roll_over"}),
    "groups": ("noisy", {"batching": GroupBy("group")}),
    "lanes": ("table", {"lanes": "auto", "shuffle_window": 30}),
    "mix": ("mix", {"batch_size": 16, "lanes": 2}),
    "stream": ("stream", {"batch_size": 2, "steps_per_epoch": 7}),
}


@pytest.fixture(scope="module")
def served(server):
    service = server("same").start()
    yield service
    service.stop()


@pytest.fixture
def in_turns(monkeypatch):
    """As if the one endpoint were three nodes, of which some come and go."""
    sizes = itertools.cycle([[2, 1, 3], [2, 1, 3], [1, 4]])

    def choose(self, needs, waits=False):
        return [(self._calls.address.head, steps) for steps in (next(sizes) if needs.workers else [1])]

    monkeypatch.setattr(Routes, "choose", choose)
    monkeypatch.setattr("loader.flight.client.receiver._ROUTE_SECONDS", 0.05)


def without_marks(state):
    return state | {"marks": list(state["marks"])} if "marks" in state else state


@pytest.mark.parametrize("name", ["mixed", "ragged", "kinds", "large", "images", "noisy", "objects", "pairs"])
def test_every_kind_of_value_arrives_as_it_is(served, name):
    with served.connect(name) as outside, served.alone(name) as alone:
        assert [(each, each.dtype) for each in outside.describe()] == [
            (each, each.dtype) for each in alone.describe()
        ]
        for ours, theirs in zip(outside, alone, strict=True):
            assert content([ours, outside.current]) == content([theirs, alone.current])


def test_arrays_are_the_trainers_own_and_outlast_the_loader(served):
    with served.connect("large") as outside:
        batches = list(itertools.islice(outside.forever(), 12))
    gc.collect()
    for batch in batches:
        assert batch["x"].flags.carray and batch.index.flags.carray
        batch["x"] -= 20_000 * batch.index[:, None]
    assert all((batch["x"] == np.arange(20_000)).all() for batch in batches)


@pytest.mark.parametrize("output", ["torch", "arrow"])
def test_other_outputs(served, output):
    pytest.importorskip("torch")
    ours, theirs = (next(iter(make("mixed", output=output))) for make in (served.connect, served.alone))
    assert type(ours.mask) is type(theirs.mask) and ours.to_arrow().equals(theirs.to_arrow())


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("case", CASES)
def test_any_use_of_the_interface_gives_the_same(served, case, seed, request):
    chance, (name, options) = random.Random(f"{case} {seed}"), CASES[case]
    options = options | {"rank": seed, "world_size": 1 + 2 * seed}
    if not seed:
        request.getfixturevalue("in_turns")
    both = [served.connect(name, **options), served.alone(name, **options)]
    uses = {
        "epoch": lambda each, n: list(each),
        "steps": lambda each, n: list(itertools.islice(each.forever(), 7 * n)),
        "leave": lambda each, n: list(itertools.islice(each, n)),
        "reset": lambda each, n: each.reset(),
        "hard_reset": lambda each, n: each.hard_reset(),
        "set_epoch": lambda each, n: each.set_epoch(n),
        "sampler": lambda each, n: each.sampler.set_epoch(each.epoch + 1),
        "skip": lambda each, n: each.skip(5 * n),
        "batch_at": lambda each, n: each.batch_at(9 * n, each.epoch if n % 2 else None),
        "sizes": lambda each, n: (
            each.total_steps(n),
            each.lanes,
            each.shuffle_window,
            each.default_bucket_key,
        ),
    }

    def outcome(use, each, number):
        try:
            with warnings.catch_warnings(action="ignore"):
                found = content(uses[use](each, number))
        except LoaderError as error:
            found = type(error), str(error)
        return found, each.epoch, len(each), each.remaining, without_marks(each.state_dict())

    for use in chance.sample([*uses, "steps", "steps", "states", "states", "pickle"], 15):
        if use == "pickle":
            both = [pickle.loads(pickle.dumps(each)) for each in both]
        elif use == "states":
            options |= {"rank": 0, "world_size": chance.choice([1, 2])}
            states = [json.loads(json.dumps(each.state_dict())) for each in both]
            both = [served.connect(name, **options), served.alone(name, **options)]
            for each, state in zip(both, reversed(states), strict=True):
                each.load_state_dict(state)
        else:
            number = chance.randrange(1, 5)
            assert outcome(use, both[0], number) == outcome(use, both[1], number), use


def test_a_step_that_takes_longer_than_the_nodes_stay_arrives(served, in_turns, cleanup):
    held = "{'slow': Loader(Dataset.from_arrays({'id': list(range(50))}).map(held.slowly), 25)}"
    service = Served(served.folder, cleanup(Remote()), "slow").start(held, workers=1)
    with service.connect("slow") as outside:
        assert [number for batch in outside for number in batch["id"]] == list(range(50))
    service.stop()


def test_split_loaders_go_to_other_processes_without_ray_or_the_token(served, monkeypatch):
    monkeypatch.setenv("SHARDLOADER_SERVICE_TOKEN", TOKEN + "\n")
    parts = served.connect("table", token=None, lanes="auto").split(2)
    assert TOKEN.encode() not in pickle.dumps(parts) and TOKEN not in repr([parts, parts[0].dataset])
    with Remote() as trainer:
        assert trainer.get("[digests(each, 2) for each in parts]", parts=parts) == [
            digests(each, 2) for each in served.alone("table", lanes="auto").split(2)
        ]
    script = f"import sys, loader; list(loader.connect({served.url!r}, 'mixed')); print('ray' in sys.modules)"
    assert run(python_command(script)) == "False\n"


def test_a_streams_marks_places_and_sources(served):
    outside, alone = (make("stream", rank=1, world_size=2) for make in (served.connect, served.alone))
    for _, ours, theirs in zip(range(40), outside.forever(), alone.forever(), strict=False):
        assert content(ours) == content(theirs)
    assert ours.locate(3) == theirs.locate(3) and any(outside.state_dict()["marks"].values())
    assert [each.stats()["sources"]["0"]["tokens"] for each in (outside, alone)] == [40 * 8 * 16] * 2
    for use in (len, lambda each: len(each.dataset)):
        with pytest.raises(TypeError, match="steps_per_epoch"):
            use(outside)

    states = [outside.state_dict(), outside.state_dict() | {"marks": {"0": None}}]
    resumed = [make("stream") for make in (served.connect, served.alone)]
    for each in resumed:
        each.load_state_dict(states, allow_changes=True, exclude=served.folder / "2.jsonl")
    ours, theirs = (list(itertools.islice(each.forever(), 30)) for each in resumed)
    assert content(ours) == content(theirs) and not any((batch["tokens"] == 3).any() for batch in ours[10:])


def test_a_bad_record_is_raised_in_its_place_or_skipped(served, in_turns):
    def outcome(loader):
        batches = []
        with pytest.raises(DataError) as raised:
            batches += loader
        return (
            content(batches),
            str(raised.value),
            raised.value.record,
            loader.stats()["skipped"],
            loader.state_dict(),
        )

    for options in ({}, {"on_error": "skip", "max_skipped": 2}, {"on_error": "replace", "max_skipped": 0.04}):
        ours, theirs = (
            outcome(make("bad", batch_size=4, **options)) for make in (served.connect, served.alone)
        )
        assert ours == theirs and ours[2] == (40 if options else 13)


def test_an_object_that_only_a_pickle_could_carry_is_refused(served):
    batches = []
    with pytest.raises(DataError, match="field 'thing': has a set, which can't be sent outside"):
        batches += served.connect("sets")
    assert len(batches) == 1
    with pytest.raises(DataError, match="collate gave a Counter"):
        list(served.connect("counters"))


def test_mistakes_are_named(served):
    for overrides, message in [
        ({"dataset": "/etc"}, "dataset can't be overridden"),
        ({"collate": list}, "collate can't be overridden"),
        ({"disk_cache": "1TB"}, "disk_cache can't be overridden"),
        ({"batchsize": 1}, "Did you mean 'batch_size'"),
        ({"batch_size": 0}, "batch_size is 0"),
        ({"workers": 0}, "workers is 0"),
        ({"steps_per_epoch": 3}, "is for streams"),
        ({"batching": Buckets("token")}, "Did you mean 'tokens'"),
        ({"tls_ca": "ca.pem"}, "no TLS"),
    ]:
        with pytest.raises(ConfigError, match=message):
            served.connect("mixed", **overrides)
    with pytest.raises(ConfigError, match="Did you mean 'mixed'"):
        served.connect("mixes")
    outside = served.connect("mixed")
    assert len(outside.dataset) == RECORDS and outside.name == "mixed"
    for state, message in [
        (served.alone("table").state_dict(), "other data"),
        ([], "not a loader's"),
        (len, "not a"),
    ]:
        with pytest.raises(StateError, match=message):
            outside.load_state_dict(state)
    assert digests(outside) == digests(served.alone("mixed"))
    outside.close()
    assert outside.state_dict()["epoch"] == 1
    with pytest.raises(StateError, match="closed"):
        next(iter(outside))


def test_status_shows_the_trainer_and_stats_show_the_workers(served):
    with served.connect("noisy", name="mine", rank=1, world_size=2, job="a job") as outside:
        batches = outside.forever()
        eventually(lambda: next(batches) and outside.stats()["by_worker"])
        stats = outside.stats()
        assert stats["workers"] == 2 and any(
            each["transform_seconds"] for each in stats["by_worker"].values()
        )
        (shown,) = eventually(
            lambda: [t for t in served.status()["trainers"] if t["name"] == "mine" and t["batches"]]
        )
    assert (shown["job"], shown["rank"], shown["pid"], shown["outside"]) == ("a job", 1, os.getpid(), True)
    assert all(each["outside"] for each in served.status()["trainers"])
    eventually(lambda: "mine" not in [each["name"] for each in served.status()["trainers"]])


def test_ranks_that_disagree_are_told(served):
    with Remote() as first, Remote() as second:
        for rank, trainer in enumerate((first, second)):
            options = {"token": TOKEN, "rank": rank, "world_size": 2, "job": "unlike", "seed": rank}
            trainer.begin(
                "[time.sleep(0.01) for _ in connect(url, 'mixed', **options).forever()]",
                url=served.url,
                options=options,
            )
        for trainer in (first, second):
            with pytest.raises(ConfigError, match=r"Rank 0 .* seed=0\. Rank 1 .* seed=1"):
                trainer.result()
