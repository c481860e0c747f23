import itertools
import json

import numpy as np
import pytest

from loader import Buckets, ConfigError, DataError, Dataset, Field, Loader, Packed, StateError, TokenBudget
from tests.helpers import digests, indices
from tests.loader.planners import KINDS, sequences
from tests.writers import example, write_tfrecord


def of_lengths(lengths, **options):
    rows = [np.arange(1, n + 1, dtype=np.int32) for n in lengths]
    fields = {"x": Field(shape=(None,), **options), "y": Field("x", shape=(None,), pad=-100), "id": "id"}
    return Dataset.from_arrays({"x": rows, "id": np.arange(len(rows))}, fields=fields)


@pytest.fixture(scope="module")
def realistic():
    return of_lengths(
        np.clip(np.random.default_rng(0).lognormal(np.log(100), 0.7, 12_000).astype(int), 1, 512)
    )


def waste(batches):
    real = [(batch.lengths["x"][batch.mask].sum(), batch["x"][batch.mask].size) for batch in batches]
    return 1 - sum(used for used, _ in real) / sum(size for _, size in real)


@pytest.mark.parametrize(
    ("batching", "rows", "least", "most"),
    [
        (None, 32, 0.6, 0.8),
        (Buckets("x"), 32, 0, 0.05),
        (TokenBudget("x", 4096), 256, 0, 0.02),
        (Packed("x", 2048), 4, 0, 0.01),
        (Packed("x", 2048, method="concat"), 4, 0, 0.002),
    ],
)
def test_padding_waste_is_small(realistic, batching, rows, least, most):
    ranks = Loader(realistic, rows, shuffle=True, batching=batching, workers=0).split(2)
    assert least <= waste(itertools.chain(*ranks)) <= most


@pytest.mark.parametrize(
    ("options", "boundaries", "widths"),
    [
        ({}, None, range(513)),
        ({"pad_multiple": 64}, None, range(64, 513, 64)),
        ({}, [600, 90, 200], [90, 200, 600]),
    ],
)
def test_all_ranks_pad_a_step_and_its_labels_to_the_bucket_key(options, boundaries, widths):
    data = of_lengths(np.random.default_rng(1).integers(1, 513, 500), **options)
    ranks = Loader(data, 4, shuffle=True, batching=Buckets("x", boundaries), workers=0).split(3)
    keys = []
    for step in zip(*ranks, strict=True):
        longest = max(batch.lengths["x"].max() for batch in step)
        keys.append(min(width for width in widths if width >= longest))
        assert {(b.bucket_key, b["x"].shape[1], b["y"].shape[1]) for b in step} == {(keys[-1],) * 3}
    assert ranks[0].default_bucket_key == max(keys)
    assert sorted(keys) != keys != sorted(keys, reverse=True)
    assert Loader(data, 4).default_bucket_key is next(iter(Loader(data, 4, workers=0))).bucket_key is None


def test_buckets_stay_tight_and_exact_through_any_number_of_resizes(realistic):
    state, batches = None, []
    for turn in range(13):
        loader = Loader(realistic, 40 + turn, shuffle=True, batching=Buckets("x"), workers=0)
        if state:
            loader.load_state_dict(json.loads(state))
        batches += itertools.islice(loader, 2 if turn < 12 else None)
        state = json.dumps(loader.state_dict())
        assert len(state) < 1024
        assert turn > 7 or waste(batches[-2:]) < 0.1
    assert sorted(i for batch in batches for i in batch["id"][batch.mask]) == list(range(12_000))


def test_what_buckets_discard_is_the_end_of_the_order_and_not_the_longest(realistic):
    plain, sorted_ = (
        indices(Loader(realistic, 700, shuffle=True, last_batch="discard", batching=batching, workers=0))
        for batching in (None, Buckets("x"))
    )
    assert plain != sorted_
    assert sorted(itertools.chain(*plain)) == sorted(itertools.chain(*sorted_))


@pytest.mark.parametrize("options", [{}, {"pad_multiple": 64}, {"pad_to": [100, 1000, 2048]}])
def test_no_batch_exceeds_its_budget_and_ranks_take_equal_steps(options):
    """R04 and R32."""
    lengths = np.geomspace(2, 2048, 301).astype(int)
    batching = TokenBudget("x", 4100)
    ranks = [
        list(r)
        for r in Loader(of_lengths(lengths, **options), 50, shuffle=True, batching=batching, workers=0).split(
            4
        )
    ]
    batches = list(itertools.chain(*ranks))
    assert len(set(map(len, ranks))) == 1
    assert max(batch["x"].size for batch in batches) in range(4000, 4101)
    assert max(len(batch.index) for batch in batches) in range(41, 51)
    assert sorted(i for batch in batches for i in batch["id"][batch.mask]) == list(range(301))


