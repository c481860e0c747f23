import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from loader import ConfigError, DataError, Dataset, Field, Loader
from tests.writers import example, write_tfrecord

ROWS = [[1, 2, 3], [4], [5, 6, 7, 8, 9], [10, 11]]


@pytest.fixture
def path(tmp_path):
    return write_tfrecord(tmp_path / "rows.tfrecord", [example(x=row, same=[1, 2]) for row in ROWS])


def loader_of(path, **options):
    return Loader(Dataset(path, fields={"x": Field(**options)}), 2, workers=0)


@pytest.mark.parametrize(
    ("options", "widths"),
    [({}, [3, 5]), ({"pad_multiple": 4}, [4, 8]), ({"pad_to": 6}, [6, 6]), ({"pad_to": [16, 3, 7]}, [3, 7])],
)
@pytest.mark.parametrize("side", ["right", "left"])
def test_rows_are_padded_to_the_width_and_on_the_side_asked_for(path, options, widths, side):
    for step, batch in enumerate(loader_of(path, pad=-1, pad_side=side, **options)):
        rows = ROWS[2 * step : 2 * step + 2]
        fills = [[-1] * (widths[step] - len(row)) for row in rows]
        assert batch["x"].tolist() == [
            r + f if side == "right" else f + r for r, f in zip(rows, fills, strict=True)
        ]
        assert batch.lengths["x"].tolist() == list(map(len, rows))


@pytest.mark.parametrize("option", ["pad_to", "max_length"])
def test_a_row_that_is_too_long_is_named_or_skipped(path, option):
    with pytest.raises(
        DataError, match=f"record 2, .*'x': has 5 items, but {option} allows 4.*truncate=True"
    ):
        list(loader_of(path, **{option: 4}))
    lenient = Loader(Dataset(path, fields={"x": Field(**{option: 4})}), 4, workers=0, on_error="skip")
    assert next(iter(lenient)).mask.tolist() == [True, True, False, True]


@pytest.mark.parametrize(("truncate", "kept"), [(True, [5, 6]), ("right", [5, 6]), ("left", [8, 9])])
def test_truncation_is_the_same_in_a_batch_and_in_one_record(path, truncate, kept):
    loader = loader_of(path, max_length=2, truncate=truncate)
    last = list(loader)[-1]
    assert last["x"][0].tolist() == loader.dataset[2]["x"].tolist() == kept
    assert last.lengths["x"].tolist() == [2, 2]


@given(
    st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=1, max_size=6),
    st.sampled_from(["right", "left"]),
    st.sampled_from(["right", "left"]),
)
def test_several_axes_are_cut_and_padded_each_by_its_own_rule(shapes, side, cut):
    rows = [np.arange(1, a * 2 * b + 1, dtype=np.int16).reshape(a, 2, b) for a, b in [*shapes, (6, 6)]]
    field = Field(
        shape=(None, 2, None),
        pad_to={0: 4},
        pad_multiple={2: 2},
        max_length={2: 3},
        truncate=cut,
        pad_side=side,
    )
    (batch,) = Loader(Dataset.from_arrays({"x": rows}, fields={"x": field}), len(rows), workers=0)
    for row, found, lengths in zip(rows, batch["x"], batch.lengths["x"], strict=True):
        kept = row[:4, :, :3] if cut == "right" else row[-4:, :, -3:]
        spare = [(0, full - size) for full, size in zip((4, 2, 4), kept.shape, strict=True)]
        assert found.tolist() == np.pad(kept, spare if side == "right" else [s[::-1] for s in spare]).tolist()
        assert lengths.tolist() == [kept.shape[0], kept.shape[2]]


def test_a_length_option_makes_an_axis_vary_that_the_sample_shows_as_fixed(path):
    for data in (
        Dataset(path, fields={"same": Field(pad_to=3)}),
        Dataset.from_arrays({"same": np.array([[1, 2]])}, fields={"same": Field(pad_to=3)}),
        Dataset(path).map(lambda row: {"same": row["same"]}, fields={"same": Field(pad_to=3)}),
    ):
        loader = Loader(data, 1, workers=0)
        assert next(iter(loader))["same"].tolist() == [[1, 2, 0]]
        assert loader.describe()[0].shape == (1, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pad_side": "middle"}, "'right', 'left'"),
        ({"pad_to": 0}, "above 0"),
        ({"pad_to": []}, "above 0"),
        ({"pad_multiple": [2, 4]}, "above 0"),
        ({"max_length": {-1: 3}}, "axes"),
        ({"truncate": True}, "max_length or pad_to"),
        ({"pad_to": 8, "pad_multiple": 2}, "one of them"),
        ({"pad_to": 8, "shape": (3,)}, "no such axis"),
        ({"pad_to": {1: 8}}, "no such axis"),
    ],
)
def test_options_that_make_no_sense_are_refused(path, options, message):
    with pytest.raises(ConfigError, match=message):
        list(loader_of(path, **options))


def test_text_is_never_padded():
    with pytest.raises(ConfigError, match="Leave out max_length"):
        Dataset.from_arrays({"x": ["a"]}, fields={"x": Field(max_length=3)})


def test_the_options_survive_pickling_and_repr_and_come_from_a_config(path):
    field = Field("x", pad_side="left", pad_to={0: [4, 2]}, max_length=3, truncate=True)
    assert pickle.loads(pickle.dumps(field)) == eval(repr(field)) == field != Field("x")
    config = path.with_name("loader.yaml")
    config.write_text(
        f"batch_size: 2\nworkers: 0\ndataset:\n  files: {path.name}\n  fields:\n"
        "    x: {pad_side: left, pad_to: {0: [2, 4]}, max_length: 3, truncate: true}\n"
        "    y: {source: x, pad_to: 2, truncate: left}\n"
    )
    batch = list(Loader.from_config(config))[-1]
    assert (batch["x"].tolist(), batch["y"].tolist()) == ([[0, 5, 6, 7], [0, 0, 10, 11]], [[8, 9], [10, 11]])
