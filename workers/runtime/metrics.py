"""Passes counters to Ray's metrics, which a cluster with ray[default] serves to Prometheus."""

import functools
from collections.abc import Mapping
from typing import Any

from workers.common.terminal import printable


class Exporter:
    """For one set of labels. `counter_class` is Ray's, which must be connected."""

    def __init__(self, counter_class: Any, prefix: str, **labels: str) -> None:
        self._counter_class = counter_class
        self._prefix = prefix
        # Users choose these names, and Ray fails on one that isn't ASCII.
        self._labels = {
            key: printable(value).encode("ascii", "backslashreplace").decode()
            for key, value in labels.items()
        }
        self._sent: dict[str, float] = {}

    def export(self, totals: Mapping[str, float]) -> None:
        for name, total in totals.items():
            if (more := total - self._sent.get(name, 0)) > 0:
                full_name = f"shardloader_{self._prefix}_{name}"
                _counter(self._counter_class, full_name, tuple(self._labels)).inc(more, self._labels)
                self._sent[name] = total


@functools.cache
def _counter(counter_class: Any, name: str, labels: tuple[str, ...]) -> Any:
    return counter_class(name, name.replace("_", " "), labels)
