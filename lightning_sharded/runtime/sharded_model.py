"""What a training loop calls: step, backward, clip, save and load."""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_sharded.batch.batch_norm import GlobalBatchNorm
from lightning_sharded.batch.global_batch import GlobalBatch
from lightning_sharded.checkpoint.store import CheckpointStore, PathLike
from lightning_sharded.checkpoint.tree import STATE_KEYS
from lightning_sharded.comm.lockstep.labels import Label
from lightning_sharded.comm.lockstep.protocol import Among
from lightning_sharded.data.peers import count_samples, share_rng
from lightning_sharded.data.randomness import stream_of_step
from lightning_sharded.modules.forwards import StepWrappers
from lightning_sharded.modules.upstream import child_slots
from lightning_sharded.optim.clipping import clip_by_norm, clip_by_value
from lightning_sharded.optim.state import parameters_of
from lightning_sharded.optim.step import wrap_step
from lightning_sharded.parallel.padding.skipping import PaddingSkipper
from lightning_sharded.parallel.tensor.apply import AppliedPlan
from lightning_sharded.parallel.tensor.peer_hooks import PeerHooks
from lightning_sharded.parallel.tensor.plan import Plan
from lightning_sharded.parallel.tensor.shared import SharedParameters
from lightning_sharded.runtime.checks.optimizers import require_same_settings, settings_of
from lightning_sharded.runtime.checks.peers import PeerCheck
from lightning_sharded.runtime.checks.world_group import WorldGroupWatch
from lightning_sharded.runtime.memory.budget import MemoryBudget
from lightning_sharded.runtime.options.settings import Settings
from lightning_sharded.runtime.state import canonical
from lightning_sharded.runtime.state.checkpoints import load_checkpoint, save_checkpoint
from lightning_sharded.runtime.state.finite import note_infinite_weights
from lightning_sharded.runtime.state.restore import Restore
from lightning_sharded.runtime.syncs import Syncs
from lightning_sharded.runtime.work import samples_and_tokens
from lightning_sharded.sharding.headroom import Size, size_of
from lightning_sharded.sharding.manager import ParameterManager
from lightning_sharded.sharding.options import EngineOptions
from lightning_sharded.sharding.scheduler import AUTO_RESIDENT_SHARE
from lightning_sharded.tensors.upstream import current_backward, reaches_any

_ATTRIBUTE = "_sharded2d"
MOST_LENGTHS = 4096  # of the inputs of calls that no backward pass has followed
MOST_ROUTES = 16  # Later calls of a step share one order of prefetches.


