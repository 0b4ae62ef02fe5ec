"""Applying a checkpoint: all is read and checked on all ranks before anything changes."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BaseFinetuning
from torch.optim import Optimizer

from lightning_sharded.checkpoint.manifest import CheckpointError
from lightning_sharded.checkpoint.optimizer_keys import OptimizerState, match_groups
from lightning_sharded.engines.base import Engine
from lightning_sharded.plugin import state
from lightning_sharded.ranks import together


class Restore:
    """Lightning hands the checkpoint over before the model is sharded; this holds it until then."""

    def __init__(self, checkpoint: Mapping[str, Any], strict: bool) -> None:
        self._checkpoint, self._strict = checkpoint, strict
        self._optimizer_states: list[OptimizerState] | None = None

    @property
    def names(self) -> Collection[str]:
        return self._checkpoint["state_dict"].keys()

    def load_weights(
        self, engine: Engine, trainer: Trainer, optimizers: Sequence[Optimizer]
    ) -> None:
        # These callbacks add their parameter groups later, so their state has to wait.
        waits = any(isinstance(c, BaseFinetuning) for c in trainer.callbacks)  # type: ignore[attr-defined]

        def read() -> dict[str, Any]:
            weights = state.read_weights(engine, self._checkpoint["state_dict"], self._strict)
            if optimizers and "optimizer_states" in self._checkpoint and not waits:
                self._read_optimizers(engine, optimizers)
            return weights

        weights = together(read, engine.mesh.world.control)
        engine.load_model_state(weights, self._strict)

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
