"""Saving a fit's position in its data and its random state, and resuming from those."""

import copy
from dataclasses import asdict
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn

from lightning_sharded.checkpoint.tree import OWN_KEY
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.comm.rng import set_rng_state
from lightning_sharded.data.loaders import RankLoader
from lightning_sharded.data.position import Order, Position
from lightning_sharded.data.samplers import RankBatches, Resumed, batch_size_of, set_epoch
from lightning_sharded.data.stream.holders import is_ours
from lightning_sharded.data.stream.loader import StreamLoader
from lightning_sharded.integrations.trainer import upstream
from lightning_sharded.integrations.trainer.loaders import Loaders
from lightning_sharded.integrations.trainer.resume import loop_state
from lightning_sharded.integrations.trainer.resume.loader_states import LoaderStates
from lightning_sharded.integrations.trainer.resume.streams import Streams
from lightning_sharded.runtime.state.per_rank import gather_for_save, rng_for_save, saved_rng

LOADER_STATES = "combined_loader"


class Progress:
    """Follows one `fit`."""

    def __init__(self, trainer: Trainer, mesh: Mesh, source: Loaders) -> None:
        self._trainer, self._mesh, self._source = trainer, mesh, source
        self._loaders: list[RankLoader] = []
        self.loader_states = LoaderStates(trainer)
        self._streams = Streams(trainer, mesh)
        self._of_another_size: list[Any] = []  # the loaders' own states, for each saved rank
        self._stateful: set[int] = set()  # the numbers of the loaders that have states
        self._carried_over: set[int] = set()  # the loaders that have taken those
        self._epoch: int | None = None  # of the latest batch
        # The batch at which this run took up the epoch, and the samples seen by then, if known.
        self._origin: tuple[int, int] | None = (0, 0)
        self._batches_done = 0  # in the saved epoch
        self._saved: Position | None = None
        self._saved_rng: dict[str, Any] | None = None
        self._needs_position = self._has_loader_states = False

    def read(self, checkpoint: dict[str, Any]) -> None:
        """Take the position from a checkpoint, and edit its loop state to suit this layout."""
        own, loop = checkpoint.get(OWN_KEY, {}), checkpoint.get("loops", {}).get("fit_loop")
        if loop is None:
            return
        ranks, hook_state = self._mesh.distinct_batches, loop["state_dict"]
        loader_states = own.get("loaders", [])
        self._saved_rng = saved_rng(own.get("rng", []), self._mesh)
        self._saved = saved = Position.from_saved(own["position"]) if own.get("position") else None
        self._source.noise = own.get("noise")
        self._streams.read(own.get("streams", {}), saved)
        if len(loader_states) == ranks.size:
            hook_state[LOADER_STATES] = loader_states[ranks.rank]
        elif own or ranks.size > 1:  # Stock Lightning saves rank 0's state alone.
            hook_state.pop(LOADER_STATES, None)
            self._of_another_size = loader_states if "streams" in own else []
        self.loader_states.before_fetch = copy.deepcopy(hook_state.get(LOADER_STATES, []))
        if saved is not None and saved.finished:
            loop_state.close_epoch(loop, saved.epoch)
        elif saved is not None:
            loop_state.reopen_epoch(loop, saved.epoch)
        mid_epoch = not saved.exhausted if saved else loop_state.is_mid_epoch(loop)
        self._needs_position, self._has_loader_states = mid_epoch, LOADER_STATES in hook_state
        self._batches_done = loop[loop_state.BATCHES]["current"]["processed"]

    def restore_rng(self) -> None:
        """Set this rank's generators as they were saved, if the number of ranks is the same."""
        if self._saved_rng is not None:
            set_rng_state(self._saved_rng, self._mesh.device)

    def prepare(self, loader: RankLoader) -> None:
        """Make a training loader go on from the saved position. Call it before iterating."""
        saved, epoch, batches = self._saved, self._trainer.current_epoch, loader.batches
        # Lightning sets the epoch only after workers have begun to draw from the sampler.
        for sampler in (getattr(loader, "sampler", None), getattr(loader, "batch_sampler", None)):
            set_epoch(sampler, epoch)
        self._streams.prepare(loader)
        if self._epoch is None and self._needs_position:
            self._carry_own_state_over(loader)
        if saved is None or batches is None or self._epoch is not None:
            return
        if (order := saved.order_of(loader.context.number, batches.seed)) is None:
            return
        batches.seed = order.seed
        if saved.finished and order.generator is not None and batches.generator is not None:
            batches.generator.set_state(order.generator)
        elif not saved.finished and (seen := self._seen_by(batches, saved, order)) is not None:
            is_stateful = hasattr(loader, "state_dict")  # Its own state says how far it is.
            seen = int if is_stateful and self._has_loader_states else seen
            batches.resumed = Resumed(saved.epoch, seen, order.shuffled, order.generator)

    def _carry_own_state_over(self, loader: RankLoader) -> None:
        number = loader.context.number
        self._stateful = {each for each in self._stateful if each < number}
        if not hasattr(loader, "state_dict"):
            return
        states = [own[len(self._stateful) :][:1] for own in self._of_another_size]
        self._stateful.add(number)
        if states and all(states) and not is_ours(states[0][0]):
            own = [state for (state,) in states]
            if isinstance(loader, StreamLoader) and loader.resume_at_another_size(own):
                self._carried_over.add(number)

    def _seen_by(self, batches: RankBatches, saved: Position, order: Order) -> Any:
        """Return a function for the items that the loader has given, or None if that is unknown."""
        if not batches.is_sized:
            return None
        if saved.samples is not None:
            is_known = saved.samples == batches.item_count and saved.seen is not None
            return partial(int, saved.seen or 0) if is_known else None
        # With several loaders, the number of batches tells, if those are still the same.
        is_same = saved.dp == self._mesh.distinct_batches.size and batches.batch_size is not None
        is_same = is_same if order.batches is None else order.batches == len(batches)
        return partial(self._seen_in_batches, batches) if is_same else None

    def _seen_in_batches(self, batches: RankBatches) -> int:
        done = self._batches_done
        done = done % len(batches) if upstream.cycles_loaders(self._trainer) else done
        return done * batches.items_per_step

    def start(self, loaders: list[RankLoader]) -> None:
        """Move the fit loop to the saved position, once it has the `loaders` that it will use."""
        self._loaders, saved, trainer = loaders, self._saved, self._trainer
        if saved is not None:
            self._epoch = saved.epoch
            if saved.finished or not saved.exhausted:
                loop_state.stop_restarting(trainer, mid_epoch=not saved.finished)
            loop_state.take_plateau_steps(trainer, saved.plateau)
        batches = self._only_sampler()
        if saved is not None and batches is not None and batches.resumed and saved.seen is not None:
            self._origin = batches.index_at(saved.seen), saved.seen
            loop_state.go_to_batch(trainer, self._origin[0])
        elif self._needs_position and all(map(self._has_position, loaders)):
            self._streams.move_count_of_batches(loaders)
        elif self._needs_position:
            self._origin = None
            rank_zero_warn(
                "The checkpoint was saved in the middle of an epoch, and its position in the data "
                "cannot be carried over, so the rest of this epoch may repeat and miss samples. "
                "That takes a checkpoint of this strategy, with streams or with map-style "
                "DataLoaders over the same datasets."
            )
        if saved is not None or self._needs_position:
            for loader in loaders:
                loader.pass_as_stateful()  # Lightning then leaves that warning to us.
        # Starting the loader drew a seed, as the saved run had already done for this epoch.
        if saved is None or not saved.finished:
            self.restore_rng()

    def _has_position(self, loader: RankLoader) -> bool:
        is_resumed = loader.batches is not None and loader.batches.resumed is not None
        if loader.tracker is not None:
            return self._streams.has_position(loader)
        has_state = self._has_loader_states and hasattr(loader, "state_dict")
        return is_resumed or has_state or loader.context.number in self._carried_over

    def _only_sampler(self) -> RankBatches | None:
        batches = self._loaders[0].batches if len(self._loaders) == 1 else None
        return batches if batches is not None and batches.is_sized else None

    def on_batch(self, loaders: list[RankLoader]) -> None:
        """Note that a training batch starts."""
        epoch = self._trainer.current_epoch
        if self._epoch not in (epoch, None):
            self._origin = (0, 0)
        if self._saved is not None:
            for loader in loaders:
                if loader.batches is not None and loader.batches.resumed is not None:
                    # A loader that is shorter than the others starts again within the epoch.
                    loader.batches.resumed = loader.batches.resumed._replace(seen=int)
        self._epoch, self._loaders, self._saved = epoch, loaders, None
        self._streams.on_batch(loaders)

    def end(self) -> None:
        """Keep the loaders' states, since Lightning resets them and a save may still follow."""
        self.loader_states.end()
        self._streams.end(self._loaders)

    def state(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Return what to save under our own key, and tidy the loaders' states. A collective."""
        hook_state = checkpoint["loops"]["fit_loop"]["state_dict"]
        found = hook_state.pop(LOADER_STATES, [])
        states = self.loader_states.to_save(found)
        # Only stock Lightning reads these, and its loader cannot take a state of ours.
        if states and not any(
            loader.batches is not None or loader.tracker for loader in self._loaders
        ):
            hook_state[LOADER_STATES] = states
        rng, by_rank = rng_for_save(self._mesh), gather_for_save(states, self._mesh)
        position = self._saved or self._position()  # Until the first batch, the saved one holds.
        return {
            "position": position and asdict(position),
            "rng": rng,
            "noise": self._source.noise,
            "loaders": by_rank if states else [],
            "streams": self._streams.to_save(self._loaders),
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
        position.orders = [_order_of(loader.batches, position) for loader in self._loaders]
        if (batches := self._only_sampler()) is not None:
            position.seed, position.samples = batches.seed, batches.item_count
            if exhausted:
                position.seen = position.samples
            elif self._origin is not None:
                done = counts.processed - self._origin[0]
                position.seen = self._origin[1] + done * batches.items_per_step
        return position


def _order_of(batches: RankBatches | None, position: Position) -> dict[str, Any] | None:
    if batches is None:
        return None
    state = batches.generator_before_epoch
    if position.finished and batches.generator is not None:
        state = batches.generator.get_state()
    length = len(batches) if batches.is_sized else None
    return vars(Order(batches.seed, batches.is_shuffled(position.epoch), state, length))
