"""The answers to a client's actions. Each request has all that it needs, so any endpoint can answer it."""

import threading
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from loader.cluster.client import ServiceClient
from loader.cluster.protocol import Reply, UnansweredError
from loader.cluster.spec import ServiceSpec
from loader.flight.options import APPLIED, SENT, options_as_json
from loader.flight.server.held import HeldLoader, step_bytes
from loader.flight.server.places import Places
from loader.flight.server.requests import (
    HeartbeatRequest,
    LoaderRequest,
    LoadRequest,
    LocateRequest,
    PlanRequest,
    Request,
)
from loader.plans.planner import Position
from loader.prefetch.collate import field_kinds
from loader.sessions.base import Changes
from loader.sessions.tree import TreeSession
from workers.common.errors import ConfigError, RangeError
from workers.common.version import __version__

_MANAGER_SECONDS = 1.5
_MOST_EPOCHS = 100_000  # that one request may have a planner go through


class Actions:
    def __init__(self, spec: ServiceSpec) -> None:
        self._spec = spec
        self._manager = ServiceClient(spec.name)
        self._loaders: dict[str, HeldLoader] = {}
        self._lock = threading.Lock()
        self.by_name: dict[str, tuple[type[Request], Callable[[Any], dict[str, Any]]]] = {
            "ping": (Request, self._ping),
            "nodes": (Request, self._nodes),
            "heartbeat": (HeartbeatRequest, self._heartbeat),
            "loader": (LoaderRequest, self._loader),
            "describe": (LoaderRequest, self._describe),
            "load": (LoadRequest, self._load),
            "plan": (PlanRequest, self._plan),
            "locate": (LocateRequest, self._locate),
        }

    def check_service(self, request: Request) -> None:
        if request.service != self._spec.name:
            raise ConfigError(
                f"The service at this address is {self._spec.name!r}, not {request.service!r}. Check the URL."
            )

    def held(self, request: LoaderRequest) -> HeldLoader:
        with self._lock:
            if request.loader not in self._loaders:
                self._loaders[request.loader] = HeldLoader(self._spec, request.loader)
            return self._loaders[request.loader]

    def _ping(self, request: Request) -> dict[str, Any]:
        return {"release": __version__, "loaders": list(self._spec.loaders)}

    def _nodes(self, request: Request) -> dict[str, Any]:
        return {
            "nodes": [each._asdict() for each in self._manager.ask("endpoints", seconds=_MANAGER_SECONDS)]
        }

    def _heartbeat(self, request: HeartbeatRequest) -> dict[str, Any]:
        try:
            reply: Reply = self._manager.ask("heartbeat", request.heartbeat(), seconds=_MANAGER_SECONDS)
        except UnansweredError:
            return {}  # this endpoint is well, and trainers go on without the manager
        answer = {
            "conflicts": list(reply.conflicts.items()),
            "is_in_doubt": reply.is_in_doubt,
            "seconds_to_next": reply.seconds_to_next,
        }
        if latest := reply.worker_list:
            nodes, replaced = (
                [each._asdict() for each in latest.endpoints],
                list(map(asdict, latest.replaced)),
            )
            answer |= {"revision": latest.revision, "nodes": nodes, "replaced": replaced}
        return answer

    def _loader(self, request: LoaderRequest) -> dict[str, Any]:
        held = self.held(request)
        with held.opened(request) as (session, _):
            kinds = field_kinds(session.schema()).items()
            return {
                "options": options_as_json(held.settings(request), (*SENT, *APPLIED)),
                "terms": held.terms(session),
                "data": session.files,
                "records": None if session.is_stream else len(held.dataset),
                "classes": held.dataset.classes,
                "collates": session.collates,
                "kinds": {key.strip("_"): [] if session.collates else sorted(names) for key, names in kinds},
                "fields": [
                    {
                        "name": each.name,
                        "shape": each.shape,
                        "dtype": getattr(each.dtype, "__name__", str(each.dtype)),
                    }
                    for each in session.describe()
                ],
            }

    def _describe(self, request: LoaderRequest) -> dict[str, Any]:
        with self.held(request).opened(request) as (session, position):
            return _description(session, position, request)

    def _load(self, request: LoadRequest) -> dict[str, Any]:
        held = self.held(request)
        with held.opened(request.model_copy(update={"state": None})) as (session, _):
            position, _ = session.load(request.states, Changes(request.allow_changes, request.exclude))
            held.check_size(session)
            return _description(session, position, request)

    def _plan(self, request: PlanRequest) -> dict[str, Any]:
        with self.held(request).opened(request) as (session, position):
            if request.loaded is not None:
                session.load([request.loaded], Changes())
            places, number = Places(session), request.number
            planner, steps = places.planner, max(places.planner.steps_left(Position(0)), 1)
            by_steps = request.question in ("advanced", "position_of")
            if (epochs := max(number // steps if by_steps else number, request.epoch or 0)) > _MOST_EPOCHS:
                raise ConfigError(
                    f"That goes through {epochs:,} epochs, and a service plans up to {_MOST_EPOCHS:,}."
                )
            match request.question:
                case "total_steps":
                    return {"steps": planner.total_steps(number)}
                case "require_steps":
                    session.require_steps(position.epoch)
                case "start_of":
                    position = planner.start_of(number)
                case "advanced":
                    position = planner.advanced(position, number)
                case "position_of":
                    position = session.position_of(number, request.epoch, position)
            return places.of(position, with_next=True)

    def _locate(self, request: LocateRequest) -> dict[str, Any]:
        with self.held(request).opened(request) as (session, position):
            start = session.planner().next_with_steps(position)
            if start is None:
                raise RangeError("The loader has no steps.")
            return {"locations": session.fetch(start).batch.locate(request.row)}


def _description(session: TreeSession, position: Position, request: LoaderRequest) -> dict[str, Any]:
    places = Places(session)
    return {
        "state": session.save(position),
        "place": places.of(position, with_next=bool(position.consumed)),
        "lengths": places.lengths,
        "lanes": session.lanes,
        "shuffle_window": session.shuffle_window(),
        "default_bucket_key": session.default_bucket_key(),
        "rank_settings": session.rank_settings(request.job or "", request.world_size),
        "step_bytes": step_bytes(session),
        "is_divisible": session.is_divisible,
    }
