"""The public `load_from_checkpoint`."""

import io
import os
from typing import Any, TypeVar

import torch
from lightning.pytorch import LightningDataModule, LightningModule

from lightning_sharded.checkpoint.read import open_checkpoint
from lightning_sharded.checkpoint.storage.location import Location
from lightning_sharded.checkpoint.stored import with_all_loaded

M = TypeVar("M", bound=LightningModule | LightningDataModule)


def load_from_checkpoint(cls: type[M], path: str | os.PathLike[str], **kwargs: Any) -> M:
    """Build a module from a checkpoint of any kind that we read. It needs no process group.

    Args:
        cls: A LightningModule or LightningDataModule class.
        path: A path or an fsspec URL.
        **kwargs: As for `cls.load_from_checkpoint`. `weights_only=False` lets the file run code.

    Returns:
        An instance of `cls` with whole weights, as `cls.load_from_checkpoint` gives it.
    """
    weights_only = kwargs.pop("weights_only", None) is not False
    buffer = io.BytesIO()
    checkpoint = open_checkpoint(Location.of(path), weights_only)
    checkpoint.pop("optimizer_states", None)
    torch.save(with_all_loaded(checkpoint), buffer)
    del checkpoint
    buffer.seek(0)
    module: Any = cls.load_from_checkpoint(buffer, weights_only=weights_only, **kwargs)
    return module
