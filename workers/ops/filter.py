"""`Dataset.filter`: the records that a user's test accepts."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from workers.columns.column import Numbers
from workers.common.terminal import warn
from workers.functions.code import Code
from workers.ops.base import Op, Resolver
from workers.ops.map import Map
from workers.ops.subset import Choice
from workers.schema.field import Field
from workers.schema.packed import packed_field

_KEPT = "kept"


@dataclass(frozen=True, eq=False, kw_only=True)
class Filter(Choice):
    """`code` is a `Sieve`, and `inputs` are the fields that it reads."""

    runs_user_code = True

    code: Code
    inputs: tuple[str, ...] | None
    version: str | None
    skips_bad: bool

    @property
    def counts_by_schema(self) -> bool:
        return not (self.child.has_items and self.inputs is None)

    def test(self, resolver: Resolver) -> Op:
        """The op whose only field says whether each record is kept."""
        schema = self.child.schema
        plain = [s.name for s in schema.fields if s.name not in schema.decoded or s is packed_field(schema)]
        names = self.inputs or plain or schema.decoded
        test = Test(
            children=self.children,
            code=self.code,
            is_batched=True,
            declared={_KEPT: Field(_KEPT, dtype=bool, shape=())},
            # A wrong verdict would go unnoticed, so tests that share a version must not share their verdicts.
            version=self.version and f"{self.version} {self.code.key}",
            inputs=tuple(schema[name].name for name in names) if self.counts_by_schema else None,
            skips_bad=self.skips_bad,
        )
        return test.described(resolver)

    def choose(self, resolver: Resolver) -> Numbers:
        if self.child.count == 0:
            return np.arange(0)
        verdicts = resolver.scan(self.test(resolver), self.skips_bad)
        if len(bad := np.flatnonzero(verdicts < 0)):
            warn(
                f"filter left out {len(bad):,} records of {self.child} that it could not read or test. The "
                f"first is data[{bad[0]}].",
                stacklevel=2,
            )
        return np.flatnonzero(verdicts > 0)


@dataclass(frozen=True, eq=False, kw_only=True)
class Test(Map):
    may_mix_rows = False  # a `Sieve` tests each row alone

    skips_bad: bool = False

    @property
    def takes_items(self) -> bool:
        return self.inputs is None


class Sieve:
    """A filter's test of one record, as a function of many rows."""

    # Its pickle is part of the key that verdicts are cached under. In a checkout, so is its code.
    __module__ = "workers.user_code"

    def __init__(self, test: Callable[..., Any]) -> None:
        self.__name__ = getattr(test, "__name__", type(test).__name__)
        self._test: Any = test

    def __call__(self, rows: dict[str, Any] | list[Any]) -> dict[str, Any]:
        if inspect.isclass(self._test):
            self._test = self._test()
        if isinstance(records := rows, dict):
            records = [dict(zip(rows, values, strict=True)) for values in zip(*records.values(), strict=True)]
        return {_KEPT: np.array([bool(self._test(record)) for record in records])}
