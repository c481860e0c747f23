"""Lightning, with rolled-over batches, exact validation, and resuming from any checkpoint.

    python examples/lightning_ddp.py 'data/train-*' 'data/validation-*' --folder results

The records are tf.Examples with `image`, raw bytes of one size, and `label`.
"""

import argparse
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from loader import Batch, Dataset, Field, Loader

FIELDS: dict[str, Any] = {"image": Field(dtype="uint8"), "label": "label"}


class Data(lightning.LightningDataModule):
    """The loaders find their ranks at first use, by when Lightning has set up torch.distributed."""

    def __init__(self, train: Dataset, validation: Dataset, batch_size: int) -> None:
        super().__init__()
        self.train = Loader(train, batch_size, shuffle=True, last_batch="roll_over", output="torch")
        self.validation = Loader(validation, batch_size, output="torch")

    def train_dataloader(self) -> Loader:
        return self.train

    def val_dataloader(self) -> Loader:
        return self.validation

    # Lightning restores a loader by itself only in mid-epoch, but a data module always.
    def state_dict(self) -> dict[str, Any]:
        return self.train.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.train.load_state_dict(state_dict)


class Classifier(lightning.LightningModule):
    def __init__(self, pixels: int, classes: int) -> None:
        super().__init__()
        self.network = torch.nn.Linear(pixels, classes)

    def forward(self, batch: Batch) -> Any:
        return self.network(batch["image"].to(self.network.weight.dtype) / 255 - 0.5)

    def training_step(self, batch: Batch) -> Any:
        return torch.nn.functional.cross_entropy(self(batch), batch["label"])  # roll_over has no filler

    def on_validation_epoch_start(self) -> None:
        self.totals = torch.zeros(2, dtype=torch.int64, device=self.device)

    def validation_step(self, batch: Batch) -> None:
        is_right = self(batch).argmax(1) == batch["label"]
        self.totals += torch.stack([(is_right & batch.mask).sum(), batch.mask.sum()])

    def on_validation_epoch_end(self) -> None:
        right, seen = self.all_gather(self.totals).reshape(-1, 2).sum(0).tolist()
        if not self.trainer.sanity_checking:
            self.print(f"epoch {self.current_epoch}: {right} of {seen} right")

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("validation")
    parser.add_argument("--folder", type=Path, required=True, help="for the checkpoint")
    parser.add_argument("--classes", type=int, default=10)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--precision", default="32-true")
    options = parser.parse_args()

    train, validation = (Dataset(files, fields=FIELDS) for files in (options.train, options.validation))
    torch.manual_seed(0)
    model = Classifier(len(train[0]["image"]), options.classes)
    trainer = lightning.Trainer(
        strategy="ddp",
        devices=options.devices,
        precision=options.precision,
        max_epochs=options.epochs,
        reload_dataloaders_every_n_epochs=1,  # under roll_over, some epochs have a step more
        callbacks=[ModelCheckpoint(options.folder, "latest", enable_version_counter=False)],
        logger=False,
        enable_progress_bar=False,
    )
    checkpoint = options.folder / "latest.ckpt"
    trainer.fit(model, Data(train, validation, 24), ckpt_path=checkpoint if checkpoint.exists() else None)


if __name__ == "__main__":
    main()
