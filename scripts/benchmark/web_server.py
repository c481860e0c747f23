"""A web server on loopback, for a process of its own."""

import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing.queues import Queue
from pathlib import Path
from typing import Any


class QuietHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, format: str, *arguments: Any) -> None:
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


def serve(handler: type[QuietHandler], ports: "Queue[int]") -> None:
    """Puts its port in the queue, and never returns."""
    server = _Server(("127.0.0.1", 0), handler)
    ports.put(server.server_port)
    server.serve_forever()


def serve_files(folder: Path, sent: Any, requests: Any, ports: "Queue[int]") -> None:
    """Counts the bytes that it sends and the requests, in shared values."""

    class Handler(QuietHandler):
        def do_GET(self) -> None:
            with requests.get_lock():
                requests.value += 1
            path = folder / self.path[1:]
            if not path.is_file():
                self.send_error(404)
                return
            status = path.stat()
            start, last = map(int, re.findall("[0-9]+", self.headers["Range"]))
            size = min(last + 1, status.st_size) - start
            self.send_response(206)
            self.send_header("ETag", str(status.st_mtime_ns))
            self.send_header("Content-Length", str(size))
            self.send_header("Content-Range", f"bytes {start}-{start + size - 1}/{status.st_size}")
            self.end_headers()
            with sent.get_lock():
                sent.value += size
            with open(path, "rb") as file:
                self.connection.sendfile(file, start, size)

    serve(Handler, ports)
