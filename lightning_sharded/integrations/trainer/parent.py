"""Bringing the trained weights back to the process that has spawned or forked the ranks."""

import os
import tempfile
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_warn

from lightning_sharded.checkpoint.store import with_whole_tensors
from lightning_sharded.comm.agreement import share_errors
from lightning_sharded.comm.lockstep.labels import Label
from lightning_sharded.init.meta import initialize_meta
from lightning_sharded.runtime.sharded_model import ShardedModel
from lightning_sharded.runtime.state.frozen import always_save


def prepare_rank(start_method: str) -> None:
    """Call it first in a new rank."""
    if start_method == "fork":  # OpenMP would wait for the parent's threads, which a fork lacks.
        torch.set_num_threads(1)


def save_for_parent(sharded: ShardedModel, is_first_of_node: bool) -> str | None:
    """Write the whole weights to a temporary file on each node, and return it. A collective."""
    with sharded.manager.writing(Label.FIT_END):
        weights = with_whole_tensors(sharded.manager.model_state(), keeps=is_first_of_node)
    control = sharded.mesh.world.control
    return share_errors(lambda: to_file(weights) if is_first_of_node else None, control)


def to_file(value: Any) -> str:
    """Save a value for the parent, and return the path. The launcher's queue takes no tensors."""
    with tempfile.NamedTemporaryFile(suffix=".pt", delete=False) as file:
        torch.save(value, file)
    return file.name


def from_file(path: str) -> Any:
    """Return what `to_file` has saved, on the CPU, and delete the file."""
    try:
        return torch.load(path, "cpu", mmap=True, weights_only=False)  # Our own rank wrote it.
    finally:
        os.remove(path)


def load_from_ranks(module: LightningModule, path: str) -> None:
    """Load the file that `save_for_parent` wrote, and delete it."""
    weights = from_file(path)
    initialize_meta(module, loaded=weights)
    keys = module.load_state_dict(weights, strict=False)
    always_save(module)
    if keys.unexpected_keys:
        rank_zero_warn(
            f"{keys.unexpected_keys[0]} was made in the ranks, as by configure_model or setup, so "
            "this process's model lacks it. To get the trained weights, load a checkpoint."
        )
