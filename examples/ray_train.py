"""Ray Train, carrying on from the last checkpoint after a trainer fails.

    python examples/ray_train.py 'data/train-*' --storage /shared/results

The records are tf.Examples with `image`, raw bytes of one size, and `label`. The loader's workers
reserve no CPUs, so they start even when the trainers hold all of the cluster's.
"""

import argparse
import os
import tempfile
from typing import Any

import ray.train
import ray.train.torch
import torch

from loader import Dataset, Field, Loader

CHECKPOINT_STEPS = 10


def train(config: dict[str, Any]) -> None:
    context = ray.train.get_context()
    loader: Loader = config["loader"]  # it finds its rank here, at first use
    torch.manual_seed(0)
    network = torch.nn.Linear(len(loader.dataset[0]["image"]), config["classes"])
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            saved = torch.load(os.path.join(folder, "state.pt"), map_location="cpu")
        network.load_state_dict(saved["network"])
        loader.load_state_dict(saved["loader"])
    model = ray.train.torch.prepare_model(network)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.05)

    for _ in range(loader.epoch, config["epochs"]):
        for batch in loader:
            batch = batch.to(ray.train.torch.get_device())
            scores = model(batch["image"] / 255 - 0.5)
            losses = torch.nn.functional.cross_entropy(scores, batch["label"], reduction="none")
            loss = (losses * batch.mask).sum() * context.get_world_size() / batch.global_count
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()

            if (batch.step + 1) % CHECKPOINT_STEPS == 0 or loader.remaining == 0:
                with tempfile.TemporaryDirectory() as folder:
                    state = {"network": network.state_dict(), "loader": loader.state_dict()}
                    torch.save(state, os.path.join(folder, "state.pt"))
                    is_first = context.get_world_rank() == 0  # the state is the same on every rank
                    checkpoint = ray.train.Checkpoint.from_directory(folder) if is_first else None
                    ray.train.report({"epoch": batch.epoch, "loss": loss.item()}, checkpoint=checkpoint)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files")
    parser.add_argument("--storage", required=True, help="a folder that every node sees")
    parser.add_argument("--classes", type=int, default=10)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--trainers", type=int, default=2)
    options = parser.parse_args()

    data = Dataset(options.files, fields={"image": Field(dtype="uint8"), "label": "label"})
    loader = Loader(data, 24, shuffle=True, output="torch")
    result = ray.train.torch.TorchTrainer(
        train,
        train_loop_config={"loader": loader, "classes": options.classes, "epochs": options.epochs},
        scaling_config=ray.train.ScalingConfig(num_workers=options.trainers),
        run_config=ray.train.RunConfig(
            storage_path=os.path.abspath(options.storage),
            failure_config=ray.train.FailureConfig(max_failures=3),
        ),
    ).fit()
    print(f"final checkpoint: {result.checkpoint.path}")


if __name__ == "__main__":
    main()
