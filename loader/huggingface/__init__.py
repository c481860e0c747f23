"""Hugging Face's `Trainer`, for our loaders. Importing this package imports transformers."""

from loader.huggingface.trainer import Trainer, TrainerMixin

__all__ = ["Trainer", "TrainerMixin"]
