"""`connect`: a loader whose settings a running service holds."""

import os
import pickle
from typing import Any

from loader.cluster.connect import CONNECTION
from loader.cluster.spec import service_name
from loader.iterator import Loader
from workers.common.errors import ConfigError

_ANSWER_SECONDS = 20.0


def connect(
    service: str,
    name: str,
    /,
    *,
    token: str | None = None,
    tls_ca: str | os.PathLike[str] | None = None,
    **overrides: Any,
) -> Loader:
    """A new `Loader` with the settings that a running service holds under `name`, on its workers.

    service: its name, which is looked for on the Ray that this process is connected to, else at RAY_ADDRESS,
        else on this machine. Or, from outside the cluster, its URL: "grpc+tls://HOST:PORT/NAME".
    token: for a URL, the service's secret. By default it is SHARDLOADER_SERVICE_TOKEN.
    tls_ca: for a URL, a PEM file of the certificates to trust. By default they are the system's.
    overrides: `Loader`'s options, which replace the service's.
    """
    if isinstance(service, str) and "://" in service:
        from loader.flight.client.loader import connect_outside

        return connect_outside(service, str(name), token, tls_ca, overrides)
    if token is not None or tls_ca is not None:
        raise ConfigError(
            "token and tls_ca are for a URL, such as grpc+tls://HOST:PORT/NAME. Give that, or neither."
        )
    CONNECTION.attach_for(service_name("service", service))
    from loader.cluster.client import ServiceClient, ask_with_retries

    stored = ask_with_retries(ServiceClient(service), "loader", str(name), seconds=_ANSWER_SECONDS)
    return Loader(**{"name": name} | pickle.loads(stored) | overrides | {"service": service})
