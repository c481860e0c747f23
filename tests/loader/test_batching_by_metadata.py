"""`length=`, a budget over several fields, and `GroupBy`."""

import itertools
import json
import random
from collections import Counter

import numpy as np
import pytest

from loader import Buckets, ConfigError, DataError, Dataset, Field, GroupBy, Loader, StateError, TokenBudget
from tests.helpers import digests
from tests.kinds import open_kind, write_kind

SECONDS = np.random.default_rng(0).uniform(0.1, 9, 200).round(1).astype(np.float32)


def clips(folder, seconds=SECONDS):
    """Each record that is decoded leaves a file. The map has no version, and drops the duration."""

    def load(record):
        (folder / str(record["id"])).touch()
        return {"audio": np.ones(round(float(record["duration"]) * 30), np.float32)}

    table = Dataset.from_arrays({"id": np.arange(len(seconds)), "duration": seconds})
    return table.map(load, fields={"audio": Field(dtype="float32", shape=(None,))})


def test_a_budget_in_seconds_is_planned_with_nothing_decoded(tmp_path):
    batching = TokenBudget("audio", 30.5, length="duration")
    loader = Loader(clips(tmp_path), 64, shuffle=True, batching=batching, workers=0)
    assert len(loader) < 1.2 * SECONDS.sum() / 30.5 and len(list(tmp_path.iterdir())) == 2
    batches = list(loader)
    assert sorted(np.concatenate([batch.index for batch in batches])) == list(range(200))
    for batch in batches:
        assert batch["audio"].size <= 30.5 * 30
        assert batch.global_tokens == pytest.approx(SECONDS[batch.index].sum())


def test_buckets_in_seconds_are_shared_by_the_ranks_through_subsets_and_mixes(tmp_path):
    data = Dataset.mix([clips(tmp_path), clips(tmp_path).select(slice(0, None, 2))], [2, 1]).split(
        [0.9, 0.1]
    )[0]
    batching = Buckets("audio", [2.5, 5, 9], length="duration")
    ranks = Loader(data, 5, shuffle=True, batching=batching, workers=0).split(2)
    assert ranks[0].default_bucket_key == 9 and len(list(tmp_path.iterdir())) <= 4
    steps = list(zip(*ranks, strict=True))
    assert {batch.bucket_key for batch, _ in steps} == {2.5, 5, 9}
    for one, other in steps:
        assert one.bucket_key == other.bucket_key >= one["audio"].shape[1] / 30
        assert one["audio"].shape[1] == one.lengths["audio"].max()


def test_a_stated_count_of_items_also_sets_the_width():
    data = Dataset.from_arrays({"ids": [np.ones(n) for n in range(1, 9)], "n": np.arange(1, 9)})
    loader = Loader(data, 2, batching=Buckets("ids", [3, 8], length="n"), workers=0)
    assert [batch["ids"].shape[1] for batch in loader] == [3, 8, 8, 8]


@pytest.mark.parametrize(
    ("seconds", "batching", "problem"),
    [
        ([1, 40.5], TokenBudget("audio", 30, length="duration"), "record 1.*length of 40.5, but .* is 30"),
        (
            [1, 2, -1.0],
            Buckets("audio", length="duration"),
            "record 2, field 'duration': is -1.0, which is no",
        ),
        ([1], Buckets("audio", length="audio"), "Name a field with one number"),
        ([1], Buckets("audio", length="seconds"), "no field 'seconds'"),
    ],
)
def test_a_wrong_length_is_explained(tmp_path, seconds, batching, problem):
    with pytest.raises((ConfigError, DataError), match=problem):
        len(Loader(clips(tmp_path, np.array(seconds)), 2, batching=batching, workers=0))


@pytest.mark.parametrize("length", [None, ["m", "n"]])
def test_several_fields_share_a_budget(length):
    sizes = np.random.default_rng(1).integers(0, 100, (2, 3000))
    chosen, rejected = ([np.ones(size) for size in each] for each in sizes)
    data = Dataset.from_arrays({"chosen": chosen, "rejected": rejected, "m": sizes[0], "n": sizes[1]})
    batching = TokenBudget(["chosen", "rejected"], 1000, length=length)
    batches = list(Loader(data, 100, shuffle=True, batching=batching, workers=0))
    assert sorted(np.concatenate([batch.index for batch in batches])) == list(range(3000))
    assert max(batch["chosen"].size + batch["rejected"].size for batch in batches) <= 1000
    assert sum(batch.global_tokens for batch in batches) == sizes.sum() > 0.8 * 1000 * len(batches)
    with pytest.raises(DataError, match=r"chosen and rejected.*budget is 150"):
        len(Loader(data, 100, batching=TokenBudget(["chosen", "rejected"], 150, length=length), workers=0))


