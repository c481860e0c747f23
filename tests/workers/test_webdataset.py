import gzip
import io
import tarfile

import numpy as np
import pytest

from loader import ConfigError, DataError, Dataset, Field, Loader
from tests.writers import npy_bytes, tar_bytes
from workers.io import content


@pytest.fixture
def written(tmp_path):
    def write(members, **options):
        (tmp_path / "t").write_bytes(members if isinstance(members, bytes) else tar_bytes(members))
        return Dataset(tmp_path / "t", **options)

    return write


def present(data):
    return [{name: value for name, value in record.items() if value is not None} for record in data]


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_members_are_grouped_by_key_and_the_rest_passed_over(written, format):
    long = "f" * 80 + "/é" + "n" * 80
    members = [
        ("README", b"no dot"),
        ("d", None),
        ("d/._a.jpg", b"macOS"),
        ("d/a.JPG", b"1"),
        ("d/._a.cls", b"macOS"),
        ("d/a.seg.png", b"2" * 512),
        ("__meta__/x.json", b"{}"),
        ("d/link.jpg", "a.JPG"),
        ("v1.2/b.jpg", b""),
        (f"{long}.jpg", b"3" * 513),
        ("d/a.jpg", b"4"),
        ("d/.DS_Store", b"x"),
    ]
    assert present(written(tar_bytes(members, format))) == [
        {"__key__": "d/a", "jpg": b"1", "seg.png": b"2" * 512},
        {"__key__": "d/link", "jpg": b"1"},
        {"__key__": "v1.2/b", "jpg": b""},
        {"__key__": long, "jpg": b"3" * 513},
        {"__key__": "d/a", "jpg": b"4"},
    ]


def test_sizes_in_pax_headers_and_in_base_256_are_read(written):
    info = tarfile.TarInfo("a.txt")
    info.pax_headers = {"size": "3"}
    pax = info.tobuf(tarfile.PAX_FORMAT) + b"abc".ljust(512, b"\0")
    header = bytearray(tarfile.TarInfo("b.txt").tobuf(tarfile.GNU_FORMAT))
    header[124:136], header[148:156] = b"\x80" + (2).to_bytes(11), b" " * 8
    header[148:155] = b"%06o\0" % sum(header)
    archive = pax + header + b"de".ljust(1536, b"\0")
    with tarfile.open(fileobj=io.BytesIO(archive)) as oracle:
        expected = [oracle.extractfile(member).read() for member in oracle]
    assert [record["txt"] for record in written(bytes(archive))] == expected == [b"abc", b"de"]


def test_archives_joined_end_to_end_are_read_whole_and_empty_ones_have_no_records(written):
    assert len(written(tar_bytes([("a.txt", b"1")]) + tar_bytes([("b.txt", b"2")]))) == 2
    assert len(written([])) == len(written([("README", b"x")])) == 0


@pytest.mark.parametrize("piece", [512, 700, 1024, 5000])
def test_samples_that_straddle_the_pieces_of_a_stream_stay_whole(written, monkeypatch, piece):
    monkeypatch.setattr(content, "_PIECE_BYTES", piece)
    members = [(f"{i}.{name}", bytes([i]) * (i * 300)) for i in range(12) for name in ("a", "b", "c")]
    expected = list(written(members))
    assert list(written(gzip.compress(tar_bytes(members)))) == expected and len(expected) == 12


def test_a_field_asks_for_what_a_member_holds(written):
    grid = np.arange(6, dtype=">i2").reshape(2, 3)
    members = [
        ("a.cls", b"12\r\n"),
        ("a.txt.gz", gzip.compress("é".encode())),
        ("a.x.npy", npy_bytes(np.asfortranarray(grid))),
        ("a.json", b'\xef\xbb\xbf{\n "caption": "2020-01-01",\n "size": {"w": 3}\n}\n'),
        ("b.cls", b"-1"),
        ("b.x.npy", npy_bytes(grid[:1])),
    ]
    assert written(members)[0]["cls"] == b"12\r\n"
    fields = {
        "label": Field("cls", dtype="int32"),
        "text": Field("txt.gz", dtype=str, default=""),
        "x": Field("x.npy", dtype="float32"),
        "caption": Field("json.caption", default="none"),
        "w": Field("json.size.w", default=0),
    }
    (batch,) = Loader(written(members, fields=fields), 2, workers=0)
    assert (batch["label"].tolist(), batch["text"], batch["w"].tolist()) == ([12, -1], ["é", ""], [3, 0])
    assert batch["x"].tolist() == [grid.tolist(), [[0, 1, 2], [0, 0, 0]]] and batch["caption"] == [
        "2020-01-01",
        "none",
    ]
    with pytest.raises(ConfigError, match=r"Did you mean 'json.caption'"):
        written(members, fields=["json.captoin"])[0]


@pytest.mark.parametrize(
    ("member", "field", "problem"),
    [
        (b"cat", Field("cls", dtype="int64"), "b'cat', which spells no int64"),
        (npy_bytes(np.array([print], object), allow_pickle=True), Field("npy", dtype="int8"), "never loaded"),
        (npy_bytes([300]), Field("npy", dtype="int8"), "300 does not fit in int8"),
        (b"plain", Field("txt.gz", dtype=str), "not whole gzip"),
        (b"{", Field("json.a"), "not valid JSON"),
    ],
    ids=range(5),
)
def test_a_member_that_is_not_what_its_name_says_is_a_bad_record(written, member, field, problem):
    with pytest.raises(DataError, match=f"record 0, byte 0.*{problem}"):
        written([("a." + field.source.removesuffix(".a"), member)], fields={"x": field})[0]


def test_a_field_twice_in_a_sample_is_a_bad_record(written):
    with pytest.raises(DataError, match="record 1, byte 1024, field 'jpg': is in the sample twice"):
        written([("a.jpg", b"1"), ("b.jpg", b"2"), ("b.JPG", b"3")])[1]


def test_damage_is_placed_and_a_missing_end_is_warned_of(written):
    archive = tar_bytes([(f"{i}.txt", b"x" * 600) for i in range(3)])
    with pytest.raises(DataError, match=r"record 2, byte 3072: .*cut off"):
        len(written(archive[:3700]))
    with pytest.raises(DataError, match=r"record 1, .*tar header"):
        len(written(archive[:3072] + b"?" + archive[3073:]))
    with pytest.raises(DataError, match="cut off or damaged: it can't be read as gzip"):
        len(written(gzip.compress(archive)[:-5]))
    with pytest.warns(UserWarning, match="may be cut off between two members"):
        assert len(written(archive[:3072])) == 2
