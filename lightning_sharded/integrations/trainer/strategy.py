"""The strategy. It orders and delegates."""

import contextlib
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.fabric.plugins.collectives.torch_collective import default_pg_timeout
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins import CheckpointIO, ClusterEnvironment, Precision
from lightning.pytorch.strategies import StrategyRegistry
from lightning.pytorch.trainer.states import TrainerFn
from torch.distributed.device_mesh import DeviceMesh
from typing_extensions import override

from lightning_sharded.comm.layout import resolve_layout
from lightning_sharded.comm.lockstep.protocol import Lockstep
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.init.deferred import Draws, deferring
from lightning_sharded.integrations.trainer import (
    exception_saves,
    guards,
    precision,
    predictions,
    report,
    upstream,
)
from lightning_sharded.integrations.trainer import loaders as data
from lightning_sharded.integrations.trainer.deepspeed_agreement import require_trainer_agrees
from lightning_sharded.integrations.trainer.resume.progress import Progress
from lightning_sharded.integrations.trainer.sharded_model import record_of, shard_model
from lightning_sharded.integrations.trainer.strategy_checkpoints import CheckpointHooks
from lightning_sharded.integrations.trainer.strategy_loops import LoopHooks
from lightning_sharded.parallel.tensor.plan import Plan
from lightning_sharded.runtime.settings import Settings
from lightning_sharded.runtime.syncs import Syncs
from lightning_sharded.runtime.values import prepare_model_values
from lightning_sharded.sharding.inflight.registry import LOOPS, InflightStats


