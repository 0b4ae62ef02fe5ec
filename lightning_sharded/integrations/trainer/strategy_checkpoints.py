"""The strategy's hooks for saving and loading."""

import contextlib
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.trainer.states import TrainerFn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_sharded.comm.agreement import gather_objects
from lightning_sharded.integrations.trainer import upstream
from lightning_sharded.integrations.trainer.checkpoint_io import ShardedCheckpointIO
from lightning_sharded.integrations.trainer.restore import Restore
from lightning_sharded.integrations.trainer.resume.progress import KEY
from lightning_sharded.integrations.trainer.strategy_base import StrategyBase
from lightning_sharded.parallel.tensor.activations.split_tensor import Split
from lightning_sharded.runtime import state
from lightning_sharded.tensors.upstream import tree_leaves


class CheckpointHooks(StrategyBase):
    _restore: Restore | None = None
    _is_set_up = False

    @property
    @override
    def checkpoint_io(self) -> ShardedCheckpointIO:
        if self._checkpoint_io is None:
            self._checkpoint_io = ShardedCheckpointIO()
        if not isinstance(self._checkpoint_io, ShardedCheckpointIO):
            raise ValueError(
                f"{type(self._checkpoint_io).__name__} would save rank 0's shards alone. Use "
                "ShardedCheckpointIO: single_file=True writes plain files, async_save=True saves "
                "in the background, and it takes fsspec URLs."
            )
        return self._checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, io: CheckpointIO) -> None:
        self._checkpoint_io = io

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        with self._engine.writing("a save"):
            return state.canonical_weights(self._engine)

    @override
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return state.canonical_optimizer_state(
            self._engine, getattr(optimizer, "optimizer", optimizer)
        )

    @override
    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any | None = None
    ) -> None:
        for value in tree_leaves(checkpoint):  # A buffer may have been set to a split activation.
            if isinstance(value, Split):
                value.expose()
        checkpoint[KEY] = {"layout": str(self._layout)}
        if self._progress is not None and "optimizer_states" in checkpoint:
            self._progress.write(checkpoint)
        # A name may hold a metric that was not synced. Rank 0's name counts.
        path = gather_objects(filepath, self._mesh.world.control)[0]
        # Hooks may have added copies of weights, even on one rank alone.
        with self._engine.writing("a save") if self._record else contextlib.nullcontext():
            self.checkpoint_io.save_checkpoint(checkpoint, path, storage_options)

    @override
    def remove_checkpoint(self, filepath: Any) -> None:
        self.checkpoint_io.remove_checkpoint(filepath)

    @override
    def load_checkpoint(
        self, checkpoint_path: Any, weights_only: bool | None = None
    ) -> dict[str, Any]:
        path = gather_objects(checkpoint_path, self._mesh.world.control)[0]
        return self.checkpoint_io.load_checkpoint(path, weights_only=weights_only)

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        """Lightning calls this before `setup`. Callbacks load next, and must find the weights."""
        self._restore = Restore(checkpoint, strict)
        trainer = self._module.trainer
        if self._progress is not None and trainer.state.fn == TrainerFn.FITTING:
            self._progress.read(dict(checkpoint))
        is_start_up = not self._is_set_up
        self._set_up_model(trainer)
        awaits_optimizers = is_start_up and trainer.state.fn == TrainerFn.FITTING
        self._restore.load_weights(self._engine, keeps_old=awaits_optimizers)

    def _set_up_model(self, trainer: Trainer) -> None:
        """Shard the model, and get it ready for this Trainer call. A second call does nothing."""
        raise NotImplementedError

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        restore, self._restore = self._restore or Restore(checkpoint, strict=True), None
        restore.load_optimizers(self._engine, self._module.trainer)
        upstream.rebuild_train_loader_on_next_use(self._module.trainer)
        if self._progress is not None:
            self._progress.restore_rng()
