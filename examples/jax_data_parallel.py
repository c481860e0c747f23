"""JAX on several processes, each giving its rows of a global batch. Run one of these for each:

    python examples/jax_data_parallel.py 'data/train-*' --coordinator HOST:1234 --processes 2 --process 0

The records are tf.Examples with `image`, raw bytes of one size, and `label`.
"""

import argparse
from typing import Any

import jax
import numpy as np

from loader import Dataset, Field, Loader


def mean_loss(weights: Any, images: Any, labels: Any, mask: Any) -> Any:
    scores = (images / 255 - 0.5) @ weights["matrix"] + weights["bias"]
    losses = -(jax.nn.log_softmax(scores) * jax.nn.one_hot(labels, scores.shape[1])).sum(1)
    return (losses * mask).sum() / mask.sum()  # filler rows count for nothing


def descend(weights: Any, *batch: Any) -> Any:
    gradients = jax.grad(mean_loss)(weights, *batch)
    return jax.tree.map(lambda weight, gradient: weight - 0.05 * gradient, weights, gradients)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files")
    parser.add_argument("--coordinator", required=True)
    parser.add_argument("--processes", type=int, required=True)
    parser.add_argument("--process", type=int, required=True)
    parser.add_argument("--classes", type=int, default=10)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--weights", default="weights.npz")
    options = parser.parse_args()

    jax.distributed.initialize(options.coordinator, options.processes, options.process)
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "rows")
    by_rows, replicated = (jax.NamedSharding(mesh, jax.P(*axes)) for axes in (["rows"], []))
    step = jax.jit(descend, out_shardings=replicated)

    data = Dataset(options.files, fields={"image": Field(dtype="uint8"), "label": Field(dtype="int32")})
    # Every batch has the same shape, the last one too, so the step is compiled once.
    loader = Loader(
        data,
        24,
        shuffle=True,
        rank=jax.process_index(),
        world_size=jax.process_count(),
        job=options.coordinator,
    )
    shapes = {"matrix": (len(data[0]["image"]), options.classes), "bias": (options.classes,)}
    weights = {
        name: jax.device_put(np.zeros(shape, np.float32), replicated) for name, shape in shapes.items()
    }
    for _ in range(options.epochs):
        for batch in loader:
            parts = (batch["image"], batch["label"], batch.mask)
            weights = step(
                weights, *(jax.make_array_from_process_local_data(by_rows, part) for part in parts)
            )

    weights = jax.device_get(weights)
    if jax.process_index() == 0:
        np.savez(options.weights, **weights)


if __name__ == "__main__":
    main()
