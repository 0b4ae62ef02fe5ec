"""The strategy's hooks in the loops: loaders, steps and backward."""

import contextlib
from collections.abc import Iterator
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.types import STEP_OUTPUT
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from typing_extensions import override

from lightning_sharded.integrations.trainer import guards, predictions, report, upstream
from lightning_sharded.integrations.trainer import loaders as data
from lightning_sharded.integrations.trainer.deepspeed_agreement import require_loader_agrees
from lightning_sharded.integrations.trainer.logged_metrics import LoggedMetrics, even_if_empty
from lightning_sharded.integrations.trainer.signals import Signals, with_sheltered_workers
from lightning_sharded.integrations.trainer.strategy_base import StrategyBase
from lightning_sharded.integrations.trainer.world_group import WorldGroupWatch
from lightning_sharded.parallel.tensor.activations.split_tensor import made_whole
from lightning_sharded.runtime.syncs import Syncs, sync_metrics_over_data
from lightning_sharded.tensors.replicas import broadcast_from_first
from lightning_sharded.tensors.upstream import tree_leaves


class LoopHooks(StrategyBase):
    _deals_batches = False
    _awaits_first_step = True

    def _join_loops(self, trainer: Trainer) -> None:
        mesh, lockstep = self._mesh, self._engine.lockstep
        self._syncs = Syncs(mesh, lockstep)
        self._peers = data.PeerWatch(mesh, lockstep, self._sharded.peer_hooks)
        self._signals = Signals(trainer, mesh, lockstep)
        self._world_group = WorldGroupWatch(mesh)
        LoggedMetrics(trainer, mesh, lockstep, before_sync=self._find_metrics_if_idle)
        data.share_rng(mesh)
        upstream.before_each_training_batch(trainer, self._signals.act)
        in_fit = trainer.fit_loop.epoch_loop.val_loop
        for loop in (in_fit, trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            loop.inference_mode = False  # What is allocated under it could never be trained.
        if trainer.predicting:  # Lightning's sampler for predict would deal samples, not batches.
            self._deals_batches = upstream.set_sampler_injection(trainer, False)

    def _leave_loops(self) -> None:
        if self._deals_batches:
            upstream.set_sampler_injection(self._module.trainer, True)
            self._deals_batches = False

    @property
    @override
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self._layout.dp, "rank": self.global_rank // self._layout.tp}

    @override
    def process_dataloader(self, dataloader: object) -> object:
        trainer = self._module.trainer
        evaluating = trainer.evaluating or trainer.sanity_checking
        loader = dataloader
        if isinstance(dataloader, DataLoader):
            loader = self._process_torch_loader(dataloader, evaluating)
        if not evaluating or self._record is None:
            return loader
        return even_if_empty(loader, sized_len(loader), self._mesh, self._engine.lockstep)

    def _process_torch_loader(self, dataloader: DataLoader[Any], evaluating: bool) -> object:
        trainer = self._module.trainer
        in_fit = trainer.state.fn == TrainerFn.FITTING
        loader = data.with_shared_randomness(dataloader, self._mesh, evaluating and in_fit)
        loader = with_sheltered_workers(loader)
        if evaluating:
            return data.without_padding(loader, self._mesh)
        if trainer.predicting:
            return predictions.dealt_in_turn(loader, self._mesh) if self._deals_batches else loader
        return self._progress.prepare(loader) if self._progress else loader

    @override
    def on_train_start(self) -> None:
        trainer = self._module.trainer
        assert self._progress is not None
        loaders = tree_leaves(trainer.train_dataloader)
        windows = trainer.accumulate_grad_batches
        require_loader_agrees(self.settings.deepspeed_config, loaders, self._layout, windows)
        report.report_global_batch(loaders, self._layout, windows)
        self._progress.start(loaders)
        self._signals.listen()
        self._awaits_first_step = True

    @override
    def on_train_end(self) -> None:
        assert self._progress is not None
        self._meet("the end of training")
        self._world_group.check()
        self._engine.drain()
        self._progress.end()

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        trainer = self._module.trainer
        assert self._progress is not None
        self._progress.on_batch(tree_leaves(trainer.train_dataloader))
        if batch_idx == 0:
            self._peers.check_next_batches()
            self._awaits_first_step = True
        last = "the last" if trainer.is_last_batch else "a"
        place = f"{last} training batch of epoch {trainer.current_epoch}"
        # Later batches of a window may find weights resident, and so have other traffic.
        opens_window = batch_idx % trainer.accumulate_grad_batches == 0
        lockstep = self._engine.lockstep
        lockstep.begin_pass(
            ("forward", opens_window), lambda value: lockstep.meet(place, False, value)
        )

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> STEP_OUTPUT:
        with self._step("fit", 0, args[0]):
            output = super().training_step(*args, **kwargs)
            # Lightning clears the gradients next, so no rank may be sending any by then.
            self._engine.lockstep.meet("the end of training_step")
        if output is None or not self._module.automatic_optimization:
            self._engine.end_training_step()
        return output

    @override
    def backward(
        self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any
    ) -> Tensor:
        model, plugin = self._module, self.precision_plugin
        loss = plugin.pre_backward(closure_loss, model)
        with self._guarded(), self._engine.backward():
            plugin.backward(loss, model, optimizer, *args, **kwargs)
        if model.automatic_optimization:
            self._engine.end_training_step()
        return plugin.post_backward(loss, model)

    @override
    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._guarded():
            return super().optimizer_step(*args, **kwargs)

    @override
    def validation_step(self, *args: Any, **kwargs: Any) -> STEP_OUTPUT:
        with self._evaluation_step("validate", args):
            return made_whole(super().validation_step(*args, **kwargs))

    @override
    def test_step(self, *args: Any, **kwargs: Any) -> STEP_OUTPUT:
        with self._evaluation_step("test", args):
            return made_whole(super().test_step(*args, **kwargs))

    @override
    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._evaluation_step("predict", args):
            return made_whole(super().predict_step(*args, **kwargs))

    @contextlib.contextmanager
    def _evaluation_step(self, loop: str, args: tuple[Any, ...]) -> Iterator[None]:
        loader_index = args[2] if len(args) > 2 else 0
        self._syncs.evaluation_step = loader_index
        try:
            with self._step(loop, loader_index, args[0]):
                yield
        finally:
            self._syncs.evaluation_step = None

    @contextlib.contextmanager
    def _step(self, loop: str, loader_index: int, batch: Any) -> Iterator[None]:
        self._world_group.check()
        self._peers.before_step(batch, (loop, loader_index))
        is_first, self._awaits_first_step = self._awaits_first_step, False
        if is_first:  # Hooks and the first step make metrics too.
            self._find_metrics()
        self._engine.lockstep.in_step = True
        try:
            with self._guarded(), self._engine.step(loop, route=loader_index):
                yield
                if self._sharded.settings.split_logits or self._sharded.settings.sequence_parallel:
                    self._engine.lockstep.meet_peers("the end of a step", even_in_step=True)
        finally:
            self._engine.lockstep.in_step = False
        if is_first:
            self._find_metrics()

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._engine.recover(error)
            raise

    def _find_metrics(self) -> None:
        model = self._module
        sync_metrics_over_data([model, *model.trainer.callbacks], self._syncs)  # type: ignore[attr-defined]

    def _find_metrics_if_idle(self) -> None:
        if self._awaits_first_step:  # This rank has had no batch.
            self._find_metrics()

    def _start_evaluation(self) -> None:
        self._signals.listen()
        self._meet("the start of an evaluation loop")
        self._awaits_first_step = True
        trainer = self._module.trainer
        loaders = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
        self._syncs.has_all_data = not trainer.predicting and data.runs_on_every_rank(
            tree_leaves(loaders)
        )
        # As under DDP, all ranks evaluate with the first one's running statistics.
        norms = (m for m in self._module.modules() if isinstance(m, guards.BATCH_NORMS))
        buffers = [buffer for norm in norms for buffer in norm.buffers()]
        broadcast_from_first(buffers, self._mesh.dp.group, self.root_device)

    def _end_evaluation(self) -> None:
        self._syncs.has_all_data = False
        self._engine.lockstep.meet("the end of an evaluation loop")
        self._world_group.check()
        self._engine.drain()
        data.share_rng(self._mesh)

    on_validation_start = on_test_start = on_predict_start = _start_evaluation
    on_validation_end = on_test_end = on_predict_end = _end_evaluation

    @override
    def on_exception(self, exception: BaseException) -> None:
        if self._record is not None:
            self._engine.recover(exception)
