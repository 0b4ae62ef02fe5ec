"""The Trainer's settings that are refused or undone at start-up."""

import contextlib
import sys
from typing import NoReturn

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.accelerators import CPUAccelerator, CUDAAccelerator
from lightning.pytorch.callbacks import BaseFinetuning, BatchSizeFinder
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.compile import to_uncompiled

from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.integrations.trainer.checkpoint_io import ShardedCheckpointIO
from lightning_sharded.runtime.checks.model import warn_of_undone_compile
from lightning_sharded.sharding.backends.choice import parallelizes_itself

OLD_PACKAGE = (
    "lightning_sharded works with lightning.pytorch, and pytorch_lightning is a separate copy. "
    'Replace "pytorch_lightning" by "lightning.pytorch" in all your imports and configs.'
)


def explain_to_old_package(names: list[str]) -> None:
    """Make these names raise a helpful error under `pytorch_lightning`, if it is imported."""

    def refuse() -> NoReturn:
        raise ImportError(OLD_PACKAGE)

    if (old := sys.modules.get("pytorch_lightning.strategies")) is not None:
        for name in names:
            old.StrategyRegistry.register(name, refuse, override=True)


def warn_of_old_package() -> None:
    """Warn if `pytorch_lightning` is imported."""
    if "pytorch_lightning" in sys.modules:
        rank_zero_warn(f"pytorch_lightning is imported. {OLD_PACKAGE}")


def require_launcher(start_method: str) -> None:
    """Raise a ValueError for any start method but "popen"."""
    if start_method != "popen":
        raise ValueError(
            f"start_method={start_method!r} is not supported: that launcher takes the weights "
            "back from rank 0 alone, which holds only a part. Leave start_method out and run a "
            "script, by itself or under torchrun or SLURM."
        )


def require_accelerator(accelerator: object) -> None:
    """Raise a ValueError for any accelerator but the CPU and CUDA."""
    if not isinstance(accelerator, CPUAccelerator | CUDAAccelerator):
        raise ValueError(
            f"{type(accelerator).__name__} is not supported, since the strategy needs NCCL or "
            'gloo. Use accelerator="cuda" or accelerator="cpu".'
        )


def require_safe_callbacks(trainer: Trainer) -> None:
    """Raise a ValueError if a callback would leave other ranks waiting."""
    if any(isinstance(c, BatchSizeFinder) for c in trainer.callbacks):  # type: ignore[attr-defined]
        raise ValueError(
            "BatchSizeFinder runs out of memory on purpose, which leaves the other ranks waiting. "
            "See what memory is left with `lightning-sharded plan`, and try sizes with max_steps=2."
        )


def undo_compile_of_module(model: LightningModule, mesh: Mesh) -> None:
    """Undo `torch.compile(model)`, which the Trainer has moved onto the module's hooks."""
    if mesh.layout.world_size > 1 and not parallelizes_itself(model):
        with contextlib.suppress(ValueError):  # its word for a module that is not compiled
            to_uncompiled(model)
            warn_of_undone_compile(type(model).__name__)


def require_our_checkpoint_io(io: CheckpointIO) -> ShardedCheckpointIO:
    """Return the plugin, or raise a ValueError if it cannot save shards."""
    if not isinstance(io, ShardedCheckpointIO):
        raise ValueError(
            f"{type(io).__name__} would save rank 0's shards alone. Use "
            "ShardedCheckpointIO: single_file=True writes plain files, async_save=True saves "
            "in the background, and it takes fsspec URLs."
        )
    return io


def has_all_parameter_groups(trainer: Trainer) -> bool:
    """Whether the optimizers are complete. A finetuning callback adds its groups as it loads."""
    adds_groups = any(isinstance(c, BaseFinetuning) for c in trainer.callbacks)  # type: ignore[attr-defined]
    return bool(trainer.optimizers) and not adds_groups
