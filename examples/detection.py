"""Trains a small detector on COCO's format, to mark the centre of each object and give its size.

python examples/detection.py annotations/instances_train2017.json train2017
"""

import argparse

import torch
from torch import nn

from loader import Boxes, Dataset, File, Image, Loader, RandomFlip, RandomResizedCrop

CELL = 8  # pixels for each output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("annotations")
    parser.add_argument("images")
    parser.add_argument("--side", type=int, default=256)
    parser.add_argument("--epochs", type=int, default=1)
    options = parser.parse_args()

    ops = RandomResizedCrop(options.side, scale=(0.5, 1)), RandomFlip()
    data = Dataset(options.annotations, fields=["file_name", "boxes"]).decode(
        image=Image(File("file_name", options.images), *ops, layout="CHW", dtype="float32"),
        boxes=Boxes(like="image", to="cxcywh", min_size=2),
    )
    torch.manual_seed(0)
    layers = [each for inputs in (3, 32, 32) for each in (nn.Conv2d(inputs, 32, 5, 2, 2), nn.ReLU())]
    network = nn.Sequential(*layers, nn.Conv2d(32, 3, 1))
    optimiser = torch.optim.Adam(network.parameters(), 3e-3)

    with Loader(data, 16, shuffle=True, last_batch="roll_over", output="torch") as loader:
        for epoch in range(options.epochs):
            losses = []
            for batch in loader:
                keep = batch.extras["keep"]["boxes"]
                boxes, rows = batch["boxes"][keep] / CELL, keep.nonzero()[:, 0]
                x, y = boxes[:, :2].long().T
                outputs = network(batch["image"])
                centres = torch.zeros_like(outputs[:, 0]).index_put((rows, y, x), torch.ones(()))
                loss = nn.functional.binary_cross_entropy_with_logits(outputs[:, 0], centres)
                loss += (outputs[rows, 1:, y, x] - boxes[:, 2:].log()).abs().sum() / max(len(boxes), 1)
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
                losses.append(loss.item())
            print(f"epoch {epoch} loss {sum(losses) / len(losses):.3f}")


if __name__ == "__main__":
    main()
