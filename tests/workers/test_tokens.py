"""`Dataset.tokens`, on files from the formats' own writers."""

import gzip
import pickle
import shutil
import struct

import numpy as np
import pytest

from loader import ConfigError, DataError, Dataset, Loader, Location, Packed
from tests.fixtures.write_tokens import EOS, FOLDER, LENGTHS, documents, loss_mask
from tests.helpers import digests
from tests.stores import Front, files_in
from workers.orders import layout

FILES = {
    "megatron-uint16.bin": ("uint16", 0),
    "megatron-int32.bin": ("int32", 100_000),
    "datatrove-megatron.bin": ("uint16", 0),
    "datatrove-masked.ds": ("uint16", 0),
    "datatrove-uint32.ds": ("uint32", 100_000),
    "dolma-uint16.npy": ("uint16", 0),
    "dolma-uint32.npy": ("uint32", 100_000),
}
FLAT = np.concatenate(documents())
NUMBERS = np.repeat(np.arange(len(LENGTHS)), LENGTHS)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDLOADER_CACHE_DIR", str(tmp_path / ".cache"))


@pytest.fixture(params=["local", "remote"])
def where(request, monkeypatch):
    monkeypatch.setattr(layout, "SHARD_BYTES", 64)
    with Front(files_in(FOLDER)) as front:
        yield str(FOLDER) if request.param == "local" else f"http://{front.address}"


def whole(data):
    return next(iter(Loader(data, len(data), workers=0)))


def llmc(tokens, magic=20240520, version=1, dtype="u2"):
    return struct.pack("<3i", magic, version, len(tokens)).ljust(1024, b"\0") + tokens.astype(dtype).tobytes()


@pytest.mark.parametrize("name", FILES)
def test_documents_are_those_that_were_written(name, where):
    data, (dtype, base) = Dataset.tokens(f"{where}/{name}"), FILES[name]
    assert [record["tokens"].tolist() for record in data] == documents(base)
    assert data[2]["tokens"].dtype == dtype
    assert data.locate(3) == [Location(f"{where}/{name}", 3, 23 * np.dtype(dtype).itemsize)]
    assert whole(data).lengths["tokens"].tolist() == list(LENGTHS)


@pytest.mark.parametrize("eos", [None, EOS])
@pytest.mark.parametrize(("length", "stride"), [(10, None), (9, 8), (6, 20), (1, 1), (107, 1)])
@pytest.mark.parametrize("name", ["megatron-int32.bin", "datatrove-masked.ds", "dolma-uint16.npy"])
def test_windows_have_their_documents_bounds(name, where, length, stride, eos):
    batch = whole(Dataset.tokens(f"{where}/{name}", length, stride=stride, eos=eos))
    places = np.arange(0, len(FLAT) - length + 1, stride or length)[:, None] + np.arange(length)
    assert (batch["tokens"] == np.concatenate(documents(FILES[name][1]))[places]).all()
    assert (batch.segment_ids == NUMBERS[places] - NUMBERS[places[:, :1]] + 1).all()
    firsts = np.searchsorted(NUMBERS, NUMBERS[places])
    assert (batch.positions == places - np.maximum(firsts, places[:, :1])).all()
    assert batch.cu_seqlens.tolist() == [*np.flatnonzero(batch.positions == 0), places.size]
    assert batch.max_seqlen == batch.positions.max() + 1
    assert (batch.segment_offsets[:, 0] == (places - firsts)[:, 0] * (eos is None)).all()


def test_windows_have_the_outputs_that_packing_their_documents_gives():
    windows = whole(Dataset.tokens(FOLDER / "megatron-uint16", 10))
    batching = Packed("tokens", 10, method="concat")
    packed = next(iter(Loader(Dataset.tokens(FOLDER / "megatron-uint16"), 10, batching=batching, workers=0)))
    for name in ("segment_ids", "positions", "segment_offsets", "cu_seqlens", "max_seqlen"):
        assert np.array_equal(getattr(windows, name), getattr(packed, name)), name


def test_loss_masks_come_with_their_tokens_and_other_files_count_throughout(where, tmp_path):
    masked = f"{where}/datatrove-masked.ds"
    assert [each["loss_mask"].tolist() for each in Dataset.tokens(masked)] == list(
        map(loss_mask, documents())
    )
    batch = whole(Dataset.tokens([masked, f"{where}/megatron-uint16.bin"], 50))
    assert batch["loss_mask"].reshape(2, -1).tolist() == [loss_mask(FLAT[:100]), [True] * 100]


def test_for_transformers_ignores_what_the_loss_mask_does():
    pytest.importorskip("torch")
    batch = whole(Dataset.tokens(FOLDER / "datatrove-masked.ds", 50))
    inputs = batch.for_transformers()
    assert "loss_mask" not in inputs
    assert ((inputs["labels"] >= 0).numpy() == batch["loss_mask"] & (batch.positions > 0)).all()


def test_a_window_locates_each_of_its_documents():
    path = str(FOLDER / "dolma-uint32.npy")
    assert Dataset.tokens(path, 10).locate(2) == [(path, 2, 80), (path, 3, 92), (path, 4, 104)]
    assert Dataset.tokens(path, 10, eos=EOS).locate(2) == [(path, None, each) for each in (80, 92, 104)]


