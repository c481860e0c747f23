"""Where a service listens, and how to make calls to one of its endpoints."""

import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import pyarrow as pa
from pyarrow import flight

from loader.cluster.addresses import host_and_port
from loader.cluster.spec import service_name
from loader.flight.tokens import VARIABLE, checked_token
from workers.common.errors import ConfigError, StateError

FLIGHT_ERRORS = (flight.FlightError, pa.ArrowException, OSError)

_SCHEMES = ("grpc+tls", "grpc")
_NOT_TLS = "wrong version number"  # what OpenSSL makes of an answer in plain text

_users: set[int] = set()  # the process that has used gRPC


class LostError(Exception):
    """An endpoint is out of reach, or can't serve now. Another may, or the same one later."""

    def __init__(self, endpoint: str, problem: str) -> None:
        super().__init__(f"{endpoint}: {problem}")
        self.endpoint = endpoint


@dataclass(frozen=True)
class ServiceAddress:
    """With no `token`, each process takes it from its environment, so that a pickle doesn't hold it."""

    scheme: str
    head: str
    service: str
    token: str | None = field(repr=False)
    tls_ca: bytes | None = field(repr=False)

    @classmethod
    def parsed(cls, url: str, token: str | None, tls_ca: str | os.PathLike[str] | None) -> Self:
        scheme, _, rest = url.partition("://")
        head, _, service = rest.rstrip("/").partition("/")
        if scheme not in _SCHEMES or not host_and_port(head) or not service or "?" in service:
            # Without the URL, which may have a secret in it.
            raise ConfigError(
                "A service's URL is grpc+tls://HOST:PORT/NAME, or grpc://HOST:PORT/NAME if it has no TLS. "
                f"The token goes in {VARIABLE} or token=."
            )
        if tls_ca is not None and scheme == "grpc":
            raise ConfigError("tls_ca is given, but the URL has no TLS. Begin it with grpc+tls://.")
        checked = checked_token(token)
        roots = None if tls_ca is None else _certificates(tls_ca)
        return cls(scheme, head, service_name("The URL's name", service), token and checked, roots)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.head}/{self.service}"

    def client(self, endpoint: str) -> flight.FlightClient:
        """Every node shows the one certificate, which is for the head's name."""
        if _users - {os.getpid()}:
            raise StateError(
                "This process was forked from one that had connected to a service, and gRPC does not survive "
                "a fork. Start it with multiprocessing's 'spawn' method."
            )
        _users.add(os.getpid())
        secure: dict[str, object] = {}
        if self.scheme == "grpc+tls":
            system = ssl.get_default_verify_paths().cafile
            secure = {"tls_root_certs": self.tls_ca or (system and Path(system).read_bytes())}
            secure["override_hostname"] = self.head.rpartition(":")[0].strip("[]")
        # A proxy that is set for the web would not know the cluster's addresses.
        options = [("grpc.enable_http_proxy", 0)]
        return flight.FlightClient(f"{self.scheme}://{endpoint}", generic_options=options, **secure)

    def call_options(self, seconds: float | None = None) -> flight.FlightCallOptions:
        header = f"Bearer {checked_token(self.token)}".encode()
        return flight.FlightCallOptions(timeout=seconds, headers=[(b"authorization", header)])

    @contextmanager
    def calling(self, endpoint: str) -> Iterator[None]:
        """Gives Flight's errors our types."""
        try:
            yield
        except FLIGHT_ERRORS as error:
            if isinstance(error, flight.FlightUnauthenticatedError) and endpoint == self.head:
                raise ConfigError(
                    f"The service at {self} refuses the token. Give the one that it was started with, in "
                    f"{VARIABLE} or token=."
                ) from None
            if _NOT_TLS in str(error).lower().replace("_", " ") and endpoint == self.head:
                raise ConfigError(
                    f"The service at {self} answers without TLS. Begin the URL with grpc://, or start the "
                    "service with tls_certificate and tls_key."
                ) from None
            problem = str(error).partition(". gRPC client debug context")[0].partition(". Detail:")[0]
            raise LostError(endpoint, problem.rpartition("with message: ")[2].rstrip(".")) from None


def _certificates(path: str | os.PathLike[str]) -> bytes:
    try:
        ssl.create_default_context(cafile=path)
        return Path(path).read_bytes()
    except OSError as error:
        raise ConfigError(
            f"tls_ca is {os.fspath(path)!r}, which can't be used: {error.strerror}. Give a PEM file with the "
            "service's certificate, or that of the authority that signed it."
        ) from None
