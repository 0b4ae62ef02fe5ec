"""The public `load_from_checkpoint`."""

import io
import os
import tempfile
from typing import Any, TypeVar

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch import nn

from lightning_sharded.checkpoint.frozen import frozen_weights
from lightning_sharded.checkpoint.read import open_checkpoint
from lightning_sharded.checkpoint.storage.location import Location
from lightning_sharded.checkpoint.stored import with_all_loaded
from lightning_sharded.modules.four_bit import new_layers_load_scales
from lightning_sharded.runtime.state.frozen_from_model import FrozenFromModel

M = TypeVar("M", bound=LightningModule | LightningDataModule)
LIGHTNINGS = ("lightning.pytorch.", "pytorch_lightning.")


def load_from_checkpoint(cls: type[M], path: str | os.PathLike[str], **kwargs: Any) -> M:
    """Build a module from a checkpoint, as `cls.load_from_checkpoint` does from a single file.

    Lightning's method cannot open a checkpoint folder. This function reads any checkpoint that the
    strategy resumes from, and then calls that method, so an override of it runs. It needs no
    process group, and one process may call it alone.

    Weights that `save_frozen=False` has left out are those that the class builds, and are checked
    by checksum.

    Args:
        cls: A LightningModule or LightningDataModule class, of `lightning.pytorch` or of
            `pytorch_lightning`.
        path: The checkpoint's folder or file, as a path or an fsspec URL.
        **kwargs: Passed to `cls.load_from_checkpoint`, such as `map_location`, `strict` or
            hyperparameters. `weights_only=False` lets a checkpoint that you trust run code.

    Returns:
        An instance of `cls` with whole weights, all in this process's memory.

    Raises:
        FileNotFoundError: If nothing is at `path`.
        CheckpointError: If the checkpoint is damaged or of an unknown kind, needs
            `weights_only=False`, or has left out other frozen weights than the class builds. It
            is a `RuntimeError`.
    """
    weights_only = kwargs.pop("weights_only", None) is not False
    checkpoint = open_checkpoint(Location.of(path), weights_only)
    checkpoint.pop("optimizer_states", None)
    frozen = FrozenFromModel(cls, frozen_weights(checkpoint))
    is_overridden = not cls.load_from_checkpoint.__module__.startswith(LIGHTNINGS)
    with tempfile.TemporaryDirectory() as folder, new_layers_load_scales(), frozen.filling():
        # An override may open its argument twice, or take it for a path.
        file: Any = os.path.join(folder, "plain.ckpt") if is_overridden else io.BytesIO()
        torch.save(with_all_loaded(checkpoint), file)
        del checkpoint
        if is_overridden:
            module: Any = _call_override(cls, file, weights_only, kwargs)
        else:
            file.seek(0)
            module = cls.load_from_checkpoint(file, weights_only=weights_only, **kwargs)
    if isinstance(module, nn.Module):
        frozen.finish(module)
    return module


def _call_override(cls: Any, file: str, weights_only: bool, kwargs: dict[str, Any]) -> Any:
    """It may take no `weights_only`, or pass on one of its own."""
    try:
        return cls.load_from_checkpoint(file, weights_only=weights_only, **kwargs)
    except TypeError as error:
        if "weights_only" not in str(error):
            raise
    return cls.load_from_checkpoint(file, **kwargs)
