"""What is refused at start-up, before it can give a wrong number."""

import contextlib
import sys
import zlib
from typing import NoReturn

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.accelerators import CPUAccelerator, CUDAAccelerator
from lightning.pytorch.callbacks import BatchSizeFinder
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.compile import to_uncompiled
from torch import nn
from torch.nn.parameter import is_lazy

from lightning_sharded.comm.agreement import gather_objects, values_agree
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.modules.upstream import undo_compile

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
OLD_PACKAGE = (
    "lightning_sharded works with lightning.pytorch, and pytorch_lightning is a separate copy. "
    'Replace "pytorch_lightning" by "lightning.pytorch" in all your imports and configs.'
)


def explain_to_old_package(names: list[str]) -> None:
    """Its Trainer would only say that our names are unknown."""

    def refuse() -> NoReturn:
        raise ImportError(OLD_PACKAGE)

    if (old := sys.modules.get("pytorch_lightning.strategies")) is not None:
        for name in names:
            old.StrategyRegistry.register(name, refuse, override=True)


def warn_of_old_package() -> None:
    if "pytorch_lightning" in sys.modules:
        rank_zero_warn(f"pytorch_lightning is imported. {OLD_PACKAGE}")


def require_launcher(start_method: str) -> None:
    if start_method != "popen":
        raise ValueError(
            f"start_method={start_method!r} is not supported: that launcher takes the weights "
            "back from rank 0 alone, which holds only a part. Leave start_method out and run a "
            "script, by itself or under torchrun or SLURM."
        )


def require_accelerator(accelerator: object) -> None:
    if not isinstance(accelerator, CPUAccelerator | CUDAAccelerator):
        raise ValueError(
            f"{type(accelerator).__name__} is not supported, since the strategy needs NCCL or "
            'gloo. Use accelerator="cuda" or accelerator="cpu".'
        )


def require_safe_callbacks(trainer: Trainer) -> None:
    if any(isinstance(c, BatchSizeFinder) for c in trainer.callbacks):  # type: ignore[attr-defined]
        raise ValueError(
            "BatchSizeFinder runs out of memory on purpose, which leaves the other ranks waiting. "
            "See what memory is left with `lightning-sharded plan`, and try sizes with max_steps=2."
        )


def require_same_model(model: nn.Module, mesh: Mesh) -> None:
    tensors = [*model.named_parameters(), *model.named_buffers()]
    own = [f"{name} {tuple(tensor.shape)} {tensor.dtype}" for name, tensor in tensors]
    if values_agree(zlib.crc32(repr(own).encode()), mesh.world.control):
        return
    first, *others = gather_objects(own, mesh.world.control)
    rank, other = next((r, o) for r, o in enumerate(others, start=1) if o != first)
    pairs = zip([*first, "nothing"], [*other, "nothing"], strict=False)
    found, instead = next(pair for pair in pairs if pair[0] != pair[1])
    raise ValueError(
        f"The ranks built different models: rank 0 has {found} where rank {rank} has {instead}. "
        "Build the same layers in the same order on every rank."
    )


def require_shardable(model: nn.Module, mesh: Mesh) -> None:
    if mesh.layout.world_size == 1:
        return
    for name, module in model.named_modules():
        problem = None
        if any(map(is_lazy, module.parameters(recurse=False))):
            problem = "is a lazy module with no shape yet. Give it its sizes, or run it once"
        elif isinstance(module, nn.Embedding | nn.EmbeddingBag):
            if module.sparse:
                problem = "has sparse gradients, which cannot be sharded. Set sparse=False"
            elif module.max_norm is not None and mesh.dp.size > 1:
                problem = "rewrites the rows that each rank reads. Set max_norm=None"
        elif isinstance(module, torch.jit.ScriptModule):
            problem = "is TorchScript, whose weights cannot be swapped. Use the plain module"
        if problem is not None:
            raise ValueError(f"{name} {problem}.")


def settle_batch_norm(model: LightningModule, mesh: Mesh, synchronize: bool) -> None:
    names = [name for name, module in model.named_modules() if isinstance(module, BATCH_NORMS)]
    if not names or mesh.dp.size == 1:
        return
    if not synchronize:
        rank_zero_warn(
            f"{names[0]} takes its statistics from each rank's own batch, so the result depends "
            "on data_parallel_size, as under DDP. Trainer(sync_batchnorm=True) cures that."
        )
    elif mesh.device.type == "cpu":
        raise ValueError("torch synchronizes BatchNorm on GPUs alone. Set sync_batchnorm=False.")
    else:
        nn.SyncBatchNorm.convert_sync_batchnorm(model, mesh.dp.group)


def run_eagerly(model: LightningModule, mesh: Mesh) -> None:
    """torch.compile would trace the gathers, and capture weights that are there only for a call."""
    if mesh.layout.world_size == 1:
        return
    compiled = [name for name, module in model.named_modules() if undo_compile(module)]
    with contextlib.suppress(ValueError):  # its word for a module that is not compiled
        to_uncompiled(model)
        compiled.append(type(model).__name__)
    if compiled:
        rank_zero_warn(
            f"Your own torch.compile does not apply to a sharded model, so it is undone for "
            f"{compiled[0]}. The strategy's compile=True compiles each block."
        )
