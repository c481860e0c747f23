"""What a dataset's records are: how many, their schema, their fingerprint, and how to ask for them."""

import hashlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from loader.executors.base import Executor
from loader.executors.inline import InlineExecutor
from workers.columns.buffers import fresh
from workers.columns.column import Column, Numbers
from workers.common.errors import DataError
from workers.ops.recipes import Origin
from workers.orders.layout import Layout
from workers.orders.shuffle import Order, Ordering
from workers.protocol.messages import Request, Result
from workers.schema.schema import Schema

# Starting workers is slow, so a source asks for them only if it has files to scan. None: scan here.
GetExecutor: TypeAlias = Callable[[], Executor] | None


def digest_of(identity: str) -> str:
    """Saved states and cache entries hold these, so it never changes."""
    return hashlib.blake2b(identity.encode(), digest_size=16).hexdigest()


class Source(ABC):
    """Picklable. `inners` are the sources that its records are made from."""

    inners: Sequence["Source"] = ()

    def __init__(self) -> None:
        self._local = InlineExecutor()
        self._lock = threading.RLock()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_local", "_lock")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        Source.__init__(self)

    @abstractmethod
    def count(self, get_executor: GetExecutor = None) -> int: ...

    @abstractmethod
    def schema(self, get_executor: GetExecutor = None) -> Schema: ...

    @abstractmethod
    def fingerprint(self) -> str:
        """Identifies the records, wherever they lie and whichever fields are read."""

    @abstractmethod
    def layout(self) -> Layout: ...

    def order(self, shuffle: bool, seed: int, window: int) -> Ordering:
        return Order(self.count(), shuffle, seed, window, self.layout())

    def is_mixed(self) -> bool:
        """Whether its order is a mixture's, which a dataset made from it by position would lose."""
        return False

    def sources_of(self, records: Numbers) -> Numbers | None:
        """For a concatenation or mixture, the member that each is from."""
        return None

    def parts(self) -> list["Source"]:
        """Sources that have its records between them, in order."""
        return [self]

    def classes(self) -> list[str]:
        """What its labels stand for, if they number class folders and no function may have changed them."""
        return next(filter(None, (inner.classes() for inner in self.inners)), [])

    def edition(self) -> str:
        """For a source with no inners. Unlike the fingerprint, it changes with any write to the records."""
        raise NotImplementedError

    def family(self) -> list["Source"]:
        """Itself, and all below it."""
        return [self, *(each for inner in self.inners for each in inner.family())]

    def may_be_cached(self) -> bool:
        """A guess at the layout's `is_cached`, made without indexing."""
        return any(inner.may_be_cached() for inner in self.inners)

    def open_on(self, executor: Executor) -> None:
        """Ready an executor for this source's requests."""
        for inner in self.inners:
            inner.open_on(executor)

    def origin(self) -> Origin:
        return Origin("", self.schema())

    def attachments(self) -> dict[str, Any]:
        return {key: each for inner in self.inners for key, each in inner.attachments().items()}

    def request(self, records: Numbers) -> Request:
        return Request(*self.origin(), records, self.attachments())

    def record(self, number: int) -> dict[str, Column | None]:
        """Read in this process."""
        request = self.request(np.array([number]))
        with self._lock:
            self.open_on(self._local)
            return self._local.worker.read_one(request)

    def error_at(self, record: int, problem: str) -> DataError:
        """An error that gives a record's place."""
        with self._lock:
            self.open_on(self._local)
            return self._local.worker.prepare(self.request(np.arange(0))).stage.error_at(record, problem)

    def records(self, numbers: Numbers, skips_bad: bool = False) -> Result:
        """Likewise, as a worker would."""
        request = replace(self.request(numbers), skips_bad=skips_bad)
        with self._lock:
            self.open_on(self._local)
            return self._local.worker.read(request, fresh)
