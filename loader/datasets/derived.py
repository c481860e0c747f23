"""The base of the sources whose records are made from one other's."""

from abc import abstractmethod

from loader.datasets.base import GetExecutor, Source
from workers.columns.column import Numbers
from workers.orders.layout import Layout
from workers.orders.shuffle import Ordering
from workers.schema.schema import Schema


class DerivedSource(Source):
    def __init__(self, inner: Source) -> None:
        super().__init__()
        self.inners = [inner]
        self._inner = inner
        self._schema: Schema | None = None

    def __str__(self) -> str:
        return str(self._inner)

    def count(self, get_executor: GetExecutor = None) -> int:
        return self._inner.count(get_executor)

    def schema(self, get_executor: GetExecutor = None) -> Schema:
        if self._schema is None:
            self._schema = self._derived_schema(self._inner.schema(get_executor), get_executor)
        return self._schema

    def fingerprint(self) -> str:
        return self._inner.fingerprint()

    def layout(self) -> Layout:
        return self._inner.layout()

    def order(self, shuffle: bool, seed: int, window: int) -> Ordering:
        return self._inner.order(shuffle, seed, window)

    def is_mixed(self) -> bool:
        return self._inner.is_mixed()

    def sources_of(self, records: Numbers) -> Numbers | None:
        return self._inner.sources_of(records)

    @abstractmethod
    def _derived_schema(self, inner: Schema, get_executor: GetExecutor) -> Schema: ...
