"""`DataDesc` and `DataBatch`, MXNet's description of a batch's array and its container for a batch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from workers.common.errors import ConfigError
from workers.common.terminal import printable
from workers.schema.field import Shape


class _NameAndShape(NamedTuple):
    name: str
    shape: Shape


class DataDesc(_NameAndShape):
    """One array of each batch. It unpacks and compares as (name, shape).

    shape: with the batch axis, and None for an axis that varies.
    dtype: a NumPy type, or `bytes` or `str` for a field that comes as a list.
    layout: a letter for each axis, with N for the batch's. None means only that the batch's is first.
    """

    dtype: Any
    layout: str | None

    def __new__(
        cls, name: str, shape: Sequence[int | None], dtype: Any = np.float32, layout: str | None = "NCHW"
    ) -> Self:
        described = super().__new__(cls, name, tuple(shape))
        described.dtype, described.layout = dtype, layout
        return described

    def __repr__(self) -> str:
        dtype = getattr(self.dtype, "__name__", self.dtype)
        return printable(f"DataDesc[{self.name},{self.shape},{dtype},{self.layout}]")

    @staticmethod
    def get_batch_axis(layout: str | None) -> int:
        """The place of N, or -1 if the layout has none."""
        return 0 if layout is None else layout.find("N")

    @staticmethod
    def get_list(
        shapes: Iterable[tuple[str, Shape]], types: Iterable[tuple[str, Any]] | None = None
    ) -> list["DataDesc"]:
        """From (name, shape) pairs and, unless all are float32, (name, dtype) pairs."""
        if types is None:
            return [DataDesc(name, shape) for name, shape in shapes]
        dtypes = dict(types)
        return [DataDesc(name, shape, dtypes[name]) for name, shape in shapes]


@dataclass(eq=False, repr=False)
class DataBatch:
    """What an `NDArrayIter` yields: lists of NumPy arrays, which are the caller's own.

    pad: how many filler rows end the batch or, under roll_over, how many carried rows open it.
    index: each row's number in the arrays.
    """

    data: Any
    label: Any = None
    pad: int | None = None
    index: Any = None
    bucket_key: Any = None
    provide_data: list[DataDesc] | None = None
    provide_label: list[DataDesc] | None = None

    def __post_init__(self) -> None:
        for name in ("data", "label"):
            if not isinstance(getattr(self, name), list | tuple | None):
                raise ConfigError(f"{name} is a {type(getattr(self, name)).__name__}. Give a list of arrays.")

    def __repr__(self) -> str:
        data = [np.shape(each) for each in self.data or ()] or None
        label = [np.shape(each) for each in self.label or ()] or None
        return f"DataBatch: data shapes: {data} label shapes: {label}"
