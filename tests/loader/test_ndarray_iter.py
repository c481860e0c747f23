import copy
import json

import ml_dtypes
import numpy as np
import pytest

from loader import ConfigError, DataBatch, DataDesc, Loader, NDArrayIter, StateError
from tests.reference import REFERENCE, needs_reference


def counting(n=10, batch_size=4, handle="pad", **options):
    return NDArrayIter(np.arange(n), np.arange(n) + 100, batch_size, last_batch_handle=handle, **options)


def rows(iterator):
    return [(batch.data[0].tolist(), batch.pad) for batch in iterator]


def replay(iterator, step):
    """The batches of one of the recorded steps, and whether it met the end."""
    if step["op"] in ("reset", "hard_reset"):
        return getattr(iterator, step["op"])()
    batches = []
    while len(batches) != step.get("k"):
        if (batch := next(iterator, None)) is None:
            return batches, True
        assert (batch.label[0] - 100).tolist() == batch.index.tolist() == batch.data[0].tolist()
        batches.append({"rows": batch.data[0].tolist(), "pad": batch.pad})
    return batches, False


class RollingOver:
    """What roll_over should do where MXNet goes wrong: keep every row that is waiting."""

    def __init__(self, n, batch_size):
        self.n, self.size, self.queue, self.carried, self.state = n, batch_size, list(range(n)), 0, "start"

    def __next__(self):
        if len(self.queue) < self.size:
            self.state = "end"
            raise StopIteration
        taken, self.queue, self.state = np.array(self.queue[: self.size]), self.queue[self.size :], "middle"
        pad, self.carried = self.carried, 0
        return DataBatch([taken], [taken + 100], pad, taken)

    def reset(self, keeps=True):
        if self.state != "start" or not keeps:
            kept = self.queue if keeps and self.state == "end" else []
            self.queue, self.carried, self.state = kept + list(range(self.n)), len(kept), "start"

    def hard_reset(self):
        self.reset(keeps=False)


@needs_reference
def test_it_replays_mxnet_and_keeps_the_rows_that_mxnet_loses():
    cases = json.loads((REFERENCE / "ndarrayiter/python-1.9.1.json").read_text())["cases"]
    assert len(cases) > 300
    for case in cases:
        iterator = counting(case["n"], case["batch_size"], case["last_batch_handle"])
        model = RollingOver(case["n"], case["batch_size"])
        for number, step in enumerate(case["steps"]):
            recorded = (step["batches"], step["stopped"]) if "batches" in step else None
            found, modelled = replay(iterator, step), replay(model, step)
            is_sound = number < case.get("upstream_bug_step", len(case["steps"]))
            assert found == (recorded if is_sound else modelled), case
            assert is_sound or number > case["upstream_bug_step"] or found != recorded or "error" in step


def test_the_three_modes_and_their_pad_counts():
    assert rows(counting())[-1] == ([8, 9, 0, 1], 2)
    assert rows(counting(4, 9)) == [([0, 1, 2, 3, 0, 1, 2, 3, 0], 5)]
    assert len(rows(counting(handle="discard"))) == 2
    rolling = counting(handle="roll_over")
    assert len(rows(rolling)) == 2 and rows(rolling) == []
    rolling.reset()
    rolling.reset()
    assert rows(copy.deepcopy(rolling)) == [([8, 9, 0, 1], 2), ([2, 3, 4, 5], 0), ([6, 7, 8, 9], 0)]
    rolling.hard_reset()
    assert rows(rolling)[0] == ([0, 1, 2, 3], 0)


@pytest.mark.parametrize("ask", [None, "has_next", "iter_next"])
def test_rows_are_carried_only_once_the_end_has_been_reported(ask):
    iterator = counting(handle="roll_over")
    assert iterator.has_next() and iterator.has_next()
    assert [iterator.next().index[0] for _ in range(2)] == [0, 4]
    assert not (ask and getattr(iterator, ask)())
    iterator.reset()
    assert iterator.iter_next()
    expected = [8, 9, 0, 1] if ask else [0, 1, 2, 3]
    assert (iterator.getlabel()[0] - 100).tolist() == iterator.getdata()[0].tolist() == expected
    assert (iterator.getindex().tolist(), iterator.getpad()) == (expected, 2 if ask else 0)