@pytest.mark.parametrize(
    ("batching", "message"),
    [
        (TokenBudget("x", 8), "token budget is 8"),
        (Packed("x", 8), "row holds 8.*method='concat'"),
        (Buckets("x", [4, 8]), "boundaries is 8"),
    ],
)
def test_a_record_that_is_too_long_is_named_before_the_first_batch(tmp_path, batching, message):
    path = write_tfrecord(tmp_path / "rows", [example(x=[1] * n) for n in (3, 8, 9, 2, 12)])
    with pytest.raises(DataError, match=f"rows, record 2, .*'x': has 9 items.*{message}.*max_length=8"):
        len(Loader(Dataset(path), 2, batching=batching, workers=0))
    cut = Dataset(path, fields={"x": Field(max_length=8, truncate=True)})
    assert sum(b.lengths["x"][b.mask].sum() for b in Loader(cut, 2, batching=batching, workers=0)) == 29


def test_a_packed_batch_has_all_that_attention_needs():
    data = Dataset.from_arrays(
        {
            "x": [[1, 2, 3], [4, 5], [6, 7, 8, 9], []],
            "frames": [np.full((n, 2), n) for n in (3, 2, 4, 0)],
            "boxes": [[7], [], [8, 9], []],
            "name": ["a", "b", "c", "d"],
        },
        fields={"x": Field(pad=-1), "frames": "frames", "boxes": "boxes", "name": "name"},
    )
    loader = Loader(data, 2, batching=Packed("x", 5, companions=["frames"]), workers=0)
    (batch,) = loader
    assert batch["x"].tolist() == [[1, 2, 3, 4, 5], [6, 7, 8, 9, -1]]
    assert batch["frames"][:, :, 1].tolist() == [[3, 3, 3, 2, 2], [4, 4, 4, 4, 0]]
    assert batch.segment_ids.tolist() == [[1, 1, 1, 2, 2], [1, 1, 1, 1, 0]]
    assert batch.positions.tolist() == [[0, 1, 2, 0, 1], [0, 1, 2, 3, 0]]
    assert (batch.cu_seqlens.tolist(), batch.cu_seqlens.dtype, batch.max_seqlen) == (
        [0, 3, 5, 9, 10],
        "int32",
        4,
    )
    assert (batch.index.tolist(), batch["name"]) == ([[0, 1], [2, 3]], [["a", "b"], ["c", "d"]])
    assert batch["boxes"].tolist() == [[[7, 0], [0, 0]], [[8, 9], [0, 0]]]
    assert (batch.lengths["x"].tolist(), batch.lengths["boxes"].tolist()) == ([5, 4], [[1, 0], [2, 0]])
    assert [each.shape for each in loader.describe()] == [(2, 5), (2, 5, 2), (2, None, None), (2, None)]
    assert batch.to_arrow().num_rows == 2
    with pytest.raises(DataError, match=r"record 0, field 'boxes': has 1 items, but 'x' has 3.*companions="):
        list(Loader(data, 2, batching=Packed("x", 5), workers=0))


def test_concatenated_rows_are_full_and_say_where_their_segments_come_from():
    first, last = Loader(of_lengths([3, 7, 1]), 2, batching=Packed("x", 4, method="concat"), workers=0)
    assert first["x"].tolist() == [[1, 2, 3, 1], [2, 3, 4, 5]]
    assert (first.index.tolist(), first.segment_offsets.tolist()) == ([[0, 1], [1, -1]], [[0, 0], [1, 0]])
    assert first.positions.tolist() == [[0, 1, 2, 0], [0, 1, 2, 3]]
    assert (last["y"][0].tolist(), last.mask.tolist(), last.global_tokens) == (
        [6, 7, 1, -100],
        [True, False],
        3,
    )


@pytest.mark.parametrize("output", ["torch", "arrow"])
def test_packed_batches_come_as_tensors_or_arrow_too(output):
    pytest.importorskip("torch" if output == "torch" else "pyarrow")
    data = Dataset.concat(of_lengths([3, 2]), of_lengths([4]))
    (batch,) = Loader(data, 2, batching=Packed("x", 5), output=output, workers=0)
    for value in (
        batch["x"],
        batch.index,
        batch.source,
        batch.segment_ids,
        batch.positions,
        batch.cu_seqlens,
    ):
        assert type(value).__module__.startswith("torch" if output == "torch" else "pyarrow")
    assert batch.cu_seqlens.tolist() == [0, 3, 5, 9, 10]


