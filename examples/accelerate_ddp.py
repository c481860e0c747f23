"""Accelerate, with the loader's place kept by `save_state` and `load_state`.

    accelerate launch examples/accelerate_ddp.py 'data/train-*' --checkpoint checkpoint

The records are tf.Examples with `image`, raw bytes of one size, and `label`.
"""

import argparse
import itertools
import os

import torch
from accelerate import Accelerator

from loader import Dataset, Field, Loader


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files")
    parser.add_argument("--checkpoint", required=True, help="a folder")
    parser.add_argument("--classes", type=int, default=10)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--steps", type=int, help="stop after this many, and save")
    options = parser.parse_args()

    accelerator = Accelerator()
    data = Dataset(options.files, fields={"image": Field(dtype="uint8"), "label": "label"})
    loader = Loader(data, 24, shuffle=True, output="torch")
    torch.manual_seed(0)
    model = torch.nn.Linear(len(data[0]["image"]), options.classes)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
    # `prepare` hands a Loader back as it is: it has its own share already, and isn't sharded again.
    model, optimiser, loader = accelerator.prepare(model, optimiser, loader)
    accelerator.register_for_checkpointing(loader)
    if os.path.exists(options.checkpoint):
        accelerator.load_state(options.checkpoint)

    batches = (batch for _ in range(loader.epoch, options.epochs) for batch in loader)
    for batch in itertools.islice(batches, options.steps):
        batch = batch.to(accelerator.device)
        scores = model(batch["image"] / 255 - 0.5)
        losses = torch.nn.functional.cross_entropy(scores, batch["label"], reduction="none")
        optimiser.zero_grad()
        accelerator.backward((losses * batch.mask).sum() * accelerator.num_processes / batch.global_count)
        optimiser.step()

    accelerator.wait_for_everyone()
    accelerator.save_state(options.checkpoint)
    accelerator.end_training()


if __name__ == "__main__":
    main()
