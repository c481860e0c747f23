"""Pickles a value that a user's function returned."""

import functools
import io
import pickle
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np

from workers.pickling.arrays import reduced_tensor
from workers.pickling.classes import reduced_class

# The classes and functions that go by name. Finding that out takes longer than pickling a small batch.
_IMPORTABLE: dict[int, object] = {}


def pickled_value(value: Any, is_in_band: Callable[[pickle.PickleBuffer], bool] | None = None) -> bytes:
    """`is_in_band` is the `buffer_callback` of pickle. `pickle.loads` reads the result."""
    _pickler()(output := io.BytesIO(), 5, is_in_band).dump(value)
    return output.getvalue()


def with_own_classes(value: Any) -> Any:
    """A copy whose classes are those of the running function, or else the trainer's. If need be, itself."""
    try:
        return pickle.loads(pickled_value(value))
    except Exception:
        return value


@functools.cache
def _pickler() -> Any:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            if type(value) is np.ndarray or id(value) in _IMPORTABLE:
                return NotImplemented
            reduced = reduced_class(value) if isinstance(value, type) else reduced_tensor(value)
            if reduced is NotImplemented:
                reduced = super().reducer_override(value)
            if reduced is NotImplemented and isinstance(value, type | FunctionType):
                _IMPORTABLE[id(value)] = value
            return reduced

    return Pickler