@pytest.mark.parametrize("kind", ["bare", "npy", "matrix", "llmc", "llmc wide", "as if gzip"])
def test_files_with_no_companions(tmp_path, kind):
    tokens, path = (
        np.r_[0x8B1F, 8, FLAT[2:100]],
        tmp_path / ("a.npy" if kind in ("npy", "matrix") else "a.bin"),
    )
    if path.suffix == ".npy":
        np.save(path, tokens.reshape(-1, 25) if kind == "matrix" else tokens)
    elif "llmc" in kind:
        path.write_bytes(llmc(tokens, *(20240801, 7, "u4") * ("wide" in kind)))
    else:
        tokens.astype("u2").tofile(path)
    batch = whole(Dataset.tokens(path, 30, dtype="uint16" if kind in ("bare", "as if gzip") else None))
    assert batch["tokens"].ravel().tolist() == tokens[:90].tolist()
    assert batch.cu_seqlens.tolist() == ([0, 25, 30, 50, 60, 75, 90] if kind == "matrix" else [0, 30, 60, 90])


def test_llmc_opens_a_document_with_its_separator(tmp_path):
    (tmp_path / "a.bin").write_bytes(llmc(np.array([9, 1, 2, 9, 3, 9])))
    assert whole(Dataset.tokens(tmp_path, 6, eos=9)).segment_ids.tolist() == [[1, 1, 1, 2, 2, 3]]


def test_a_folder_means_its_tokens_and_a_dataset_pickles(tmp_path):
    for path in [*FOLDER.glob("*-uint16.*"), *FOLDER.glob("*-masked.*")]:
        shutil.copy(path, tmp_path)
    (tmp_path / "meta.pkl").write_bytes(b"nanoGPT's")
    data = Dataset.tokens(tmp_path, 10)
    assert len(data) == 30
    expected = digests(Loader(data, 4, shuffle=True, workers=0))
    assert digests(Loader(pickle.loads(pickle.dumps(data)), 4, shuffle=True, executor="threads")) == expected


def test_counting_reads_only_samples_of_a_remote_file(tmp_path):
    np.arange(1 << 21).astype("u2").tofile(tmp_path / "a.bin")
    with Front(files_in(tmp_path)) as front:
        assert len(Dataset.tokens(f"http://{front.address}/a.bin", 1024, dtype="uint16")) == 2048
        assert front.sent.total() < 20_000


@pytest.mark.parametrize(
    ("name", "change", "options", "message"),
    [
        ("megatron-uint16.bin", lambda data: data[:-2], {}, "has 212 bytes of tokens, but should have 214"),
        ("megatron-uint16.idx", lambda data: data[:-1], {}, r"\.idx: is cut off or damaged"),
        ("megatron-uint16.idx", lambda data: data[:20], {}, r"\.idx: is cut off or damaged"),
        ("megatron-uint16.idx", lambda data: data[:-8] + b"\7" * 8, {}, r"\.idx: is cut off or damaged"),
        ("megatron-uint16.idx", lambda data: b"TNTIDX" + data[6:], {}, "no index of Megatron's"),
        ("megatron-uint16.bin", bytes, {"dtype": "uint32"}, "has tokens of uint16, but dtype is 'uint32'"),
        ("datatrove-masked.ds.index", lambda data: data[:-8], {}, "counts 84 tokens, so one is cut off"),
        ("datatrove-masked.ds.loss", lambda data: data[:-1], {}, "has 106 flags for 107 tokens"),
        ("dolma-uint16.csv.gz", lambda data: gzip.compress(b"a,b\n"), {}, r"csv.gz: is cut off or damaged"),
        ("dolma-uint16.csv.gz", None, {}, "doesn't say what type its tokens are. Give dtype="),
        (
            "dolma-uint16.csv.gz",
            None,
            {"dtype": "uint16"},
            "doesn't say where its documents are. Give length=",
        ),
        ("dolma-uint16.csv.gz", None, {"dtype": "uint32"}, "no whole number of uint32 tokens"),
    ],
)
def test_damage_and_doubt_are_explained(tmp_path, name, change, options, message):
    for path in FOLDER.glob(name.partition(".")[0] + ".*"):
        shutil.copy(path, tmp_path)
    if change:
        (tmp_path / name).write_bytes(change((tmp_path / name).read_bytes()))
    else:
        (tmp_path / name).unlink()
    with pytest.raises(DataError, match=message):
        len(Dataset.tokens(tmp_path, **options))


def test_other_mistakes_are_explained(tmp_path):
    (tmp_path / "a.bin.gz").write_bytes(gzip.compress(bytes(100)))
    with pytest.raises(DataError, match="Decompress it"):
        len(Dataset.tokens(tmp_path / "a.bin.gz", 4, dtype="uint16"))
    with pytest.raises(DataError, match="has tokens of uint16, unlike the other files"):
        list(Dataset.tokens(FOLDER / "dolma-*.npy", 4))
    with pytest.raises(DataError, match=r"use Dataset.tokens"):
        len(Dataset(FOLDER / "dolma-uint16.npy"))
    for options, message in [
        ({"eos": 1}, "Give length="),
        ({"length": 4, "dtype": "f4"}, "such as 'uint16'"),
    ]:
        with pytest.raises(ConfigError, match=message):
            Dataset.tokens(FOLDER, **options)
    with pytest.warns(UserWarning, match="107 tokens, which are too few for a window of 200"):
        assert len(Dataset.tokens(FOLDER / "dolma-uint16.npy", 200)) == 0


@pytest.mark.parametrize(("stored", "given"), [("uint16", "uint32"), ("uint32", "uint16")])
def test_the_wrong_dtype_is_warned_of(tmp_path, stored, given):
    np.random.default_rng(0).integers(50_000, size=4096).astype(stored).tofile(tmp_path / "a.bin")
    with pytest.warns(UserWarning, match=f"Should dtype be '{stored}'"):
        len(Dataset.tokens(tmp_path, 8, dtype=given))
