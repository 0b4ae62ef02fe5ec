"""What a DeepSpeed config's training settings mean under Fabric, which has no Trainer."""

import functools
from typing import Any

import torch
from lightning.fabric.plugins import Precision
from torch.optim import Optimizer

from lightning_sharded.comm.layout import Layout, Role
from lightning_sharded.data.samplers import batch_size_of
from lightning_sharded.integrations.trainer.deepspeed_agreement import (
    report_keys_without_effect,
    require_precision_and_layout_agree,
)
from lightning_sharded.optim.upstream import has_unscaled
from lightning_sharded.runtime.sharded_model import ShardedModel
from lightning_sharded.sharding.backends.zero3.config import DeepSpeedConfig


class DeepSpeedSettings:
    """Clips as Lightning's `DeepSpeedStrategy` does, and checks the rest against the loop.

    Raises:
        ValueError: If the config conflicts with Fabric's precision or the layout, or accumulates.
    """

    def __init__(self, config: DeepSpeedConfig, precision: Precision, layout: Layout) -> None:
        require_precision_and_layout_agree(config, "Fabric", precision.precision, layout)
        # DeepSpeed would divide each loss by it, which a Fabric loop has usually done already.
        setting = "Fabric, where your loop accumulates and divides the loss"
        config.require_agreement("gradient_accumulation_steps", 1, setting)
        self._config, self._ranks = config, layout.size(Role.DISTINCT_BATCHES)
        self._scaler: torch.amp.GradScaler | None = getattr(precision, "scaler", None)
        self._batch_sizes: list[int | None] = []
        self._has_stepped = False

    def note_loader(self, loader: object) -> None:
        """Note a loader that is set up. Fabric does not say which one is for training."""
        self._batch_sizes.append(batch_size_of(loader))

    def before_step(
        self, sharded: ShardedModel, optimizer: Optimizer, options: dict[str, Any]
    ) -> None:
        """Clip the gradients, or have the closure in the step's `options` do so. A collective."""
        if not self._has_stepped:
            self._require_a_loader_agrees()
            report_keys_without_effect(self._config)
            self._has_stepped = True
        if not self._config.shared.get("gradient_clipping"):
            return
        if (closure := options.get("closure")) is None:
            self._clip(sharded, optimizer)
        else:
            options["closure"] = functools.partial(self._clip_after, closure, sharded, optimizer)

    def _require_a_loader_agrees(self) -> None:
        sizes = [size for size in self._batch_sizes if size]
        if not sizes or None in self._batch_sizes:
            return
        shared = self._config.shared
        wanted = shared.get("train_micro_batch_size_per_gpu"), shared.get("train_batch_size")
        fitting = (n for n in sizes if n == wanted[0] or n * self._ranks == wanted[1])
        self._config.require_batch_size(next(fitting, sizes[0]), self._ranks)

    def _clip(self, sharded: ShardedModel, optimizer: Optimizer) -> None:
        if self._scaler is not None and not has_unscaled(self._scaler, optimizer):
            self._scaler.unscale_(optimizer)
        sharded.clip_by_norm(optimizer, self._config.shared["gradient_clipping"])

    def _clip_after(self, closure: Any, sharded: ShardedModel, optimizer: Optimizer) -> Any:
        loss = closure()
        self._clip(sharded, optimizer)
        return loss