def steps_of(ranks, limit=None):
    """Each step's real records, once it is checked to have one group."""
    found = []
    for batches in zip(*(itertools.islice(rank, limit) for rank in ranks), strict=True):
        assert (
            len({json.dumps(np.asarray(each).tolist()) for batch in batches for each in batch["group"]}) == 1
        )
        found.append(sorted(n for batch in batches for n in batch.index[batch.mask].tolist()))
        assert {batch.global_count for batch in batches} == {len(found[-1])}
    return found


@pytest.mark.parametrize("seed", range(12))
def test_group_by_gives_each_record_once_through_any_resizes(seed):
    draw = random.Random(seed)
    numbers = draw.choices(range(5), [9, 5, 3, 1, 0.2], k=draw.randint(1, 150))
    values = [draw.choice([int, str, lambda n: [n, 512]])] * len(numbers)
    data = Dataset.from_arrays({"group": [kind(n) for kind, n in zip(values, numbers, strict=True)]})
    options = {"shuffle": seed % 3 > 0, "last_batch": draw.choice(["pad", "discard"]), "workers": 0}

    def ranks(size, world_size):
        return Loader(data, size, batching=GroupBy("group"), **options).split(world_size)

    whole = steps_of(first := ranks(6, 1))
    assert len(first[0]) == len(whole) == first[0].total_steps(1) and steps_of(ranks(2, 3)) == whole
    rounding = 5 * (options["last_batch"] == "pad")
    assert len(whole) == sum((count + rounding) // 6 for count in Counter(numbers).values())

    seen, state = [], ranks(1, 1)[0].state_dict()
    while state["epoch"] == 0 and not state["ended"]:
        job = ranks(size := draw.randint(1, 3), world_size := draw.randint(1, 3))
        for rank in job:
            rank.load_state_dict(json.loads(json.dumps(state)))
        left, steps = job[0].remaining, steps_of(job, taken := draw.randint(1, 4))
        assert len(steps) == min(left, taken)
        seen, state = seen + list(itertools.chain(*steps)), job[0].state_dict()
    missed = Counter(numbers[n] for n in set(range(len(numbers))) - set(seen))
    assert len(set(seen)) == len(seen)
    assert max(missed.values(), default=0) < (1 if options["last_batch"] == "pad" else size * world_size)


def test_group_by_reads_before_a_map_and_works_on_cached_shards(tmp_path):
    stored = open_kind(write_kind(tmp_path / "data", "parquet"), "parquet")
    data = Dataset.zip(stored, group=Dataset.from_arrays(np.arange(300) % 7))
    data = data.map(lambda record: record | {"image": np.ones((record["group"] + 1, 2))})
    options = {"shuffle": True, "shuffle_window": 50, "batching": GroupBy("group")}
    with Loader(data, 8, workers=2, **options) as loader:
        assert digests(loader, 2) == digests(Loader(data, 8, workers=0, **options), 2)
        assert all(batch["image"].all() for batch in loader)


def test_group_by_refuses_what_would_break_its_promise():
    data = Dataset.from_arrays({"group": [0, 0, 1, 1], "id": [0, 1, 2, 3]})
    with pytest.raises(ConfigError, match="roll_over"):
        Loader(data, 2, batching=GroupBy("group"), last_batch="roll_over")
    with pytest.raises(DataError, match=r"record 1, field 'group': differs.*another name"):
        list(
            Loader(data.map(lambda record: {"group": record["id"]}), 2, batching=GroupBy("group"), workers=0)
        )
    next(iter(loader := Loader(data, 2, batching=GroupBy("group"), workers=0)))
    with pytest.raises(StateError, match="outside the data"):
        loader.load_state_dict(loader.state_dict() | {"consumed": 1})
    with pytest.raises(ConfigError, match="never give a batch"):
        next(Loader(data, 3, batching=GroupBy("group"), last_batch="discard", workers=0).forever())


@pytest.mark.parametrize(
    ("text", "batching"),
    [
        ("{GroupBy: id}", GroupBy("id")),
        (
            "{TokenBudget: {field: [tokens, id], budget: 2.5, length: [id, x]}}",
            TokenBudget(["tokens", "id"], 2.5, length=["id", "x"]),
        ),
        (
            "{Buckets: {field: tokens, boundaries: [1.5, 4], length: id}}",
            Buckets("tokens", [1.5, 4], length="id"),
        ),
    ],
)
def test_a_config_has_them(tmp_path, text, batching):
    write_kind(tmp_path / "data", "parquet")
    (path := tmp_path / "a.yaml").write_text(f"{{dataset: {{files: data}}, batch_size: 2, batching: {text}}}")
    assert Loader.from_config(path)._settings.batching == batching
