"""Saving and opening a checkpoint dict on all ranks."""

import contextlib
from collections.abc import Mapping
from typing import Any

from torch import nn

from lightning_sharded.checkpoint.frozen import LeftOut, put_back
from lightning_sharded.checkpoint.store import CheckpointStore, PathLike
from lightning_sharded.checkpoint.tree import CURRENT_WEIGHTS, OWN_KEY
from lightning_sharded.comm.agreement import share_errors, value_of_rank
from lightning_sharded.comm.lockstep.labels import Label
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.runtime.state.canonical import as_canonical
from lightning_sharded.runtime.state.finite import require_finite, saved_weights
from lightning_sharded.runtime.state.frozen import leave_out_frozen
from lightning_sharded.sharding.manager import ParameterManager
from lightning_sharded.tensors.activation import LazyActivation
from lightning_sharded.tensors.upstream import tree_leaves


def save_checkpoint(
    checkpoint: dict[str, Any],
    path: PathLike,
    store: CheckpointStore,
    mesh: Mesh,
    manager: ParameterManager | None,
    model: nn.Module,
    notes: Mapping[str, Any] | None = None,
    storage_options: Any | None = None,
) -> None:
    """Add our own entry to the dict, and write it. All ranks must call it.

    Args:
        path: Rank 0's counts, since a name may hold a metric that was not synced.
        manager: That of the tensors in the dict, or None if no model is sharded yet.
        model: Whose weights the dict holds.
        notes: More for our entry, such as where the run stands in its data.

    Raises:
        CheckpointError: If a trained weight is not finite. Nothing is written then.
    """
    for value in tree_leaves(checkpoint):  # A buffer may have been set to a split activation.
        if isinstance(value, LazyActivation):
            value.expose()
    checkpoint[OWN_KEY] = {"layout": str(mesh.layout), **(notes or {})}
    path = value_of_rank(path, 0, mesh.world.control)
    # Hooks may have added copies of weights, even on one rank alone.
    with manager.writing(Label.SAVE) if manager else contextlib.nullcontext():
        if CURRENT_WEIGHTS in checkpoint and "state_dict" in checkpoint:
            checkpoint["state_dict"] = as_canonical(checkpoint["state_dict"], model)
        saved = saved_weights(checkpoint, model, manager.model if manager else model)
        share_errors(lambda: require_finite(saved, path), mesh.world.control)
        if not store.save_frozen:
            leave_out_frozen(checkpoint, model, mesh)
        store.save_checkpoint(checkpoint, path, storage_options)


def load_checkpoint(
    path: PathLike, store: CheckpointStore, mesh: Mesh, weights_only: bool | None = None
) -> dict[str, Any]:
    """Open rank 0's path on all ranks. Large tensors stay on disk until a `Restore` reads them."""
    path = value_of_rank(path, 0, mesh.world.control)
    checkpoint = store.load_checkpoint(path, weights_only=weights_only)
    put_back(checkpoint, LeftOut)
    return checkpoint
