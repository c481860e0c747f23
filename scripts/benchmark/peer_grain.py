"""Grain, given a function that makes each batch, in threads or in a process for each core."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmark.timing import CORES


def through_grain(data: Any, variant: str) -> Iterator[Any]:
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    threads = 0 if variant.endswith("processes") else CORES
    batches = data.to_iter_dataset(grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads))
    if not threads:
        batches = batches.mp_prefetch(grain.MultiprocessingOptions(CORES, per_worker_buffer_size=4))
    yield from batches


def shuffled_tasks(count: int, size: int, make: Callable[[Any], Any]) -> Any:
    """Of `size` numbers below `count`. Grain's own shuffle would cost it a call for each record."""
    import grain

    tasks, orders = -(-count // size), dict[int, Any]()

    def task(number: int) -> Any:
        epoch, place = divmod(number, tasks)
        if epoch not in orders:
            orders.pop(epoch - 3, None)
            orders[epoch] = np.random.default_rng(epoch).permutation(count)
        return make(orders[epoch][place * size :][:size])

    return grain.MapDataset.range(1 << 40).map(task)
