"""A loader as `Trainer` evaluates on it. The ranks' results are gathered without those of filler rows."""

from collections.abc import Callable, Iterator
from typing import Any

from accelerate.utils import recursively_apply

from loader.huggingface.inputs import Inputs
from loader.interop.accelerate import reporting_progress


class EvaluationBatches:
    """`Trainer` gathers a step's loss first, if it has one. It says so beforehand with `expect_loss`."""

    def __init__(self, loader: Any, inputs_of: Callable[[Any, Any], Inputs], accelerator: Any) -> None:
        self.dataset = loader.dataset
        self._loader = loader
        self._inputs_of = inputs_of
        self._accelerator = accelerator
        self._loss_is_shared: bool | None = None

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self._loader.set_epoch(0)  # so that every evaluation sees the same data
        steps = len(self._loader)
        with reporting_progress() as progress:
            for number, batch in enumerate(self._loader, 1):
                inputs = self._inputs_of(self._loader, batch)
                index = inputs.index.to(self._accelerator.device)
                self._rows, gathered = len(index), self._gathered(index, -1)
                self._real_rows = gathered.argsort(stable=True)[int((gathered < 0).sum()) :]
                progress.end_of_dataloader = number == steps
                yield inputs

    def expect_loss(self, is_shared: bool) -> None:
        """`is_shared` if each rank has its share of the step's loss, times the number of ranks."""
        self._loss_is_shared = is_shared

    def gather(self, values: Any) -> Any:
        """The real rows of all the ranks, in the order of their records."""
        is_shared, self._loss_is_shared = self._loss_is_shared, None
        if is_shared:
            return self._gathered(values[:1]).mean().repeat(len(self._real_rows))
        if is_shared is not None:
            values = values[:1].repeat(self._rows)
        return recursively_apply(lambda rows: rows[self._real_rows], self._gathered(values))

    def _gathered(self, values: Any, padding: int = 0) -> Any:
        return self._accelerator.gather(self._accelerator.pad_across_processes(values, 0, padding))
