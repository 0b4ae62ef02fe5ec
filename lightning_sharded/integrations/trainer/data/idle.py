"""The training step of an idle rank, which has only a repeat of a batch.

Where it can, the rank leaves out `training_step` and only serves the others, so the user's code
sees each sample once. But a step may do what all ranks must do: step an optimizer, write to a
weight, or count up a number that a later step uses. Then the rank runs the step on its repeat,
which adds nothing to gradients, logged values, metrics or buffers.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_sharded.integrations.trainer import upstream
from lightning_sharded.runtime.sharded_model import ShardedModel
from lightning_sharded.sharding.sharded_engine import ShardedEngine


class IdleSteps:
    """Learns from one fit's steps whether an idle rank can leave one out."""

    def __init__(self, trainer: Trainer, sharded: ShardedModel) -> None:
        self._trainer, self._sharded = trainer, sharded
        can_serve = isinstance(sharded.engine, ShardedEngine)
        self._may_skip = can_serve and sharded.mesh.distinct_batches.size > 1
        self._has_seen_a_step = False

    def skips(self) -> bool:
        """Whether this idle rank leaves out its step. Its peers must ask too."""
        is_automatic = self._trainer.lightning_module.automatic_optimization
        skips = self._may_skip and self._has_seen_a_step and is_automatic
        return self._sharded.lockstep.peers_agree("a step with no batch", skips) and skips

    def loss(self) -> torch.Tensor:
        """Return what stands for the loss of a step that was left out."""
        return torch.zeros((), device=self._sharded.mesh.device, requires_grad=True)

    def run(self, step: Callable[[], Any]) -> Any:
        """Run the user's step, and see whether it does more than compute a loss."""
        if not self._may_skip:
            return step()
        with self._comparing():
            output = step()
        self._has_seen_a_step = True
        self._may_skip &= not isinstance(output, Mapping) or len(output) == 1
        return output

    @contextlib.contextmanager
    def _comparing(self) -> Iterator[None]:
        counts, objects = self._state()
        yield
        counts_now, objects_now = self._state()
        is_same = len(objects) == len(objects_now) and all(map(operator.is_, objects, objects_now))
        self._may_skip &= counts == counts_now and is_same

    def _state(self) -> tuple[tuple[int, int], list[Any]]:
        trainer, sharded = self._trainer, self._sharded
        attributes = vars(trainer.lightning_module).items()
        objects = [value for name, value in attributes if name not in upstream.SET_BY_LOGGING]
        for optimizer in trainer.optimizers:
            objects += [group.get("lr") for group in optimizer.param_groups]
        return (sharded.lockstep.meetings, sharded.batch.watch.users_collectives), objects
