"""One of two ranks that use `DataLoader` and `Trainer` under each framework. test_examples.py starts it."""

import json
import os
import sys
import warnings
from pathlib import Path

import lightning
import numpy as np
import torch
from accelerate import Accelerator
from accelerate.data_loader import skip_first_batches

from loader import DataLoader, Dataset, Loader
from loader.huggingface import Trainer
from tests.tiny_models import arguments, classifier, documents, language_model


def under_accelerate():
    accelerator, found = Accelerator(cpu=True, gradient_accumulation_steps=2), {}
    model = torch.nn.Linear(1, 1)
    for count in (17, 21, 24):
        loader = accelerator.prepare(DataLoader(range(count), 4))
        gathered, synced = [], []
        for batch in loader:
            gathered += accelerator.gather_for_metrics(batch).tolist()
            with accelerator.accumulate(model):
                synced.append(accelerator.sync_gradients)
        found[count] = [gathered, synced]
    loader = accelerator.prepare(DataLoader(range(21), 4, shuffle=True, num_workers=1))
    found["skipped"] = [batch.tolist() for batch in skip_first_batches(loader, 1)]
    found["whole"] = [batch.tolist() for batch in loader]
    return found


def under_trainer(folder):
    texts, found = documents(21), {}
    classes = Dataset.from_arrays({"input_ids": texts, "labels": np.arange(21) % 3})
    for name, model, data in (
        ("classifier", classifier(3), classes),
        ("language", language_model("llama"), Dataset.from_arrays({"input_ids": texts})),
    ):
        # The last step has one record, so on two ranks one has only filler.
        size = 10 // int(os.environ.get("WORLD_SIZE", 1))
        # BERT takes any keywords, and so Trainer supposes that it divides its loss by the step's labels.
        options = {"average_tokens_across_devices": name == "language", "optim": "sgd"}
        trainer = Trainer(
            model,
            arguments(folder / name, num_train_epochs=2, save_strategy="no", learning_rate=0.01, **options),
            train_dataset=Loader(data, size, shuffle=True, workers=0),
            eval_dataset=Loader(data, size, workers=0),
            compute_metrics=lambda seen: {"labels": seen.label_ids.reshape(21, -1)[:, 0].tolist()},
        )
        trainer.train()
        metrics = trainer.evaluate()
        weights = torch.cat([each.flatten() for each in model.parameters()])
        found[name] = {
            "loss": metrics["eval_loss"],
            "labels": metrics["eval_labels"],
            "weights": weights.tolist(),
        }
    return found


def under_lightning():
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))

        def train_dataloader(self):
            self.loader = DataLoader(range(17), 4, shuffle=True)
            return self.loader

        def training_step(self, batch):
            seen.append(batch[self.loader.current.mask].tolist())
            return self.weight.sum()

        def predict_step(self, batch):
            return batch.tolist(), self.trainer.predict_loop.current_batch_indices

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    class Writer(lightning.pytorch.callbacks.BasePredictionWriter):
        def write_on_batch_end(self, *arguments):
            pass

    seen, quiet = [], {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, callbacks=Writer(), **quiet
    )
    trainer.fit(model := Model())
    return {"seen": seen, "predicted": trainer.predict(model, DataLoader(range(9), 4))}


def disagreeing():
    """Whether this rank was warned of each."""
    rank, found = torch.distributed.get_rank(), []
    for options in (
        {"dataset": range(20), "shuffle": True},
        {"dataset": range(20), "shuffle": True, "generator": torch.Generator().manual_seed(rank + 1)},
        {"dataset": range(20), "sampler": list(range(rank, 20, 2))},
        {"dataset": torch.utils.data.Subset(range(20), range(rank, 20, 2))},
        {"dataset": torch.utils.data.Subset(range(20), range(rank, 20, 2)), "world_size": 1},
    ):
        with warnings.catch_warnings(record=True, action="always") as caught:
            list(DataLoader(**options))
        found.append(any("than another rank" in str(each.message) for each in caught))
    return found


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    found = {
        "trainer": under_trainer(folder),
        "accelerate": under_accelerate(),
        "lightning": under_lightning(),
    }
    found["disagreeing"] = disagreeing()
    (folder / f"{os.environ['RANK']}.json").write_text(json.dumps(found))
