"""Saving a fit's position in its data and its random state, and resuming from those."""

import copy
from dataclasses import asdict
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch.utils.data import DataLoader, DistributedSampler

from lightning_sharded.checkpoint.tree import OWN_KEY
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.comm.rng import set_rng_state
from lightning_sharded.data.loaders import OwnGenerator
from lightning_sharded.data.position import Position
from lightning_sharded.data.samplers import ResumedBatches, batch_size_of, strided_batch_sampler
from lightning_sharded.data.upstream import loader_with
from lightning_sharded.integrations.trainer.resume import loop_state
from lightning_sharded.integrations.trainer.resume.loader_states import LoaderStates
from lightning_sharded.runtime.state.per_rank import gather_for_save, rng_for_save, saved_rng

LOADER_STATES = "combined_loader"


class Progress:
    """Follows one `fit`."""

    def __init__(self, trainer: Trainer, mesh: Mesh) -> None:
        self._trainer, self._mesh = trainer, mesh
        self._loaders: list[Any] = []
        self._loader_states = LoaderStates(trainer)
        self._epoch: int | None = None  # of the latest batch
        # The batch at which this run took up the epoch, and the samples seen by then, if known.
        self._origin: tuple[int, int] | None = (0, 0)
        self._regular = True
        self._saved: Position | None = None
        self._saved_rng: dict[str, Any] | None = None
        self._needs_position = False

    def read(self, checkpoint: dict[str, Any]) -> None:
        """Take the position from a checkpoint, and edit its loop state to suit this layout."""
        own, loop = checkpoint.get(OWN_KEY, {}), checkpoint.get("loops", {}).get("fit_loop")
        if loop is None:
            return
        ranks, hook_state = self._mesh.distinct_batches, loop["state_dict"]
        loader_states = own.get("loaders", [])
        self._saved_rng = saved_rng(own.get("rng", []), self._mesh)
        self._saved = saved = Position(**own["position"]) if own.get("position") else None
        if len(loader_states) == ranks.size:
            hook_state[LOADER_STATES] = loader_states[ranks.rank]
        elif own or ranks.size > 1:  # Stock Lightning saves rank 0's state alone.
            hook_state.pop(LOADER_STATES, None)
        self._loader_states.before_fetch = copy.deepcopy(hook_state.get(LOADER_STATES, []))
        if saved is not None and saved.finished:
            loop_state.close_epoch(loop, saved.epoch)
        elif saved is not None:
            loop_state.reopen_epoch(loop, saved.epoch)
        mid_epoch = not saved.exhausted if saved else loop_state.is_mid_epoch(loop)
        self._needs_position = mid_epoch and LOADER_STATES not in hook_state

    def restore_rng(self) -> None:
        """Set this rank's generators as they were saved, if the number of ranks is the same."""
        if self._saved_rng is not None:
            set_rng_state(self._saved_rng, self._mesh.device)

    def prepare(self, loader: DataLoader[Any]) -> DataLoader[Any]:
        """Return a training loader that goes on from the saved position.

        Call it before iterating.
        """
        saved, epoch = self._saved, self._trainer.current_epoch
        if isinstance(loader.generator, OwnGenerator):
            loader.generator.start_epoch(epoch)
        if self._epoch is not None or not (saved or self._needs_position):
            return loader
        # Lightning sets the epoch only after workers have begun to draw from the sampler.
        samplers: Any = (loader.sampler, getattr(loader.batch_sampler, "sampler", None))
        for sampler in samplers:
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
            if saved and saved.seed is not None and isinstance(sampler, DistributedSampler):
                sampler.seed = saved.seed
        if hasattr(loader, "state_dict"):
            return loader
        # With these two, Lightning leaves the warning about a lost position to us.
        changes: dict[str, Any] = {"state_dict": dict, "load_state_dict": id}
        batches = strided_batch_sampler(loader, self._mesh.distinct_batches.size)
        if saved and batches is not None and saved.samples == len(batches.sampler.dataset):
            if saved.seen is not None and not saved.finished:
                split = (self._mesh.distinct_batches.size, batches.batch_size)
                self._regular = saved.regular and (saved.dp, saved.batch_size) == split
                changes["batch_sampler"] = ResumedBatches(batches, epoch, saved.seen, self._regular)
        return loader_with(loader, **changes)

    def start(self, loaders: list[Any]) -> None:
        """Move the fit loop to the saved position, once it has the `loaders` that it will use."""
        self._loaders, saved, trainer = loaders, self._saved, self._trainer
        batches = getattr(loaders[0], "batch_sampler", None) if loaders else None
        if saved is not None:
            self._epoch = saved.epoch
            self._warn_of_new_global_batch(saved)
            if saved.finished or not saved.exhausted:
                loop_state.stop_restarting(trainer, mid_epoch=not saved.finished)
            loop_state.take_plateau_steps(trainer, saved.plateau)
            self._prepare_next_epoch(trainer.current_epoch)
        if saved is not None and isinstance(batches, ResumedBatches):
            self._origin = len(batches) - len(batches.remainder()), saved.seen or 0
            loop_state.go_to_batch(trainer, self._origin[0])
        elif self._needs_position:
            self._origin = None
            rank_zero_warn(
                "The checkpoint was saved in the middle of an epoch, and its position in the data "
                "cannot be carried over, so the rest of this epoch may repeat and miss samples. "
                "That takes a checkpoint of this strategy, and either one plain DataLoader over "
                "the same dataset, or a stateful loader and the same data_parallel_size."
            )
        # Starting the loader drew a seed, as the saved run had already done for this epoch.
        if saved is None or not saved.finished:
            self.restore_rng()

    def on_batch(self, loaders: list[Any]) -> None:
        """Note that a training batch starts."""
        epoch = self._trainer.current_epoch
        if self._epoch not in (epoch, None):
            self._origin, self._regular = (0, 0), True
        self._epoch, self._loaders, self._saved = epoch, loaders, None
        self._prepare_next_epoch(epoch)

    def _prepare_next_epoch(self, epoch: int) -> None:
        for loader in self._loaders:
            if isinstance(getattr(loader, "generator", None), OwnGenerator):
                loader.generator.start_epoch(epoch + 1)

    def end(self) -> None:
        """Keep the loaders' states, since Lightning resets them and a save may still follow."""
        self._loader_states.end()

    def state(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Return what to save under our own key, and tidy the loaders' states. A collective."""
        hook_state = checkpoint["loops"]["fit_loop"]["state_dict"]
        found = hook_state.pop(LOADER_STATES, [])
        if states := [state for state in self._loader_states.to_save(found) if state]:
            hook_state[LOADER_STATES] = states
        rng, by_rank = rng_for_save(self._mesh), gather_for_save(states, self._mesh)
        position = self._saved or self._position()  # Until the first batch, the saved one holds.
        return {
            "position": position and asdict(position),
            "rng": rng,
            "loaders": by_rank if states else [],
        }

    def _position(self) -> Position | None:
        if self._epoch is None:
            return None
        trainer, ranks, epoch = self._trainer, self._mesh.distinct_batches.size, self._epoch
        loop: Any = trainer.fit_loop
        progress, epochs = loop.epoch_loop.batch_progress, loop.epoch_progress.current
        counts = progress.current
        exhausted = (
            epochs.started > epoch + 1
            or (progress.is_last_batch and counts.processed == counts.ready)
            or counts.processed >= trainer.num_training_batches
        )
        # From a save at the end of the last batch, Lightning too goes straight to the next epoch.
        finished = exhausted and (epochs.processed > epoch or counts.completed < counts.processed)
        size = batch_size_of(self._loaders[0]) if len(self._loaders) == 1 else None
        position = Position(
            epoch, exhausted, finished, ranks, size, trainer.accumulate_grad_batches
        )
        if exhausted and counts.completed == counts.processed:
            position.plateau = loop_state.due_plateau_steps(trainer, epoch)
        batches: Any = self._loaders[0].batch_sampler if size else None
        if isinstance(getattr(batches, "sampler", None), DistributedSampler):
            position.seed = batches.sampler.seed
        if size and (
            isinstance(batches, ResumedBatches) or strided_batch_sampler(self._loaders[0], ranks)
        ):
            position.samples = len(batches.sampler.dataset)
            position.regular = self._regular and not exhausted
            if exhausted:
                position.seen = position.samples
            elif self._origin is not None:
                position.seen = (
                    self._origin[1] + (counts.processed - self._origin[0]) * size * ranks
                )
        return position

    def _warn_of_new_global_batch(self, saved: Position) -> None:
        ranks, accumulate = self._mesh.distinct_batches.size, self._trainer.accumulate_grad_batches
        size = batch_size_of(self._loaders[0]) if len(self._loaders) == 1 else None
        old = saved.global_batch
        if not (size and old) or old == (new := size * ranks * accumulate):
            return
        fixes = []
        if old % (ranks * accumulate) == 0:
            fixes.append(f"the loader's batch_size={old // (ranks * accumulate)}")
        if old % (ranks * size) == 0:
            fixes.append(f"accumulate_grad_batches={old // (ranks * size)}")
        fix = " or ".join(fixes) or f"a data_parallel_size that divides {old}"
        rank_zero_warn(
            f"The global batch was {old} samples and is now {new}. To keep it, set {fix}."
        )
