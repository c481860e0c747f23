"""The session of an outside trainer. It keeps the state, and a service does all the rest."""

import copy
import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from loader.batch import Batch, converter
from loader.cluster.protocol import RankSettings
from loader.cluster.spec import MOST_DEFAULT_WORKERS
from loader.descriptions import DataDesc
from loader.flight.client.dataset import ServedDataset
from loader.flight.client.link import Link, link_to
from loader.flight.client.planner import RemotePlanner
from loader.flight.client.receiver import Receiver
from loader.flight.client.routes import Needs
from loader.flight.steps import delivery_of
from loader.plans.planner import Position
from loader.prefetch.collate import Delivery
from loader.sessions.base import Changes, Session
from loader.settings import Settings
from loader.state import checkpoint
from loader.streams.marks import texts_in
from workers.common.dtypes import parse_dtype
from workers.protocol.location import Location

_LIST_TYPES = {"str": str, "bytes": bytes, "object": object}


class RemoteSession(Session):
    def __init__(self, data: ServedDataset, settings: Settings) -> None:
        super().__init__(settings, data.held["data"])
        self.data = data
        self.is_stream, self.collates = data.held["records"] is None, data.held["collates"]
        self._kinds = {
            f"_{key}": frozenset(data.held["kinds"][key])
            for key in ("text_fields", "object_fields", "left_padded")
        }
        self._registration.workers = settings.workers or MOST_DEFAULT_WORKERS
        self._stats.pieces["flight"] = 0
        self._described: tuple[object, dict[str, Any]] | None = None  # with the rank that it is for
        self._planner: RemotePlanner | None = None
        self._receiver: Receiver | None = None
        self._after: Position | None = None
        self._marks: dict[str, Any] = {}
        self._loaded: dict[str, Any] | None = None
        self._rows_of_epoch = 0
        self._convert: Callable[[Batch], Batch] | None = None

    @property
    def lanes(self) -> int:
        return int(self._description()["lanes"])

    def shuffle_window(self) -> int:
        return int(self._description()["shuffle_window"])

    def default_bucket_key(self) -> float | None:
        key: float | None = self._description()["default_bucket_key"]
        return key

    def describe(self) -> list[DataDesc]:
        return [
            DataDesc(
                each["name"],
                each["shape"],
                _LIST_TYPES.get(each["dtype"]) or parse_dtype(each["dtype"]),
                None,
            )
            for each in self.data.held["fields"]
        ]

    def rank_settings(self, job: str, world_size: int) -> RankSettings:
        return RankSettings(job, *self._description()["rank_settings"][1:])

    def rows_of_epoch(self, position: Position) -> int:
        return self._rows_of_epoch

    def planner(self) -> RemotePlanner:
        found = self._check_rank()
        if self._planner is None:
            planner = RemotePlanner(found.world_size, self._plan, self._position_in)
            planner.learn(self._description()["place"])
            self._planner = planner
        return self._planner

    def prepare(self) -> None:
        self._require_open()
        self.planner()
        self._convert = converter(self.settings.output)

    def save(self, position: Position) -> dict[str, Any]:
        """Once the loader has been used, this works even while the service is down."""
        return copy.deepcopy(self._state_at(position))

    def data_at(self, position: Position) -> ServedDataset:
        """For a loader that is to go on from there."""
        return replace(self.data, state=self._state_at(position)) if self.data.state else self.data

    def load(self, states: Sequence[Any], changes: Changes) -> tuple[Position, Position]:
        given = [changes.exclude] if isinstance(changes.exclude, str | os.PathLike) else changes.exclude
        patterns = given if isinstance(given, Iterable) else [given]
        exclude = [os.fspath(each) if isinstance(each, os.PathLike) else str(each) for each in patterns]
        description = self._ask(
            "load", states=_plain(states), allow_changes=changes.are_allowed, exclude=exclude
        )
        self._drop_receiver()
        self.data, self._loaded = replace(self.data, state=description["state"]), description["state"]
        self._described, self._marks, place = (self._rank(), description), {}, description["place"]
        self._planner = None
        return self._position_in(place["state"]), self._position_in(place.get("next", place)["state"])

    def position_of(self, step: int, epoch: int | None, current: Position) -> Position:
        return self.planner().learn(
            self._plan("position_of", current, number=step, epoch=epoch, loaded=self._loaded)
        )

    def require_steps(self, epoch: int) -> None:
        planner = self.planner()
        if not (self._after and planner.steps_left(planner.next_epoch(self._after))):
            self._plan("require_steps", Position(epoch))

    def fetch(self, position: Position) -> Delivery:
        planner, after = self._planner, self._after
        self._after = None  # if this fails, the next call starts afresh
        if not (planner and self._receiver and after and planner.leads_to(after, position)):
            self._receiver, planner = self._new_receiver(position), self.planner()
        step = self._receiver.take()
        delivery = delivery_of(step, planner.learn(step), self._kinds)
        if self.is_stream:
            delivery.batch._locate = functools.partial(self._locate, position, self._marks)
        if "marks" in step["state"]:
            self._marks = {"marks": step["state"]["marks"]}
        self._after, self._rows_of_epoch = delivery.after, step.get("rows_of_epoch", 0)
        self._stats.pieces["flight"] += 1
        return delivery._replace(batch=self._convert(delivery.batch)) if self._convert else delivery

    def close(self) -> None:
        super().close()
        self._drop_receiver()
        self._link.unregister(self._registration)

    @property
    def _link(self) -> Link:
        return link_to(self.data.address)

    def _compare(self, settings: RankSettings, waits: bool) -> bool:
        self._link.compare(self._registration, settings)
        return True

    def _new_receiver(self, position: Position) -> Receiver:
        self._drop_receiver()
        self.prepare()
        found, description, registration = self._rank(), self._description(), self._registration
        self.data = replace(self.data, state=description["state"])
        registration.job = self._job()
        registration.rank, registration.world_size = found.rank, found.world_size
        self._link.register(registration)
        request = self._request(state=self._state_at(position))
        steps = self.settings.prefetch_bytes / max(description["step_bytes"], 1)
        needs = Needs(
            request["job"],
            found.rank,
            found.world_size,
            registration.workers * description["is_divisible"],
            steps,
        )
        return Receiver(self._link, request, needs, self.settings, self._stats)

    def _drop_receiver(self) -> None:
        receiver, self._receiver = self._receiver, None
        if receiver:
            receiver.close()

    def _description(self) -> dict[str, Any]:
        """Until the rank is fixed it may change, and the number of lanes with it."""
        rank = self._rank()
        if self._described is None or self._described[0] != rank:
            self._described = rank, self._ask("describe", state=self.data.state)
        return self._described[1]

    def _state_at(self, position: Position) -> dict[str, Any]:
        description = self._description()
        keys = (
            checkpoint.stream_keys(position)
            if self.is_stream
            else checkpoint.position_keys(position, description["lengths"])
        )
        return {**description["state"], **keys, **self._marks}

    def _position_in(self, state: Mapping[str, Any]) -> Position:
        if self.is_stream:
            return checkpoint.stream_position_in(state, self.settings.steps_per_epoch)
        return checkpoint.position_in(state)

    def _plan(self, question: str, position: Position, **content: Any) -> dict[str, Any]:
        return self._ask("plan", question=question, state=self._state_at(position), **content)

    def _locate(self, position: Position, marks: dict[str, Any], row: int) -> list[Location]:
        answer = self._ask("locate", state=self._state_at(position) | marks, row=row)
        return [Location(*each) for each in answer["locations"]]

    def _request(self, **content: Any) -> dict[str, Any]:
        found, data = self._rank(), self.data
        job = self._job() or f"pid {os.getpid()} on {os.uname().nodename}"
        request = {"loader": data.loader, "options": data.overrides, "terms": data.held["terms"], "job": job}
        return request | {"rank": found.rank, "world_size": found.world_size} | content

    def _ask(self, action: str, **content: Any) -> dict[str, Any]:
        return self._link.calls.ask(action, self.settings.timeout, **self._request(**content))


def _plain(states: Sequence[Any]) -> list[Any]:
    """One state with all the ranks' marks, which is far smaller than theirs, in the types that JSON has."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {str(key): plain(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        if isinstance(
            value := value.item() if isinstance(value, np.generic) else value, str | int | float | None
        ):
            return value
        raise checkpoint.not_a_state(f"it has a {type(value).__name__}")

    state = plain(checkpoint.only_state(states))
    if isinstance(state, dict) and "marks" in state:
        state["marks"] = dict(enumerate(texts_in(states)))
    return [state]
