"""Checks a user's object for `from_indexable`, and takes its snapshot."""

import inspect
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from workers.common.errors import ConfigError
from workers.functions.code import Code, packed_data
from workers.functions.items import ItemSource

_DEEPEST = 6  # attributes within attributes


def check_indexable(given: Any) -> None:
    name, torch_data = type(given).__name__, sys.modules.get("torch.utils.data")
    is_iterable_only = hasattr(given, "__iter__") and not _has(given, "__len__", "__getitem__")
    if is_iterable_only or (torch_data and isinstance(given, torch_data.IterableDataset)):
        raise ConfigError(
            f"{name} is an iterable dataset, whose items can't be dealt out exactly or resumed. Give it "
            "__len__ and __getitem__ instead of __iter__ (for Hugging Face, leave out streaming=True), or "
            "read its files with Dataset(files).map(fn) and a Loader."
        )
    if isinstance(given, str | bytes) or not _has(given, "__len__", "__getitem__"):
        raise ConfigError(
            f"The dataset is {given!r:.80}. Give an object with __len__ and __getitem__, or read files with "
            "Dataset(files)."
        )


def snapshot_of(source: ItemSource) -> Code:
    """If it can't be pickled, the workers' error names the attribute to blame."""
    code = packed_data(
        source, name := "collate_fn" if source.dataset is None else type(source.dataset).__name__
    )
    if not isinstance(code.pickled, str):
        return code
    source.is_shared = True
    path, value = [*_unpicklable(source, "", 0)][-1]
    advice = (
        "Open any file or connection in __getitem__, when it is first needed, and leave it out of the "
        "pickle with __getstate__. Or use executor='threads', or no workers."
    )
    kind = f"{type(value).__module__.partition('.')[0].lstrip('_')}.{type(value).__name__}"
    if kind.startswith("multiprocessing."):
        advice = "Workers aren't forked, so keep a plain value in its place, and change that between epochs."
    culprit = path.removeprefix(".").replace("dataset", name, 1) or name
    return replace(code, pickled=f"{culprit} is of type {kind}: {code.pickled}. {advice}")


def _has(given: Any, *methods: str) -> bool:
    return all(hasattr(type(given), method) for method in methods)


def _unpicklable(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    """The value, and then each attribute or item within it that can't be pickled either."""
    yield path, value
    if isinstance(value, dict | list | tuple):
        members = {
            f"[{key!r}]": value[key] for key in (value if isinstance(value, dict) else range(len(value)))
        }
    else:
        is_system = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
        has_attributes = inspect.getattr_static(value, "__dict__", None) and not is_system
        members = {f".{key}": each for key, each in vars(value).items()} if has_attributes else {}
    for key, member in list(members.items())[:100] if depth < _DEEPEST else ():
        if isinstance(packed_data(member, "").pickled, str):
            yield from _unpicklable(member, path + key, depth + 1)
            return
