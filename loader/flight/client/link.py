"""A trainer process's tie to a service: heartbeats out, and its nodes and the ranks' conflicts in."""

import logging
import os
import secrets
import threading
import time
import weakref
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from loader.cluster.protocol import Endpoint, RankSettings, Replacement
from loader.cluster.registration import Registration
from loader.flight.client.address import LostError, ServiceAddress
from loader.flight.client.calls import Calls
from loader.flight.client.routes import Routes
from workers.common.errors import LoaderError
from workers.common.threads import EXITING, start

_MOST_DOUBT_SECONDS, _PAUSE_SECONDS = 10.0, 0.1
_MOST_SETTINGS, _MOST_LOADERS, _LONGEST_TEXT = 64, 256, 1000  # that a service takes

_log = logging.getLogger("shardloader")
_links: dict[tuple[int, ServiceAddress], "Link"] = {}


def link_to(address: ServiceAddress) -> "Link":
    """One for all of a process's loaders, since its ranks are compared by all the settings that it uses."""
    return _links.setdefault((os.getpid(), address), Link(address))


class Link:
    def __init__(self, address: ServiceAddress) -> None:
        self.calls = Calls(address)
        self.routes = Routes(self.calls)
        self._process = secrets.token_hex(8)
        self._loaders: weakref.WeakValueDictionary[str, Registration] = weakref.WeakValueDictionary()
        self._known_settings: frozenset[RankSettings] = frozenset()
        self._reply: dict[str, Any] = {"seconds_to_next": 1.0, "revision": None}
        self._is_beating = False
        self._lock = threading.Lock()

    def register(self, loader: Registration) -> None:
        with self._lock:
            self._loaders[loader.key] = loader
            was_beating, self._is_beating = self._is_beating, True
        if not was_beating:
            self._send_heartbeat()
            start(self._send_heartbeats)

    def unregister(self, loader: Registration) -> None:
        self._loaders.pop(loader.key, None)

    def compare(self, loader: Registration, settings: RankSettings) -> None:
        """Have the service check these against the other ranks'. Any conflict is noted on the loader."""
        if settings in self._known_settings or len(self._known_settings) < _MOST_SETTINGS:
            loader.settings, self._known_settings = settings, self._known_settings | {settings}
            deadline = time.monotonic() + _MOST_DOUBT_SECONDS
            while (
                self._send_heartbeat().get("is_in_doubt")
                and not loader.conflict
                and time.monotonic() < deadline
            ):
                time.sleep(_PAUSE_SECONDS)

    def _send_heartbeats(self) -> None:
        while not EXITING.wait(self._reply["seconds_to_next"]):
            with self._lock:
                self._is_beating = bool(self._loaders)
                if not self._is_beating:
                    return
            self._send_heartbeat()

    def _send_heartbeat(self) -> dict[str, Any]:
        """Empty if it isn't answered. A loader that needs the service finds out why."""
        known = self._known_settings
        loaders = [loader for ref in self._loaders.valuerefs() if (loader := ref())][-_MOST_LOADERS:]
        reports = [
            {
                key: each[:_LONGEST_TEXT] if isinstance(each, str) else each
                for key, each in asdict(loader.report()).items()
            }
            for loader in loaders
        ]
        body = self.calls.request(
            process=self._process,
            host=os.uname().nodename,
            pid=os.getpid(),
            loaders=reports,
            known_settings=list(known),
            workers=max((loader.workers for loader in loaders), default=0),
            revision=self._reply["revision"],
        )
        reply: dict[str, Any] = {}
        with suppress(LostError, LoaderError):
            reply = self.calls.try_once("heartbeat", body)
        self._pass_on(reply, loaders)
        return reply

    def _pass_on(self, reply: dict[str, Any], loaders: list[Registration]) -> None:
        conflicts = {RankSettings(*settings): text for settings, text in reply.get("conflicts", ())}
        for loader in loaders:
            loader.conflict = conflicts.get(loader.settings, loader.conflict) if loader.settings else ""
        earlier, self._reply = self._reply, self._reply | reply
        if "nodes" in reply:
            self.calls.nodes = [Endpoint(each["address"], each["workers"]) for each in reply["nodes"]]
            for entry in reply["replaced"]:
                if loaders and entry not in earlier.get("replaced", reply["replaced"]):
                    _log.warning("%s: %s", loaders[0].name, Replacement(**entry).describe())
                    for loader in loaders:
                        loader.stats.note_replaced(entry)
