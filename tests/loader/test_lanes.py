"""Lanes keep every promise about epochs, and let a rank fetch only its share."""

import itertools
import json
import pickle
import random
import warnings
from collections import Counter

import numpy as np
import pytest

from loader import Buckets, ConfigError, Dataset, GroupBy, Loader, Packed, StateError, TokenBudget
from loader.metrics import lanes as advice
from loader.prefetch import requests
from tests.helpers import digests
from tests.kinds import open_kind, tokens_of, write_kind
from tests.stores import Front, files_in

FILES, EACH = 96, 120
BATCHINGS = [
    None,
    Buckets("tokens", window_steps=3),
    TokenBudget("tokens", 64, window=16),
    Packed("tokens", 32, window=16),
    Packed("tokens", 17, method="concat", window=16),
]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    counts = [37, 1, 90, 0, 55, 20, 64, 34]
    return Dataset(write_kind(tmp_path_factory.mktemp("lanes"), "jsonl.zst", counts))


def global_batches(ranks, limit=None):
    """Each step's real rows, in the order in which they are dealt."""
    steps = zip(*(list(itertools.islice(rank, limit)) for rank in ranks), strict=True)
    return [
        [
            (np.extract(each.index[row] >= 0, each.index[row]).tolist(), each["tokens"][row].sum())
            for row in range(len(step[0].mask))
            for each in step
            if each.mask[row]
        ]
        for step in steps
    ]


def test_lanes_are_equal_parts_of_the_sequence_that_take_turns(numbered):
    loader = Loader(numbered(10), 12, lanes=3, workers=0)
    (batch,) = loader
    assert batch.index[batch.mask].tolist() == [0, 4, 7, 1, 5, 8, 2, 6, 9, 3]


def test_one_lane_is_the_default_order_and_state(data):
    plain, one = (Loader(data, 8, shuffle=True, workers=0, **more) for more in ({}, {"lanes": 1}))
    assert digests(plain, 2) == digests(one, 2)
    assert plain.state_dict() == one.state_dict() and one.state_dict()["version"] == 4


@pytest.mark.parametrize("seed", range(40))
def test_each_record_comes_once_in_equal_steps(data, seed):
    draw = random.Random(seed)
    part = data.select(slice(draw.choice((1, 5, 64, 301))))
    options = {
        "lanes": draw.choice((2, 3, 8, 64, 1000)),
        "shuffle": draw.random() < 0.8,
        "shuffle_window": draw.choice((None, 1, 7, 50)),
        "last_batch": draw.choice(("pad", "discard", "roll_over")),
    }
    size, world_size, epochs = draw.randint(1, 4), draw.choice((1, 2, 3, 8)), 3
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ranks = Loader(part, size, workers=0, **options).split(world_size)
        delivered = [[row[0][0] for step in global_batches(ranks) for row in step] for _ in range(epochs)]
    whole = size * world_size
    if options["last_batch"] == "roll_over":
        times = Counter(itertools.chain(*delivered))
        assert times.total() == epochs * len(part) // whole * whole
        assert max(times.values(), default=0) <= epochs
    else:
        count = len(part) if options["last_batch"] == "pad" else len(part) // whole * whole
        assert [(len(each), len(set(each))) for each in delivered] == [(count, count)] * epochs


