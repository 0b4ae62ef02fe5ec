"""Applying a checkpoint: all of it on all ranks, or none of it."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BaseFinetuning
from torch.optim import Optimizer

from lightning_sharded.checkpoint.optimizer_keys import OptimizerState, match_groups
from lightning_sharded.comm.agreement import together
from lightning_sharded.init.errors import CheckpointError
from lightning_sharded.runtime import state
from lightning_sharded.sharding.options import Engine


class Restore:
    """The weights come first, since `configure_optimizers` may look at them."""

    def __init__(self, checkpoint: Mapping[str, Any], strict: bool) -> None:
        self._checkpoint, self._strict = checkpoint, strict
        self._old_weights: Mapping[str, Any] | None = None
        self._optimizer_states: list[OptimizerState] | None = None

    @property
    def names(self) -> Collection[str]:
        return self._checkpoint["state_dict"].keys()

    @torch.inference_mode(False)
    def load_weights(self, engine: Engine, keeps_old: bool) -> None:
        """`keeps_old` is for `undone_on_error`. There are no gradients yet, so there is room."""
        saved, world = self._checkpoint["state_dict"], engine.mesh.world.control
        weights = together(lambda: state.read_weights(engine, saved, self._strict), world)
        if keeps_old:
            self._old_weights = state.copy_weights(engine)
        engine.load_model_state(weights, self._strict)

    @contextlib.contextmanager
    def undone_on_error(self, engine: Engine) -> Iterator[None]:
        """For a CheckpointError, which all ranks raise."""
        old, self._old_weights = self._old_weights, None
        try:
            yield
            return
        except CheckpointError as error:
            failure = error
        if old is not None:
            engine.load_model_state(old, strict=False)
        raise failure

    def check_optimizers(self, engine: Engine, trainer: Trainer) -> None:
        """Read their state, which Lightning has them load later."""
        # These callbacks add their parameter groups later, so their state has to wait.
        waits = any(isinstance(c, BaseFinetuning) for c in trainer.callbacks)  # type: ignore[attr-defined]
        if trainer.optimizers and "optimizer_states" in self._checkpoint and not waits:
            world = engine.mesh.world.control
            together(lambda: self._read_optimizers(engine, trainer.optimizers), world)

    def _read_optimizers(self, engine: Engine, optimizers: Sequence[Optimizer]) -> None:
        saved, weights = self._checkpoint["optimizer_states"], self._checkpoint["state_dict"]
        if len(saved) != len(optimizers):
            raise CheckpointError(
                f"The checkpoint has {len(saved)} optimizers, and the model has {len(optimizers)}."
            )
        self._optimizer_states = [
            state.read_optimizer_state(engine, optimizer, own, weights, self._strict)
            for optimizer, own in zip(optimizers, saved, strict=True)
        ]

    def load_optimizers(self, engine: Engine, trainer: Trainer) -> None:
        optimizers = trainer.optimizers
        if self._optimizer_states is None:
            together(lambda: self._read_optimizers(engine, optimizers), engine.mesh.world.control)
        for optimizer, named in zip(optimizers, self._optimizer_states or (), strict=True):
            matches = match_groups(named, state.group_names(engine, optimizer))
            state.load_optimizer_state(engine, optimizer, named)
            schedulers = zip(
                trainer.lr_scheduler_configs,
                self._checkpoint.get("lr_schedulers", ()),
                strict=False,
            )
            for config, saved in schedulers:
                if config.scheduler.optimizer is optimizer:
                    own = config.scheduler.state_dict()
                    _regroup(saved, own, matches, len(named["param_groups"]))


def _regroup(saved: Any, own: Any, matches: list[int | None], saved_count: int) -> None:
    """A scheduler keeps lists with an item for each group. Have them follow their groups."""
    for key, value in saved.items():
        if key == "_schedulers":
            for inner, own_inner in zip(value, own[key], strict=False):
                _regroup(inner, own_inner, matches, saved_count)
        elif isinstance(value, list) and key.endswith(("lr", "lrs", "lambdas", "momentums")):
            if len(value) == saved_count and len(own.get(key, ())) == len(matches):
                saved[key] = [own[key][i] if m is None else value[m] for i, m in enumerate(matches)]
