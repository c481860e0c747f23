"""Gives a field's length in place of its value."""

import numpy as np

from workers.columns.buffers import Allocate, fresh
from workers.columns.column import Column
from workers.columns.random import Rows
from workers.ops.base import Stage, Transforming
from workers.ops.recipes import Measured
from workers.protocol.messages import Result


class Measuring(Transforming):
    def __init__(self, inner: Stage, recipe: Measured, scratch: Allocate) -> None:
        super().__init__(inner)
        (self._spec,) = (spec for spec in recipe.inner.schema.fields if spec.name == recipe.name)
        self._axis = recipe.axis
        self._scratch = scratch

    def read(self, rows: Rows, allocate: Allocate) -> Result:
        result = self._inner.read(rows, self._scratch)
        lengths = result.columns[self._spec.name].lengths(self._spec.shape, self._axis)
        return Result(
            {self._spec.name: Column(lengths, np.arange(result.rows + 1))}, result.rows, result.error
        )

    def read_one(self, row: Rows) -> dict[str, Column | None]:
        return dict(self.read(row, fresh).columns)
