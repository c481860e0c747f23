"""Makes a session for a request, from one of the loaders that the service holds."""

import hashlib
import pickle
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

from loader.batching import Packed, batching_text
from loader.cluster.spec import ServiceSpec
from loader.dataset import Dataset, tree_of
from loader.datasets.resolve import as_resolved
from loader.flight.options import SENT, check_names, options_from_json
from loader.flight.server.requests import MOST_TIMEOUT, LoaderRequest
from loader.iterator import Loader, settings_of
from loader.plans.planner import Position, Share
from loader.sessions import session_for
from loader.sessions.base import Changes
from loader.sessions.tree import TreeSession
from loader.settings import Settings
from loader.state.checkpoint import brief
from workers.common.errors import ConfigError, StateError
from workers.functions.code import Code
from workers.functions.outline import outline_of
from workers.ops.decode import Decode
from workers.orders.shuffle import default_window

MOST_STEP_BYTES = 1 << 30  # a message of gRPC's has under 2 GiB
_MOST_GLOBAL_ROWS, _MOST_PACKED_ITEMS = 1 << 24, 1 << 26
_MOST_PREFETCH = 1 << 30
_TERMS = ("batch_size", "shuffle", "seed", "last_batch", "steps_per_epoch", "on_error")


class HeldLoader:
    """Its sessions share one dataset, and so the work of resolving it. Any thread may use it."""

    def __init__(self, spec: ServiceSpec, name: str) -> None:
        self._options = pickle.loads(spec.loader(name)) | {"service": spec.name, "name": name}
        self._held = settings_of(Loader(**self._options))
        self.dataset: Dataset = self._options["dataset"]
        self._resolving, self._scanning = threading.Lock(), threading.Lock()
        self._data_terms: dict[str, str] | None = None

    def settings(self, request: LoaderRequest) -> Settings:
        check_names(request.options, SENT)
        ours = {"rank": request.rank, "world_size": request.world_size, "job": request.job}
        settings = settings_of(Loader(**self._options | options_from_json(request.options) | ours))
        if settings.workers == 0:
            raise ConfigError(
                "workers is 0, but only the service's workers can read its files. Leave that out."
            )
        if settings.batch_size * request.world_size > _MOST_GLOBAL_ROWS:
            raise ConfigError(
                f"batch_size is {settings.batch_size:,}, on {request.world_size:,} ranks. A service makes "
                f"steps of up to {_MOST_GLOBAL_ROWS:,} rows in all. Lower it."
            )
        if (
            isinstance(settings.batching, Packed)
            and settings.batching.length * settings.batch_size > _MOST_PACKED_ITEMS
        ):
            raise ConfigError(
                f"A service packs up to {_MOST_PACKED_ITEMS:,} items into a batch. Lower batch_size."
            )
        return replace(
            settings,
            timeout=min(settings.timeout, max(self._held.timeout, MOST_TIMEOUT)),
            prefetch=min(settings.prefetch_bytes, max(self._held.prefetch_bytes, _MOST_PREFETCH)),
        )

    def open(self, request: LoaderRequest, share: Share | None = None) -> tuple[TreeSession, Position]:
        """At the request's state, or else at the start. Raises if the trainer began on something else."""
        settings = replace(self.settings(request), output="numpy", share=share or Share())
        session = session_for(tree_of(self.dataset), settings)
        try:
            with self._resolving:
                terms = self.terms(session)
            if request.terms is not None and (differences := _differences(request.terms, terms)):
                raise _changed("; ".join(differences))
            if settings.batching:
                with self._scanning:  # so that the other ranks find the lengths in the cache
                    session.lengths()
            position = Position(0) if request.state is None else _loaded(session, request)
            self.check_size(session)
            return session, position
        except BaseException:
            session.close()
            raise

    @contextmanager
    def opened(self, request: LoaderRequest) -> Iterator[tuple[TreeSession, Position]]:
        session, position = self.open(request)
        with closing(session):
            yield session, position

    def terms(self, session: TreeSession) -> dict[str, str]:
        """With a state, all that the batches depend on."""
        settings, schema = session.settings, session.schema()
        if self._data_terms is None:
            terms = {f"field {spec.name!r:.200}": repr(spec.field) for spec in schema.fields}
            terms |= {"the number of records": "unknown" if session.is_stream else f"{len(self.dataset):,}"}
            self._data_terms = {key: brief(text) or "" for key, text in (terms | self._op_terms()).items()}
        own = {name: repr(getattr(settings, name)) for name in _TERMS}
        return (
            own
            | {"batching": str(brief(batching_text(settings.batching, settings.batch_size)))}
            | self._data_terms
        )

    def check_size(self, session: TreeSession) -> None:
        """Of what an override or a state would have the service keep in memory."""
        if (size := step_bytes(session)) > MOST_STEP_BYTES:
            raise ConfigError(
                f"batch_size is {session.settings.batch_size:,}, so a batch has about {size:,} bytes, and a "
                f"service sends up to {MOST_STEP_BYTES:,}. Lower it."
            )
        tree = as_resolved(tree_of(self.dataset))
        if not session.is_stream and tree.layout.is_cached:
            most = max(self._held.shuffle_window or 0, default_window(tree.layout))
            if (window := session.shuffle_window()) > most:
                raise ConfigError(
                    f"shuffle_window is {window:,}, and the workers keep up to {most:,} records for this "
                    "loader. Lower it, or raise it in the loader that the service holds."
                )

    def _op_terms(self) -> dict[str, str]:
        terms: dict[str, str] = {}
        codes = [self._held.collate.code] if self._held.collate else []
        for op in tree_of(self.dataset).walk():
            codes += [code] if isinstance(code := getattr(op, "code", None), Code) else []
            for name, codec in op.declared.items() if isinstance(op, Decode) else ():
                key = f"the decoding of {name!r:.200}"
                terms[key] = terms.get(key, "") + repr(codec)
        for code in codes:
            key, outline = f"the code of {code.name:.200}", outline_of(code.snapshot().function)
            terms[key] = hashlib.blake2b((terms.get(key, "") + outline).encode(), digest_size=4).hexdigest()
        return terms


def step_bytes(session: TreeSession) -> int:
    """Roughly."""
    return int(session.planner().usual_reads * session.schema().row_bytes)


def _loaded(session: TreeSession, request: LoaderRequest) -> Position:
    try:
        return session.load([request.state], Changes())[0]
    except StateError as error:
        if request.terms is None:
            raise
        problem = str(error).partition(". ")[0]  # whose remedy is for a checkpoint
        raise _changed(problem.replace("The state was saved", "it began")) from None


def _differences(before: dict[str, Any], now: dict[str, str]) -> list[str]:
    return [
        f"{key} was {before.get(key, 'absent')}, and is {now.get(key, 'absent')}"
        for key in list(now | before)
        if before.get(key) != now.get(key)
    ]


def _changed(differences: str) -> StateError:
    return StateError(
        f"The service has other data or settings than when this loader connected: {differences:.2000}. Start "
        "the service as it was, or connect again and begin a new epoch."
    )
