"""Servers on loopback: SeaweedFS as S3, and a front that counts and spoils what passes through it."""

import gzip
import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from tests.helpers import ROOT, eventually

WEED = shutil.which("weed", path=f"{ROOT}/.peers/seaweedfs/bin{os.pathsep}{os.environ.get('PATH', '')}")
KEY, SECRET = "AKIDTESTONLY", "very/secret+key"

CHUNKED = {"Transfer-Encoding": "chunked", "Content-Length": None}
_FAILURES = {"fail": 500, "throttle": 503}

needs_s3 = pytest.mark.skipif(not WEED, reason="needs SeaweedFS's `weed` on the PATH")


class Front(ThreadingHTTPServer):
    """`answer` gives a status, headers and body for a request. A header that is None is left out.

    `fault` names what to do to it, if anything.
    """

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, answer, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.answer, self.fault = answer, lambda request: None
        self.address = f"127.0.0.1:{self.server_port}"
        self.sent, self.requests = Counter(), []
        self.counting, self.closing = threading.Lock(), threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients hang up on purpose."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        front = self.server
        with front.counting:
            front.requests.append(f"{self.command} {self.path}")
            fault = front.fault(self)
        if fault in ("stall", "delay"):
            front.closing.wait(0.1 if fault == "delay" else 120)
        status, headers, body = (_FAILURES[fault], {}, b"") if fault in _FAILURES else front.answer(self)
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        if fault == "cut":
            body, self.close_connection = body[: len(body) // 2], True
        if self.command != "HEAD":
            with front.counting:
                front.sent[unquote(urlsplit(self.path).path)] += len(body)
            self.wfile.write(body)

    do_HEAD = do_PUT = do_GET

    def log_message(self, *arguments):
        pass


def files_in(folder, knows_ranges=True):
    return lambda request: _file(folder / unquote(urlsplit(request.path).path[1:]), request, knows_ranges)


def _file(path, request, knows_ranges=True):
    if not path.is_file():
        return 404, {}, b""
    status = path.stat()
    headers = {"ETag": f'"{status.st_mtime_ns}"', "Last-Modified": formatdate(status.st_mtime, usegmt=True)}
    wanted = re.fullmatch(r"bytes=([0-9]+)-([0-9]*)", request.headers.get("Range", ""))
    if not (wanted and knows_ranges):
        return 200, headers, path.read_bytes()
    start = int(wanted[1])
    if start >= status.st_size:
        return 416, {"Content-Range": f"bytes */{status.st_size}"}, b""
    with open(path, "rb") as file:
        file.seek(start)
        body = file.read(int(wanted[2] or status.st_size) + 1 - start)
    return 206, headers | {"Content-Range": f"bytes {start}-{start + len(body) - 1}/{status.st_size}"}, body


def in_chunks(body):
    """For a reply with the headers CHUNKED."""
    chunks = [body[start : start + 1000] for start in range(0, len(body), 1000)]
    return b"".join(b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in [*chunks, b""])


def mock_gcs(folder):
    """As much of GCS's JSON API as reading needs, with two names to a page.

    Its buckets are the subfolders. An object called *.encoded is stored with Content-Encoding: gzip.
    """

    def described(bucket, path):
        name, status = str(path.relative_to(folder / bucket)), path.stat()
        return {
            "bucket": bucket,
            "name": name,
            "size": str(status.st_size),
            "generation": str(status.st_mtime_ns),
            "timeCreated": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(status.st_mtime)),
        } | ({"contentEncoding": "gzip"} if path.suffix == ".encoded" else {})

    def answer(request):
        url = urlsplit(request.path)
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        bucket, listing, name = re.fullmatch(r"/storage/v1/b/([^/]+)(/o)?/?(.*)", url.path).groups()
        path = folder / bucket / unquote(name)
        if "generation" in query and query["generation"] != described(bucket, path)["generation"]:
            return 404, {}, json.dumps({"error": {"code": 404}}).encode()
        if query.get("alt") == "media" and path.suffix == ".encoded":
            headers = {"X-GUploader-Response-Body-Transformations": "gunzipped", **CHUNKED}
            return 200, headers, in_chunks(gzip.decompress(path.read_bytes()))
        if query.get("alt") == "media":
            return _file(path, request)
        if name:
            found = described(bucket, path) if path.is_file() else None
        elif listing:
            every = [
                described(bucket, each) for each in sorted((folder / bucket).rglob("*")) if each.is_file()
            ]
            items = [each for each in every if each["name"].startswith(query.get("prefix", ""))]
            start = int(query.get("pageToken", 0))
            found = {"items": items[start : start + 2]} | (
                {"nextPageToken": str(start + 2)} if items[start + 2 :] else {}
            )
        else:
            found = {"name": bucket}
        return 200 if found else 404, {}, json.dumps(found or {"error": {"code": 404}}).encode()

    return answer


def relay_to(address):
    def answer(request):
        connection = http.client.HTTPConnection(address, timeout=60)
        try:
            connection.request(request.command, request.path, headers=dict(request.headers))
            response = connection.getresponse()
            headers = {
                name: value for name, value in response.getheaders() if name.lower() != "transfer-encoding"
            }
            return response.status, headers, response.read()
        finally:
            connection.close()

    return answer


def _free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


@contextmanager
def running_s3():
    """Gives the address of a server with the bucket "data", which takes KEY and SECRET."""
    with tempfile.TemporaryDirectory(dir="/tmp", prefix="weed-", ignore_cleanup_errors=True) as folder:
        identity = {
            "name": "test",
            "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
            "actions": ["Admin"],
        }
        Path(folder, "s3.json").write_text(json.dumps({"identities": [identity]}))
        names = [
            f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")
        ]
        ports = _free_ports(len(names))
        command = [WEED, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"]
        command += [f"-s3.config={folder}/s3.json", "-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0"]
        command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=100"]
        command += [
            "-volume.minFreeSpace=1MiB",
            f"-filer.localSocket={folder}/f",
            f"-s3.localSocket={folder}/s",
        ]
        command += [f"-{name}={port}" for name, port in zip(names, ports, strict=True)]
        with open(f"{folder}/log", "w") as log:
            server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        try:
            address = f"127.0.0.1:{ports[0]}"

            def takes_a_file():
                assert server.poll() is None, Path(folder, "log").read_text()[-2000:]
                with suppress(OSError):
                    socket.create_connection(("127.0.0.1", ports[0])).close()
                    s3_at(address).create_dir("data")
                    s3_at(address).open_output_stream("data/.ready").close()
                    return True
                time.sleep(0.2)
                return False

            eventually(takes_a_file, 90)
            yield address
        finally:
            server.kill()
            server.wait()


def s3_at(address):
    from pyarrow import fs

    assert os.environ["AWS_EC2_METADATA_DISABLED"] == "true"
    return fs.S3FileSystem(
        access_key=KEY,
        secret_key=SECRET,
        region="us-east-1",
        endpoint_override=f"http://{address}",
        allow_bucket_creation=True,
    )


def upload(address, folder, prefix):
    filesystem = s3_at(address)
    for path in folder.rglob("*"):
        if path.is_file():
            with filesystem.open_output_stream(
                f"data/{prefix}/{path.relative_to(folder)}", compression=None
            ) as out:
                out.write(path.read_bytes())
