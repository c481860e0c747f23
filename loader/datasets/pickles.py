"""Pickles a tree of ops as versioned plain data: for each op or value, its name here and its arguments.

So classes may move or be renamed. Changing one's arguments takes a new version, and a migration in `rebuild`.
"""

import dataclasses
import weakref
from typing import Any

from loader.datasets.resolve import as_resolved
from workers.common.errors import StateError
from workers.common.limits import Limits
from workers.functions.code import Code
from workers.ops import OPS
from workers.ops.base import DERIVED, Op
from workers.protocol.catalog import Catalog, FileSummary, Opening
from workers.readers.arrays import ArrayTable, StoredArray
from workers.readers.file_arrays import Hdf5Array, MappedArray, ZarrArray
from workers.schema.schema import MessageType, Selection

VERSION = 2  # which only added arguments that have defaults

_CLASSES: dict[str, type] = OPS | {
    "array": StoredArray,
    "catalog": Catalog,
    "code": Code,
    "file": FileSummary,
    "hdf5_array": Hdf5Array,
    "limits": Limits,
    "mapped_array": MappedArray,
    "message": MessageType,
    "opening": Opening,
    "selection": Selection,
    "table": ArrayTable,
    "zarr_array": ZarrArray,
}
_NAMES = {kind: name for name, kind in _CLASSES.items()}


def rebuild(version: int, name: str, arguments: dict[str, Any]) -> Any:
    """Pickles name this function, so it never moves."""
    if version > VERSION or name not in _CLASSES:
        raise StateError("This dataset was pickled by a later release of shardloader. Upgrade to that one.")
    return _CLASSES[name](**arguments)


class SavedOp:
    """Pickles as an op, with the catalog or subset that it resolved to. Schemas are inferred again."""

    def __init__(self, op: Op) -> None:
        self._op = weakref.ref(op)

    @property
    def op(self) -> Op:
        op = self._op()
        assert op is not None
        return op

    def __reduce__(self) -> tuple[Any, ...]:
        return _SavedValue(dataclasses.replace(as_resolved(self.op), children=self.op.children)).__reduce__()


class _SavedValue:
    def __init__(self, value: Any) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        # One that an earlier release pickled lacks the later arguments.
        state = vars(type(self._value)) | self._value.__getstate__()
        names = [each.name for each in dataclasses.fields(self._value) if each.metadata != DERIVED]
        return rebuild, (VERSION, _NAMES[type(self._value)], {name: saved(state[name]) for name in names})


# One for each op, so that datasets which are pickled together still share what they shared.
_SAVED: weakref.WeakKeyDictionary[Op, SavedOp] = weakref.WeakKeyDictionary()


def saved(value: Any) -> Any:
    if isinstance(value, Op):
        return _SAVED.setdefault(value, SavedOp(value))
    if type(value) is tuple:
        return tuple(map(saved, value))
    if type(value) is dict:
        return {key: saved(each) for key, each in value.items()}
    return _SavedValue(value) if type(value) in _NAMES else value
