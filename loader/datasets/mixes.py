"""Makes the tree of `Dataset.mix` from its arguments."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from loader.datasets import arguments
from workers import ops
from workers.common.arguments import check_choice, whole_number
from workers.common.errors import ConfigError, suggest
from workers.ops.base import Op
from workers.ops.concat import groups_of
from workers.orders.mix import Until


def mix_tree(
    children: Sequence[Op],
    names: Sequence[Any] | None,
    weights: Any,
    until: Until,
    epoch_size: Any,
    reshuffles_shards: bool,
) -> Op:
    check_choice("until", until, Until)
    if epoch_size is not None and until != "first_exhausted":
        raise ConfigError("epoch_size and until both say when an epoch ends. Give one of them.")
    if any(child.is_stream for child in children) and (epoch_size is not None or until != "first_exhausted"):
        raise ConfigError("A mix with a stream in it never ends. Give its Loader steps_per_epoch= instead.")
    options: dict[str, Any] = {
        "children": tuple(
            child if child.is_stream else arguments.unsampled("mix", child) for child in children
        ),
        "groups": groups_of(children),
        "until": until,
        "epoch_size": None if epoch_size is None else whole_number("epoch_size", epoch_size, least=1),
        "reshuffles_shards": reshuffles_shards,
    }
    if names is None:
        if isinstance(weights, Mapping):
            raise ConfigError(
                "weights is a dict, so name the datasets too, as in mix({'web': web}, {'web': 1})."
            )
        return ops.Mix(weights=_listed(weights, range(len(children))), **options)
    for name in [name for name in names if not (isinstance(name, str) and name) or "/" in name]:
        raise ConfigError(f"datasets has the name {name!r}. Give text with no slash in it.")
    (_, first), *later = _schedule(weights, names)
    return ops.NamedMix(names=tuple(names), weights=first, later=tuple(later), **options)


def _schedule(given: Any, names: Sequence[str]) -> list[tuple[int, tuple[float, ...]]]:
    if not (isinstance(given, Mapping) and given and all(isinstance(k, numbers.Real) for k in given)):
        return [(0, _by_name(given, names))]
    if min(given) != 0 or not all(row < 2**62 and row % 1 == 0 for row in given):
        raise ConfigError(
            f"weights has the rows {sorted(given)}. Give the weights from row 0, and from later whole rows."
        )
    return [(int(row), _by_name(given[row], names)) for row in sorted(given)]


def _by_name(given: Any, names: Sequence[str]) -> tuple[float, ...]:
    if not isinstance(given, Mapping):
        return _listed(given, names)
    for name in [name for name in given if name not in names]:
        raise ConfigError(f"weights has {name!r}, which is none of the datasets. {suggest(name, names)}")
    for name in [name for name in names if name not in given]:
        raise ConfigError(f"weights has none for {name!r}. Give it one, which may be 0.")
    return _listed([given[name] for name in names], names)


def _listed(given: Any, names: Sequence[Any]) -> tuple[float, ...]:
    count = len(names)
    weights = [1] * count if given is None else given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(weights, list | tuple) or len(weights) != count:
        raise ConfigError(f"weights is {given!r:.80}. Give a list with one for each of the {count} datasets.")
    for name, weight in zip(names, weights, strict=True):
        if not isinstance(weight, numbers.Real) or not 0 <= float(weight) < math.inf:
            raise ConfigError(f"weights has {weight!r} for dataset {name!r}. Give a number, 0 or more.")
    if not any(weights):
        raise ConfigError("weights are all 0. Give at least one dataset a weight above 0.")
    return tuple(map(float, weights))
