"""A remote file is read whole, whichever of the replies that HTTP allows its server gives."""

import gzip
import json
import re

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

from loader import DataError, Dataset, Loader
from tests.helpers import python_command, run
from tests.stores import CHUNKED, Front, in_chunks, mock_gcs

COUNT = 3000
LINES = "".join(json.dumps({"x": x}) + "\n" for x in range(COUNT)).encode()
SIZE = len(LINES)


def part(start, stop, total=SIZE, status=206, unit="bytes", body=LINES):
    stop = min(stop, len(body))
    return status, {"Content-Range": f"{unit} {start}-{stop - 1}/{total}"}, body[start:stop]


def chunked(status, headers, body):
    return status, CHUNKED | headers, in_chunks(body)


def stored_as_gzip(start, stop):
    body = gzip.compress(LINES, mtime=0)
    status, headers, body = part(start, stop, len(body), body=body)
    return status, headers | {"Content-Encoding": "gzip"}, body


WHOLE = 200, {}, LINES
RANGED = {
    "a part with no total": lambda start, stop: part(start, stop, "*"),
    "less than was asked for": lambda start, stop: part(start, min(stop, start + 5000)),
    "more than was asked for": lambda start, stop: part(start // 1000 * 1000, stop + 777),
    "a part in chunks": lambda start, stop: chunked(*part(start, stop)),
    "a part with status 200": lambda start, stop: part(start, stop, status=200),
    "the unit in capitals": lambda start, stop: part(start, stop, unit="BYTES"),
    "the stored gzip": stored_as_gzip,
    "a refusal of ranges": lambda *_: (416, {"Content-Range": f"bytes */{SIZE}"}, b"no"),
    "a bare refusal of ranges": lambda *_: (416, {}, b""),
    "a multipart body": lambda *_: (206, {"Content-Type": "multipart/byteranges; boundary=b"}, b"--b--"),
    "all of it": lambda *_: WHOLE,
    "all of it from a proxy": lambda *_: (203, {}, LINES),
    "all of it in chunks": lambda *_: chunked(*WHOLE),
    "no length": lambda *_: (200, {"Content-Length": None, "Connection": "close"}, LINES),
    "a stale range": lambda *_: (200, {"Content-Range": "bytes 0-0/100"}, LINES),
    "gzip made on the way": lambda *_: chunked(
        200, {"Content-Encoding": "gzip"}, gzip.compress(LINES, mtime=0)
    ),
    "a meaningless encoding": lambda *_: (200, {"Content-Encoding": "utf-8"}, LINES),
}
# A server may not send these, but a client must cope with them.
FORBIDDEN = {
    "chunks and a stale length": lambda *_: chunked(200, {"Content-Length": 100}, LINES),
    "a repeated length": lambda *_: (200, {"Content-Length": f"{SIZE}, {SIZE}"}, LINES),
}


def serving(ranged, whole=WHOLE):
    def answer(request):
        asked = re.fullmatch(r"bytes=([0-9]+)-([0-9]+)", request.headers.get("Range", ""))
        return ranged(int(asked[1]), int(asked[2]) + 1) if asked else whole

    return Front(answer)


def values(files, **options):
    loader = Loader(Dataset(files, **options), COUNT, workers=0, timeout=15)
    return [x for batch in loader for x in batch["x"].tolist()]


@pytest.mark.parametrize("store", ["http://{}/data/a", "s3://anonymous@data/a?endpoint_override=http://{}"])
@pytest.mark.parametrize("reply", RANGED)
def test_every_record_is_read_whatever_the_reply_to_a_range(store, reply):
    with serving(RANGED[reply]) as front:
        assert values(store.format(front.address)) == list(range(COUNT))


@pytest.mark.parametrize("reply", FORBIDDEN)
def test_a_length_that_a_proxy_spoiled_is_not_believed(reply):
    with serving(FORBIDDEN[reply]) as front:
        assert values(f"http://{front.address}/a") == list(range(COUNT))


def test_a_server_that_never_gives_a_size_is_read_to_the_end():
    with serving(RANGED["a part with no total"], chunked(*WHOLE)) as front:
        assert values(f"http://{front.address}/a") == list(range(COUNT))


@pytest.mark.parametrize("headers", [{"Content-Range": "bytes */0"}, {}])
def test_an_empty_file_has_no_records(headers):
    with serving(lambda *_: (416, headers, b"no such range"), (200, {}, b"")) as front:
        assert len(Dataset(f"http://{front.address}/a")) == 0


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        ((200, {"Content-Encoding": "br"}, LINES), "the encoding 'br', which isn't supported"),
        (chunked(200, {"Transfer-Encoding": "gzip, chunked"}, LINES), "the encoding 'gzip'"),
        ((200, CHUNKED | {"Connection": "close"}, in_chunks(LINES)[:-2000]), "can't be read"),
        ((200, {"Content-Length": SIZE + 9, "Connection": "close"}, LINES), "can't be read"),
        (part(0, 1), "lacks byte 1"),
    ],
    ids=["brotli", "transfer coding", "cut chunks", "cut body", "another range"],
)
def test_a_reply_that_does_not_give_the_file_is_an_error(reply, said):
    with serving(lambda *_: reply) as front, pytest.raises(DataError, match=said):
        list(Loader(Dataset(f"http://{front.address}/a"), 10, workers=0, timeout=2))


def test_a_body_with_no_size_is_not_fetched_without_end(monkeypatch):
    monkeypatch.setenv("SHARDLOADER_MAX_DECOMPRESSED_SIZE", "1000")
    with (
        serving(lambda *_: chunked(*WHOLE)) as front,
        pytest.raises(DataError, match="sent over 1,000 bytes"),
    ):
        len(Dataset(f"http://{front.address}/a"))


def test_an_object_that_gcs_decompresses_is_not_cut_at_its_stored_size(tmp_path):
    (tmp_path / "bucket").mkdir()
    (tmp_path / "bucket" / "a.encoded").write_bytes(gzip.compress(LINES))
    with Front(mock_gcs(tmp_path)) as front:
        # In another process, since pyarrow holds the GIL for a file's first request.
        script = "import loader, sys; print([int(record['x']) for record in loader.Dataset(sys.argv[1])])"
        url = f"gs://bucket/*.encoded?endpoint_override={front.address}&scheme=http"
        assert json.loads(run(python_command(script, url))) == list(range(COUNT))


class Decompressing(LocalFileSystem):
    """As gcsfs is for such an object."""

    def info(self, path, **options):
        return super().info(path, **options) | {"contentEncoding": "gzip"}

    def cat_file(self, path, start=None, end=None):
        return gzip.decompress(super().cat_file(path))[start:end]


def test_nor_is_it_through_fsspec(tmp_path):
    (tmp_path / "a").write_bytes(gzip.compress(LINES))
    assert values(str(tmp_path / "a"), filesystem=Decompressing()) == list(range(COUNT))


def test_a_file_whose_size_fsspec_does_not_know_is_read_whole():
    pytest.importorskip("aiohttp")
    with Front(lambda request: chunked(*WHOLE)) as front:
        assert values(f"http://{front.address}/a", filesystem=fsspec.filesystem("http")) == list(range(COUNT))
