"""`Field(ragged=True)`."""

import json

import numpy as np
import pyarrow as pa
import pytest

from loader import ConfigError, Dataset, Field, Loader, Packed, TokenBudget
from tests.kinds import tokens_of, write_kind

RAGGED = Field(dtype="int64", ragged=True)


def rows_of(ragged):
    return [part.tolist() for part in np.split(np.asarray(ragged.values), ragged.offsets[1:-1])]


@pytest.mark.parametrize("kind", ["tfrecord", "parquet", "jsonl"])
@pytest.mark.parametrize("batching", [None, TokenBudget("tokens", 90)])
def test_a_batch_has_the_values_with_no_padding(tmp_path, kind, batching):
    data = Dataset(write_kind(tmp_path / "data", kind), fields={"tokens": RAGGED})
    with Loader(data, 16, shuffle=True, batching=batching, workers=2) as loader:
        for batch in loader:
            values, offsets = batch["tokens"]
            assert rows_of(batch["tokens"]) == list(map(tokens_of, batch.index.tolist()))
            assert (offsets[0], offsets[-1], offsets.dtype) == (0, len(values), np.int64)
            assert np.array_equal(np.diff(offsets), batch.lengths["tokens"])
        assert loader.stats()["padding_items"] == 0


def test_absent_skipped_and_cut_rows_and_further_axes(tmp_path):
    records = [{"ids": [1, 2, 3], "boxes": [[1, 2]] * 2}, {"boxes": [[3, 4]]}, {"ids": [0.5], "boxes": []}]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    fields = {
        "ids": Field(dtype="int8", ragged=True, max_length=2, truncate=True),
        "boxes": Field(ragged=True),
    }
    (batch,) = Loader(Dataset(path, fields=fields), 3, workers=0, on_error="skip")
    assert rows_of(batch["ids"]) == [[1, 2], [], []]
    assert rows_of(batch["boxes"]) == [[[1, 2]] * 2, [[3, 4]], []]


def lists(**options):
    return Dataset.from_arrays(
        {"ids": [np.arange(2), np.arange(2)]}, fields={"ids": Field(ragged=True, **options)}
    )


def test_arrow_has_it_as_a_list_array_over_the_same_memory():
    (batch,), (arrows,) = (Loader(lists(), 2, workers=0, output=output) for output in ("numpy", "arrow"))
    column = batch.to_arrow()["ids"]
    assert column == arrows["ids"] == pa.array([[0, 1]] * 2, pa.large_list(pa.int64()))
    assert column.values.buffers()[1].address == batch["ids"].values.ctypes.data


def test_torch_has_it_as_tensors_for_an_embedding_bag():
    torch = pytest.importorskip("torch")
    (batch,) = Loader(lists().map(dict, fields={"ids": RAGGED}), 2, workers=0, output="torch")
    bag = torch.nn.EmbeddingBag(2, 3, mode="sum", include_last_offset=True)
    assert torch.equal(bag(*batch.to("cpu")["ids"]), bag.weight.sum(0).expand(2, 3))


@pytest.mark.parametrize(
    "make",
    [
        lambda: lists(pad=1),
        lambda: lists(pad_to=4),
        lambda: lists(shape=(2,)),
        lambda: Dataset.from_arrays({"a": ["x"]}, fields={"a": Field(ragged=True)}),
        lambda: Dataset.concat(lists(), Dataset.from_arrays({"ids": [np.arange(2)]})).schema,
        lambda: list(Loader(lists(), 1, workers=0, batching=Packed("ids", 4))),
    ],
)
def test_what_cannot_be_ragged_is_refused(make):
    with pytest.raises(ConfigError, match="ragged"):
        make()
