"""`Dataset.from_files`."""

import os
import pickle
import shutil

import fsspec
import pytest

from loader import DataError, Dataset, File, Image, Loader, StateError
from tests.helpers import digests
from tests.images import encoded, scene
from tests.stores import Front, files_in

CONTENTS = {"a/2.bin": b"two", "a/10.bin": b"ten", "b/empty.bin": b"", "b/é.bin": b"\x1f\x8b"}


@pytest.fixture
def folder(tmp_path):
    for name, content in (
        CONTENTS | {"a/notes.md": b"notes", "a/._notes.md": b"?", "a/2.bin.txt": b"2"}
    ).items():
        (path := tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return tmp_path / "set"


def test_each_file_is_a_record_in_natural_order(folder):
    data = pickle.loads(pickle.dumps(Dataset.from_files(folder / "**/*.bin")))
    assert list(data) == [{"path": f"{folder}/{name}", "data": content} for name, content in CONTENTS.items()]


def test_a_pattern_for_one_extension_takes_files_that_are_otherwise_left_out(folder):
    assert Dataset.from_files(folder / "**/*.md").column("data") == [b"notes"]
    assert b"notes" not in Dataset.from_files(folder).column("data")


def test_files_come_from_a_server_or_a_filesystem(folder):
    with Front(files_in(folder)) as server:
        data = Dataset.from_files(f"http://{server.address}/a/{{2,10}}.bin")
        assert data.column("data") == [b"two", b"ten"]
    data = Dataset.from_files(f"{folder}/**/*.bin", filesystem=fsspec.filesystem("file"))
    assert data.column("data") == list(CONTENTS.values())


def test_a_file_beside_each_is_found_by_its_path(folder):
    assert Dataset.from_files(folder / "a/2.bin").decode(text=File("path", suffix=".txt"))[0]["text"] == b"2"


def test_a_filter_of_paths_opens_no_file(folder):
    data = Dataset.from_files(folder / "**/*.bin")
    assert len(data) == 4
    (folder / "a/2.bin").unlink()
    assert data.filter(lambda record: "/b/" in record["path"], fields="path").column("data") == [
        b"",
        b"\x1f\x8b",
    ]
    with pytest.raises(DataError, match=r"2\.bin: can't be read"):
        list(Loader(data, 4, workers=0, on_error="skip"))


def test_a_state_follows_a_folder_that_moves_and_refuses_other_files(folder):
    def make(where):
        return Loader(Dataset.from_files(where / "**/*.bin"), 1, shuffle=True, workers=0)

    next(iter(first := make(folder)))
    state, moved = first.state_dict(), shutil.copytree(folder, folder.with_name("moved"))
    (second := make(moved)).load_state_dict(state)
    first.load_state_dict(state)
    assert [batch["data"] for batch in second] == [batch["data"] for batch in first]
    os.rename(moved / "a/2.bin", moved / "a/3.bin")
    with pytest.raises(StateError):
        make(moved).load_state_dict(state)


def test_a_damaged_or_large_file_is_a_bad_record_that_names_it(folder, monkeypatch):
    (folder / "0.png").write_bytes(encoded(scene(4, 4), "PNG"))
    (folder / "1.png").write_bytes(b"none")
    data = Dataset.from_files(folder / "*.png").decode(data=Image())
    with pytest.raises(DataError, match=r"1\.png, record 0, field 'data'"):
        data[1]
    (batch,) = Loader(data, 2, workers=0, on_error="skip")
    assert batch.mask.tolist() == [True, False]
    monkeypatch.setenv("SHARDLOADER_MAX_RECORD_SIZE", "4")
    with pytest.raises(DataError, match=r"0\.png, .* over the limit of 4"):
        Dataset.from_files(folder / "*.png")[0]


@pytest.mark.ray
def test_workers_give_the_same_batches(folder):
    data = Dataset.from_files(folder / "**/*.bin")
    with Loader(data, 3, shuffle=True) as loader:
        assert digests(loader, 2) == digests(Loader(data, 3, shuffle=True, workers=0), 2)
