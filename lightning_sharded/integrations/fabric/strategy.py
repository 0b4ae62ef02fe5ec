"""The strategy, which translates Fabric's calls into those of the runtime."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any, cast

import torch
import torch.distributed as dist
from lightning.fabric.accelerators import Accelerator, CPUAccelerator, CUDAAccelerator
from lightning.fabric.plugins import (
    DoublePrecision,
    HalfPrecision,
    MixedPrecision,
    Precision,
)
from lightning.fabric.strategies import STRATEGY_REGISTRY, DDPStrategy
from lightning.fabric.utilities import rank_zero_info
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from typing_extensions import override

from lightning_sharded.checkpoint.export.description import describe_hugging_face_models
from lightning_sharded.checkpoint.plugin_store import store_for
from lightning_sharded.checkpoint.store import CheckpointStore
from lightning_sharded.checkpoint.stored import with_all_loaded
from lightning_sharded.checkpoint.tree import OWN_KEY
from lightning_sharded.comm.ending import wait_for_readers
from lightning_sharded.comm.lockstep.labels import Label
from lightning_sharded.comm.network import connecting
from lightning_sharded.comm.reuse import mesh_for
from lightning_sharded.comm.rng import replayed_rng, set_rng_state
from lightning_sharded.data.loaders import RankLoader
from lightning_sharded.data.peers import share_rng
from lightning_sharded.data.stream.loader import for_this_rank
from lightning_sharded.init.aliases import building_for_device
from lightning_sharded.init.deferred import Draws
from lightning_sharded.init.from_pretrained import deferring_with_pretrained
from lightning_sharded.integrations.fabric import upstream
from lightning_sharded.integrations.fabric.deepspeed_settings import DeepSpeedSettings
from lightning_sharded.integrations.fabric.loaders import FabricContext
from lightning_sharded.integrations.fabric.state import (
    Saved,
    load_raw,
    named_together,
    to_checkpoint,
)
from lightning_sharded.integrations.names import describe_class, register_names
from lightning_sharded.integrations.trainer import guards, parent
from lightning_sharded.integrations.trainer import precision as precisions
from lightning_sharded.integrations.trainer.base import Sharded2DStrategyBase
from lightning_sharded.integrations.trainer.checkpoint_io import ShardedCheckpointIO
from lightning_sharded.integrations.trainer.out_of_memory import OutOfMemoryHint
from lightning_sharded.modules.upstream import compiler_of
from lightning_sharded.optim.clipping import clip_by_norm
from lightning_sharded.optim.loss_scaling import share_overflow
from lightning_sharded.optim.state import parameters_of
from lightning_sharded.parallel.tensor.plan import Plan
from lightning_sharded.runtime import report
from lightning_sharded.runtime.options.precision import Dtypes
from lightning_sharded.runtime.several_models import SeveralModels
from lightning_sharded.runtime.sharded_model import ShardedModel
from lightning_sharded.runtime.state import checkpoints
from lightning_sharded.runtime.state.frozen import note_frozen_weights
from lightning_sharded.runtime.state.per_rank import gather_for_save, rng_for_save, saved_rng
from lightning_sharded.sharding.registry import InflightStats
from lightning_sharded.sharding.sharding_manager import ShardingManager


@upstream.with_launch_hook
class Sharded2DStrategy(Sharded2DStrategyBase, DDPStrategy):
    """Gives each model that Fabric sets up tensor parallelism plus FSDP2 or ZeRO-3.

    Pass it as `Fabric(strategy=Sharded2DStrategy(...))`, with the same arguments on every rank. It
    takes the arguments of `lightning_sharded.Sharded2DStrategy`, with the same defaults and errors.
    It refuses `global_batch_size`, since your loop does the accumulation.

    Args:
        precision: Fabric's precision plugin, in place of `precision_plugin`. By default, Fabric's
            `precision` sets it.
        accelerator: As in Fabric's `DDPStrategy`. Fabric's own `accelerator` sets it.
        **arguments: All the others. The `gradient_clipping` of a `deepspeed_config` is applied in
            each `optimizer.step()`.
    """

    _precision_argument = "precision"
    _store: CheckpointStore
    _deepspeed: DeepSpeedSettings
    _launched: SeveralModels | None = None
    _loader_count = 0

    def __init__(
        self,
        *,
        accelerator: Accelerator | None = None,
        precision: Precision | None = None,
        **arguments: Any,
    ) -> None:
        plugins: dict[str, Any] = {"accelerator": accelerator, "precision_plugin": precision}
        super().__init__(**arguments, **plugins)
        if self.settings.global_batch_size is not None:
            raise ValueError(
                "global_batch_size is for the Trainer, since under Fabric your loop decides when "
                "to step. Leave it out, and step once in every global batch / (batch_size x "
                'fabric.strategy.device_mesh["data_parallel"].size()) batches. With loss_weight, '
                "those count as one batch."
            )
        upstream.allow_no_backward_sync(self)

    @property
    def device_mesh(self) -> DeviceMesh:
        """The ranks as a torch `DeviceMesh`.

        Its dimensions are `"data_parallel"` and `"tensor_parallel"`. Between them is
        `"context_parallel"`, if that size is above 1. Any rank may read it alone.

        Raises:
            RuntimeError: If `fabric.launch()` has not been called yet.
        """
        return self._sharded.mesh.device_mesh

    @property
    def plan(self) -> Plan:
        """The tensor-parallel plan of the model that was set up last.

        Print it to see what was split, how, and why the rest was not. Any rank may read it alone.

        Raises:
            RuntimeError: If `fabric.launch()` has not been called yet.
        """
        return self._sharded.plan

    def inflight_stats(self) -> dict[str, InflightStats]:
        """Count this rank's weight gathers, to see how well prefetching works.

        Any rank may call it alone.

        Returns:
            The counts by loop. Calls of a model with gradients count under `"fit"`, and those
                without under `"validate"`.

        Raises:
            RuntimeError: If `fabric.launch()` has not been called yet.
        """
        return self._sharded.manager.inflight_stats()

    @property
    def _models(self) -> SeveralModels:
        if self._launched is None:
            raise RuntimeError("There is no mesh yet. Call fabric.launch() first.")
        return self._launched

    @property
    def _sharded(self) -> ShardedModel:
        return self._models.sharded

    # Start-up.

    @classmethod
    @override
    def register_strategies(cls, strategy_registry: Any = STRATEGY_REGISTRY) -> None:
        register_names(strategy_registry, cls)

    def before_launch(self) -> None:
        """Check Fabric's settings. Its constructor calls this, before any process starts."""
        guards.require_accelerator(self.accelerator, (CPUAccelerator, CUDAAccelerator))
        guards.require_fork_in_notebook(upstream.start_method_of(self))
        precisions.require_supported(
            self.precision, (MixedPrecision, HalfPrecision, DoublePrecision)
        )
        self._settle_layout(self.num_nodes, self.num_processes)
        config = self.settings.deepspeed_config
        self._deepspeed = DeepSpeedSettings(config, self.precision, self._layout)
        if not upstream.has_checkpoint_io(self):
            self.checkpoint_io = ShardedCheckpointIO()

    def __repr__(self) -> str:
        return describe_class(self, "Fabric")

    def __deepcopy__(self, memo: dict[int, Any]) -> "Sharded2DStrategy":
        """A copy of a model that Fabric has wrapped shares the strategy, which has the ranks."""
        if self._launched is not None:
            return self
        unused = memo[id(self)] = copy.copy(self)
        vars(unused).update(copy.deepcopy(vars(self), memo))
        return unused

    def run_in_rank(self, run: Callable[[], Any]) -> Any:
        """Run the function that `fabric.launch` was given. The launcher calls this in each rank."""
        start_method = upstream.start_method_of(self)
        parent.prepare_rank(start_method)
        result = run()
        if start_method == "popen":
            return result
        path = parent.to_file(result) if self.local_rank == 0 else None
        # Such a rank ends without running Python's exit handlers.
        self._store.teardown()
        wait_for_readers()
        return path

    def result_of_launch(self, returned: Any) -> Any:
        """Turn what `run_in_rank` returned into what `fabric.launch` does."""
        is_parent = upstream.start_method_of(self) != "popen"
        return parent.from_file(returned) if is_parent else returned

    @override
    def setup_environment(self) -> None:
        with connecting(self._layout.world_size):
            super().setup_environment()
        if self._launched is not None:
            return
        mesh = mesh_for(self, self._layout, self.root_device, self.settings.timeout)
        dtypes = precisions.dtypes_of(self.precision)
        self._launched = SeveralModels(mesh, self.settings, dtypes)
        self._sharded.on_error = partial(_add_hint, self._sharded, dtypes)
        self._store = store_for(self.checkpoint_io, None)
        self._store.connect(mesh, needs_weights=False)
        if (scaler := getattr(self.precision, "scaler", None)) is not None:
            share_overflow(scaler, self._sharded.manager)
        share_rng(mesh)

    @override
    @contextlib.contextmanager
    def module_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """Large weights get their values as they are sharded, and not on the accelerator."""
        draws = Draws.ONE_SEED if empty_init else Draws.AS_USUAL
        with (
            deferring_with_pretrained(draws),
            building_for_device(),
            self.precision.module_init_context(),
        ):
            yield

    @override
    def module_to_device(self, module: nn.Module) -> None:
        if not upstream.is_being_set_up(module):  # The engine moves each parameter as it shards it.
            super().module_to_device(module)

    @override
    def setup_module(self, module: nn.Module) -> nn.Module:  # type: ignore[override]
        arguments = upstream.compile_arguments()
        compiled: Any = None if arguments is None else torch.compile(module, **arguments)
        dtypes = precisions.dtypes_of(self.precision)
        with OutOfMemoryHint(module, self._sharded.mesh, self.settings, dtypes).on_errors():
            self._models.add(module, None if compiled is None else compiler_of(compiled))
        note_frozen_weights(self._sharded.manager, module, self._store.save_frozen)
        if arguments is not None and isinstance(self._sharded.manager, ShardingManager):
            arguments["disable"] = True  # Its blocks are compiled, so Fabric must not compile it.
        rank_zero_info(report.describe_model(self._sharded, module))
        report.warn_of_whole_weights(self._sharded, module)
        return module

    @override
    def setup_module_and_optimizers(
        self, module: nn.Module, optimizers: list[Optimizer], scheduler: Any = None
    ) -> tuple[nn.Module, list[Optimizer], Any]:
        on_meta = {id(p): name for name, p in module.named_parameters() if p.is_meta}
        self.setup_module(module)
        for group in (group for optimizer in optimizers for group in optimizer.param_groups):
            group["params"][:] = [
                module.get_parameter(on_meta[id(p)]) if id(p) in on_meta else p
                for p in group["params"]
            ]
        return module, [self.setup_optimizer(optimizer) for optimizer in optimizers], scheduler

    @override
    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        self._sharded.adopt_optimizer(optimizer)
        return optimizer

    # Data.

    @property
    @override
    def distributed_sampler_kwargs(self) -> dict[str, Any] | None:  # type: ignore[override]
        if (
            upstream.may_divide_loader()
        ):  # Fabric would rebuild the loader, with a sampler that pads.
            return None
        return self._sampler_arguments(self.global_rank)

    @override
    def process_dataloader(self, dataloader: DataLoader[Any]) -> DataLoader[Any]:
        self._deepspeed.note_loader(dataloader)
        self._loader_count += 1
        context = FabricContext(self._models.loop, self._loader_count, upstream.may_divide_loader())
        loader = self._models.loop.loaders[id(dataloader)] = for_this_rank(dataloader, context)
        return cast(DataLoader[Any], loader)

    def _with_our_loaders(self, state: dict[str, Any]) -> dict[str, Any]:
        """The state of a user's stateful loader lacks what we know of its pass."""
        return {
            key: self._models.loop.loaders.get(id(value), value) for key, value in state.items()
        }

    # Training.

    def accumulating(self) -> contextlib.AbstractContextManager[None]:
        """Return the context of `fabric.no_backward_sync`."""
        return self._sharded.accumulating()

    # Make Fabric treat `backward` as not overridden. Otherwise it rejects `autograd.grad`.
    @wraps(DDPStrategy.backward, assigned=())
    def backward(self, tensor: Tensor, module: nn.Module | None, *args: Any, **kwargs: Any) -> None:
        """Run the backward pass. `batch=` names the batch that `loss_weight` counts."""
        batch, backward = kwargs.pop("batch", None), super().backward
        loop = self._models.loop
        if not loop.backward_passes and loop.inputs:
            if advice := report.advise_on_padding(loop.inputs[-1], self.settings):
                rank_zero_info(advice)
        loop.backward(lambda loss: backward(loss, module, *args, **kwargs), tensor, batch)
        self._sharded.end_training_step()

    @override
    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        self._models.loop.before_update()
        with self._sharded.update():
            self._deepspeed.before_step(self._sharded, optimizer, kwargs)
            result = super().optimizer_step(optimizer, **kwargs)
        self._sharded.end_training_step()  # The loop may have called loss.backward() directly.
        self._models.loop.after_update()
        return result

    @override
    def clip_gradients_norm(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor:
        self.precision.unscale_gradients(optimizer)
        manager, parameters = self._sharded.manager, parameters_of(optimizer)
        return clip_by_norm(manager, parameters, max_norm, float(norm_type), error_if_nonfinite)

    @override
    def clip_gradients_value(
        self, module: nn.Module, optimizer: Optimizer, clip_val: float
    ) -> None:
        self.precision.unscale_gradients(optimizer)
        self._sharded.clip_by_value(optimizer, clip_val)

    # The collectives that the user's code calls.

    @override
    def all_reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        self._models.loop.syncs += 1
        if isinstance(tensor, Tensor) and group in (None, dist.group.WORLD):
            return self._sharded.syncs.reduce(tensor, reduce_op)
        return super().all_reduce(tensor, group, reduce_op)

    @override
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        self._models.loop.syncs += 1
        if group in (None, dist.group.WORLD):  # Fabric passes the world where the user names none.
            return self._sharded.syncs.all_gather(tensor, sync_grads)
        return super().all_gather(tensor, group, sync_grads)

    @override
    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return self._sharded.syncs.decide(decision, all)

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self._models.loop.syncs += 1
        with self._sharded.syncs.world_barrier():
            super().barrier(*args, **kwargs)

    @override
    def broadcast(self, obj: Any, src: int = 0) -> Any:
        self._models.loop.syncs += 1
        return self._sharded.syncs.broadcast(obj, src)

    # Checkpoints.

    @override
    def save_checkpoint(
        self, path: Any, state: dict[str, Any], storage_options: Any = None, filter: Any = None
    ) -> None:
        sharded, loop = self._sharded, self._models.loop
        checkpoint, notes = to_checkpoint(self._with_our_loaders(state), filter or {}, sharded)
        notes["fabric"]["backward_passes"] = loop.backward_passes
        for loader in loop.loaders.values() if notes["fabric"]["optimizers"] else ():
            if loader.tracker is not None:
                loader.tracker.warn_if_never_saved()
        if self.settings.seed_per_rank:
            notes["fabric"]["streams"] = gather_for_save(loop.streams.position, sharded.mesh)
            with replayed_rng(loop.streams.outside(), self.root_device):
                notes["rng"] = rng_for_save(sharded.mesh)
        modules = {key: state[key] for key in notes["fabric"]["modules"]}
        model = named_together(modules, len(modules) != 1)
        if self.is_global_zero:
            notes |= describe_hugging_face_models(model)
        checkpoints.save_checkpoint(
            checkpoint,
            path,
            self._store,
            sharded.mesh,
            sharded.manager,
            model,
            notes,
            storage_options,
        )

    @override
    def load_checkpoint(
        self, path: Any, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        sharded = self._sharded
        sharded.lockstep.barrier(Label.LOAD)
        checkpoint = checkpoints.load_checkpoint(path, self._store, sharded.mesh, weights_only)
        if isinstance(state, nn.Module | Optimizer):
            load_raw(checkpoint, state, strict, sharded)
            return {}
        notes = checkpoint.get(OWN_KEY, {})
        rng = saved_rng(notes.get("rng", []), sharded.mesh)
        saved = Saved(checkpoint, state or {})
        if not state:
            return dict(with_all_loaded(saved.remainder()))
        loaded = self._with_our_loaders(state)
        saved.load_into(loaded, strict, sharded)
        state.update({key: v for key, v in loaded.items() if not isinstance(v, RankLoader)})
        # Random streams follow from these counts.
        loop, counts = self._models.loop, notes.get("fabric", {})
        loop.backward_passes = max(loop.backward_passes, counts.get("backward_passes", 0))
        if sharded.seed_per_rank and rng is not None:
            loop.streams.end_pass()
            set_rng_state(rng, self.root_device)
            if positions := counts.get("streams"):
                loop.streams.position = positions[sharded.mesh.distinct_batches.rank]
        return saved.remainder()


def _add_hint(sharded: ShardedModel, dtypes: Dtypes, error: BaseException) -> None:
    run = sharded.model, sharded.mesh, sharded.settings, dtypes
    OutOfMemoryHint(*run, sharded.batch_shape).add_to(error)
