"""Actions, which any of a service's endpoints can answer."""

import json
import logging
import random
import time
from typing import Any

from pyarrow import flight

from loader.cluster.protocol import Endpoint
from loader.flight.client.address import LostError, ServiceAddress
from loader.flight.errors import error_from_json
from loader.flight.messages import VERSION, as_json
from workers.common.errors import WorkerError

_CALL_SECONDS = 6.0  # an endpoint answers within 2, if only to say that it is still working
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
_WARNING_SECONDS = 10.0

_log = logging.getLogger("shardloader")


class Patience:
    """How long to go on trying, from when a service was last known to be there."""

    def __init__(self, address: ServiceAddress, timeout: float) -> None:
        self._address, self._timeout = address, timeout
        self._since, self._pause = time.monotonic(), _FIRST_PAUSE
        self._has_warned = False

    def bear(self, error: LostError) -> None:
        """Pauses before another try, or raises if the time is up."""
        if (waited := time.monotonic() - self._since) >= self._timeout:
            raise WorkerError(
                f"The service at {self._address} has not answered in {waited:.0f} s. The last try gave: "
                f"{error}. Check that it is running, and that the URL's scheme and tls_ca fit it. To wait "
                "longer for it, raise timeout=."
            ) from None
        if waited >= _WARNING_SECONDS and not self._has_warned:
            self._has_warned = True
            message = "The service at %s doesn't answer (%s). Waiting for up to %.0f s more."
            _log.warning(message, self._address, error, self._timeout - waited)
        time.sleep(min(self._pause * random.SystemRandom().uniform(0.5, 1.0), self._timeout - waited))
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    def note_answer(self) -> None:
        if self._has_warned:
            _log.warning("The service at %s answers again.", self._address)


class Calls:
    """`nodes` are the latest that the service listed. Any thread may use it."""

    def __init__(self, address: ServiceAddress) -> None:
        self.address = address
        self.nodes: list[Endpoint] = []
        self._endpoint = address.head
        self._idle: dict[str, flight.FlightClient] = {}

    def request(self, **content: Any) -> bytes:
        return as_json({"version": VERSION, "service": self.address.service, **content})

    def ask(self, action: str, timeout: float, **content: Any) -> dict[str, Any]:
        """It waits for as long as an endpoint is working on it, and for `timeout` while none is."""
        patience, body = Patience(self.address, timeout), self.request(**content)
        while True:
            try:
                answer = self.try_once(action, body)
                patience.note_answer()
                if not answer.get("working"):
                    return answer
                patience = Patience(self.address, timeout)
            except LostError as error:
                patience.bear(error)

    def try_once(self, action: str, body: bytes) -> dict[str, Any]:
        """After failures, the tries go in turn to some node and to the head, whose address lasts."""
        endpoint, head = self._endpoint, self.address.head
        try:
            return self.call(endpoint, action, body)
        except LostError:
            others = [node.address for node in self.nodes if node.address and endpoint == head]
            self._endpoint = random.SystemRandom().choice(others or [head])
            raise

    def call(self, endpoint: str, action: str, body: bytes, seconds: float = _CALL_SECONDS) -> dict[str, Any]:
        """A connection that has failed is dropped, since gRPC would wait ever longer to mend it."""
        with self.address.calling(endpoint):
            client = self._idle.pop(endpoint, None) or self.address.client(endpoint)
            answer: dict[str, Any] = {}
            for result in client.do_action((action, body), self.address.call_options(seconds)):
                if "error" in (answer := json.loads(result.body.to_pybytes())):
                    raise error_from_json(answer["error"])
        if endpoint == self._endpoint:
            self._idle = {endpoint: client}
        return answer
