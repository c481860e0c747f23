import bz2
import gzip
import importlib
import lzma
import struct
import sys
import zlib

import pyarrow as pa
import pytest

from loader import DataError, Dataset, Field, Loader
from tests.writers import tar_bytes
from workers.indexing import cache
from workers.io import compression

zstd = importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")

CODECS = {
    "gzip": gzip.compress,
    "zlib": zlib.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "zstd": lambda data: zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: 1}),
    "lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
}
SKIPPABLE = struct.pack("<II", 0x184D2A53, 5) + b"notes"
PARTS = [b"".join(b'{"id":%d}\n' % i for i in range(start, start + 1000)) for start in (0, 1000, 2000)]
ALL = list(range(3000))

each_codec = pytest.mark.parametrize("codec", CODECS)


@pytest.fixture
def ids(tmp_path_factory):
    def read(*parts):
        (path := tmp_path_factory.mktemp("data") / "0").write_bytes(b"".join(parts))
        return [i for batch in Loader(Dataset(path), 1000, workers=0) for i in batch["id"][batch.mask]]

    return read


def streams(codec):
    return list(map(CODECS[codec], PARTS))


def padded(data):
    """As bsdtar pads what it writes to a pipe."""
    return data + bytes(-len(data) % 10240)


@each_codec
@pytest.mark.parametrize("sizes", [(1, 100), (7, 4096), (1 << 16, 1), (1 << 16, 1 << 20)])
def test_streams_joined_end_to_end_are_read_whole_wherever_the_pieces_end(ids, monkeypatch, codec, sizes):
    monkeypatch.setattr(compression, "_INPUT_BYTES", sizes[0])
    monkeypatch.setattr(compression, "_OUTPUT_BYTES", sizes[1])
    text = b"".join(PARTS)
    assert ids(*map(CODECS[codec], [b"", text[:5], b"", b"", text[5:20_001], text[20_001:], b""])) == ALL


@pytest.mark.parametrize("codec", ["zstd", "lz4"])
def test_skippable_frames_may_lie_anywhere(ids, codec):
    assert ids(SKIPPABLE * 2, SKIPPABLE.join(streams(codec)), SKIPPABLE) == ALL


def test_xz_streams_may_be_padded_by_fours(ids):
    assert ids(bytes(8).join(streams("xz")), bytes(100_004)) == ALL
    with pytest.raises(DataError, match="zeros in place of a stream"):
        ids(bytes(3).join(streams("xz")))


@pytest.mark.parametrize("codec", ["gzip", "zlib", "bzip2", "xz", "zstd"])
def test_streams_may_be_padded_to_whole_blocks(ids, codec):
    assert ids(*map(padded, streams(codec))) == ALL


def test_gzip_may_end_in_any_number_of_zeros(ids):
    assert ids(*streams("gzip"), bytes(3)) == ALL


DAMAGE = {
    "signature": lambda stream: b"?" + stream[1:],
    "header": lambda stream: stream[:4] + b"\xff" * 6 + stream[10:40] + stream[41:],
    "middle": lambda stream: stream[:100] + stream[150:],
    "end": lambda stream: stream[:-5],
    "start only": lambda stream: stream[:2],
    "zeros": lambda stream: bytes(len(stream) | 1),
    "text after": lambda stream: stream + b"some words",
}


@each_codec
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_stream_among_others_raises(ids, codec, damage):
    first, second, third = streams(codec)
    with pytest.raises(DataError, match=r"(?i)copy or write it again"):
        ids(first, DAMAGE[damage](second), third)


@each_codec
@pytest.mark.parametrize("damage", [name for name in DAMAGE if name != "zeros"])
def test_a_damaged_last_stream_raises(ids, codec, damage):
    first, second, _ = streams(codec)
    with pytest.raises(DataError, match=r"(?i)copy or write it again"):
        ids(first, DAMAGE[damage](second))


@pytest.mark.parametrize("codec", ["gzip", "zlib", "bzip2", "xz", "zstd"])
def test_a_damaged_start_is_not_read_as_raw_lines(tmp_path, codec):
    (tmp_path / "0").write_bytes(CODECS[codec](b"a\nb\n") + b"?" + streams(codec)[0])
    with pytest.raises(DataError, match=f"can't be read as {codec}"):
        len(Dataset(tmp_path / "0", format="jsonl/raw"))


@pytest.mark.parametrize("line", [b"x^2", b"BZh1", b"HKG"])
def test_raw_lines_may_open_like_a_compressed_file(tmp_path, line):
    (tmp_path / "0").write_bytes(line + b"\nmore\n")
    assert [record["data"] for record in Dataset(tmp_path / "0", format="jsonl/raw")] == [line, b"more"]


def test_utf_16_that_is_cut_within_a_character_raises(ids):
    text = PARTS[0].decode().encode("utf-16")
    assert ids(text) == ALL[:1000]
    with pytest.raises(DataError, match="cut off or damaged: it can't be read as UTF-16"):
        ids(text + b"{")


def test_a_gzip_member_of_a_sample_with_a_lost_stream_is_a_bad_record(tmp_path):
    first, second = gzip.compress(b"a"), gzip.compress(b"b")
    members = [("0.txt.gz", first + second), ("1.txt.gz", first + bytes(len(second)) + second)]
    (tmp_path / "0").write_bytes(tar_bytes(members))
    data = Dataset(tmp_path / "0", fields={"text": Field("txt.gz", dtype=str)})
    assert data[0]["text"] == "ab"
    with pytest.raises(DataError, match=r"record 1.*not whole gzip"):
        data[1]


def long_window(data, log):
    """As `zstd --long` writes from a pipe, where it can't shrink the window to the size of its input."""
    parameter = zstd.CompressionParameter
    compressor = zstd.ZstdCompressor(options={parameter.window_log: log})
    return compressor.compress(data) + compressor.flush()


@pytest.mark.parametrize("log", [28, 31])
def test_zstd_with_a_long_window_is_read(ids, log):
    frames = [long_window(part, log) for part in PARTS]
    assert frames[0][5] >> 3 == log - 10
    assert ids(*frames) == ALL


def test_what_is_unsupported_is_not_called_damaged(ids):
    frame = long_window(PARTS[0], 31)
    dictionary = zstd.train_dict([b"%d" % i * 9 + PARTS[0][:99] for i in range(500)], 2000)
    block = pa.compress(PARTS[0], "lz4_raw", asbytes=True)
    for content, cause in [
        (frame[:5] + bytes([frame[5] + 8]) + frame[6:], "window of over 2 GiB"),
        (zstd.compress(PARTS[0], zstd_dict=dictionary), "zstd dictionary"),
        (b"\x02\x21\x4c\x18" + struct.pack("<I", len(block)) + block, "legacy format"),
    ]:
        with pytest.raises(DataError, match=cause) as caught:
            ids(content)
        assert "damaged" not in caught.value.args[0]


@pytest.mark.parametrize("codec", ["bzip2", "xz"])
def test_an_earlier_releases_index_of_only_the_first_stream_is_not_used(tmp_path, monkeypatch, codec):
    monkeypatch.setenv("SHARDLOADER_CACHE_DIR", str(tmp_path / "cache"))
    (path := tmp_path / "0").write_bytes(b"".join(map(padded, streams(codec))))
    with monkeypatch.context() as earlier:
        earlier.setattr(cache, "_CORRECTED", set())
        earlier.setattr(compression, "_streams", lambda *_: iter(PARTS[:1]))
        assert len(Dataset(path)) == 1000
    assert len(Dataset(path)) == 3000
