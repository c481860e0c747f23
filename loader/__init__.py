"""Shardloader: exact, fast batches for distributed training. Importing it starts nothing."""

from loader.batch import Batch
from loader.client import connect
from loader.dataset import Dataset
from loader.iterator import Loader
from workers.errors import ConfigError, DataError, LoaderError, StateError, WorkerError
from workers.fields import Field
from workers.version import __version__

__all__ = [
    "Batch",
    "ConfigError",
    "DataError",
    "Dataset",
    "Field",
    "Loader",
    "LoaderError",
    "StateError",
    "WorkerError",
    "__version__",
    "connect",
]
