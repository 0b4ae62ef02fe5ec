"""The strategy, which translates the Trainer's hooks into calls of the runtime."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.types import STEP_OUTPUT
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer
from typing_extensions import override

from lightning_sharded.checkpoint.export.description import describe_hugging_face_models
from lightning_sharded.checkpoint.frozen import FROZEN
from lightning_sharded.checkpoint.plugin_store import store_for
from lightning_sharded.checkpoint.store import CheckpointStore
from lightning_sharded.checkpoint.tree import OWN_KEY
from lightning_sharded.comm.lockstep.labels import Label
from lightning_sharded.comm.lockstep.protocol import Lockstep
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.comm.network import connecting
from lightning_sharded.comm.reuse import mesh_for
from lightning_sharded.comm.rng import is_freshly_seeded
from lightning_sharded.data.context import Purpose
from lightning_sharded.data.peers import share_rng
from lightning_sharded.init.aliases import building_for_device
from lightning_sharded.init.deferred import Draws
from lightning_sharded.init.from_pretrained import deferring_with_pretrained
from lightning_sharded.integrations.names import describe_class, register_names
from lightning_sharded.integrations.trainer import (
    averaging,
    exception_saves,
    guards,
    hyperparameters,
    parent,
    precision,
    predictions,
    uploads,
    upstream,
)
from lightning_sharded.integrations.trainer.accumulation.resume import ResumedWindows
from lightning_sharded.integrations.trainer.accumulation.windows import Windows
from lightning_sharded.integrations.trainer.base import Sharded2DStrategyBase
from lightning_sharded.integrations.trainer.checkpoint_io import ShardedCheckpointIO
from lightning_sharded.integrations.trainer.deepspeed_agreement import (
    require_loader_agrees,
    require_trainer_agrees,
)
from lightning_sharded.integrations.trainer.idle import IdleSteps
from lightning_sharded.integrations.trainer.loaders import Loaders, augments_on_device, rank_loaders
from lightning_sharded.integrations.trainer.logs.logged_metrics import LoggedMetrics
from lightning_sharded.integrations.trainer.logs.throughput import count_peers_once
from lightning_sharded.integrations.trainer.out_of_memory import OutOfMemoryHint
from lightning_sharded.integrations.trainer.resume.latest import choose_on_first_rank
from lightning_sharded.integrations.trainer.resume.progress import Progress
from lightning_sharded.integrations.trainer.savers import prepare_savers, savers_of_a_run
from lightning_sharded.integrations.trainer.signals import Signals
from lightning_sharded.integrations.trainer.tuning.batch_size import (
    note_random_state,
    take_over_finders,
)
from lightning_sharded.integrations.trainer.tuning.upstream import allow_search
from lightning_sharded.parallel.tensor.plan import Plan
from lightning_sharded.runtime import report
from lightning_sharded.runtime.checks.optimizers import require_same_settings
from lightning_sharded.runtime.options.precision import require_converted
from lightning_sharded.runtime.parallelize import parallelize
from lightning_sharded.runtime.sharded_model import ShardedModel, sharded_model_of
from lightning_sharded.runtime.state import checkpoints
from lightning_sharded.runtime.state.frozen import note_frozen_weights
from lightning_sharded.runtime.state.restore import Restore
from lightning_sharded.runtime.syncs import Syncs
from lightning_sharded.sharding.registry import LOOPS, InflightStats
from lightning_sharded.tensors.activation import made_whole
from lightning_sharded.tensors.upstream import tree_leaves

_STATE_OF_A_RUN = frozenset(
    "_current_mesh _current_model _current_store _syncs _signals _metrics _progress _restore "
    "_is_set_up _loaders _idle _windows _resumed_windows".split()
)


@upstream.with_launch_hook
class Sharded2DStrategy(Sharded2DStrategyBase, DDPStrategy):
    """Trains an unchanged LightningModule with tensor parallelism plus FSDP2 or ZeRO-3.

    Pass it as `Trainer(strategy=Sharded2DStrategy(...))`, with the same arguments on every rank.
    All arguments are optional and keyword-only. The number of ranks (the world size) is the
    product of `data_parallel_size`, `context_parallel_size` and `tensor_parallel_size`. A list
    or a dict may be any `Sequence` or `Mapping`, such as Hydra's.

    Args:
        tensor_parallel_size: How many ranks split each attention or MLP block, and work on the
            same batch. The default, `"auto"`, is the largest number that divides a node's devices
            and is at most 8 and at most the square root of the world size. So 2 ranks run as 2x1
            (data x tensor parallel), 4 as 2x2, 8 as 4x2 and 64 as 8x8. It never depends on the
            model.
        data_parallel_size: How many ranks get different batches. Weights, gradients and optimizer
            state are sharded over them. The default, `"auto"`, takes all ranks that are left.
        context_parallel_size: How many ranks get one batch and split its tokens, for sequences
            that are too long for one device. The default, 1, splits none. The two `"auto"` sizes
            divide the ranks that are left.
        replicate_size: How many copies of the weights the data-parallel ranks keep, as in hybrid
            sharding (HSDP). The default, 1, shards one copy over all of them. The number of nodes
            keeps weight gathers inside each node, at that many times the memory.
        engine: The library that shards over the data-parallel ranks: `"fsdp2"`, the default, or
            `"zero3"`, which needs DeepSpeed. Both give the same results and read each other's
            checkpoints.
        tp_plan: Which layers tensor parallelism splits, and how. The default, `"auto"`, finds
            them. A dict overrides that for the modules that it names, as in
            `{"net.layers.*.attention": "replicate"}`. Its keys are names from `named_modules()`,
            with `*` for any one part, and its values are styles such as `"colwise"` and
            `"rowwise"`.
        sequence_parallel: Save activation memory: between blocks, each tensor-parallel rank keeps
            only its share of the tokens. Off by default. It cannot be combined with
            `context_parallel_size`.
        activation_checkpointing: Save activation memory by running forward again during backward.
            `True` does so for each block of a `ModuleList` or `Sequential`. Patterns such as
            `["net.layers.*.mlp"]` name other modules. `"auto"` recomputes only what
            `memory_limit` requires, batch by batch. Off by default.
        memory_limit: With `activation_checkpointing="auto"`, the bytes that a rank's tensors may
            take, such as `76e9` or `"76GB"`. What activations leave goes to resident weights. The
            default, `None`, is nine tenths of what the device has.
        compile: Run `torch.compile` on each block. Off by default. It needs torch 2.12 or later.
        cpu_offload: Keep the weight shards, their gradients and the optimizer's state in host
            memory, and step the optimizer on the CPU. Off by default.
        activation_offload: Keep what the blocks save for backward in pinned host memory. With
            `activation_checkpointing` that is their inputs, and feed-forward layers then take
            long rows in tiles. Off by default.
        split_logits: With tensor parallelism, each rank computes only its share of the vocabulary
            for a loss, and all ranks must then use the logits alike. Off by default, where each
            gets the whole output layer. Either way a loss builds no logits.
        skip_padding: Do no work on the positions that an `attention_mask` hides. The outputs of
            the blocks are then zero there. Off by default.
        resident_bytes: How much memory a rank may spend to communicate less, such as `2e9`,
            `"2GB"` or `"2GiB"`. Weights that fit stay gathered between their uses; 0 keeps none.
            In training, a number first keeps weights gathered through an accumulation window, and
            what is left of it keeps fp32 gradients unreduced until the window's end. The default,
            `"auto"`, keeps weights alone. In training it is a quarter of what the peak so far has
            left free, and 0 for a batch that is larger than all before. In evaluation it is a
            quarter of the GPU's free memory, or on the CPU a quarter of RAM divided by the world
            size. The lowest budget of any rank counts for all.
        deepspeed_config: An existing DeepSpeed config, as a dict or the path of a JSON file. It is
            only for `engine="zero3"`, which also works with the default, `None`.
        loss_weight: How the ranks' losses are weighted. With the default, `None`, each mean counts
            by its number of items, so a batch gives one device's gradient. `False` weights all
            ranks alike, as DDP does. To also span an accumulation window as if it were one batch,
            pass a function of the batch that returns the number of items that the loss averages,
            or `"causal_lm"`, which counts the batch's `labels` that are not -100, without the first
            of each row.
        seed_per_rank: Each data-parallel rank draws its own random numbers in steps and loaders,
            such as dropout masks and noise. On by default. With `False`, all ranks draw the same
            after `seed_everything`.
        local_batchnorm: Let BatchNorm take its statistics from each rank's own batch, which sends
            less. Off by default, so they are those of the global batch.
        global_batch_size: The samples of an optimizer step, on any number of ranks. It sets
            `accumulate_grad_batches`, and the step is then that of one device on one such batch.
            `limit_train_batches` and `val_check_interval` count those batches. With the default,
            `None`, the global batch grows with the number of data-parallel ranks.
        timeout: How long a rank waits for the others, in every process group: a `timedelta`,
            seconds, or a string such as `"10min"`. The default is 30 minutes.
        process_group_backend: The backend of `torch.distributed`, as in `DDPStrategy`. The
            default, `None`, is `"nccl"` on GPUs and `"gloo"` on the CPU.
        start_method: How the ranks start. The default, `"popen"`, runs the script again for each
            rank, unless torchrun or SLURM has started them. With `"spawn"`, `"forkserver"` or
            `"fork"`, the calling process waits, and its model has the trained weights when `fit`
            returns. A notebook needs `"fork"`.
        accelerator: As in `DDPStrategy`. By default, the Trainer's `accelerator` sets it.
        parallel_devices: The device of each rank of a node, as in `DDPStrategy`. By default, the
            Trainer's `devices` sets it.
        cluster_environment: As in `DDPStrategy`. By default, the Trainer detects it.
        checkpoint_io: What writes and reads checkpoints, as in `DDPStrategy`. The default is the
            one in the Trainer's `plugins`, or else a `ShardedCheckpointIO()`.
        precision_plugin: As in `DDPStrategy`. By default, the Trainer's `precision` sets it.

    Raises:
        ValueError: If an argument has an unknown value, or two cannot be combined. If the sizes do
            not fit the number of ranks, the Trainer's constructor raises it.
        TypeError: If an argument has the wrong type, such as a string for `cpu_offload`.
        ImportError: If `engine="zero3"` and DeepSpeed is not installed.
    """

    strategy_name = "sharded2d"

    # These last as long as the strategy drives one model.
    _current_mesh: Mesh | None = None
    _current_model: ShardedModel | None = None
    # Each Trainer call makes these anew.
    _syncs: Syncs
    _signals: Signals
    _metrics: LoggedMetrics
    _idle: IdleSteps
    _loaders: Loaders | None = None
    _progress: Progress | None = None  # of the latest fit
    _windows: Windows | None = None  # of the latest fit, if it has a `global_batch_size`
    _resumed_windows: ResumedWindows
    _restore: Restore | None = None
    _current_store: CheckpointStore | None = None
    _evaluation_steps = 0  # in the current loop
    _is_set_up = _is_reseeded = _has_said_how_to_load = False

    def __repr__(self) -> str:
        return describe_class(self, DDPStrategy.__module__.partition(".strategies")[0])

    @override
    def __getstate__(self) -> dict[str, Any]:
        """A copy of a used strategy is an unused one. Libraries save it with their Trainer's."""
        if self._current_mesh is None:
            return super().__getstate__()
        unused = object.__new__(type(self))
        vars(unused).update({k: v for k, v in vars(self).items() if k not in _STATE_OF_A_RUN})
        unused.connect(None)  # type: ignore[arg-type]
        unused.optimizers, unused.lr_scheduler_configs = [], []
        plugin = self._given["precision_plugin"]
        unused._given = self._given | {"precision_plugin": plugin and precision.unadapted(plugin)}
        for name, value in unused._given.items():
            setattr(unused, name, value)
        return unused.__getstate__()

    @property
    def device_mesh(self) -> DeviceMesh:
        """The ranks as a torch `DeviceMesh`. The LightningModule has it too, as `self.device_mesh`.

        Its dimensions are `"data_parallel"` and `"tensor_parallel"`. Between them is
        `"context_parallel"`, if that size is above 1. Any rank may read it alone.

        Raises:
            RuntimeError: If the Trainer has not started a fit or an evaluation yet.
        """
        return self._mesh.device_mesh

    @property
    def plan(self) -> Plan:
        """The tensor-parallel plan. Print it to see what was split, how, and why the rest was not.

        `plan.styles` maps the name of each split layer to its style. Any rank may read it alone.

        Raises:
            RuntimeError: If the model is not sharded yet. That happens after `configure_model`.
        """
        return self._sharded.plan

    def inflight_stats(self) -> dict[str, InflightStats]:
        """Count this rank's weight gathers, to see how well prefetching works.

        Any rank may call it alone.

        Returns:
            The counts of each loop, under `"fit"`, `"validate"`, `"test"` and `"predict"`.
        """
        if self._current_model is None:
            return dict.fromkeys(LOOPS, InflightStats())
        return self._sharded.manager.inflight_stats()

    def gather_predictions(self, outputs: list[Any] | None) -> list[Any]:
        """Turn what `trainer.predict` returned on each rank into what it returns on one device.

        All ranks must call it.

        Args:
            outputs: What `trainer.predict` returned on this rank.

        Returns:
            On every rank, the result of every batch, once and in order. With several loaders,
                one such list for each.

        Raises:
            ValueError: If `outputs` is `None`, or `trainer.predict` has not run.
        """
        return predictions.gather(outputs, self._module.trainer.predict_dataloaders, self._mesh)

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
        if self._current_model is None:
            raise RuntimeError("The model is not sharded yet. That happens after configure_model.")
        return self._current_model

    @property
    def _is_fitting(self) -> bool:
        return self._module.trainer.state.fn == TrainerFn.FITTING

    # Start-up and teardown, in the order of Lightning's calls.

    @classmethod
    @override
    def register_strategies(cls, strategy_registry: Any = StrategyRegistry) -> None:
        register_names(strategy_registry, cls)

    def before_launch(self) -> None:
        """Check the Trainer's settings. Its constructor calls this, before any process starts."""
        guards.require_accelerator(self.accelerator)
        precision.require_supported(self.precision_plugin)
        guards.require_fork_in_notebook(upstream.start_method_of(self))
        self._settle_layout(self.num_nodes, self.num_processes)
        allow_search()

    def run_in_rank(self, trainer: Trainer, run: Callable[[], Any]) -> Any:
        """Run a fit or an evaluation. The launcher calls this in each rank."""
        parent.prepare_rank(upstream.start_method_of(self))
        choose_on_first_rank(trainer)
        with savers_of_a_run(trainer):
            result = run()
        self.store.teardown()  # `on_fit_end` may have saved, and a fork runs no exit handlers.
        return result

    def weights_for_parent(self) -> str | None:
        """After a run in spawned or forked ranks, return a file with the trained weights."""
        if self._current_model is None:
            return None
        if not self._is_fitting:
            self._sharded.lockstep.barrier(Label.RUN_END)  # Another rank may still read weights.
            return None
        return parent.save_for_parent(self._sharded, is_first_of_node=self.local_rank == 0)

    def load_weights_of_ranks(self, path: str) -> None:
        """In the parent of the ranks, load what `weights_for_parent` has written."""
        parent.load_from_ranks(self._module, path)

    @override
    @contextlib.contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """Not on the accelerator, which the whole model may not fit."""
        values = (
            deferring_with_pretrained(Draws.ONE_SEED) if empty_init else contextlib.nullcontext()
        )
        with values, building_for_device(), self.precision_plugin.tensor_init_context():
            yield

    @override
    def setup_environment(self) -> None:
        model, trainer = self._module, self._module.trainer
        if self._layout.world_size > 1:
            exception_saves.limit_exception_saves(trainer)
        with connecting(self._layout.world_size):
            super().setup_environment()
        sharded = self._current_model = sharded_model_of(model)
        if sharded is not None:
            self.settings.require_as_sharded(sharded.settings, self._layout, sharded.mesh.layout)
            self._current_mesh = sharded.mesh
            sharded.mesh.users.add(self)
        elif self._current_mesh is None:
            self._current_mesh = mesh_for(
                self, self._layout, self.root_device, self.settings.timeout
            )
        take_over_finders(trainer)
        averaging.postpone_setup(trainer)
        guards.require_one_kind_of_batchnorm(self, self.settings.local_batchnorm)
        upstream.set_device_mesh(model, self.device_mesh)
        must_block = uploads.needs_each_save_at_once(trainer, self.store, self._mesh)
        self.store.connect(self._mesh, must_block=must_block)
        share_rng(self._mesh)  # before the data is split or shuffled in `setup`
        self._syncs = Syncs(
            self._mesh, Lockstep(self._mesh.distinct_batches)
        )  # until the model is sharded
        self._is_set_up = False
        self._begin_loaders(trainer)

    @torch.inference_mode(False)
    def start_over(self, checkpoint: dict[str, Any]) -> None:
        """Forget a trial of a batch size. A fit then takes the position of `checkpoint`, if any."""
        trainer, autocast = (
            self._module.trainer,
            precision.dtypes_of(self.precision_plugin).autocast,
        )
        self._metrics.teardown()
        self._begin_loaders(trainer)
        self._read_position(checkpoint)
        self._sharded.begin_run(
            self.settings.engine_options(autocast), self.settings, self._is_fitting
        )
        self._set_up_loops(trainer)
        if self._is_fitting:  # A schedule's length may depend on the batch size.
            self.setup_optimizers(trainer)
            self.setup_precision_plugin()

    def _read_position(self, checkpoint: Mapping[str, Any]) -> None:
        if self._progress is not None and self._is_fitting:
            self._resumed_windows.read(dict(checkpoint))
            self._progress.read(dict(checkpoint))

    def _begin_loaders(self, trainer: Trainer) -> None:
        self._end_loaders()
        self._loaders = Loaders(trainer, self._mesh, self.settings.seed_per_rank, self._lockstep)
        if self._is_fitting:
            self._progress = Progress(trainer, self._mesh, self._loaders)
            samples, ranks = self.settings.global_batch_size, self._mesh.distinct_batches.size
            resumed = self._resumed_windows = ResumedWindows(trainer, ranks, samples)
            if samples is not None:
                self._windows = Windows(trainer, self._mesh, samples, resumed.prepare)

    def _lockstep(self) -> Lockstep:
        return self._syncs.lockstep

    def _end_loaders(self) -> None:
        if self._windows is not None:
            self._windows.teardown()
        if self._loaders is not None:
            self._loaders.teardown()
            self._loaders = None

    @override
    def model_sharded_context(self) -> contextlib.AbstractContextManager[None]:  # type: ignore[override]
        """In `configure_model`, large weights wait for their values until they are sharded."""
        return deferring_with_pretrained(Draws.AS_USUAL)

    @override
    @torch.inference_mode(False)
    def setup(self, trainer: Trainer) -> None:
        if self._is_fitting:
            prepare_savers(trainer, self.store)
            uploads.warn_of_folders(trainer, self.store)
        self._set_up_model(trainer)
        self._set_up_loops(trainer)
        note_random_state(trainer, is_model_made=True)
        if not self._is_fitting:
            self._restore = None
        elif self._restore is None:
            self.setup_optimizers(trainer)
        else:
            with self._restore.undone_on_error(self._sharded.manager):
                self.setup_optimizers(trainer)
                if self._restore.has_optimizers and guards.has_all_parameter_groups(trainer):
                    self._restore.read_optimizers(self._sharded.manager, trainer.optimizers)
        self.setup_precision_plugin()

    @torch.inference_mode(False)
    def _set_up_model(self, trainer: Trainer) -> None:
        """Shard the model, or get it ready for this Trainer call. A second call does nothing."""
        if self._is_set_up:
            return
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        model, mesh, settings = self._module, self._mesh, self.settings
        knows_window = self._is_fitting and self._windows is None  # or the loader will tell
        require_trainer_agrees(settings.deepspeed_config, trainer, mesh.layout, knows_window)
        dtypes = precision.dtypes_of(self.precision_plugin)
        if self._current_model is None:
            compiler = guards.take_over_compilation(model, mesh, settings.cpu_offload)
            loaded = self._restore.names if self._restore else ()
            self._current_model = parallelize(model, mesh, settings, dtypes, loaded, compiler)
            note_frozen_weights(self._sharded.manager, model, self.store.save_frozen)
            rank_zero_info(report.describe_model(self._sharded, model))
            report.warn_of_whole_weights(self._sharded, model)
        else:
            require_converted(model, dtypes, self.precision_plugin.precision)
            options = settings.engine_options(dtypes.autocast)
            self._sharded.begin_run(options, settings, self._is_fitting)
        precision.adapt_precision(self.precision_plugin, self._sharded)
        averaging.set_up(trainer)
        self._is_set_up = True

    def _set_up_loops(self, trainer: Trainer) -> None:
        self._syncs = self._sharded.syncs
        self._signals = Signals(trainer, self._sharded)
        assert self._loaders is not None
        self._metrics = LoggedMetrics(
            trainer, self._sharded, self._loaders, self._windows is not None
        )
        self._idle = IdleSteps(trainer, self._sharded)
        upstream.before_each_fetch(trainer, self._before_fetch)
        agree = partial(self._sharded.lockstep.any_rank, Label.CHOICE_TO_VALIDATE)
        upstream.around_choice_to_validate(trainer, agree)
        count_peers_once(trainer, self._layout.world_size // self._mesh.distinct_batches.size)
        share_rng(self._mesh)
        in_fit = trainer.fit_loop.epoch_loop.val_loop
        for loop in (in_fit, trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            loop.inference_mode = False  # What is allocated under it could never be trained.

    @override
    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        for optimizer in self.optimizers:
            self._sharded.adopt_optimizer(optimizer)
        require_same_settings("training", guards.training_settings(trainer), self._mesh)

    @override
    def setup_precision_plugin(self) -> None:
        """Keep Lightning's wrappers of the optimizers, unless the plugin replaces those.

        A wrapper that is dropped runs its optimizer's `__del__`, which frees DeepSpeed's kernels.
        """
        assert self.model is not None
        given = self.model, self.optimizers, self.lr_scheduler_configs
        self.model, optimizers, self.lr_scheduler_configs = self.precision_plugin.connect(*given)
        if optimizers != self.optimizers:
            self.optimizers = optimizers

    @override
    def model_to_device(self) -> None:
        """The engine moves each parameter as it shards it."""

    @override
    def on_exception(self, exception: BaseException) -> None:
        if self._current_model is not None:
            self._sharded.manager.recover(exception)
        if self._current_mesh is not None:
            dtypes = precision.dtypes_of(self.precision_plugin)
            batch = None if self._current_model is None else self._sharded.batch_shape
            OutOfMemoryHint(self._module, self._mesh, self.settings, dtypes, batch).add_to(
                exception
            )
            uploads.finish_saves_after_error(self._module.trainer, self.store)

    @override
    def teardown(self) -> None:
        """The shards stay where they are, so the model can still be saved and called."""
        assert self.cluster_environment is not None
        assert self.accelerator is not None
        self._restore = None
        self._end_loaders()
        if self._is_set_up and hasattr(self, "_metrics"):
            self._metrics.teardown()
        self.cluster_environment.teardown()
        self.precision_plugin.teardown()
        self.accelerator.teardown()
        self.store.teardown()

    # Data.

    @property
    @override
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return self._sampler_arguments(self.global_rank)

    @override
    def process_dataloader(self, dataloader: object) -> object:
        assert self._loaders is not None
        loader = self._loaders.prepare(dataloader)
        if self._progress is not None and loader.context.purpose is Purpose.TRAIN:
            self._progress.prepare(loader)
        return loader

    def _before_fetch(self) -> None:
        assert self._loaders is not None and self._progress is not None
        self._loaders.before_fetch()
        self._progress.loader_states.note_states()

    @override
    def batch_to_device(
        self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0
    ) -> Any:
        """The hooks that augment a batch on the device draw for this rank's samples too."""
        move = partial(super().batch_to_device, batch, device, dataloader_idx)
        if self._current_model is None or not augments_on_device(self._module.trainer):
            return move()
        trainer = self._module.trainer
        count = (
            trainer.fit_loop.epoch_loop.batch_idx if trainer.training else self._evaluation_steps
        )
        with self._sharded.own_stream(str(trainer.state.stage), -1, self._position(count)):
            return move()

    # Training.

    @override
    def on_train_start(self) -> None:
        trainer = self._module.trainer
        assert self._progress is not None
        loaders, windows = tree_leaves(trainer.train_dataloader), trainer.accumulate_grad_batches
        if self._windows is not None:
            require_trainer_agrees(self.settings.deepspeed_config, trainer, self._layout, True)
            self._windows.start()
        require_loader_agrees(self.settings.deepspeed_config, loaders, self._layout, windows)
        is_fixed = self._windows is not None
        rank_zero_info(report.describe_global_batch(loaders, self._layout, windows, is_fixed))
        self._resumed_windows.start(loaders)
        self._progress.start(loaders)
        self._is_first_batch = True
        self._sharded.batch.end_window()  # Lightning's sums of lengths are no counts of the user's.
        self._signals.listen()
        self._metrics.begin_loop()

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        trainer = self._module.trainer
        assert self._progress is not None
        self._progress.on_batch(tree_leaves(trainer.train_dataloader))
        if batch_idx == 0:
            self._metrics.begin_loop()
        if self._is_first_batch and (advice := report.advise_on_padding(batch, self.settings)):
            rank_zero_info(advice)
        self._is_first_batch = False
        opens_window = batch_idx % trainer.accumulate_grad_batches == 0
        if self._windows is not None:
            self._windows.on_batch()
            self._resumed_windows.on_batch()
            if opens_window:
                self._sharded.batch.window.open(trainer.accumulate_grad_batches)
                self._metrics.open_window()
        which = "the last" if trainer.is_last_batch else "a"
        self._sharded.begin_training_batch(
            batch,
            f"{which} training batch of epoch {trainer.current_epoch}",
            opens_epoch=batch_idx == 0,
            opens_window=opens_window,
        )

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> STEP_OUTPUT:
        position = self._position(self._module.trainer.fit_loop.epoch_loop.batch_idx)
        step, samples = partial(super().training_step, *args, **kwargs), self._metrics.samples
        skips = samples == 0 and self._idle.skips()
        with self._sharded.step(args[0], position=position, samples=samples):
            output = (
                self._idle.loss()
                if skips
                else self._metrics.run_step(partial(self._idle.run, step))
            )
        if output is None or not self._module.automatic_optimization:
            self._sharded.end_training_step()
        elif isinstance(output, Tensor):
            return self._sharded.batch.prepare(output)
        elif isinstance(output, Mapping) and isinstance(output.get("loss"), Tensor):
            return {**output, "loss": self._sharded.batch.prepare(output["loss"])}
        return output

    def _position(self, batch_idx: int) -> tuple[int, int, int]:
        trainer = self._module.trainer
        return trainer.current_epoch, trainer.global_step, batch_idx

    @override
    def backward(
        self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any
    ) -> Tensor:
        model, plugin = self._module, self.precision_plugin
        if not model.automatic_optimization:
            closure_loss = self._sharded.batch.prepare(closure_loss)
        loss = plugin.pre_backward(closure_loss, model)
        window = model.trainer.accumulate_grad_batches if model.automatic_optimization else None
        weighted = self._sharded.scaled(loss, window)
        with self._sharded.backward_pass():
            plugin.backward(weighted, model, optimizer, *args, **kwargs)
        if model.automatic_optimization:
            self._sharded.end_training_step()
        return plugin.post_backward(loss, model)

    @override
    def block_backward_sync(self) -> contextlib.AbstractContextManager[None]:  # type: ignore[override]
        return self._sharded.accumulating()

    @override
    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], *args: Any, **kwargs: Any
    ) -> Any:
        if self._windows is not None:
            closure = self._windows.last_closure(closure, self._sharded.batch.window)
        with self._sharded.update():
            return super().optimizer_step(optimizer, closure, *args, **kwargs)

    @override
    def on_train_end(self) -> None:
        assert self._progress is not None
        self._sharded.end_training()
        self._progress.end()

    # Evaluation.

    def _begin_evaluation(self) -> None:
        trainer = self._module.trainer
        self._signals.listen()
        self._metrics.begin_loop()
        loaders = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
        samplers = [loader.batches for loader in rank_loaders(loaders)]
        is_tiny = [each is not None and each.is_on_every_rank for each in samplers]
        self._sharded.begin_evaluation(not trainer.predicting and any(is_tiny) and all(is_tiny))
        self._evaluation_steps = 0
        self._is_reseeded = is_freshly_seeded(self.root_device)

    def _end_evaluation(self) -> None:
        self._sharded.end_evaluation()

    on_validation_start = on_test_start = on_predict_start = _begin_evaluation
    on_validation_end = on_test_end = on_predict_end = _end_evaluation

    @override
    def validation_step(self, *args: Any, **kwargs: Any) -> STEP_OUTPUT:
        return self._evaluate("validate", super().validation_step, args, kwargs)

    @override
    def test_step(self, *args: Any, **kwargs: Any) -> STEP_OUTPUT:
        return self._evaluate("test", super().test_step, args, kwargs)

    @override
    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate("predict", super().predict_step, args, kwargs)

    def _evaluate(self, loop: str, step: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        loader_index = args[2] if len(args) > 2 else 0
        self._evaluation_steps += 1
        # A hook that seeds before each validation wants the same numbers each time.
        steps = self._evaluation_steps
        position = steps if self._is_reseeded else self._position(steps)
        samples = None if loop == "predict" else self._metrics.samples
        with self._sharded.step(args[0], loop, loader_index, position, samples):
            return made_whole(self._metrics.run_step(partial(step, *args, **kwargs)))

    # The collectives that Lightning and the user's code call.

    @override
    def reduce(self, tensor: Any, group: Any | None = None, reduce_op: Any = "mean") -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        if self._means_distinct_batches(group):
            return self._syncs.reduce(tensor, reduce_op)
        return super().reduce(tensor, group, reduce_op)

    @override
    def all_gather(
        self, tensor: Tensor, group: Any | None = None, sync_grads: bool = False
    ) -> Tensor:
        if self._means_distinct_batches(group):
            return self._syncs.all_gather(tensor, sync_grads)
        return super().all_gather(tensor, group, sync_grads)

    def _means_distinct_batches(self, group: Any) -> bool:
        # LightningModule.all_gather passes the world where the user names no group.
        return group in (None, dist.group.WORLD) and self._current_mesh is not None

    @property
    def _world_syncs(self) -> Syncs:
        """A model that an earlier Trainer call has sharded may have to be served in the wait."""
        return self._syncs if self._current_model is None else self._sharded.syncs

    @override
    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return decision if self._current_mesh is None else self._world_syncs.decide(decision, all)

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        has_mesh = self._current_mesh is not None
        with self._world_syncs.world_barrier() if has_mesh else contextlib.nullcontext():
            super().barrier(*args, **kwargs)

    @override
    def broadcast(self, obj: Any, src: int = 0) -> Any:
        if self._current_mesh is None:
            return super().broadcast(obj, src)
        return self._world_syncs.broadcast(obj, src)

    # Checkpoints.

    @property
    @override
    def checkpoint_io(self) -> CheckpointIO:
        if upstream.given_checkpoint_io(self) is None:
            self.checkpoint_io = ShardedCheckpointIO()
        return super().checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, io: CheckpointIO) -> None:
        upstream.set_checkpoint_io(self, io)

    @property
    def store(self) -> CheckpointStore:
        """What saves and loads: the checkpoint plugin, or a wrapper around one that is not ours."""
        self._current_store = store_for(self.checkpoint_io, self._current_store)
        return self._current_store

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        if self._current_mesh is None:  # in the parent of the ranks
            return super().lightning_module_state_dict()
        return self._sharded.state_dict()

    @override
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return self._sharded.optimizer_state(getattr(optimizer, "optimizer", optimizer))

    @override
    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any | None = None
    ) -> None:
        if self._current_mesh is None:  # in the parent of the ranks
            none_left_out: dict[str, Any] = {} if self.store.save_frozen else {FROZEN: {}}
            if notes := describe_hugging_face_models(self._module) | none_left_out:
                checkpoint[OWN_KEY] = notes
            self.store.save_checkpoint(checkpoint, filepath, storage_options)
            return
        notes = {}
        if self._progress is not None and "optimizer_states" in checkpoint:
            notes = self._progress.state(checkpoint)
            if self._windows is not None:
                self._windows.note_in(notes["position"])
        if self.is_global_zero:
            datamodule = self._module.trainer.datamodule  # type: ignore[attr-defined]
            notes |= describe_hugging_face_models(self._module, [datamodule])
        manager = self._current_model.manager if self._current_model else None
        checkpoints.save_checkpoint(
            checkpoint,
            filepath,
            self.store,
            self._mesh,
            manager,
            self._module,
            notes,
            storage_options,
        )
        if not self._has_said_how_to_load and self.store.writes_folder(filepath):
            self._has_said_how_to_load = True
            rank_zero_info(report.describe_loading(filepath, type(self._module).__name__))

    @override
    def remove_checkpoint(self, filepath: Any) -> None:
        self.store.remove_checkpoint(filepath)

    @override
    def load_checkpoint(
        self, checkpoint_path: Any, weights_only: bool | None = None
    ) -> dict[str, Any]:
        loaded = checkpoints.load_checkpoint(checkpoint_path, self.store, self._mesh, weights_only)
        hyperparameters.warn_of_other_values(self._module, loaded, checkpoint_path)
        return loaded

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        """Lightning calls this before `setup`. Callbacks load next, and must find the weights."""
        self._restore = Restore(checkpoint, strict)
        self._read_position(checkpoint)
        awaits_optimizers = self._is_fitting and not self._is_set_up
        self._set_up_model(self._module.trainer)
        self._restore.load_weights(self._sharded.manager, keeps_old=awaits_optimizers)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        trainer = self._module.trainer
        restore, self._restore = self._restore or Restore(checkpoint, strict=True), None
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        restore.load_optimizers(self._sharded.manager, trainer.optimizers, schedulers)
        upstream.rebuild_train_loader_on_next_use(trainer)
        if self._progress is not None:
            self._progress.restore_rng()
