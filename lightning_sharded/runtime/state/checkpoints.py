"""Saving and opening a checkpoint dict on all ranks."""

import contextlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_sharded.checkpoint.store import CheckpointStore, PathLike
from lightning_sharded.checkpoint.tree import OWN_KEY
from lightning_sharded.comm.agreement import share_errors, value_of_rank
from lightning_sharded.comm.lockstep.labels import Label
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.init.errors import CheckpointError
from lightning_sharded.parallel.tensor.activations.split_tensor import SplitTensor
from lightning_sharded.sharding.manager import ParameterManager
from lightning_sharded.tensors.shards import has_own_format
from lightning_sharded.tensors.upstream import local_of, tree_leaves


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
        CheckpointError: If a trained weight has NaN. Nothing is written then.
    """
    for value in tree_leaves(checkpoint):  # A buffer may have been set to a split activation.
        if isinstance(value, SplitTensor):
            value.expose()
    checkpoint[OWN_KEY] = {"layout": str(mesh.layout), **(notes or {})}
    path = value_of_rank(path, 0, mesh.world.control)
    # Hooks may have added copies of weights, even on one rank alone.
    with manager.writing(Label.SAVE) if manager else contextlib.nullcontext():
        share_errors(lambda: _require_no_nan(model, path), mesh.world.control)
        store.save_checkpoint(checkpoint, path, storage_options)


def _require_no_nan(model: nn.Module, path: PathLike) -> None:
    """Frozen weights may be packed integers, and buffers may hold NaN on purpose."""
    maxima: dict[torch.device, dict[str, Tensor]] = defaultdict(dict)
    for name, weight in model.named_parameters():
        if weight.requires_grad and not (has_own_format(weight) or is_lazy(weight)):
            own = local_of(weight).detach()
            if own.numel() and not own.is_meta:
                maxima[own.device][name] = (own.abs() if own.is_complex() else own).amax().float()
    for by_name in maxima.values():  # The host waits once for each device.
        has_nan = torch.stack(list(by_name.values())).isnan().tolist()
        if any(has_nan):
            raise CheckpointError(
                f"The weight {list(by_name)[has_nan.index(True)]} has NaN, so {path} is not saved, "
                "and the earlier checkpoints are kept. Resume from one of those. To look into "
                "these weights, pass the model's state_dict() to torch.save."
            )


def load_checkpoint(
    path: PathLike, store: CheckpointStore, mesh: Mesh, weights_only: bool | None = None
) -> dict[str, Any]:
    """Open rank 0's path on all ranks. Large tensors stay on disk until a `Restore` reads them."""
    path = value_of_rank(path, 0, mesh.world.control)
    return store.load_checkpoint(path, weights_only=weights_only)
