"""Applying a checkpoint: all of it on all ranks, or none of it."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_sharded.checkpoint.frozen import LeftOut
from lightning_sharded.checkpoint.optimizer_keys import OptimizerState, match_groups
from lightning_sharded.comm.agreement import share_errors
from lightning_sharded.comm.lockstep.labels import Label
from lightning_sharded.init.errors import CheckpointError
from lightning_sharded.optim.schedulers import regroup_scheduler_state
from lightning_sharded.runtime.state import canonical
from lightning_sharded.runtime.state.frozen import take_frozen_from_model
from lightning_sharded.sharding.manager import ParameterManager


@torch.inference_mode(False)
def sharded_copy_of(saved: Mapping[str, Any], manager: ParameterManager) -> dict[str, Any]:
    """Read a checkpoint's weights for the user's code, sharded as the model's are. A collective.

    The shards are in host memory. The keys are the live model's, and the model does not change.
    """
    read = partial(canonical.read_weights, manager, saved, strict=False, to_host=True)
    weights = share_errors(read, manager.mesh.world.control)
    take_frozen_from_model(weights, manager)
    with manager.updating(Label.LOAD, weights.values):  # From here on, any rank may read them.
        return weights


class Restore:
    """The weights come first, since `configure_optimizers` may look at them."""

    def __init__(self, checkpoint: Mapping[str, Any], strict: bool) -> None:
        self._checkpoint, self._strict = checkpoint, strict
        self._old_weights: Mapping[str, Any] | None = None
        self._optimizer_states: list[OptimizerState] | None = None

    @property
    def names(self) -> Collection[str]:
        """The names of the weights in the checkpoint."""
        saved = self._checkpoint["state_dict"]
        return {name for name, value in saved.items() if not isinstance(value, LeftOut)}

    @property
    def has_optimizers(self) -> bool:
        """Whether the checkpoint holds more than weights."""
        return "optimizer_states" in self._checkpoint

    @torch.inference_mode(False)
    def load_weights(self, manager: ParameterManager, keeps_old: bool = False) -> None:
        """Load the weights on all ranks, or raise on all with none changed.

        `keeps_old` keeps a copy for `undone_on_error`. There are no gradients yet, so there is
        room.
        """
        saved, world = self._checkpoint["state_dict"], manager.mesh.world.control
        weights = share_errors(lambda: canonical.read_weights(manager, saved, self._strict), world)
        take_frozen_from_model(weights, manager)
        if keeps_old:
            self._old_weights = canonical.copy_weights(manager)
        manager.load_model_state(weights, self._strict)

    @contextlib.contextmanager
    def undone_on_error(self, manager: ParameterManager) -> Iterator[None]:
        """Return a context that puts the old weights back if all ranks raise a CheckpointError."""
        old, self._old_weights = self._old_weights, None
        try:
            yield
            return
        except CheckpointError as error:
            failure = error
        if old is not None:
            manager.load_model_state(old, strict=False)
        raise failure

    def read_optimizers(self, manager: ParameterManager, optimizers: Sequence[Optimizer]) -> None:
        """Read and check this rank's share of their state. It changes nothing yet."""
        read = partial(self._read_optimizers, manager, optimizers)
        self._optimizer_states = share_errors(read, manager.mesh.world.control)

    def _read_optimizers(
        self, manager: ParameterManager, optimizers: Sequence[Optimizer]
    ) -> list[OptimizerState]:
        saved = self._checkpoint.get("optimizer_states", ())
        if len(saved) != len(optimizers):
            raise CheckpointError(
                f"The checkpoint has {len(saved)} optimizers, and the model has {len(optimizers)}."
            )
        weights = self._checkpoint["state_dict"]
        return [
            canonical.read_optimizer_state(manager, optimizer, own, weights, self._strict)
            for optimizer, own in zip(optimizers, saved, strict=True)
        ]

    def load_optimizers(
        self,
        manager: ParameterManager,
        optimizers: Sequence[Optimizer],
        schedulers: Sequence[Any] = (),
    ) -> None:
        """Load their state, and edit that of the `schedulers` to suit. The caller loads those."""
        if self._optimizer_states is None:
            self.read_optimizers(manager, optimizers)
        saved_schedulers = self._checkpoint.get("lr_schedulers", ())
        for optimizer, named in zip(optimizers, self._optimizer_states or (), strict=True):
            matches = match_groups(named, canonical.group_names(manager, optimizer))
            canonical.load_optimizer_state(manager, optimizer, named)
            group_count = len(named["param_groups"])
            for scheduler, saved in zip(schedulers, saved_schedulers, strict=False):
                if scheduler.optimizer is optimizer:
                    regroup_scheduler_state(saved, scheduler.state_dict(), matches, group_count)
