"""An endpoint: the Flight server on one node, and the actor that keeps it."""

import hashlib
import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, wait
from contextlib import closing
from typing import Any

import pyarrow as pa
from cachetools import TTLCache
from pyarrow import flight

from loader.cluster.addresses import address_of
from loader.cluster.protocol import NoServiceError, UnansweredError
from loader.cluster.spec import ServiceSpec
from loader.cluster.stored import with_loaders
from loader.flight.errors import error_as_json
from loader.flight.messages import SCHEMA, MessageWriter, as_json
from loader.flight.server.actions import Actions
from loader.flight.server.guards import MOST_TASKS, Limits, TokenCheck
from loader.flight.server.requests import Ticket, parsed
from loader.flight.server.sending import Sender, Sent
from workers.common.errors import ConfigError, LoaderError, suggest
from workers.common.threads import start
from workers.common.version import require_version

_ANSWER_SECONDS = 2.0  # after which a client is told to ask again, so that it can tell slow from frozen
_UNCLAIMED_SECONDS = 3600.0
_LONGEST_STATUS = 500  # characters, since gRPC drops a status whose headers pass 8 KiB
_LEAST_AHEAD = 2  # messages

_log = logging.getLogger("shardloader")


class Server(flight.FlightServerBase):  # type: ignore[misc]
    """It listens from when it is made."""

    def __init__(self, spec: ServiceSpec, host: str, port: int) -> None:
        assert spec.listen is not None
        self._actions, self._limits = Actions(spec), Limits()
        self._working: TTLCache[bytes, Future[dict[str, Any]]] = TTLCache(2 * MOST_TASKS, _UNCLAIMED_SECONDS)
        self._lock = threading.Lock()
        super().__init__(
            f"{'grpc+tls' if spec.listen.tls else 'grpc'}://{address_of(host, port)}",
            tls_certificates=[spec.listen.tls] if spec.listen.tls else None,
            middleware={"token": TokenCheck(spec.listen.token_digest)},
        )

    def list_actions(self, context: Any) -> list[tuple[str, str]]:
        return [(name, "") for name in self._actions.by_name]

    def do_action(self, context: Any, action: flight.Action) -> Iterator[bytes]:
        self._limits.admit_call(peer := context.peer())
        try:
            yield as_json(self._answer(peer, action.type, memoryview(action.body)))
        except Exception as error:
            failure, content = _failure(error)
            yield from [as_json(content)] if content else []
            raise failure from None

    def do_get(self, context: Any, ticket: flight.Ticket) -> flight.GeneratorStream:
        """For plain clients. gRPC's own buffers limit how far ahead it runs."""
        self._limits.admit_call(peer := context.peer())

        def batches() -> Iterator[tuple[pa.RecordBatch, bytes]]:
            with closing(self._messages(peer, ticket.ticket, lambda _: None)) as messages:
                yield from (sent.message for sent in messages)

        return flight.GeneratorStream(SCHEMA, batches())

    def do_exchange(
        self, context: Any, descriptor: flight.FlightDescriptor, reader: Any, writer: Any
    ) -> None:
        """The client acknowledges each message of steps once it has used it."""
        self._limits.admit_call(peer := context.peer())
        ahead: list[int] = []
        unacknowledged: deque[tuple[int, int]] = deque()  # their steps and bytes

        def is_too_far_ahead() -> bool:
            totals = map(sum, zip(*unacknowledged, strict=True))
            return len(unacknowledged) >= _LEAST_AHEAD and any(map(int.__ge__, totals, ahead))

        writer.begin(SCHEMA)
        with closing(
            self._messages(peer, descriptor.command or b"", lambda t: ahead.extend(t.ahead))
        ) as messages:
            for (data, metadata), steps in messages:
                writer.write_with_metadata(data, metadata)
                unacknowledged += [(steps, data.nbytes)] if steps else []
                del data
                while is_too_far_ahead():
                    if next(iter(reader), None) is None:
                        return
                    unacknowledged.popleft()

    def _messages(
        self, peer: str, body: bytes, note: Callable[[Ticket], None]
    ) -> Generator[Sent, None, None]:
        try:
            note(ticket := parsed(Ticket, body))
            self._actions.check_service(ticket)
            sender = Sender(lambda: self._actions.held(ticket), ticket, lambda: self._limits.admit_task(peer))
            yield from sender.messages()
        except Exception as error:
            failure, content = _failure(error)
            yield from [Sent(MessageWriter().message({"steps": []} | content))] if content else []
            raise failure from None

    def _answer(self, peer: str, name: str, body: memoryview) -> dict[str, Any]:
        if name not in self._actions.by_name:
            raise ConfigError(f"There is no action {name!r:.80}. {suggest(name[:80], self._actions.by_name)}")
        kind, answer = self._actions.by_name[name]
        self._actions.check_service(request := parsed(kind, body))
        key = hashlib.sha256(name.encode() + body).digest()
        with self._lock:
            if (work := self._working.get(key)) is None:
                release = self._limits.admit_task(peer)
                work = self._working[key] = start(answer, request)
                work.add_done_callback(lambda _: release())
        if not wait([work], _ANSWER_SECONDS).done:
            return {"working": True}
        with self._lock:
            self._working.pop(key, None)
        return work.result()


def _failure(error: Exception) -> tuple[flight.FlightError, dict[str, Any]]:
    """The status that ends a call. An error that would recur anywhere is also sent whole, before that."""
    if isinstance(error, flight.FlightError):
        return error, {}
    status = ascii(str(error))[1:-1][:_LONGEST_STATUS]
    if isinstance(error, LoaderError) and not isinstance(error, UnansweredError | NoServiceError):
        return flight.FlightServerError(status), {"error": error_as_json(error)}
    if not isinstance(error, LoaderError):  # such as Ray's own, when its head has gone
        _log.warning("An endpoint failed a request.", exc_info=error)
        status = f"{type(error).__name__}: {status}"
    return flight.FlightUnavailableError(status), {}


class EndpointActor:
    """The manager starts one on each node."""

    def __init__(self, spec: ServiceSpec, host: str, port: int) -> None:
        self._spec, self._host, self._port = with_loaders(spec), host, port
        self._server: Server | None = None

    def status(self, version: str) -> tuple[int, int] | LoaderError:
        """Its port and pid. If it isn't listening, it tries to."""
        try:
            require_version(version)
            self._server = self._server or Server(self._spec, self._host, self._port)
        except LoaderError as error:
            return error.with_traceback(None)
        except pa.ArrowException:
            return ConfigError(
                f"Host {os.uname().nodename} can't listen on {address_of(self._host, self._port)}. Give "
                "listen a free port, and an address that the head has, or 0.0.0.0."
            )
        return self._server.port, os.getpid()