class ShardedModel:
    """Drives a model that `parallelize` has sharded. All ranks must call each method.

    It stays with the model, and so outlives a Trainer. A plain loop looks like this:

        sharded.adopt_optimizer(optimizer)
        for batch in loader:
            with sharded.step(batch):
                loss = loss_of(model, batch)
            sharded.backward(loss)
            sharded.clip_by_norm(optimizer, 1.0)
            optimizer.step()
            optimizer.zero_grad()
        sharded.save(path, [optimizer])
    """

    def __init__(
        self,
        manager: ParameterManager,
        applied_plan: AppliedPlan,
        settings: Settings,
        shared: SharedParameters,
        options: EngineOptions,
        step_wrappers: StepWrappers,
        padding: PaddingSkipper,
    ) -> None:
        self.step_wrappers, self.padding = step_wrappers, padding
        self.manager, self.applied_plan, self.settings = manager, applied_plan, settings
        self.model, self.mesh, self.lockstep = manager.model, manager.mesh, manager.lockstep
        self._shared = shared
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._calls_since_backward = self._runs = 0
        self._size_since_backward: Size = ()
        self.batch = GlobalBatch(manager, self._run_direct_backward, self._optimizers)
        self._batch_norm = GlobalBatchNorm(self._gather_statistics, self._is_in_global_batch)
        self.direct_backward = self.run_backward  # A loop may have more to do around it.
        self._loop: str | None = None  # of the step or call in progress
        self.batch_shape: tuple[int, int] | None = None  # of the latest training batch
        self.on_error: Callable[[BaseException], None] = lambda error: None  # It may add a note.
        self._memory: MemoryBudget | None = None  # for activation_checkpointing="auto"
        self.take_up_modules(options)

    @property
    def plan(self) -> Plan:
        """The plan as it stands now."""
        return self.applied_plan.current()

    def take_up_modules(self, options: EngineOptions) -> None:
        """Get ready to run, once the model or a new part of it has been sharded."""
        self._peer_hooks = PeerHooks(self.model, self.mesh)
        for module in self.model.modules():
            vars(module)[_ATTRIBUTE] = self
        for optimizer in self._optimizers:
            self.manager.replace_stale_parameters(optimizer)
        self.begin_run(options, self.settings)
        note_infinite_weights(self.model)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()  # A copy of a module is not driven by this object.

    def begin_run(self, options: EngineOptions, settings: Settings, training: bool = True) -> None:
        """Get ready for another fit or evaluation. `parallelize` has done so for the first.

        Of the `settings`, it takes those that may change from run to run.
        """
        self.manager.attach(options, training)
        if self.settings.activation_checkpointing == "auto":
            self._end_measuring(has_failed=True)
            limit = (settings if settings.activation_checkpointing else self.settings).memory_limit
            self._memory = MemoryBudget(self.manager, self._optimizers, limit)
            self.manager.before_backward = self._memory.before_backward
        self._shared.collect()
        self.syncs = Syncs(self.mesh, self.lockstep, self.batch)
        self._peer_check = PeerCheck(self.mesh, self.lockstep, self._peer_hooks)
        self._world_group = WorldGroupWatch(self.mesh)
        self._local_batchnorm = settings.local_batchnorm
        if self.mesh.world.size > 1 and not settings.local_batchnorm:
            self._batch_norm.take_up(self.model)
        has_windows = settings.global_batch_size is not None
        self.batch.begin_run(
            self.model, settings.loss_weight, settings.local_batchnorm, has_windows
        )
        self._runs += 1
        self.seed_per_rank = settings.seed_per_rank and self.mesh.distinct_batches.size > 1

    def _gather_statistics(self, statistics: Tensor, layer: int) -> Tensor:
        return self.syncs.gather_statistics(statistics, layer)

    def _is_in_global_batch(self) -> bool:
        """In `predict`, each rank's batch is one of one device's. A hook may run on one rank."""
        is_in_step = self._loop not in (None, "predict") or current_backward() != -1
        return is_in_step and self.mesh.distinct_batches.size > 1 and not self._local_batchnorm

    # Training and evaluation.

    def begin_training_batch(
        self, batch: Any, label: str, opens_epoch: bool, opens_window: bool
    ) -> None:
        """Hold a barrier before a batch, so that a steady forward pass can replay its gathers.

        A loop may leave this out, and is then only slower.

        Args:
            batch: Its size decides whether there is memory to keep weights gathered.
            label: Where this rank is, in words. Ranks that differ in it raise.
            opens_epoch: Whether to check again that peers get the same batch.
            opens_window: Whether it is the first batch of an accumulation window. Later ones may
                find weights still gathered.
        """
        if opens_epoch:
            self._peer_check.check_next_batches()
        barrier = partial(self.lockstep.barrier, label, among=Among.DATA)
        self.lockstep.offer(self._spare_memory(size_of(batch), "fit"))
        self.lockstep.begin_pass(("forward", opens_window), barrier)
        assert self.lockstep.peers is not None
        self.lockstep.peers.offer(self.lockstep.lowest_offer)  # The step starts with their barrier.

    def _spare_memory(self, size: Size, loop: str) -> int:
        if self._memory is None:
            return self.manager.spare_memory(size, loop)
        if loop == "fit":
            return self._memory.spare_for(size)
        under_limit = int(AUTO_RESIDENT_SHARE * self._memory.unused_bytes())
        return min(self.manager.spare_memory(size, loop), under_limit)

    def _end_measuring(self, has_failed: bool = False) -> None:
        if self._memory is not None:
            self._memory.end_batch(has_failed)

    @contextlib.contextmanager
    def step(
        self,
        batch: Any,
        loop: str = "fit",
        route: int = 0,
        position: Hashable = None,
        samples: int | None = None,
    ) -> Iterator[None]:
        """Surround the forward calls of one batch. In evaluation, a rank may have fewer steps.

        Args:
            batch: It must be equal on tensor-parallel peers.
            loop: "fit", "validate", "test" or "predict". A step of "fit" lasts until `backward`
                or `end_training_step`.
            route: The index of the loader. Each has its own order of prefetches.
            position: For `seed_per_rank`: what tells this step from the loop's others, as it
                would also after a resume.
            samples: How many the batch has, or 0 if it is a repeat that must add nothing. By
                default, its first tensor tells.
        """
        self._world_group.check()
        is_training = loop == "fit"
        self._peer_check.before_step(batch, (loop, route))
        if is_training and self.lockstep.peers is not None:
            self.manager.use_spare_memory(self.lockstep.peers.lowest_offer)
        self.batch.begin_batch(count_samples(batch) if samples is None else samples, batch)
        earlier_loader, self.syncs.loader = self.syncs.loader, route
        self.lockstep.in_step, self._loop = True, loop
        is_watched = self.batch.is_watched and loop != "predict"
        try:
            with self.recovering(), self.manager.step(loop, route), self._less_work(batch):
                if is_training:
                    self.batch_shape = samples_and_tokens(batch) or self.batch_shape
                    self.batch.count_items(batch)
                with self.own_stream(loop, route, position), self.batch.watch.switched(is_watched):
                    yield
                self._barrier_after_step(is_training)
        finally:
            self.lockstep.in_step, self._loop = False, None
            self.syncs.loader = earlier_loader

    @contextlib.contextmanager
    def _less_work(self, batch: Any) -> Iterator[None]:
        memory = contextlib.nullcontext() if self._memory is None else self._memory.step()
        with self.step_wrappers.in_place(), self.padding.step(batch), memory:
            yield

    def own_stream(
        self, loop: str, route: int, position: Hashable
    ) -> contextlib.AbstractContextManager[None]:
        """Return a context with this rank's own random numbers, if `seed_per_rank` is on."""
        if not self.seed_per_rank:
            return contextlib.nullcontext()
        # A second call of predict must give new samples.
        run = self._runs if loop in ("test", "predict") else 0
        return stream_of_step((loop, route, position, run), self.mesh)

    @contextlib.contextmanager
    def call(self, inputs: Any, model: Hashable) -> Iterator[None]:
        """Surround one outermost forward call, in a loop that does not say where its steps begin.

        Calls with gradients, and all that follow them, are one step until `end_training_step`.
        Only tensor-parallel peers must make the same calls.

        Args:
            inputs: They must be equal on those peers.
            model: Tells the module that is called from the others.
        """
        is_training = torch.is_grad_enabled() or self._calls_since_backward > 0
        if is_training:
            self._calls_since_backward = min(self._calls_since_backward + 1, MOST_ROUTES)
        if torch.is_grad_enabled():
            self.batch_shape = samples_and_tokens(inputs) or self.batch_shape
        loop, route = "fit" if is_training else "validate", (model, self._calls_since_backward)
        self._world_group.check()
        # The activations of all calls before a backward pass are held together.
        size = self._size_since_backward + size_of(inputs)
        if torch.is_grad_enabled():
            self._size_since_backward = size[-MOST_LENGTHS:]
        assert self.lockstep.peers is not None
        self.lockstep.peers.offer(self._spare_memory(size, loop))
        self._peer_check.before_step(inputs, (loop, route))
        self.lockstep.offer(self.lockstep.peers.lowest_offer)  # The call starts with a barrier.
        earlier_loader, self.syncs.loader = self.syncs.loader, 0
        self.lockstep.in_step, self._loop = True, loop
        try:
            with self.recovering(), self.manager.call(loop, route), self._less_work(inputs):
                yield
        finally:
            self.lockstep.in_step, self._loop = False, None
            self.syncs.loader = earlier_loader

    def _barrier_after_step(self, is_training: bool) -> None:
        if is_training:  # Gradients may be cleared next, so none may be on their way.
            self.batch.exchange_logs(
                partial(self.lockstep.barrier, Label.TRAINING_STEP_END, among=Among.DATA)
            )
        if self.settings.split_logits or self.settings.sequence_parallel or self.settings.cp > 1:
            self.lockstep.wait_for_peers(Label.STEP_END, even_in_step=True)

    def backward(self, loss: Tensor) -> None:
        """Add the gradients of the global batch's mean loss, and end the training step."""
        self.run_backward(Tensor.backward, loss)
        self.end_training_step()

    def scaled(self, loss: Tensor, window: int | None = None) -> Tensor:
        """Apply the user's `loss_weight`. `LossWeights.weighted` has the arguments."""
        return self.batch.scaled(loss, window)

    def _run_direct_backward(self, backward: Callable[[Tensor], Any], loss: Tensor) -> bool:
        """A pass that reaches none of the model is this rank's own affair."""
        if current_backward() != -1 or not reaches_any(loss, self.manager.leaves()):
            return False
        self.direct_backward(backward, loss)
        return True

    def run_backward(self, backward: Callable[[Tensor], Any], loss: Tensor) -> None:
        """Weight the loss and call `backward` on it. The training step goes on."""
        loss = self.scaled(self.batch.prepare(loss))
        with self.backward_pass():
            backward(loss)

    @contextlib.contextmanager
    def backward_pass(self) -> Iterator[None]:
        """Surround the caller's own call of `backward`. The training step goes on."""
        with (
            self.recovering(),
            self.batch.watch.switched(False),
            self.batch.backward(self.manager.backward),
        ):
            if self.mesh.world.size == 1:  # Its manager may hold no barrier.
                self.manager.before_backward()
            yield
        if self._memory is not None:
            self._memory.after_backward()

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        """Surround all but the last backward pass of a window, which then send less."""
        before, self.manager.is_accumulating = self.manager.is_accumulating, True
        try:
            yield
        finally:
            self.manager.is_accumulating = before

    @contextlib.contextmanager
    def update(self) -> Iterator[None]:
        """Surround an optimizer's step, and the backward pass in its closure."""
        with self.recovering():
            yield
        self.batch.end_window()

    def end_training_step(self) -> None:
        """Release what the step still holds, after its last backward pass."""
        self._calls_since_backward, self._size_since_backward = 0, ()
        self._end_measuring()
        self.manager.end_training_step()

    def begin_evaluation(self, has_all_data: bool = False) -> None:
        """Start an evaluation loop. With `has_all_data`, each rank sees every sample."""
        self.lockstep.barrier(Label.EVALUATION_START)
        self.manager.begin_evaluation(self._memory.unused_bytes() if self._memory else None)
        self.syncs.has_all_data = has_all_data
        self.batch.buffers.make_equal()

    def end_evaluation(self) -> None:
        """End an evaluation loop. A rank that is done early serves the others here."""
        self.syncs.has_all_data = False
        self._end_loop(Label.EVALUATION_END)
        share_rng(self.mesh)

    def end_training(self) -> None:
        """End a training loop, and leave nothing gathered."""
        self._end_loop(Label.TRAINING_END)
        self.manager.complete_gradients()

    def _end_loop(self, label: str) -> None:
        self.lockstep.barrier(label)
        self._world_group.check()
        self._end_measuring()
        self.manager.drain()
        self.batch.buffers.make_equal()

    @contextlib.contextmanager
    def recovering(self) -> Iterator[None]:
        """Surround work that may raise, so that the model stays usable if it does."""
        try:
            yield
        except BaseException as error:
            self._end_measuring(has_failed=True)
            self.manager.recover(error)
            self.on_error(error)
            raise

    # The optimizer.

    def adopt_optimizer(self, optimizer: Optimizer) -> None:
        """Make `optimizer.step` right for sharded parameters. A second call does nothing."""
        self.manager.replace_stale_parameters(optimizer)
        parameters = list(parameters_of(optimizer))
        if parameters and optimizer not in self._optimizers:
            self.lockstep.barrier(Label.NEW_OPTIMIZER)
            require_same_settings("the optimizer", settings_of(optimizer), self.mesh)
            self.manager.adopt_parameters(parameters)
            self._optimizers.add(optimizer)
            wrap_step(optimizer, self.manager, self.batch, self._before_update)

    def _before_update(self) -> None:
        self.padding.before_update(self.lockstep)
        if self._memory is not None:
            self._memory.note_update()

    def clip_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        """Scale the optimizer's gradients, so that their joint 2-norm is at most `clip_val`."""
        clip_by_norm(self.manager, parameters_of(optimizer), clip_val)

    def clip_by_value(self, optimizer: Optimizer, clip_val: float) -> None:
        """Clamp each element of the optimizer's gradients to plus or minus `clip_val`."""
        clip_by_value(self.manager, parameters_of(optimizer), clip_val)

    # Checkpoints.

    def state_dict(self) -> dict[str, Any]:
        """Return the sharded weights and the buffers, under the unwrapped model's names."""
        with self.manager.writing(Label.SAVE):
            self.batch.buffers.make_equal()
            return canonical.canonical_weights(self.manager)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """Return the optimizer's `state_dict`, keyed by the names of the parameters."""
        return canonical.canonical_optimizer_state(self.manager, optimizer)

    def save(self, path: PathLike, optimizers: Sequence[Optimizer] = (), **others: Any) -> None:
        """Write a checkpoint folder that loads on any layout. `others` are saved from rank 0."""
        checkpoint = {**others, "state_dict": self.state_dict()}
        if optimizers:
            checkpoint["optimizer_states"] = [self.optimizer_state(each) for each in optimizers]
        save_checkpoint(
            checkpoint, path, self._store(), self.mesh, self.manager, self.manager.model
        )

    def load(
        self, path: PathLike, optimizers: Sequence[Optimizer] = (), strict: bool = True
    ) -> dict[str, Any]:
        """Restore the weights and the optimizers, and return the checkpoint's other entries.

        Raises:
            CheckpointError: On all ranks, and with nothing changed, if it does not fit.
        """
        checkpoint = load_checkpoint(path, self._store(), self.mesh)
        restore = Restore(checkpoint, strict)
        if optimizers:
            restore.read_optimizers(self.manager, optimizers)
        restore.load_weights(self.manager)
        if optimizers:
            restore.load_optimizers(self.manager, optimizers)
        return {key: value for key, value in checkpoint.items() if key not in STATE_KEYS}

    def _store(self) -> CheckpointStore:
        store = CheckpointStore()
        store.connect(self.mesh)
        return store


def sharded_model_around(module: nn.Module) -> ShardedModel | None:
    """Return the `ShardedModel` that drives this module or a model that holds it, or None."""
    sharded: ShardedModel | None = vars(module).get(_ATTRIBUTE)
    return sharded


def sharded_model_of(model: nn.Module) -> ShardedModel | None:
    """Return the `ShardedModel` that `parallelize(model)` made, or None."""
    sharded = sharded_model_around(model)
    # A shallow copy of the model shares its dict of children.
    is_root = sharded is not None and child_slots(sharded.model) is child_slots(model)
    return sharded if is_root else None
