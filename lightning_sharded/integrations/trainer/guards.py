"""The Trainer's settings that are refused or undone at start-up."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.accelerators import CPUAccelerator, CUDAAccelerator
from lightning.pytorch.callbacks import BaseFinetuning
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.compile import to_uncompiled

from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.integrations.trainer import upstream
from lightning_sharded.modules.upstream import Compiler, compiler_in
from lightning_sharded.sharding.backends.choice import parallelizes_itself

START_METHODS = ("popen", "spawn", "fork", "forkserver")


def checked_start_method(start_method: str) -> Any:
    """Return the start method as Lightning spells it, or raise a ValueError."""
    if (spelled := str(start_method).strip().lower()) not in START_METHODS:
        raise ValueError(
            f"start_method={start_method!r} is unknown. Use one of: {', '.join(START_METHODS)}."
        )
    return spelled


def require_fork_in_notebook(start_method: str) -> None:
    """Raise a ValueError in a notebook or a prompt, which has no script for new ranks to run."""
    if upstream.is_interactive() and start_method != "fork":
        raise ValueError(
            'In a notebook the ranks must be forked. Use strategy="sharded2d_notebook", or '
            'Sharded2DStrategy(start_method="fork").'
        )


def require_accelerator(
    accelerator: object, supported: tuple[type, ...] = (CPUAccelerator, CUDAAccelerator)
) -> None:
    """Raise a ValueError for any accelerator but the CPU and CUDA."""
    if not isinstance(accelerator, supported):
        raise ValueError(
            f"{type(accelerator).__name__} is not supported, since the strategy needs NCCL or "
            'gloo. Use accelerator="cuda" or accelerator="cpu".'
        )


def require_one_kind_of_batchnorm(strategy: DDPStrategy, local_batchnorm: bool) -> None:
    """Raise a ValueError if the Trainer and the strategy ask for different statistics."""
    if local_batchnorm and upstream.syncs_batchnorm(strategy):
        raise ValueError(
            "Trainer(sync_batchnorm=True) conflicts with local_batchnorm=True. Remove one of them."
        )


def training_settings(trainer: Any) -> dict[str, Any]:
    """Return what steers the updates besides the optimizers, for the ranks to compare."""
    names = ("accumulate_grad_batches", "gradient_clip_val", "max_epochs", "max_steps")
    schedulers = [vars(config.scheduler) for config in trainer.lr_scheduler_configs]
    return {name: getattr(trainer, name) for name in names} | {"schedulers": schedulers}


def take_over_compilation(model: LightningModule, mesh: Mesh, cpu_offload: bool) -> Compiler | None:
    """Undo `torch.compile(model)` if we will shard the model, and return its settings."""
    context = upstream.compiler_context(model)
    if context is None or parallelizes_itself(model):
        return None
    if mesh.layout.world_size == 1 and not cpu_offload:
        return None
    to_uncompiled(model)
    return compiler_in(context)


def has_all_parameter_groups(trainer: Trainer) -> bool:
    """Whether the optimizers are complete. A finetuning callback adds its groups as it loads."""
    adds_groups = any(isinstance(c, BaseFinetuning) for c in trainer.callbacks)  # type: ignore[attr-defined]
    return bool(trainer.optimizers) and not adds_groups
