import gzip
import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from loader import ConfigError, DataError, Dataset, Field, Loader
from loader.dataset import from_tree, tree_of
from loader.datasets.resolve import resolve
from workers.native import kernels

LINES = ['{"id": 1, "text": "café \\r\\n", "tags": ["a"]}', '{"tags": [], "text": "2024-01-02", "id": 2}']


@pytest.fixture
def written(tmp_path):
    def write(content, **options):
        (tmp_path / "t").write_bytes(content if isinstance(content, bytes) else content.encode())
        return Dataset(tmp_path / "t", **options)

    return write


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(LINES),
        "\r\n".join(LINES) + "\r\n",
        "\r".join(LINES) + "\r",
        "\n\n  " + " \t\r\n \r\n".join(LINES) + "\n\n ",
        "\ufeff" + "\n\ufeff".join(LINES),
        "\r\n".join(LINES).encode("utf-16"),
        ("\ufeff" + "\n".join(LINES)).encode("utf-16-be"),
        gzip.compress(LINES[0].encode() + b"\n", mtime=0)
        + gzip.compress(LINES[1].encode(), mtime=0)
        + bytes(100),
    ],
    ids=range(8),
)
def test_a_file_reads_the_same_however_it_was_saved(written, content):
    assert list(written(content)) == list(map(json.loads, LINES))


@pytest.mark.parametrize(
    "content", ["\n \r\n", "\ufeff", "\ufeff\r\n", gzip.compress(b"", mtime=0)], ids=range(4)
)
def test_a_blank_file_has_no_records(written, content):
    assert len(written(content)) == 0


@given(st.lists(st.sampled_from([b"\n", b"\r", b" ", b"\xef\xbb\xbf", b"\xef\x80", b"x"])), st.integers(1, 5))
def test_lines_are_found_wherever_the_pieces_end(parts, size):
    text, scanner = b"".join(parts), kernels.LineScanner()
    pieces = [np.frombuffer(text[at : at + size], np.uint8) for at in range(0, len(text), size)]
    found = [pair for piece in pieces for pair in zip(*scanner.scan(piece), strict=True)]
    expected, start = [], 0
    for number, line in enumerate(text.splitlines(keepends=True), 1):
        if rest := line.replace(b"\xef\xbb\xbf", b"   ").lstrip():
            expected.append((start + len(line) - len(rest), number))
        start += len(line)
    assert found == expected


def test_types_follow_the_values_and_text_stays_text(written):
    records = [
        {"n": 2**53 + 1, "x": 1, "big": 2**63, "on": True, "zip": "007", "box": {"wh": [[1, 2]]}, "ids": [1]},
        {"n": -1, "x": 0.5, "big": 0, "on": False, "zip": "1e3", "box": {"wh": []}, "ids": [2, 3]},
    ]
    data = written("\n".join(map(json.dumps, records)))
    assert {name: (str(np.dtype(field.dtype)), field.shape) for name, field in data.schema.items()} == {
        "n": ("int64", ()),
        "x": ("float64", ()),
        "big": ("uint64", ()),
        "on": ("bool", ()),
        "zip": ("<U0", ()),
        "box.wh": ("int64", (None, 2)),
        "ids": ("int64", (None,)),
    }
    (batch,) = Loader(data, 2, workers=0)
    assert (batch["n"].tolist(), batch["zip"], batch["ids"].tolist()) == (
        [2**53 + 1, -1],
        ["007", "1e3"],
        [[1, 0], [2, 3]],
    )


def test_nan_and_infinity_read_as_python_writes_them(written):
    records = [{"x": [float("nan"), 1], "id": 1}, {"id": 2, "x": [-float("inf"), 0.5], "other": 1}]
    (batch,) = Loader(written("\n".join(map(json.dumps, records)), fields=["x"]), 2, workers=0)
    assert np.array_equal(batch["x"], [[np.nan, 1], [-np.inf, 0.5]], equal_nan=True)