@pytest.mark.parametrize("last_batch", ["pad", "roll_over"])
@pytest.mark.parametrize("batching", [each for each in BATCHINGS if not isinstance(each, TokenBudget)])
def test_a_state_goes_on_with_the_same_global_batches_at_any_world_size(data, batching, last_batch):
    def job(world_size, **options):
        options |= {"shuffle": True, "batching": batching, "last_batch": last_batch, "workers": 0}
        return Loader(data, 24 // world_size, **options).split(world_size)

    whole = job(1, lanes=8, shuffle_window=20)
    expected = global_batches(whole) + global_batches(whole)
    first = job(8, lanes=8, shuffle_window=20)
    assert global_batches(first, 3) == expected[:3]
    state = json.loads(json.dumps(first[5].state_dict()))
    for world_size in (2, 3, 24):
        for rank in (ranks := job(world_size)):
            rank.load_state_dict(state)
        assert (ranks[0].lanes, ranks[0].shuffle_window) == (8, 20)
        assert global_batches(ranks) + global_batches(ranks) == expected[3:]


@pytest.mark.parametrize("batching", BATCHINGS)
def test_every_token_of_a_mix_comes_once(data, batching):
    mix = Dataset.mix([data.select(slice(100)), data.select(slice(100, 300))], [1, 2])
    ranks = Loader(mix, 4, shuffle=True, lanes=4, batching=batching, workers=0).split(4)
    batches = [list(rank) for rank in ranks]
    assert len(set(map(len, batches))) == 1
    found = sum(batch["tokens"][batch.mask].sum() for batch in itertools.chain(*batches))
    assert found == sum(sum(tokens_of(i)) for i in range(300))


def test_auto_is_the_world_size_at_first_use_and_a_state_wins(data):
    first = Loader(data, 2, shuffle=True, lanes="auto", rank=1, world_size=4, workers=0)
    next(iter(first))
    assert first.lanes == pickle.loads(pickle.dumps(first)).lanes == 4
    later = Loader(data, 4, shuffle=True, lanes="auto", rank=1, world_size=2, workers=0)
    later.load_state_dict(first.state_dict())
    assert later.lanes == 4 and later.state_dict() == first.state_dict()
    assert first.state_dict().keys() == Loader(data, 2, workers=0).state_dict().keys()
    with pytest.raises(StateError, match="lanes=4"):
        Loader(data, 4, shuffle=True, lanes=2, workers=0).load_state_dict(first.state_dict())


@pytest.mark.parametrize("options", [{"lanes": 0}, {"lanes": "all"}, {"lanes": 2, "batching": GroupBy("id")}])
def test_unusable_lanes_are_refused(data, options):
    with pytest.raises(ConfigError, match="lanes"):
        Loader(data, 4, **options)


def test_a_job_that_would_gain_is_told_once_with_the_value(data, monkeypatch):
    monkeypatch.setattr(advice, "_LEAST_BYTES", 0)
    monkeypatch.setattr(advice, "_LEAST_SHARDS_EACH", 1)
    monkeypatch.setattr(advice, "_told", set())
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        for options in ({"lanes": 4}, {"lanes": 1}, {"rank": 1}, {}, {}):
            next(iter(Loader(data, 2, shuffle=True, workers=0, **{"rank": 0, "world_size": 4} | options)))
            assert len(told) == (not options)
    assert "lanes=4" in str(told[0].message)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    for kind in ("parquet", "jsonl.zst", "tar"):
        write_kind(folder / kind, kind, [EACH] * FILES)
    return folder


@pytest.mark.parametrize(
    ("kind", "batching"), [("parquet", None), ("tar", None), *(("jsonl.zst", each) for each in BATCHINGS)]
)
def test_a_rank_fetches_little_more_than_its_share(corpus, monkeypatch, kind, batching):
    monkeypatch.setattr(requests, "_LEAST_PINNED_BYTES", 0)

    with Front(files_in(corpus)) as web:
        data = open_kind(f"http://{web.address}/{kind}/part-{{0..{FILES - 1}}}.{kind}", kind)

        def fetched(epochs=1, **options):
            """In each epoch. The start of the one after the last may be counted too."""
            with Loader(data, 8, shuffle=True, batching=batching, workers=0, **options) as loader:
                assert len(loader) and loader.describe()
                web.sent.clear()
                assert digests(loader, epochs)
            return web.sent.total() / epochs

        whole = fetched(shuffle_window=FILES * EACH)
        assert whole > 0.5 * sum(path.stat().st_size for path in (corpus / kind).iterdir())
        assert fetched(rank=5, world_size=8) > 0.9 * whole
        # Batching by length moves a lane's ends into windows, and all of those windows' shards are fetched.
        window = EACH // 2 if batching else None
        assert 0 < fetched(5, rank=5, world_size=8, lanes=8, shuffle_window=window) <= 1.3 * whole / 8
