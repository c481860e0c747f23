"""A service's membership and status. No batch passes through here, and trainers go on without it."""

import pickle
import secrets
import threading
import time
import traceback
from dataclasses import asdict
from typing import Any

from loader.cluster.monitor import Post, Staff
from loader.cluster.placement import Hiring, ServiceHiring
from loader.cluster.protocol import CheckIn, Reply, Roll
from loader.cluster.rank_check import Register
from loader.cluster.spec import UNNAMED, ServiceSpec
from workers.common.errors import ConfigError, LoaderError, suggest
from workers.common.version import __version__, require_version
from workers.io.stores.retry import DEFAULT_TIMEOUT
from workers.protocol.status import Effort

_TICK_SECONDS = 0.2


class Manager:
    """For one thread at a time."""

    def __init__(self, spec: ServiceSpec, hiring: Hiring) -> None:
        self.staff = Staff(hiring)
        self._spec = spec
        self._register = Register()
        self._roll = Roll("", [], [], "")

    def tick(self) -> None:
        self._register.forget_absent(time.monotonic())
        timeouts = (trainer.latest.timeout for trainer in self._register.trainers.values())
        self.staff.tick(max(timeouts, default=DEFAULT_TIMEOUT))
        self._call_roll()

    def check_in(self, check_in: CheckIn) -> Reply:
        if self._spec.name == UNNAMED and check_in.workers > len(self.staff.posts):
            self.scale(check_in.workers)
        trainer = self._register.hear(check_in, time.monotonic())
        roll = None if check_in.revision == self._roll.revision else self._roll
        return Reply(roll, trainer.conflicts, trainer.is_in_doubt, self._register.interval)

    def scale(self, count: int) -> None:
        self.staff.scale(count)
        self._call_roll()

    def spec(self) -> ServiceSpec:
        return self._spec

    def loader(self, name: str) -> bytes:
        if name not in self._spec.loaders:
            advice = suggest(name, self._spec.loaders)
            raise ConfigError(f"Service {self._spec.name!r} has no loader {name!r}. {advice}")
        return self._spec.loaders[name]

    def status(self) -> dict[str, Any]:
        """Plain JSON. docs/service.md describes it."""
        return {
            "name": self._spec.name,
            "version": __version__,
            "cpus": self._spec.workers.cpus,
            "labels": self._spec.workers.labels or {},
            "loaders": list(self._spec.loaders),
            "workers": [_worker_status(post) for post in self.staff.posts],
            "trainers": [
                {"host": where.host, "pid": where.pid}
                | {key: value for key, value in vars(report).items() if key not in ("terms", "figures")}
                | report.figures
                for where, trainer in self._register.trainers.items()
                for report in trainer.latest.loaders
            ],
            "replaced": [asdict(replacement) for replacement in self.staff.replaced],
        }

    def _call_roll(self) -> None:
        posts, replaced = self.staff.posts, list(self.staff.replaced)
        nodes = [post.vitals.pulse.where.node_id if post.vitals else None for post in posts]
        trouble = posts[0].trouble if posts and all(post.cannot_start for post in posts) else ""
        if (nodes, replaced, trouble) != (self._roll.nodes, self._roll.replaced, self._roll.trouble):
            self._roll = Roll(secrets.token_hex(8), nodes, replaced, trouble)


def _worker_status(post: Post) -> dict[str, Any]:
    if post.vitals is None:
        state = "failing" if post.cannot_start else "waiting"
        return {"worker": post.number, "state": state, "problem": post.trouble or None} | dict.fromkeys(
            ("host", "pid", "node", "calls", "queued", *asdict(Effort()))
        )
    pulse = post.vitals.pulse
    return {
        "worker": post.number,
        "state": "running",
        "problem": None,
        "host": pulse.where.host,
        "pid": pulse.where.pid,
        "node": pulse.where.node_id,
        "calls": pulse.calls_finished,
        "queued": pulse.calls_waiting,
    } | asdict(pulse.effort)


class ServiceActor:
    """A manager as a Ray actor. Restarted, it finds its workers by their names."""

    def __init__(self, spec: ServiceSpec) -> None:
        self._manager = Manager(spec, ServiceHiring(spec))
        self._manager.tick()
        self._lock = threading.Lock()
        threading.Thread(target=self._watch, name="shardloader-watch", daemon=True).start()

    def call(self, version: str, message: bytes) -> Any:
        """Run one of the manager's methods. Errors return as values."""
        try:
            require_version(version)
            method, arguments = pickle.loads(message)
            with self._lock:
                return getattr(self._manager, method)(*arguments)
        except LoaderError as error:
            return error.with_traceback(None)

    def _watch(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            try:
                with self._lock:
                    self._manager.tick()
            except Exception:  # Ray's head may be busy or restarting; the next tick tries again
                traceback.print_exc()
