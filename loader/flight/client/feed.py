"""The steps that one endpoint sends for one ticket."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pyarrow import flight

from loader.flight.client.address import FLIGHT_ERRORS, LostError, ServiceAddress
from loader.flight.errors import error_from_json
from loader.flight.messages import content_of
from workers.columns.buffers import Allocate
from workers.common.threads import CLOSED_AT_EXIT, start


class Feed:
    """A thread receives its messages. The endpoint sends more only as these are used."""

    def __init__(
        self,
        address: ServiceAddress,
        endpoint: str,
        ticket: bytes,
        allocate: Allocate,
        note_effort: Callable[[str, dict[str, Any]], None],
    ) -> None:
        self.endpoint = endpoint
        self.heard_at = time.monotonic()
        self._address, self._allocate, self._note_effort = address, allocate, note_effort
        self._messages: queue.SimpleQueue[dict[str, Any] | Exception] = queue.SimpleQueue()
        self._steps: deque[dict[str, Any]] = deque()
        self._error: Exception | None = None
        self._writer: Any = None
        self._writing = threading.Lock()
        self._reader: Any = None
        self._is_closed = False
        CLOSED_AT_EXIT.add(self)
        start(self._receive, ticket)

    def take(self, seconds: float) -> dict[str, Any] | None:
        """The next step, if it comes within that time. An error comes in its place."""
        if not self._steps and not self._error:
            try:
                received = self._messages.get(timeout=seconds)
            except queue.Empty:
                return None
            if isinstance(received, Exception):
                self._error = received
            else:
                self._steps += received["steps"]
                self._acknowledge(received)
        if self._error:
            raise self._error
        return self._steps.popleft()

    def close(self) -> None:
        self._is_closed = True
        if reader := self._reader:
            reader.cancel()

    def _acknowledge(self, message: dict[str, Any]) -> None:
        if "effort" in message:
            self._note_effort(self.endpoint, message["effort"])
        with self._writing, suppress(*FLIGHT_ERRORS):  # the thread hears why
            if self._writer:
                self._writer.write_metadata(b"1")

    def _receive(self, ticket: bytes) -> None:
        try:
            with self._address.calling(self.endpoint):
                client, descriptor = (
                    self._address.client(self.endpoint),
                    flight.FlightDescriptor.for_command(ticket),
                )
                self._writer, self._reader = client.do_exchange(descriptor, self._address.call_options())
                if self._is_closed:
                    self._reader.cancel()
                for data, metadata in self._reader:
                    self.heard_at = time.monotonic()
                    content = content_of(data, metadata.to_pybytes(), self._allocate)
                    if "error" in content:
                        raise error_from_json(content["error"])
                    if content["steps"]:
                        self._messages.put(content)
                    del data, content
            raise LostError(self.endpoint, "it ended the stream")
        except Exception as error:
            # Frames would keep the connection and its thread until Python's next collection of cycles.
            error.__context__ = None
            self._messages.put(error.with_traceback(None))
        self.close()
        self._reader = None
        with self._writing, suppress(*FLIGHT_ERRORS):  # or Arrow prints the error when the writer is freed
            writer, self._writer = self._writer, None
            if writer:
                writer.close()
