"""`connect` for a URL: a loader whose batches a service makes and sends."""

import os
from typing import Any

from loader.flight.client.address import ServiceAddress
from loader.flight.client.dataset import ServedDataset
from loader.flight.client.link import link_to
from loader.flight.client.session import RemoteSession
from loader.flight.options import APPLIED, SENT, check_names, options_as_json, options_from_json
from loader.interop.ranks import rank_or_group
from loader.iterator import Loader
from loader.naming import NameManager
from loader.settings import Settings
from loader.state.cursor import Cursor
from workers.common.errors import ConfigError

_OWN = ("rank", "world_size", "group", "job", "name")
_ANY_OPTIONS: dict[str, Any] = {
    "batch_size": 1,
    "shuffle": False,
    "seed": 0,
    "last_batch": "pad",
    "workers": None,
}
_CONNECT_SECONDS = 20.0  # by default, so that a wrong address is soon reported


class RemoteLoader(Loader):
    """Its `dataset` is a `ServedDataset`."""

    _dataset: Any
    _session: RemoteSession

    def __getstate__(self) -> tuple[Any, Settings, Cursor]:
        _, settings, cursor = super().__getstate__()
        return self._session.data_at(cursor.position), settings, cursor

    def _new_session(self) -> RemoteSession:
        return RemoteSession(self._dataset, self._settings)


def connect_outside(
    url: str, name: str, token: str | None, tls_ca: str | os.PathLike[str] | None, overrides: dict[str, Any]
) -> Loader:
    check_names(overrides, (*SENT, *APPLIED, *_OWN))
    address = ServiceAddress.parsed(url, token, tls_ca)
    given: dict[str, Any] = {"name": name} | overrides
    if not isinstance(given["name"], str | None):
        raise ConfigError(f"name is {given['name']!r}. Give text, or leave it out.")
    given["name"] = NameManager.current.get(given["name"], "loader")
    given["rank"], given["world_size"] = rank_or_group(
        given.get("rank"), given.get("world_size"), given.pop("group", None)
    )
    # They are checked here first, which also gives them the types that JSON has.
    alone = Settings(**_ANY_OPTIONS | given)
    sent = options_as_json(alone, overrides.keys() & SENT)
    held = link_to(address).calls.ask(
        "loader", sent.get("timeout", _CONNECT_SECONDS), loader=name, options=sent
    )
    options = options_from_json({key: held["options"][key] for key in (*SENT, *APPLIED)})
    settings = Settings(**options | given, service=address.service)
    if held["collates"] and settings.output != "numpy":
        raise ConfigError(f"output is {settings.output!r}, but collate makes the batches. Leave it out.")
    loader = RemoteLoader.__new__(RemoteLoader)
    dataset: Any = ServedDataset(address, name, sent, held)
    loader.__setstate__((dataset, settings, None))
    return loader
