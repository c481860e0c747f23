"""Folders and globs follow one rule on every store, and braces are counted before they are expanded."""

import os

import fsspec
import pytest
from braceexpand import braceexpand
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import fs

from loader import ConfigError, DataError, Dataset
from loader.datasets import braces
from tests.helpers import python_command, run

FILES = [
    "0.jsonl",
    "a/1.jsonl",
    "a/b/2.jsonl",
    "a/_temporary/0/3.jsonl",
    ".run-1/4.jsonl",
    "__MACOSX/5.jsonl",
]
FILES += ["a/.6.jsonl", "c.incomplete/7.jsonl", "a/b/state.json"]


@pytest.fixture(params=["disk", "fsspec", "pyarrow"])
def numbers(request, tmp_path, monkeypatch):
    for number, name in enumerate(FILES):
        (tmp_path / "d" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "d" / name).write_text(f'{{"x": {number}}}')
    monkeypatch.chdir(tmp_path)
    filesystem = {
        "fsspec": fsspec.filesystem("dir", path=str(tmp_path)),
        "pyarrow": fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem()),
    }.get(request.param)
    return lambda files: [record["x"] for record in Dataset(files, filesystem=filesystem)]


@pytest.mark.parametrize("files", ["d", "d/*", "d/**", "d/**/*", "d/**/*.jsonl", "**/*.json*", "d/**/**/*"])
def test_wildcards_leave_out_what_a_folder_does(numbers, files):
    assert numbers(files) == [0, 1, 2]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("d/*/*.jsonl", [1]),
        ("d/*/*/*", [2]),
        ("d/*/", [1, 2]),
        ("d/a/_temporary/*/*", [3]),
        ("d/*/_temporary/*/*", [3]),
        ("d/.run-*/*", [4]),
        ("d/**/state.json", [8]),
    ],
)
def test_what_is_left_out_is_read_where_a_pattern_names_it(numbers, files, expected):
    assert numbers(files) == expected


def test_a_glob_reads_a_file_once_where_a_link_leads_back(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/0.jsonl").write_text('{"x": 0}')
    (tmp_path / "a/back").symlink_to(tmp_path)
    assert len(Dataset(f"{tmp_path}/**/*.jsonl")) == 1


def test_a_glob_names_a_folder_that_it_cannot_list(tmp_path, monkeypatch):
    """With a stand-in for the refusal, since nothing is closed to root."""
    for name in ("open", "closed"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "0.jsonl").write_text('{"x": 0}')

    def scandir(path, real=os.scandir):
        if str(path).endswith("closed"):
            raise PermissionError(13, "Permission denied")
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    with pytest.raises(DataError, match="closed: can't be listed: Permission denied"):
        Dataset(f"{tmp_path}/*/*.jsonl")


def test_braces_that_make_too_many_names_are_refused_within_little_memory_and_time():
    script = """
        import resource, psutil
        from loader import ConfigError, Dataset
        room, seconds = psutil.Process().memory_info().vms + (256 << 20), psutil.Process().cpu_times().user
        resource.setrlimit(resource.RLIMIT_AS, (room, room))
        resource.setrlimit(resource.RLIMIT_CPU, (int(seconds) + 20,) * 2)
        for files in [
            "p-{0..9999999999}", "p-{9999999999..0..2}", "{0..9999}/{0..9999}", "{a,b}" * 40, "{a..z}" * 9,
            "{x,{0..9999999999}}", "{" * 5000 + "a,b" + "}" * 5000, "{" + "0" * 4000 + "..999999}",
            ["{0..9}", "{0..999999}"], "http://user:secret@127.0.0.1:9/p-{0..9999999999}",
        ]:
            try:
                Dataset(files)
            except ConfigError as error:
                print("braces make too many names" in str(error) and "secret" not in str(error))
    """
    assert run(python_command(script)).split() == ["True"] * 10


PATTERNS = st.recursive(
    st.sampled_from(["", "x", "{1..4}", "{08..12..2}", "{3..-3}", "{a..c}", "{7..7}"]),
    lambda parts: (
        st.lists(parts, max_size=3).map("".join)
        | st.lists(parts, min_size=1, max_size=3).map(lambda options: "{" + ",".join(options) + "}")
    ),
    max_leaves=5,
)


@given(PATTERNS)
def test_the_limit_on_braces_is_exact(pattern):
    names = list(braceexpand(pattern))
    assert list(braces.expand(pattern, 1_000_000 - len(names))) == names
    if len(names) > 1:
        with pytest.raises(ConfigError, match="may make 1,000,000"):
            braces.expand(pattern, 1_000_001 - len(names))
