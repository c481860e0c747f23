"""A web server on loopback, for a process of its own."""

from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing.queues import Queue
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
