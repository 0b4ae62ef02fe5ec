"""The strategy. It orders and delegates."""

import contextlib
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist
from lightning.fabric.plugins.collectives.torch_collective import default_pg_timeout
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins import CheckpointIO, ClusterEnvironment, Precision
from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.types import STEP_OUTPUT
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from typing_extensions import override

from lightning_sharded.engines.base import Engine, EngineOptions
from lightning_sharded.inflight.lockstep import Lockstep
from lightning_sharded.inflight.registry import LOOPS, InflightStats
from lightning_sharded.mesh import Mesh, resolve_layout
from lightning_sharded.plugin import data, guards, precision, predictions, report, state, upstream
from lightning_sharded.plugin.checkpoint_io import ShardedCheckpointIO
from lightning_sharded.plugin.position import KEY, Progress
from lightning_sharded.plugin.restore import Restore
from lightning_sharded.plugin.settings import Settings
from lightning_sharded.plugin.sharded_model import ShardedModel, record_of, shard_model
from lightning_sharded.plugin.syncs import Syncs, sync_metrics_over_data
from lightning_sharded.ranks import gather_objects, values_agree
from lightning_sharded.replicas import broadcast_from_first
from lightning_sharded.tensor_parallel.plan import Plan
from lightning_sharded.upstream import tree_leaves


