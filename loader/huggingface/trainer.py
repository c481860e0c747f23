"""`Trainer` and `TrainerMixin`."""

from typing import Any

import transformers
from transformers.trainer_utils import get_last_checkpoint

from loader.huggingface.evaluation import EvaluationBatches
from loader.huggingface.inputs import Inputs, inputs_of
from loader.huggingface.training import KeepState, TrainingBatches
from loader.iterator import Loader
from loader.pytorch.data_loader import DataLoader
from workers.common.errors import ConfigError

_Base: Any = object  # which mypy takes to have the methods of a Trainer


class TrainerMixin(_Base):
    """Lets a Trainer take a `Loader` or `DataLoader` as a dataset. List it first among the base classes.

    The loader's state is kept in the checkpoints, and evaluation sees each record once.
    """

    _checkpoint: str | None = None
    _evaluation: EvaluationBatches | None = None
    _weight = 1.0

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        is_latest = resume_from_checkpoint is True
        self._checkpoint = (
            get_last_checkpoint(self.args.output_dir) if is_latest else resume_from_checkpoint or None
        )
        return super().train(resume_from_checkpoint, *arguments, **options)

    def get_train_dataloader(self) -> Any:
        if not _is_loader(loader := self.train_dataset):
            return super().get_train_dataloader()
        self.remove_callback(KeepState)
        self.add_callback(KeepState(loader))
        return TrainingBatches(loader, self._inputs_of, self._checkpoint, self.args)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        is_in_place = isinstance(dataloader, TrainingBatches)
        return dataloader if is_in_place else super().get_resumed_dataloader(dataloader, num_batches)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        epochs, *others, steps = super().set_initial_training_values(args, dataloader)
        if isinstance(dataloader, TrainingBatches):
            epochs, steps = dataloader.ends() or (epochs, steps)
        return epochs, *others, steps

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        given = self.eval_dataset if eval_dataset is None else eval_dataset
        loader = self.eval_dataset[given] if isinstance(given, str) else given
        return (
            self.get_test_dataloader(loader)
            if _is_loader(loader)
            else super().get_eval_dataloader(eval_dataset)
        )

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not _is_loader(test_dataset):
            return super().get_test_dataloader(test_dataset)
        return EvaluationBatches(test_dataset, self._inputs_of, self.accelerator)

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        if not isinstance(dataloader, EvaluationBatches):
            return super().evaluation_loop(dataloader, *arguments, **options)
        self._evaluation, self.gather_function = dataloader, dataloader.gather
        try:
            return super().evaluation_loop(dataloader, *arguments, **options)
        finally:
            self._evaluation, self.gather_function = None, self.accelerator.gather_for_metrics

    def training_step(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        self._weight = getattr(inputs, "weight", 1.0)
        return super().training_step(model, inputs, *arguments, **options)

    def prediction_step(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        self._weight, self._loss_is_shared = float(getattr(inputs, "weight", 1.0) > 0), False
        loss, *others = super().prediction_step(model, inputs, *arguments, **options)
        if self._evaluation is not None and loss is not None:
            self._evaluation.expect_loss(self._loss_is_shared)
        return loss, *others

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """A rank's mean counts by its rows, unless `Trainer` has made it the rank's share of the step's."""
        self._loss_is_shared = num_items_in_batch is not None and self.args.average_tokens_across_devices
        found = super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        loss, *outputs = found if return_outputs else [found]
        if self._weight == 0:
            loss = loss.nan_to_num() * 0
        elif self._weight != 1 and not self._loss_is_shared:
            loss = loss * self._weight
        return (loss, *outputs) if return_outputs else loss

    def _inputs_of(self, loader: Any, batch: Any) -> Inputs:
        is_usual = self.data_collator is transformers.default_data_collator
        if loader.current is None and not (
            is_usual or type(self.data_collator) is transformers.DataCollatorWithPadding
        ):
            raise ConfigError(
                "The loader makes the batches, so give data_collator to it instead, as collate=."
            )
        self._set_signature_columns_if_needed()
        return inputs_of(
            loader, batch, self.model, self._signature_columns if self.args.remove_unused_columns else None
        )


class Trainer(TrainerMixin, transformers.Trainer):
    """Hugging Face's, which also takes a `Loader` or `DataLoader` as `train_dataset` and `eval_dataset`."""


def _is_loader(given: object) -> bool:
    return isinstance(given, Loader | DataLoader)
