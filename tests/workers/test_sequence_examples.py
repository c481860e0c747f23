import pytest

from loader import DataError, Dataset, Field, Loader
from tests.writers import nested, sequence_example, write_tfrecord


def clip(i, **changes):
    lists = {
        "frames": [[i + 0.5, float(step)] for step in range(i % 3)],
        "ids": [[step] for step in range(i % 2 + 1)],
        "words": [list(range(step)) for step in range(i % 4)],
        "pairs": [[b"a", b"%d" % i]] * (i % 2),
    }
    return sequence_example({"ids": [i]}, **lists | changes)


@pytest.mark.parametrize("workers", [0, 2])
def test_lists_are_shaped_by_their_steps_and_padded(tmp_path, workers):
    data = Dataset(write_tfrecord(tmp_path / "data", map(clip, range(4))))
    (batch,) = Loader(data, 4, workers=workers)
    assert list(batch) == ["ids", "frames", "feature_lists/ids", "pairs", "words", "words/step_lengths"]
    assert (batch["ids"].tolist(), batch.lengths["feature_lists/ids"].tolist()) == (
        [0, 1, 2, 3],
        [1, 2, 1, 2],
    )
    assert batch["frames"].tolist()[1:3] == [[[1.5, 0], [0, 0]], [[2.5, 0], [2.5, 1]]]
    assert batch["pairs"] == [[], [[b"a", b"1"]], [], [[b"a", b"3"]]]
    assert (batch["words"][3].tolist(), batch["words/step_lengths"][3].tolist()) == ([0, 0, 1], [0, 1, 2])
    assert batch.lengths["words/step_lengths"].tolist() == [0, 1, 2, 3]


def test_fields_reshape_join_and_reinterpret_steps(tmp_path):
    fields = {
        "grid": Field("frames", dtype="float16", shape=(None, 2, 1)),
        "flat": Field("frames", shape=(None,)),
        "sizes": "frames/step_lengths",
        "letters": Field("pairs", dtype="uint8"),
    }
    record = Dataset(write_tfrecord(tmp_path / "data", map(clip, range(6))), fields=fields)[5]
    assert {name: value.tolist() for name, value in record.items()} == {
        "grid": [[[5.5], [0]], [[5.5], [1]]],
        "flat": [5.5, 0, 5.5, 1],
        "sizes": [2, 2],
        "letters": list(b"a5"),
    }


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        (clip(1, frames=[[1.0], [1.0, 2.0, 3.0]]), r"a step of 1 values, .* takes 2.*'frames/step_lengths'"),
        (clip(1, ids=[[1, 2], []]), "a step of 2 values"),
        (clip(1, frames=[[1.0, 2.0], [1, 2]]), "holds int64, but the schema has float32"),
        (
            clip(1, rare=[[7]]),
            r"'rare': is a feature list that was not in the sample.*Field\('feature_lists/rare'",
        ),
        (
            clip(1) + nested(2, nested(1, nested(1, b"words") + nested(2, nested(1, b"\x08")))),
            "not well formed",
        ),
    ],
    ids=["uneven steps", "not one item", "another type", "unseen", "damaged"],
)
def test_a_record_that_the_sample_did_not_foretell_is_named(tmp_path, odd, message):
    records = [odd if i == 5 else clip(i) for i in range(12_000)]
    path = write_tfrecord(tmp_path / "data", records)
    with pytest.raises(DataError, match=f"record 5, .*{message}"):
        list(Loader(Dataset(path), 100, workers=0))


def test_a_list_that_the_sample_lacks_can_be_named(tmp_path):
    path = write_tfrecord(
        tmp_path / "data", [clip(i, rare=[[7]]) if i == 5 else clip(i) for i in range(12_000)]
    )
    rare = Dataset(path, fields={"rare": Field("feature_lists/rare", dtype="int64", shape=(None,))})
    assert (rare[4]["rare"].tolist(), rare[5]["rare"].tolist()) == ([], [7])