class Sharded2DStrategy(DDPStrategy):
    """Trains an unchanged LightningModule on a mesh of data-parallel by tensor-parallel ranks.

    Args:
        tensor_parallel_size: How many ranks split each block. "auto" is the largest degree that
            divides a node's devices, up to 8 and up to the square root of the world size.
        data_parallel_size: How many ranks have distinct batches. "auto" is all that are left.
        engine: What shards over the data-parallel ranks.
        tp_plan: "auto", or styles by module name, which override the automatic ones.
        resident_bytes: A rank's budget for weights kept gathered through an evaluation loop.
        timeout: For every process group.
    """

    strategy_name = "sharded2d"

    def __init__(
        self,
        *,
        tensor_parallel_size: int | Literal["auto"] = "auto",
        data_parallel_size: int | Literal["auto"] = "auto",
        engine: str = "fsdp2",
        tp_plan: dict[str, str] | Literal["auto"] = "auto",
        resident_bytes: int | Literal["auto"] = "auto",
        timeout: timedelta | None = default_pg_timeout,
        process_group_backend: str | None = None,
        start_method: str = "popen",
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
    ) -> None:
        guards.require_launcher(start_method)
        super().__init__(
            accelerator=accelerator,
            parallel_devices=parallel_devices,
            cluster_environment=cluster_environment,
            checkpoint_io=checkpoint_io,
            precision_plugin=precision_plugin,
            process_group_backend=process_group_backend,
            timeout=timeout,
        )
        self._settings = Settings.checked(
            dp=data_parallel_size,
            tp=tensor_parallel_size,
            engine=engine,
            tp_plan=tp_plan,
            resident_bytes=resident_bytes,
            timeout=timeout,
        )
        self._current_mesh: Mesh | None = None
        self._record: ShardedModel | None = None
        self._restore: Restore | None = None
        self._progress: Progress | None = None
        self._deals_batches = False

    @property
    def device_mesh(self) -> DeviceMesh:
        """With the dimensions "data_parallel" and "tensor_parallel"."""
        return self._mesh.device_mesh

    @property
    def plan(self) -> Plan:
        """Print it to see what was split, how, and why the rest was not."""
        return self._sharded.plan

    def inflight_stats(self) -> dict[str, InflightStats]:
        """The counts of weight gathers in "fit", "validate", "test" and "predict"."""
        if self._record is None:
            return dict.fromkeys(LOOPS, InflightStats())
        return self._engine.inflight_stats()

    def gather_predictions(self, outputs: list[Any] | None) -> list[Any]:
        """Turn what `trainer.predict` returned into what it returns on one device.

        Call it on all ranks. Each gets every batch's result, once and in order.
        """
        return predictions.gather(outputs, self._module.trainer.predict_dataloaders, self._mesh)

    # Start-up

    @override
    def _configure_launcher(self) -> None:
        """Runs as the Trainer is built, so these errors come before any process starts."""
        guards.require_accelerator(self.accelerator)
        precision.require_supported(self.precision_plugin)
        _ = self.checkpoint_io
        self._layout = resolve_layout(
            self._settings.dp,
            self._settings.tp,
            self.num_nodes * self.num_processes,
            self.num_processes,
        )
        super()._configure_launcher()

    @override
    def setup_environment(self) -> None:
        super().setup_environment()
        model = self._module
        self._record = record_of(model)
        if self._record is not None:
            self._settings.require_as_sharded(
                self._record.settings, self._layout, self._record.mesh.layout
            )
            self._current_mesh = self._record.mesh
        elif self._current_mesh is None:
            self._current_mesh = Mesh(self._layout, self.root_device, self._settings.timeout)
        upstream.set_device_mesh(model, self.device_mesh)
        links = any(
            getattr(c, "save_last", None) == "link" for c in model.trainer.checkpoint_callbacks
        )
        self.checkpoint_io.connect(self._mesh, links_checkpoints=links)
        data.share_rng(self._mesh)  # before the data is split or shuffled in `setup`
        self._peers = data.PeerWatch(self._mesh)
        self._syncs = Syncs(self._mesh, Lockstep(self._mesh.dp))
        self._is_set_up = False
        if model.trainer.state.fn == TrainerFn.FITTING:
            self._progress = Progress(model.trainer, self._mesh)

    @override
    @torch.inference_mode(False)
    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        model, mesh = self._module, self._mesh
        fitting = trainer.state.fn == TrainerFn.FITTING
        options = EngineOptions(
            precision.autocast_dtype(self.precision_plugin), self._settings.resident_bytes
        )
        if self._record is None:
            guards.require_shardable(model, mesh)
            guards.settle_batch_norm(model, mesh, synchronize=self._layer_sync is not None)
            self.precision_plugin.convert_module(model)
            self._record = shard_model(model, mesh, self._settings, options)
            report.report_model(self._record)
        else:
            precision.require_converted(self.precision_plugin, model)
        engine = self._engine
        engine.attach(options, training=fitting)
        self._sharded.shared.collect()
        self._syncs = Syncs(mesh, engine.lockstep)
        self._is_set_up = True
        precision.adapt_precision(self.precision_plugin, engine)
        for loop in (
            trainer.fit_loop.epoch_loop.val_loop,
            trainer.validate_loop,
            trainer.test_loop,
            trainer.predict_loop,
        ):
            loop.inference_mode = False  # What FSDP2 allocates under it could never be trained.
        data.share_rng(mesh)
        if trainer.predicting:  # Lightning's sampler for predict would deal samples, not batches.
            self._deals_batches = upstream.set_sampler_injection(trainer, False)

        if fitting:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()
        if self._restore is not None:
            self._restore.load_weights(engine, trainer, self.optimizers if fitting else [])
        if not fitting:
            self._restore = None

    @override
    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        for optimizer in self.optimizers:
            self._engine.adopt_optimizer(optimizer)

    @override
    @contextlib.contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """Not on the accelerator, which the whole model may not fit."""
        device = torch.device("meta") if empty_init else contextlib.nullcontext()
        with device, self.precision_plugin.tensor_init_context():
            yield

    @override
    def model_to_device(self) -> None:
        """The engine moves each parameter as it shards it."""

    # Data

    @property
    @override
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self._layout.dp, "rank": self.global_rank // self._layout.tp}

    @override
    def process_dataloader(self, dataloader: object) -> object:
        if not isinstance(dataloader, DataLoader):
            return dataloader
        trainer = self._module.trainer
        evaluating = trainer.evaluating or trainer.sanity_checking
        in_fit = trainer.state.fn == TrainerFn.FITTING
        loader = data.with_shared_randomness(dataloader, self._mesh, evaluating and in_fit)
        if evaluating:
            return data.without_padding(loader, self._mesh)
        if trainer.predicting:
            return predictions.dealt_in_turn(loader, self._mesh) if self._deals_batches else loader
        return self._progress.prepare(loader) if self._progress else loader

    # Steps

    @override
    def on_train_start(self) -> None:
        trainer = self._module.trainer
        assert self._progress is not None
        loaders = tree_leaves(trainer.train_dataloader)
        report.report_global_batch(loaders, self._layout, trainer.accumulate_grad_batches)
        self._progress.start(loaders)
        self._start_loop()

    @override
    def on_train_end(self) -> None:
        assert self._progress is not None
        self._progress.end()

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        trainer = self._module.trainer
        assert self._progress is not None
        self._progress.on_batch(tree_leaves(trainer.train_dataloader))
        if batch_idx == 0:
            self._peers.check_next_batches()
        last = "the last" if trainer.is_last_batch else "a"
        self._engine.lockstep.meet(f"{last} training batch of epoch {trainer.current_epoch}")

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> STEP_OUTPUT:
        self._peers.before_step(args[0], "fit")
        with self._guarded(), self._engine.step("fit", route=None):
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
            return super().validation_step(*args, **kwargs)

    @override
    def test_step(self, *args: Any, **kwargs: Any) -> STEP_OUTPUT:
        with self._evaluation_step("test", args):
            return super().test_step(*args, **kwargs)

    @override
    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._evaluation_step("predict", args):
            return super().predict_step(*args, **kwargs)

    @contextlib.contextmanager
    def _evaluation_step(self, loop: str, args: tuple[Any, ...]) -> Iterator[None]:
        loader_index = args[2] if len(args) > 2 else 0
        self._peers.before_step(args[0], (loop, loader_index))
        self._syncs.evaluation_step = loader_index
        try:
            with self._guarded(), self._engine.step(loop, route=loader_index):
                yield
        finally:
            self._syncs.evaluation_step = None

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._engine.recover()
            raise

    def _start_loop(self) -> None:
        model = self._module
        sync_metrics_over_data([model, *model.trainer.callbacks], self._syncs)  # type: ignore[attr-defined]

    def _start_evaluation(self) -> None:
        self._start_loop()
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
        self._engine.drain()
        data.share_rng(self._mesh)

    on_validation_start = on_test_start = on_predict_start = _start_evaluation
    on_validation_end = on_test_end = on_predict_end = _end_evaluation

    @override
    def on_exception(self, exception: BaseException) -> None:
        if self._record is not None:
            self._engine.recover()

    @override
    def teardown(self) -> None:
        """The shards stay where they are, so the model can still be saved and called."""
        assert self.cluster_environment is not None
        assert self.accelerator is not None
        self._restore = None
        if self._deals_batches:
            upstream.set_sampler_injection(self._module.trainer, True)
            self._deals_batches = False
        self.cluster_environment.teardown()
        self.precision_plugin.teardown()
        self.accelerator.teardown()
        self.checkpoint_io.teardown()

    # Collectives that Lightning and the user's code call

    @override
    def reduce(self, tensor: Any, group: Any | None = None, reduce_op: Any = "mean") -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        if group not in (None, dist.group.WORLD) or self._current_mesh is None:
            return super().reduce(tensor, group, reduce_op)
        return self._syncs.reduce(tensor, reduce_op)

    @override
    def all_gather(
        self, tensor: Tensor, group: Any | None = None, sync_grads: bool = False
    ) -> Tensor:
        # LightningModule.all_gather passes the world where the user names no group.
        if group not in (None, dist.group.WORLD) or self._current_mesh is None:
            return super().all_gather(tensor, group, sync_grads)
        return self._syncs.all_gather(tensor, sync_grads)

    @override
    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if self._current_mesh is None:
            return decision
        self._meet("a decision of all ranks")
        agreed = values_agree(int(decision), self._mesh.world.control)
        return decision if agreed else not all

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self._meet("a barrier")
        super().barrier(*args, **kwargs)

    @override
    def broadcast(self, obj: Any, src: int = 0) -> Any:
        self._meet("a broadcast")
        return super().broadcast(obj, src)

    def _meet(self, place: str) -> None:
        if self._record is not None:
            self._engine.lockstep.meet(place)

    # Checkpoints

    @property  # type: ignore[override]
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
        self._meet("a save")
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
        checkpoint[KEY] = {"layout": str(self._layout)}
        if self._progress is not None and "optimizer_states" in checkpoint:
            self._progress.write(checkpoint)
        # A name may hold a metric that was not synced. Rank 0's name counts.
        path = gather_objects(filepath, self._mesh.world.control)[0]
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
        """At start-up the model is not sharded yet, so `setup` applies the weights."""
        self._restore = Restore(checkpoint, strict)
        trainer = self._module.trainer
        if self._progress is not None and trainer.state.fn == TrainerFn.FITTING:
            self._progress.read(dict(checkpoint))
        if self._is_set_up:
            self._restore.load_weights(self._engine, trainer, [])

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        restore, self._restore = self._restore or Restore(checkpoint, strict=True), None
        restore.load_optimizers(self._engine, self._module.trainer)
        upstream.rebuild_train_loader_on_next_use(self._module.trainer)
        if self._progress is not None:
            self._progress.restore_rng()

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def _mesh(self) -> Mesh:
        if self._current_mesh is None:
            raise RuntimeError("There is no mesh until the Trainer starts a fit or an evaluation.")
        return self._current_mesh

    @property
    def _sharded(self) -> ShardedModel:
        if self._record is None:
            raise RuntimeError("The model is not sharded yet. That happens after configure_model.")
        return self._record

    @property
    def _engine(self) -> Engine:
        return self._sharded.engine

    @classmethod
    @override
    def register_strategies(cls, strategy_registry: Any = StrategyRegistry) -> None:
        description = "Tensor parallelism on a DTensor mesh, sharded with FSDP2"
        strategy_registry.register(cls.strategy_name, cls, description, override=True)