@pytest.mark.parametrize(
    "batching", [Buckets("x"), TokenBudget("x", 8), Packed("x", 8), Packed("x", 3, method="concat")]
)
def test_bad_records_are_skipped_and_their_neighbours_arrive(batching):
    fields = {"x": Field(max_length=5), "small": Field(dtype="int8")}
    rows = [[1, 1], [2] * 6, [3, 3, 3, 3], [4], [5, 5]]
    data = Dataset.from_arrays({"x": rows, "small": [0, 0, 999, 0, 0]}, fields=fields)
    loader = Loader(data, 2, batching=batching, on_error="skip", workers=0)
    found = np.concatenate([batch["x"][batch.mask].ravel() for batch in loader])
    assert sorted(found[found > 0]) == [1, 1, 4, 5, 5]
    assert (sorted(each["index"] for each in loader.stats()["skipped"]), loader.stats()["records"]) == (
        [1, 2],
        3,
    )
    with pytest.raises(DataError, match=r"record 1.*max_length"):
        len(Loader(data, 2, batching=batching, workers=0))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batching": None}, "batching=None"),
        ({"batching": TokenBudget("x", 21)}, r"saved with batching=TokenBudget\('x', 20"),
        ({"batch_size": 5}, "batch_size=4.*batch_size=5"),
        ({"dataset": of_lengths(range(10), pad_multiple=2)}, "other lengths"),
    ],
)
def test_a_state_needs_the_same_plan(change, message):
    options = {
        "dataset": of_lengths(range(10)),
        "batch_size": 4,
        "batching": TokenBudget("x", 20),
        "workers": 0,
    }
    loader = Loader(**options)
    next(iter(loader))
    with pytest.raises(StateError, match=message):
        Loader(**options | change).load_state_dict(loader.state_dict())


@pytest.mark.parametrize("sorting", [[0, 8], [0, 8, 0, 0], [0, 99, 0, 2], [4, 4, 0, 2], "0 8 0 2"])
def test_a_damaged_sorting_is_refused(sorting):
    loader = KINDS["buckets"].loader(23, 2)
    next(iter(loader))
    with pytest.raises(StateError, match="not a loader's state"):
        loader.load_state_dict(loader.state_dict() | {"sorting": sorting})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: "buckets", "Give Buckets"),
        (lambda: Buckets("token"), "Did you mean 'tokens'"),
        (lambda: Buckets("id"), "list of numbers"),
        (lambda: Buckets("tokens", []), "boundaries"),
        (lambda: TokenBudget("tokens", 0), "budget is 0"),
        (lambda: Packed("tokens", 9, method="cat"), "Did you mean 'concat'"),
        (lambda: Packed("tokens", 9, companions=["id"]), "Only numbers can be packed"),
        (lambda: Packed("tokens", 9, companion="id"), "Did you mean 'companions'"),
    ],
)
def test_batching_that_makes_no_sense_is_refused(make, message):
    with pytest.raises(ConfigError, match=message):
        next(iter(Loader(sequences(5), 2, batching=make(), workers=0)))


def test_a_framework_that_keeps_an_old_length_is_warned():
    loader = KINDS["best fit"].loader(40, 1, shuffle=True)
    len(loader)
    with pytest.warns(UserWarning, match="With batching.*reload_dataloaders"):
        list(map(loader.sampler.set_epoch, range(9)))


def test_workers_give_the_same_bytes_for_every_planner():
    for kind in KINDS.values():
        with kind.loader(200, 3, shuffle=True, workers=2) as loader:
            assert digests(loader, 2) == digests(kind.loader(200, 3, shuffle=True), 2)


PINNED = {
    "buckets": ([3, 21, 5, 0, 8, 1, 11, 17, 4, 22, 12, 7], "1e8c7d92"),
    "budget": ([8, 1, 5, 11, 0, 17, 3, 21, 9, 22], "1e8c7d92"),
    "best fit": ([8, 5, 1, 3, 11, 17, 21, 0, 4, 22, 9, 15], "1e8c7d92"),
    "concat": ([5, 1, 1, 3, 17, 17, 17, 21, 8, 8, 11, 11], "1e8c7d92"),
    "mix": ([1, 6, 15, 21, 4, 5, 7, 18, 17, 0, 3, 2], None),
    "mix in buckets": ([9, 4, 5, 0, 8, 1, 18, 2, 11, 6, 3, 7], "9ead6ae1"),
    "packed mix": ([0, 5, 9, 9, 8, 8, 1, 1, 1, 4, 4, 18], "1e8c7d92"),
}


@pytest.mark.parametrize("name", [name for name in KINDS if name != "plain"])
def test_plans_never_change_between_releases(name):
    loader = KINDS[name].loader(23, 2, shuffle=True, seed=7)
    loader.set_epoch(3)
    found = [i for batch in itertools.islice(loader, 6) for i in batch.index.ravel().tolist() if i >= 0]
    assert (found[:12], loader.state_dict()["lengths"]) == PINNED[name]