@pytest.mark.parametrize("workers", [0, 2])
def test_shuffled_ranks_share_each_epoch_as_a_loaders_do(numbered, workers):
    for rank in range(3):
        options = {"shuffle": True, "seed": 5, "rank": rank, "world_size": 3}
        loader = Loader(numbered(50), 4, last_batch="roll_over", workers=0, **options)
        with counting(50, 4, "roll_over", workers=workers, **options) as iterator:
            for _ in range(3):
                assert rows(iterator) == [(batch["id"].tolist(), batch.carried) for batch in loader]
                iterator.reset()


def test_a_launchers_rank_is_used_only_when_asked_for(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert rows(counting())[0][0] == [0, 1, 2, 3]
    assert rows(counting(world_size=2))[0][0] == [1, 3, 5, 7]


def test_arrays_are_named_sorted_and_described_as_in_mxnet():
    images, ids = np.zeros((10, 3, 2), np.uint8), np.full(10, 2**24 + 1)
    iterator = NDArrayIter([images, ids], {"z": ids, "a": np.ones(10, ml_dtypes.bfloat16)}, 4)
    assert iterator.provide_data == [("_0_data", (4, 3, 2)), ("_1_data", (4,))]
    assert [(d.name, d.dtype, d.layout) for d in iterator.provide_label] == [
        ("a", "bfloat16", "NCHW"),
        ("z", "int64", "NCHW"),
    ]
    assert (iterator.data_shapes, iterator.label_shapes) == (
        dict(iterator.provide_data),
        {"a": (4,), "z": (4,)},
    )
    assert iterator.init_data[0][0].shape == (10, 3, 2) and iterator.init_label[1][1] is ids
    assert (iterator.num_data, iterator.num_source, iterator.batch_size, iterator.default_bucket_key) == (
        10,
        4,
        4,
        None,
    )
    batch = iterator.next()
    assert [array.dtype for array in batch.data + batch.label] == ["uint8", "int64", "bfloat16", "int64"]
    assert batch.data[1].tolist() == [2**24 + 1] * 4
    assert str(batch) == "DataBatch: data shapes: [(4, 3, 2), (4,)] label shapes: [(4,), (4,)]"

    alone = NDArrayIter(ids, data_name="x")
    assert (alone.provide_data, alone.provide_label, alone.next().label) == ([("x", (1,))], [], [])
    assert NDArrayIter(ids, [ids]).provide_label[0].name == "softmax_label"


def test_changing_a_batch_leaves_the_arrays_alone():
    iterator = counting()
    iterator.next().data[0][:] = -1
    assert iterator.data[0][1].tolist() == list(range(10))


def test_a_description_unpacks_copies_and_finds_its_batch_axis():
    name, shape = described = DataDesc("tokens", [7, 2], np.int32, "TN")
    assert (name, shape, repr(copy.deepcopy(described))) == (
        "tokens",
        (7, 2),
        "DataDesc[tokens,(7, 2),int32,TN]",
    )
    assert [DataDesc.get_batch_axis(layout) for layout in ("TN", "CHW", None)] == [1, -1, 0]
    assert [desc.dtype for desc in DataDesc.get_list([("a", (1,))], [("a", np.int8)])] == [np.int8]


def test_any_loader_describes_its_batches_before_the_first(mixed):
    loader = Loader(mixed, 7, workers=0)
    described = {desc.name: (desc.shape, desc.dtype) for desc in loader.describe()}
    assert loader.stats()["batches"] == 0 and list(described) == list(next(iter(loader)))
    assert (described["image"], described["tokens"]) == (((7, 16, 16, 8), "uint8"), ((7, None), "int32"))
    assert (described["name"], described["tags"]) == (((7,), str), ((7, None), bytes))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones(10), np.ones(9)), "'label softmax_label' has 9 rows, but 'data data' has 10"),
        (
            (np.ones(10), None, 2, False, "rollover"),
            "last_batch_handle is 'rollover'. Did you mean 'roll_over'",
        ),
        ((None,), "data is empty"),
        (([1, 2, 3],), "A list is taken for a list of arrays"),
        ((np.ones(10), None, 0), "batch_size is 0"),
    ],
)
def test_bad_input_is_explained(arguments, message):
    with pytest.raises(ConfigError, match=message):
        NDArrayIter(*arguments)


def test_there_is_no_data_before_the_first_batch_or_after_the_last():
    iterator = counting()
    for _ in range(2):
        with pytest.raises(StateError, match="iter_next"):
            iterator.getdata()
        list(iterator)
