"""The .idx files beside RecordIO and TFRecord files, and InsightFace's layout."""

import itertools

import pytest

from loader import DataError, Dataset, Loader, StateError
from tests.writers import JPEG, recordio_frame, tfrecord_frame, with_image_header, write_frames
from workers.readers import framed, idx_files

pytestmark = pytest.mark.filterwarnings("error")

PAYLOADS = [b"%d" % i * (1 + i % 3) for i in range(200)]


@pytest.fixture(params=["recordio", "tfrecord"])
def indexed(request, tmp_path):
    """A function from an index's text to a dataset, and the lines of the true one."""
    frames = list(map(recordio_frame if request.param == "recordio" else tfrecord_frame, PAYLOADS))
    write_frames(tmp_path / "train.data", frames)
    starts = [0, *itertools.accumulate(map(len, frames))]
    if request.param == "recordio":
        name, lines = "train.idx", [f"{(i * 7) % 200}\t{starts[i]}" for i in range(200)]
    else:
        name, lines = "train.data.idx", [f"{starts[i]} {len(frames[i])}" for i in range(200)]

    def open_with(text):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return Dataset(tmp_path, format=f"{request.param}/raw")

    return open_with, lines


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(idx_files, "_LARGEST_SCANNED", 0)


@pytest.mark.parametrize(
    "saved",
    [
        "\n".join,
        lambda lines: "\ufeff" + "\r\n".join(lines) + "\r\n\r\n",
        lambda lines: "\r".join(f" {line} " for line in reversed(lines)),
        lambda lines: "\r\n".join(lines).encode("utf-16"),
        lambda lines: "\n".join(",".join(line.split()) for line in lines),
    ],
)
def test_a_sound_index_saves_the_scan_however_it_was_saved(indexed, large, monkeypatch, saved):
    open_with, lines = indexed
    monkeypatch.setattr(framed, "scan", None)
    assert [record["data"] for record in open_with(saved(lines))] == PAYLOADS


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda lines: lines[:50] + lines[51:], "lists only 199 records"),
        (lambda lines: lines[:-1], "lists only 199 records"),
        (lambda lines: [], "lists only 0 records"),
        (
            lambda lines: [*lines, "99999 99999"],
            "stale or another file's: no record starts at its byte 99,999",
        ),
        (lambda lines: ["not an index"], "doesn't have a record's place on each line"),
    ],
)
def test_an_unsound_index_is_named_and_passed_over_until_it_is_mended(
    indexed, request, spoil, problem, is_large
):
    open_with, lines = indexed
    if is_large:
        request.getfixturevalue("large")
    with pytest.warns(UserWarning, match=f"idx .*{problem}, so it is passed over, and all 200 records"):
        assert [record["data"] for record in open_with("\n".join(spoil(lines)))] == PAYLOADS
    assert len(open_with("\n".join(lines))) == 200


def test_a_wrong_line_that_the_sample_missed_is_caught_when_its_record_is_read(tmp_path, large):
    frames = [recordio_frame(bytes(64 if i % 10 == 0 else 8)) for i in range(200)]
    path = write_frames(tmp_path / "a.rec", frames)
    starts = [0, *itertools.accumulate(map(len, frames))][:-1]
    starts[3] += 4
    (tmp_path / "a.idx").write_text("".join(f"{key}\t{start}\n" for key, start in enumerate(starts)))
    with pytest.raises(DataError, match=r"record 2, .*\.idx file, that is wrong: remove it"):
        list(Dataset(path, format="recordio/raw"))
    (tmp_path / "a.idx").unlink()
    assert len(list(Dataset(path, format="recordio/raw"))) == 200


def faces(path, order):
    parts = {
        "images": [with_image_header(JPEG, [i // 2, 1.0], id=i + 1) for i in range(5)],
        "key 0": [with_image_header(b"", [6, 9])],
        "identities": [with_image_header(b"", span) for span in ([1, 3], [3, 5], [5, 6])],
    }
    return write_frames(path, (recordio_frame(payload) for name in order for payload in parts[name]))


@pytest.mark.parametrize(
    "order",
    [
        ("images", "key 0", "identities"),
        ("key 0", "images", "identities"),
        ("images", "identities", "key 0"),
    ],
)
def test_an_insightface_file_gives_its_images_only(tmp_path, order):
    data = Dataset(faces(tmp_path / "train.rec", order))
    (batch,) = Loader(data, 5, workers=0)
    assert (batch["id"].tolist(), batch["data"]) == ([1, 2, 3, 4, 5], [JPEG] * 5)


def test_an_ordinary_file_with_two_labels_and_an_empty_image_is_read_whole(tmp_path):
    payloads = [with_image_header(body, [7, 8]) for body in (JPEG, JPEG, b"")]
    assert len(Dataset(write_frames(tmp_path / "a.rec", map(recordio_frame, payloads)))) == 3


def test_a_state_that_counted_every_record_goes_on_as_recordio(tmp_path):
    path = faces(tmp_path / "train.rec", ("images", "key 0", "identities"))
    state = Loader(Dataset(path, format="recordio"), 2, workers=0).state_dict()
    assert state["records"] == 9
    with pytest.raises(StateError, match=r"InsightFace.*format='recordio'"):
        Loader(Dataset(path), 2, workers=0).load_state_dict(state)
    Loader(Dataset(path, format="recordio"), 2, workers=0).load_state_dict(state)