def with_one_odd_line(line):
    """Record 3 isn't in the sample."""
    lines = ['{"id": 1, "tags": ["a"]}'] * 50_000
    return "\n\n".join([*lines[:3], line, *lines[4:]]).encode("latin-1")


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ('{"id": 1, "tags": ["a"]},', "not valid JSON at its column 25"),
        ('{"id": 1, "tags": ["a"]}{"id": 1, "tags": ["a"]}', "Extra data"),
        ("{'id': 1}", "double quotes"),
        ("null", "is null, not a JSON object"),
        ('{"id": 1.5, "tags": ["a"]}', r"'id': has 1.5, which is no int64. Field\('id', dtype='float64'\)"),
        ('{"id": 99999999999999999999, "tags": ["a"]}', "which is no int64"),
        ('{"id": "1", "tags": ["a"]}', "'id': holds text, but the schema has a number"),
        ('{"id": 1, "tags": "a"}', "'tags': holds text, but the schema has a list"),
        ('{"id": 1, "tags": ["a"], "new": 1}', "'new': was not in the sample"),
        ('{"id": 1, "id": 2, "tags": ["a"]}', "the key 'id' twice"),
        ('{"tags": ["a"]}', "'id': is missing"),
        ('{"id": 1, "tags": ["\\ud83d"]}', "half a character"),
        ('{"id": 1, "tags": ["é"]}', "not UTF-8"),
        ('{"id": ' + "[" * 100_000 + "]" * 100_000 + "}", "nested too deeply"),
    ],
    ids=range(14),
)
def test_a_bad_line_is_named_by_its_number_and_can_be_skipped(written, line, problem):
    data = written(with_one_odd_line(line))
    with pytest.raises(DataError, match=f"t, record 3, line 7, byte 78.*{problem}"):
        list(Loader(data, 100, workers=0))
    first = next(iter(Loader(data, 5, workers=0, on_error="skip")))
    assert first.mask.tolist() == [True, True, True, False, True]


def test_fields_can_allow_for_what_the_sample_missed(written):
    fields = {
        "id": Field(dtype="float64"),
        "rare": Field(dtype="float64", shape=(None,)),
        "note": Field(dtype=str, default=""),
    }
    data = written(
        with_one_odd_line('{"id": 1.5, "rare": [0.1], "note": "x", "other": {"a": [1, "b"]}}'), fields=fields
    )
    batch = next(iter(Loader(data, 4, workers=0)))
    assert (batch["id"][3], batch["rare"][3, 0], batch["note"]) == (1.5, 0.1, ["", "", "", "x"])
    with pytest.raises(ConfigError, match="Did you mean 'tags'"):
        written(LINES[0], fields=["tag"])[0]


def test_json_that_is_not_in_lines_is_explained(written):
    with pytest.raises(DataError, match=r"spread over several lines.*jq -c"):
        len(written(json.dumps({"a": 1}, indent=2)))
    with pytest.raises(DataError, match=r"line 1.*double quotes"):
        written("{'a': 1}", fields=["a"])[0]


def test_any_text_can_be_read_by_lines(written):
    data = written("one\r\n\r\ntwo", format="jsonl/raw", fields={"text": Field("data", dtype=str)})
    assert list(data) == [{"text": "one"}, {"text": "two"}]


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_raw_line_loses_only_its_ending(written, ending, compress):
    rows = ["\t2\t3", "1\t2\t", "\t\t", "  indented ", "{", " "]
    data = written(compress(("\ufeff" + ending.join(rows)).encode()), format="jsonl/raw")
    assert [record["data"].decode() for record in data] == rows


def test_a_files_index_as_json_does_not_serve_for_its_raw_lines(written, tmp_path):
    assert list(written(' {"a": 1} \n')) == [{"a": 1}]
    assert list(Dataset(tmp_path / "t", format="jsonl/raw")) == [{"data": b' {"a": 1} '}]
    assert list(Dataset(tmp_path / "t")) == [{"a": 1}]


def test_raw_lines_from_an_earlier_releases_pickle_keep_their_blanks_too(written):
    tree = tree_of(written("\t2\n", format="jsonl/raw"))
    data = from_tree(replace(tree, opening=replace(tree.opening, container="jsonl")))
    assert (list(data), resolve(tree_of(data)).format) == ([{"data": b"\t2"}], "jsonl/raw")
