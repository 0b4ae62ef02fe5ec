"""Where a run stands in its data and its randomness, saved and taken up again."""

from dataclasses import asdict, dataclass
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch.utils.data import DataLoader

from lightning_sharded.mesh import Mesh
from lightning_sharded.plugin.batches import ResumedBatches, strided_batch_sampler
from lightning_sharded.plugin.data import OwnGenerator
from lightning_sharded.plugin.upstream import loader_with
from lightning_sharded.ranks import gather_objects
from lightning_sharded.rng import rng_state, set_rng_state

KEY = "sharded2d"
LOADER_STATES = "combined_loader"


@dataclass
class Position:
    """The "position" in a checkpoint. The last three are None for a loader that we cannot steer."""

    epoch: int
    finished: bool
    dp: int
    batch_size: int | None
    accumulate: int
    seen: int | None = None  # samples of this epoch, over all ranks
    samples: int | None = None
    seed: int | None = None
    regular: bool = True  # whether the epoch's batches are those of an uninterrupted run

    @property
    def global_batch(self) -> int | None:
        return self.batch_size and self.batch_size * self.dp * self.accumulate


class Progress:
    """Follows one `fit`."""

    def __init__(self, trainer: Trainer, mesh: Mesh) -> None:
        self._trainer, self._mesh = trainer, mesh
        self._loaders: list[Any] = []
        self._epoch: int | None = None  # of the latest batch
        self._saved: Position | None = None
        self._saved_rng: dict[str, Any] | None = None
        self._loader_restored = False
        self._stock_mid_epoch = False
        self._origin = (0, 0)  # the batch at which this run took up the epoch, and the samples seen
        self._regular = True

    def read(self, checkpoint: dict[str, Any]) -> None:
        """Take the position from a checkpoint, and edit its loop state to suit this layout."""
        own, loop = checkpoint.get(KEY, {}), checkpoint.get("loops", {}).get("fit_loop")
        if loop is None:
            return
        dp = self._mesh.dp
        rngs, loader_states = own.get("rng", []), own.get("loaders", [])
        self._saved_rng = rngs[dp.rank] if len(rngs) == dp.size else None
        self._saved = Position(**own["position"]) if own.get("position") else None
        if len(loader_states) == dp.size:
            loop[LOADER_STATES] = loader_states[dp.rank]
        elif own or dp.size > 1:  # Stock Lightning saves rank 0's state alone.
            loop.pop(LOADER_STATES, None)
        self._loader_restored = LOADER_STATES in loop
        batches = loop["epoch_loop.batch_progress"]
        if self._saved is None:
            self._stock_mid_epoch = batches["current"]["processed"] and not batches["is_last_batch"]
        elif not self._saved.finished:
            # A run that max_steps stopped has closed its epoch. Open it again.
            for counts in loop["epoch_progress"].values():
                started = counts["started"]
                counts.update(ready=started, processed=started - 1, completed=started - 1)

    def restore_rng(self) -> None:
        if self._saved_rng is not None:
            set_rng_state(self._saved_rng, self._mesh.device)

    def prepare(self, loader: Any) -> Any:
        """Called for each training loader, before Lightning starts to iterate it."""
        saved = self._saved
        if not isinstance(loader, DataLoader):
            return loader
        epoch = self._trainer.current_epoch if saved is None else saved.epoch + saved.finished
        if isinstance(loader.generator, OwnGenerator):
            loader.generator.start_epoch(epoch)
        if self._epoch is not None or not (saved or self._stock_mid_epoch):
            return loader
        # Lightning sets the epoch only after workers have begun to draw from the sampler.
        for sampler in (loader.sampler, getattr(loader.batch_sampler, "sampler", None)):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)  # type: ignore[union-attr]
        if hasattr(loader, "state_dict"):
            return loader
        # With these two, Lightning leaves the warning about a lost position to us.
        changes: dict[str, Any] = {"state_dict": dict, "load_state_dict": id}
        batches: Any = strided_batch_sampler(loader, self._mesh.dp.size)
        if saved and batches is not None and saved.samples == len(batches.sampler.dataset):
            batches.sampler.seed = saved.seed
            if saved.seen is not None and not saved.finished:
                split = (self._mesh.dp.size, batches.batch_size)
                self._regular = saved.regular and (saved.dp, saved.batch_size) == split
                changes["batch_sampler"] = ResumedBatches(batches, epoch, saved.seen, self._regular)
        return loader_with(loader, **changes)

    def start(self, loaders: list[Any]) -> None:
        """Called when training starts, with the loaders as Lightning uses them."""
        self._loaders, saved = loaders, self._saved
        if saved is not None:
            self._warn_of_new_global_batch(saved)
            self._epoch = saved.epoch
        counts = self._trainer.fit_loop.epoch_loop.batch_progress.current
        batches = getattr(loaders[0], "batch_sampler", None) if loaders else None
        if saved is not None and saved.finished:
            if counts.processed and self._trainer.num_training_batches != float("inf"):
                _shift(counts, int(self._trainer.num_training_batches) - counts.processed)
        elif saved is not None and isinstance(batches, ResumedBatches):
            _shift(counts, len(batches) - len(batches.remainder()) - counts.processed)
            self._origin = counts.processed, saved.seen or 0
        elif (saved is not None or self._stock_mid_epoch) and not self._loader_restored:
            self._regular, self._origin = False, (-1, 0)
            rank_zero_warn(
                "The checkpoint was saved in the middle of an epoch, and its position in the data "
                "cannot be carried over, so the rest of this epoch may repeat and miss samples. "
                "That takes a checkpoint of this strategy, and either one plain DataLoader over "
                "the same dataset, or a stateful loader and the same data_parallel_size."
            )
        # Starting the loader drew a seed, as the saved run had already done for this epoch.
        if saved is not None and not saved.finished:
            self.restore_rng()
        self._saved_rng = None

    def on_batch(self, loaders: list[Any]) -> None:
        epoch = self._trainer.current_epoch
        if epoch != self._epoch:
            self._origin, self._regular = (0, 0), True
        self._epoch, self._loaders = epoch, loaders
        for loader in loaders:
            if isinstance(getattr(loader, "generator", None), OwnGenerator):
                loader.generator.start_epoch(epoch + 1)

    def _warn_of_new_global_batch(self, saved: Position) -> None:
        now = self._position()
        old, new = saved.global_batch, now and now.global_batch
        if not (now and old and new and now.batch_size) or old == new:
            return
        fixes = []
        if old % (now.dp * now.accumulate) == 0:
            fixes.append(f"the loader's batch_size={old // (now.dp * now.accumulate)}")
        if old % (now.dp * now.batch_size) == 0:
            fixes.append(f"accumulate_grad_batches={old // (now.dp * now.batch_size)}")
        fix = " or ".join(fixes) or f"a data_parallel_size that divides {old}"
        rank_zero_warn(
            f"The global batch was {old} samples and is now {new}. To keep it, set {fix}."
        )

    def _position(self) -> Position | None:
        if self._epoch is None:
            return None
        trainer, dp = self._trainer, self._mesh.dp.size
        progress = trainer.fit_loop.epoch_loop.batch_progress
        done = progress.current.processed
        begun_next = trainer.fit_loop.epoch_progress.current.started > self._epoch + 1
        ran_out = progress.is_last_batch and done == progress.current.ready
        finished = begun_next or ran_out or done >= trainer.num_training_batches
        size = batch_size_of(self._loaders[0]) if len(self._loaders) == 1 else None
        position = Position(self._epoch, finished, dp, size, trainer.accumulate_grad_batches)
        batches: Any = getattr(self._loaders[0], "batch_sampler", None) if size else None
        first_batch, seen_before = self._origin
        steerable = isinstance(batches, ResumedBatches) or (
            size and strided_batch_sampler(self._loaders[0], dp) is not None
        )
        if size and steerable:
            position.samples, position.seed = len(batches.sampler.dataset), batches.sampler.seed
            position.regular = self._regular
            if first_batch >= 0:
                position.seen = seen_before + (done - first_batch) * size * dp
        return position

    def write(self, checkpoint: dict[str, Any]) -> None:
        """A collective."""
        loop = checkpoint.get("loops", {}).get("fit_loop", {})
        if states := [state for state in loop.pop(LOADER_STATES, []) if state]:
            loop[LOADER_STATES] = states
        ranks = gather_objects((rng_state(self._mesh.device), states), self._mesh.dp.control)
        position = self._position() or self._saved
        checkpoint[KEY] |= {
            "position": position and asdict(position),
            "rng": [rng for rng, _ in ranks],
            "loaders": [own for _, own in ranks] if states else [],
        }


def batch_size_of(loader: object) -> int | None:
    batches = getattr(loader, "batch_sampler", None)
    size = getattr(batches, "batch_size", None) or getattr(loader, "batch_size", None)
    return size if isinstance(size, int) else None


def _shift(counts: Any, batches: int) -> None:
    for name in ("ready", "started", "processed", "completed"):
        setattr(counts, name, getattr(counts, name) + batches)
