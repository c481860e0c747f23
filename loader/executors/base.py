"""The seam between a trainer and whatever decodes for it."""

import threading
from collections.abc import Generator
from typing import NamedTuple, Protocol, TypeAlias

from workers.columns.column import Numbers
from workers.common.errors import DataError
from workers.orders.layout import Layout
from workers.protocol.catalog import Catalog, FileSummary, Opening
from workers.protocol.messages import Request, Result
from workers.schema.schema import Schema, Selection

Outcomes: TypeAlias = Generator[FileSummary | DataError, None, None]


class Holding(NamedTuple):
    """The cached shards' layout, and the spans of records to keep in memory, soonest first."""

    layout: Layout
    near: Numbers


class StoppedError(Exception):
    """A wait was ended by its `stop` event."""


class Pending(Protocol):
    def result(self, stop: threading.Event) -> list[Result]:
        """Results that together cover the request. Raises a LoaderError at the executor's deadline."""

    def cancel(self) -> None: ...


class Executor(Protocol):
    """For one thread at a time."""

    @property
    def size(self) -> int:
        """How many requests it works on at once; 0 if only while the caller waits."""

    @property
    def worker_names(self) -> list[str]: ...

    @property
    def retries(self) -> int: ...

    def index(self, paths: list[str], opening: Opening) -> Outcomes:
        """Each file's, in order. Closing it gives up on the rest."""

    def open(self, catalog: Catalog) -> None: ...

    def await_all(self) -> None:
        """Wait until every worker has the catalog open. Raises if one can't."""

    def describe(self, catalog_key: str, selection: Selection) -> Schema: ...

    def submit(self, request: Request, capacity: int, parts: int, holding: Holding | None) -> Pending:
        """Start on a request, as `parts` results of up to about `capacity` bytes each, or a result for each
        owner.
        """
