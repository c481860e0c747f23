"""What a `DataLoader`'s worker runs: the dataset, `collate_fn` and `worker_init_fn`.

They are pickled together, so that they share their classes and their data as they do in the trainer.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch.utils.data
from torch.utils.data._utils import worker

from loader.pytorch.arguments import Arguments
from loader.pytorch.default_collate import Lend, default_collate, functions_by_type
from loader.settings import ExecutorName
from workers.functions.items import ItemSource
from workers.functions.running import worker_number

_setting_up = threading.Lock()


class TorchSource(ItemSource):
    def __init__(self, dataset: Any, arguments: Arguments, executor: ExecutorName, seed: int) -> None:
        super().__init__(dataset)
        self.collate_fn = arguments.collate_fn
        self.worker_init_fn = arguments.worker_init_fn if executor != "inline" else None
        self._is_batched = arguments.is_batched
        self._functions = functions_by_type()
        self._is_process = executor == "ray"
        self._workers, self._seed = max(arguments.num_workers, 1), seed

    def set_up(self) -> None:
        number = worker_number() % self._workers
        seed = self._seed + number
        self._info = worker.WorkerInfo(id=number, num_workers=self._workers, seed=seed, dataset=self.dataset)
        if self.worker_init_fn:
            with _setting_up, _as_worker(self._info):
                self.worker_init_fn(number)
        super().set_up()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Only a worker that is a process has settings and a `get_worker_info` of its own."""
        with ExitStack() as stack:
            if self._is_process:
                stack.enter_context(super().in_use())
                stack.enter_context(_as_worker(self._info))
            yield

    @property
    def gets_many(self) -> bool:
        return self._is_batched and super().gets_many

    @property
    def collates_plainly(self) -> bool:
        return self._is_batched and self.collate_fn is torch.utils.data.default_collate

    def collate(self, items: list[Any], key: int, lend: Lend) -> Any:
        # In one of its own workers, PyTorch's collation would put each batch in /dev/shm.
        with _as_worker(None) if self._is_process else nullcontext():
            if self.collates_plainly:
                return default_collate(items, self._functions, lend)
            self.seed(key)
            return self.collate_fn(items if self._is_batched else items[0])


@contextmanager
def _as_worker(info: Any) -> Iterator[None]:
    """Sets what `get_worker_info` gives, for which PyTorch has no public way."""
    before, worker._worker_info = worker._worker_info, info
    try:
        yield
    finally:
        worker._worker_info = before
