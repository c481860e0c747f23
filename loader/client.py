"""`connect`: a loader whose settings a service holds."""

import pickle
from typing import Any

from loader.iterator import Loader
from loader.service.connection import CONNECTION
from loader.service.spec import service_name

_ANSWER_SECONDS = 20.0


def connect(service: str, name: str, /, **overrides: Any) -> Loader:
    """A new `Loader` with the settings that a running service holds under `name`, on its workers.

    `overrides` are `Loader`'s options, and replace the service's. The service is looked for on the Ray
    that this process is connected to, else at RAY_ADDRESS, else on this machine.
    """
    CONNECTION.attach_for(service_name("service", service))
    from loader.service.desk import ServiceDesk, ask_patiently

    options = pickle.loads(ask_patiently(ServiceDesk(service), "loader", str(name), seconds=_ANSWER_SECONDS))
    return Loader(**{"name": name} | options | overrides | {"service": service})