class Sharded2DStrategy(LoopHooks, CheckpointHooks):
    """Trains an unchanged LightningModule on a mesh of data-parallel by tensor-parallel ranks.

    Args:
        tensor_parallel_size: How many ranks split each block. "auto" is the largest degree that
            divides a node's devices, up to 8 and up to the square root of the world size.
        data_parallel_size: How many ranks have distinct batches. "auto" is all that are left.
        replicate_size: How many copies of the weights the data-parallel ranks keep (HSDP).
        engine: What shards over the data-parallel ranks: "fsdp2" or "zero3".
        tp_plan: "auto", or styles by module name, which override the automatic ones.
        sequence_parallel: Between blocks, each tensor-parallel rank keeps only its share of tokens.
        activation_checkpointing: Recompute in backward: every block, or the modules of these names.
        compile: Run `torch.compile` on each block.
        cpu_offload: Keep shards, their gradients and the optimizer on the CPU.
        split_logits: Leave the logits split by vocabulary, for `F.cross_entropy`.
        resident_bytes: A rank's budget for weights kept gathered between their uses. "auto" keeps
            them through evaluation loops alone.
        deepspeed_config: An existing DeepSpeed config, or the path of its JSON file. For "zero3".
        timeout: For every process group.
    """

    strategy_name = "sharded2d"

    def __init__(
        self,
        *,
        tensor_parallel_size: int | Literal["auto"] = "auto",
        data_parallel_size: int | Literal["auto"] = "auto",
        replicate_size: int = 1,
        engine: str = "fsdp2",
        tp_plan: dict[str, str] | Literal["auto"] = "auto",
        sequence_parallel: bool = False,
        activation_checkpointing: bool | list[str] = False,
        compile: bool = False,
        cpu_offload: bool = False,
        split_logits: bool = False,
        resident_bytes: int | Literal["auto"] = "auto",
        deepspeed_config: dict[str, Any] | str | Path | None = None,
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
        guards.warn_of_old_package()
        super().__init__(
            accelerator=accelerator,
            parallel_devices=parallel_devices,
            cluster_environment=cluster_environment,
            checkpoint_io=checkpoint_io,
            precision_plugin=precision_plugin,
            process_group_backend=process_group_backend,
            timeout=timeout,
        )
        self.settings = Settings.checked(
            dp=data_parallel_size,
            tp=tensor_parallel_size,
            replicate_size=replicate_size,
            engine=engine,
            tp_plan=tp_plan,
            sequence_parallel=sequence_parallel,
            activation_checkpointing=activation_checkpointing,
            compile=compile,
            cpu_offload=cpu_offload,
            split_logits=split_logits,
            resident_bytes=resident_bytes,
            deepspeed_config=deepspeed_config,
            timeout=timeout,
        )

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

    @override
    def _configure_launcher(self) -> None:
        """Runs as the Trainer is built, so these errors come before any process starts."""
        guards.require_accelerator(self.accelerator)
        precision.require_supported(self.precision_plugin)
        _ = self.checkpoint_io  # refuses any but ours
        self._layout = resolve_layout(
            self.settings.dp,
            self.settings.tp,
            self.settings.replicate_size,
            self.num_nodes * self.num_processes,
            self.num_processes,
        )
        super()._configure_launcher()

    @override
    def setup_environment(self) -> None:
        model = self._module
        if self._layout.world_size > 1:
            exception_saves.restrain(model.trainer)
        super().setup_environment()
        self._record = record_of(model)
        if self._record is not None:
            self.settings.require_as_sharded(
                self._record.settings, self._layout, self._record.mesh.layout
            )
            self._current_mesh = self._record.mesh
        elif self._current_mesh is None:
            self._current_mesh = Mesh(self._layout, self.root_device, self.settings.timeout)
        guards.require_safe_callbacks(model.trainer)
        upstream.set_device_mesh(model, self.device_mesh)
        links = any(
            getattr(c, "save_last", None) == "link" for c in model.trainer.checkpoint_callbacks
        )
        self.checkpoint_io.connect(self._mesh, links_checkpoints=links)
        data.share_rng(self._mesh)  # before the data is split or shuffled in `setup`
        self._syncs = Syncs(self._mesh, Lockstep(self._mesh.dp))
        self._is_set_up = False
        if model.trainer.state.fn == TrainerFn.FITTING:
            self._progress = Progress(model.trainer, self._mesh)

    @override
    @torch.inference_mode(False)
    def setup(self, trainer: Trainer) -> None:
        self._set_up_model(trainer)
        self._join_loops(trainer)
        fitting = trainer.state.fn == TrainerFn.FITTING
        restore = self._restore
        with restore.undone_on_error(self._engine) if restore else contextlib.nullcontext():
            if fitting:
                self.setup_optimizers(trainer)
            if fitting and restore:
                restore.check_optimizers(self._engine, trainer)
        self.setup_precision_plugin()
        if not fitting:
            self._restore = None

    @override
    @torch.inference_mode(False)
    def _set_up_model(self, trainer: Trainer) -> None:
        if self._is_set_up:
            return
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        model, mesh = self._module, self._mesh
        fitting = trainer.state.fn == TrainerFn.FITTING
        require_trainer_agrees(self.settings.deepspeed_config, trainer, mesh.layout, fitting)
        options = self.settings.engine_options(precision.autocast_dtype(self.precision_plugin))
        if self._record is None:
            guards.require_shardable(model, mesh)
            guards.settle_batch_norm(model, mesh, synchronize=self._layer_sync is not None)
            dtype = precision.TRUE_DTYPES.get(self.precision_plugin.precision)
            prepare_model_values(
                model, mesh.device, dtype, self._restore.names if self._restore else ()
            )
            self.precision_plugin.convert_module(model)
            self._record = shard_model(model, mesh, self.settings, options)
            report.report_model(self._record)
        else:
            precision.require_converted(self.precision_plugin, model)
        self._engine.attach(options, training=fitting)
        self._sharded.shared.collect()
        precision.adapt_precision(self.precision_plugin, self._engine)
        self._is_set_up = True

    @override
    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        for optimizer in self.optimizers:
            self._engine.adopt_optimizer(optimizer)

    @override
    @contextlib.contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """Not on the accelerator, which the whole model may not fit."""
        values = deferring(Draws.ONE_SEED) if empty_init else contextlib.nullcontext()
        with values, self.precision_plugin.tensor_init_context():
            yield

    @override
    def model_sharded_context(self) -> contextlib.AbstractContextManager[None]:  # type: ignore[override]
        """In `configure_model`, large weights wait for their values until they are sharded."""
        return deferring(Draws.AS_USUAL)

    @override
    def model_to_device(self) -> None:
        """The engine moves each parameter as it shards it."""

    @override
    def teardown(self) -> None:
        """The shards stay where they are, so the model can still be saved and called."""
        assert self.cluster_environment is not None
        assert self.accelerator is not None
        self._restore = None
        self._leave_loops()
        self.cluster_environment.teardown()
        self.precision_plugin.teardown()
        self.accelerator.teardown()
        self.checkpoint_io.teardown()

    @classmethod
    @override
    def register_strategies(cls, strategy_registry: Any = StrategyRegistry) -> None:
        engines = {cls.strategy_name: "fsdp2", f"{cls.strategy_name}_zero3": "zero3"}
        guards.explain_to_old_package(list(engines))
        for name, engine in engines.items():
            description = f"Tensor parallelism on a DTensor mesh, sharded with {engine}"
            strategy_registry.register(name, cls, description, override=True, engine=engine)
