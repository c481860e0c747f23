"""Shardloader: exact, fast batches for distributed training. Importing it starts nothing."""

from loader import hiding

hiding.check("workers")

from loader import former_modules
from loader.batch import Batch
from loader.batching import Buckets, Packed, TokenBudget
from loader.client import connect
from loader.dataset import Dataset
from loader.descriptions import DataBatch, DataDesc
from loader.iterator import Loader
from loader.naming import NameManager, Prefix
from loader.ndarray_iter import NDArrayIter
from loader.storage import Storage
from loader.tensor_proto import TensorProto
from loader.writing.writer import Writer
from workers.errors import ConfigError, DataError, LoaderError, StateError, WorkerError
from workers.fields import Field
from workers.images.image import Image
from workers.images.ops import CenterCrop, Normalize, RandomCrop, RandomFlip, RandomResizedCrop, Resize
from workers.version import __version__

former_modules.register()

__all__ = [
    "Batch",
    "Buckets",
    "CenterCrop",
    "ConfigError",
    "DataBatch",
    "DataDesc",
    "DataError",
    "Dataset",
    "Field",
    "Image",
    "Loader",
    "LoaderError",
    "NDArrayIter",
    "NameManager",
    "Normalize",
    "Packed",
    "Prefix",
    "RandomCrop",
    "RandomFlip",
    "RandomResizedCrop",
    "Resize",
    "StateError",
    "Storage",
    "TensorProto",
    "TokenBudget",
    "WorkerError",
    "Writer",
    "__version__",
    "connect",
]
