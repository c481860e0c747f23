"""`connect`: a loader whose settings a running service holds."""

import pickle
from typing import Any

from loader.cluster.connect import CONNECTION
from loader.cluster.spec import service_name
from loader.iterator import Loader

_ANSWER_SECONDS = 20.0


def connect(service: str, name: str, /, **overrides: Any) -> Loader:
    """A new `Loader` with the settings that a running service holds under `name`, on its workers.

    `overrides` are `Loader`'s options, and replace the service's. The service is looked for on the Ray
    that this process is connected to, else at RAY_ADDRESS, else on this machine.
    """
    CONNECTION.attach_for(service_name("service", service))
    from loader.cluster.client import ServiceClient, ask_with_retries

    stored = ask_with_retries(ServiceClient(service), "loader", str(name), seconds=_ANSWER_SECONDS)
    return Loader(**{"name": name} | pickle.loads(stored) | overrides | {"service": service})
