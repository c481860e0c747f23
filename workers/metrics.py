"""Passes counters to Ray's metrics, which a cluster with ray[default] serves to Prometheus."""

import functools
from collections.abc import Mapping
from typing import Any


class Exporter:
    """For one set of labels. Ray must be connected."""

    def __init__(self, prefix: str, **labels: str) -> None:
        self._prefix = prefix
        self._labels = labels
        self._sent: dict[str, float] = {}

    def export(self, totals: Mapping[str, float]) -> None:
        for name, total in totals.items():
            if (more := total - self._sent.get(name, 0)) > 0:
                _counter(f"shardloader_{self._prefix}_{name}", tuple(self._labels)).inc(more, self._labels)
                self._sent[name] = total


@functools.cache
def _counter(name: str, labels: tuple[str, ...]) -> Any:
    from ray.util.metrics import Counter

    return Counter(name, name.replace("_", " "), labels)
