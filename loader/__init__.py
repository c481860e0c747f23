"""Shardloader: exact, fast batches for distributed training. Importing it starts nothing."""

from typing import TYPE_CHECKING, Any

from loader import import_check

import_check.check("workers")

from loader.batch import Batch
from loader.batching import Buckets, GroupBy, Packed, TokenBudget
from loader.dataset import Dataset
from loader.descriptions import DataBatch, DataDesc
from loader.iterator import Loader
from loader.naming import NameManager, Prefix
from loader.ndarray_iter import NDArrayIter
from loader.ragged import Ragged
from loader.services import connect
from loader.serving.serve import serve
from loader.serving.service import Service
from loader.storage import Storage
from loader.writing.tensor_proto import TensorProto
from loader.writing.writer import Writer
from workers.codecs.audio.audio import Audio
from workers.codecs.file import File
from workers.codecs.images.auto_augment import RandAugment, TrivialAugmentWide
from workers.codecs.images.boxes import Boxes
from workers.codecs.images.erasing import RandomErasing
from workers.codecs.images.image import Image
from workers.codecs.images.ops import CenterCrop, Normalize, RandomCrop, RandomFlip, RandomResizedCrop, Resize
from workers.codecs.images.pixel_ops import ColorJitter, GaussianBlur, RandomGrayscale, RandomSolarize
from workers.codecs.video.video import Video
from workers.common.errors import ConfigError, DataError, LoaderError, StateError, WorkerError
from workers.common.version import __version__
from workers.protocol.location import Location
from workers.schema.field import Field

if TYPE_CHECKING:
    from loader.pytorch.data_loader import DataLoader as DataLoader

__all__ = [
    "Audio",
    "Batch",
    "Boxes",
    "Buckets",
    "CenterCrop",
    "ColorJitter",
    "ConfigError",
    "DataBatch",
    "DataDesc",
    "DataError",
    "Dataset",
    "Field",
    "File",
    "GaussianBlur",
    "GroupBy",
    "Image",
    "Loader",
    "LoaderError",
    "Location",
    "NDArrayIter",
    "NameManager",
    "Normalize",
    "Packed",
    "Prefix",
    "Ragged",
    "RandAugment",
    "RandomCrop",
    "RandomErasing",
    "RandomFlip",
    "RandomGrayscale",
    "RandomResizedCrop",
    "RandomSolarize",
    "Resize",
    "Service",
    "StateError",
    "Storage",
    "TensorProto",
    "TokenBudget",
    "TrivialAugmentWide",
    "Video",
    "WorkerError",
    "Writer",
    "__version__",
    "connect",
    "serve",
]


def __getattr__(name: str) -> Any:
    """`DataLoader` is a subclass of PyTorch's, so it is imported only when it is asked for."""
    if name != "DataLoader":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from loader.pytorch.data_loader import DataLoader

    return DataLoader
