"""The private names of Lightning that we use. Each has a test."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from lightning.fabric.utilities.imports import _IS_INTERACTIVE
from lightning.fabric.utilities.throughput import Throughput
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ThroughputMonitor, WeightAveraging
from lightning.pytorch.callbacks.throughput_monitor import _plugin_to_compute_dtype
from lightning.pytorch.core.optimizer import _init_optimizers_and_lr_schedulers
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.strategies.launchers.multiprocessing import _WorkerOutput
from lightning.pytorch.trainer.connectors.logger_connector.result import (
    _ResultCollection,
    _ResultMetric,
    _Sync,
)
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from lightning_sharded.init.aliases import restoring_aliases

S = TypeVar("S", bound=DDPStrategy)
C = TypeVar("C", bound=type)


def set_device_mesh(module: LightningModule, mesh: DeviceMesh) -> None:
    """Set what `LightningModule.device_mesh` returns."""
    module._device_mesh = mesh


def throughputs_of(monitor: ThroughputMonitor) -> dict[Any, Throughput]:
    """Return the monitor's own dict of what computes the rates of each stage."""
    return monitor._throughputs


def average_of(callback: WeightAveraging) -> torch.nn.Module | None:
    """Return the callback's `AveragedModel`, or None before its first fit."""
    return callback._average_model


def stock_transfers_of(callback: WeightAveraging) -> list[str]:
    """Return the names of its methods that write the average to the model, unless overridden."""
    names = "_swap_models", "_copy_average_to_current"
    return [n for n in names if getattr(type(callback), n) is getattr(WeightAveraging, n)]


def compute_dtype(trainer: Trainer) -> torch.dtype:
    """Return the dtype of the matrix products under the Trainer's precision."""
    return _plugin_to_compute_dtype(trainer.precision_plugin)


def optimizers_of(module: LightningModule) -> list[Optimizer]:
    """Call `configure_optimizers`, and return the optimizers from any form of its result."""
    return _init_optimizers_and_lr_schedulers(module)[0]


def rebuild_train_loader_on_next_use(trainer: Trainer) -> None:
    """Have the Trainer build its training loader again.

    `estimated_stepping_batches` builds the loader before the checkpoint's position is known.
    """
    trainer.fit_loop._combined_loader = None


def set_sampler_injection(trainer: Trainer, enabled: bool) -> bool:
    """Change `use_distributed_sampler`, and return what it was."""
    connector = trainer._accelerator_connector
    before, connector.use_distributed_sampler = connector.use_distributed_sampler, enabled
    return before


def unwrap_index_recorder(batch_sampler: Any) -> Any:
    """Return the batch sampler inside the wrapper that `predict` puts around it, or None."""
    return getattr(batch_sampler, "_batch_sampler", None)


def before_each_training_batch(trainer: Trainer, action: Callable[[], None]) -> None:
    """Call `action` in place of the broadcast by which Lightning asks for a SIGTERM."""
    vars(trainer.fit_loop.epoch_loop)["_broadcast_sigterm_tensor"] = action


def earlier_handler(trainer: Trainer, number: int) -> Any:
    """Return what handled the signal before this Trainer call."""
    return trainer._signal_connector._original_handlers.get(number)


def note_sigterm(trainer: Trainer) -> None:
    """Set `trainer.received_sigterm`."""
    trainer._signal_connector.received_sigterm = True


def around_epoch_metrics(
    trainer: Trainer, after_batches: Callable[[], None], after_hooks: Callable[[], None]
) -> None:
    """Call these before the metrics of an epoch or of one loader can be computed.

    One comes before the hooks of the epoch's end, and one after them.
    """
    connector = trainer._logger_connector
    for name, action in (("epoch_end_reached", after_batches), ("on_epoch_end", after_hooks)):
        vars(connector)[name] = partial(_in_turn, action, _unpatched(connector, name))


def around_batches(
    trainer: Trainer, begin: Callable[[Any, int | None], None], end: Callable[[], None]
) -> None:
    """Call `begin(batch, loader_index)` before a batch's first hook, and `end` after its last."""
    connector = trainer._logger_connector
    original: Callable[..., None] = _unpatched(connector, "on_batch_start")

    def on_batch_start(batch: Any, dataloader_idx: int | None = None) -> None:
        original(batch, dataloader_idx)
        begin(batch, dataloader_idx)

    vars(connector)["on_batch_start"] = on_batch_start
    vars(connector)["on_batch_end"] = partial(_in_turn, end, _unpatched(connector, "on_batch_end"))


def after_each_optimization(trainer: Trainer, edit: Callable[[dict[str, Any]], None]) -> None:
    """Call `edit` on the outputs of automatic optimization, before `on_train_batch_end` does."""
    loop = trainer.fit_loop.epoch_loop.automatic_optimization
    original: Callable[..., dict[str, Any]] = _unpatched(loop, "run")

    def run(*args: Any) -> dict[str, Any]:
        edit(outputs := original(*args))
        return outputs

    vars(loop)["run"] = run


def stepped_batches(trainer: Trainer) -> int:
    """Return the count by which the Trainer decides when to call its loggers."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


SET_BY_LOGGING = ("_metric_attributes",)
"""The attributes that `self.log` may set on its module."""


class LogCall(NamedTuple):
    """A call of `self.log`, but for its value and its batch size."""

    loop: int  # an index into `_all_results`
    loader: int | None
    hook: str
    name: str
    reduction: str
    on_step: bool
    on_epoch: bool
    others: tuple[tuple[str, Any], ...]

    @property
    def key(self) -> str:
        """That of its result."""
        has_suffix = self.loader is not None and dict(self.others)["add_dataloader_idx"]
        return f"{self.hook}.{self.name}" + (f".{self.loader}" if has_suffix else "")


def _all_results(trainer: Trainer) -> list[_ResultCollection]:
    fit = trainer.fit_loop.epoch_loop
    return [loop._results for loop in (fit, fit.val_loop, trainer.validate_loop, trainer.test_loop)]


def around_log(trainer: Trainer, around: Callable[[LogCall, Any, int | None, bool], None]) -> None:
    """Have `self.log` call `around(call, value, batch_size, sync_dist)`, which must call `log`.

    Calls that name their own ranks stay Lightning's.
    """

    def replaced(loop: int, hook: str, name: str, value: Any, **options: Any) -> None:
        results = _all_results(trainer)[loop]
        if options["rank_zero_only"] or options["sync_dist_group"] is not None:
            type(results).log(results, hook, name, value, **options)
            return
        reduce = options.pop("reduce_fx")
        reduction = str(getattr(reduce, "__name__", reduce)).lower()
        levels = options.pop("on_step"), options.pop("on_epoch")
        batch_size, is_synced = options.pop("batch_size"), options.pop("sync_dist")
        del options["sync_dist_fn"]
        others = tuple(options.items())
        call = LogCall(loop, results.dataloader_idx, hook, name, reduction, *levels, others)
        around(call, value, batch_size, is_synced)

    for loop, results in enumerate(_all_results(trainer)):
        vars(results)["log"] = partial(replaced, loop)


def log(trainer: Trainer, call: LogCall, value: Any, batch_size: Any) -> Any:
    """Log a value as it is, with no sync and no advice to sync. Return its batch size."""
    results = _all_results(trainer)[call.loop]
    loader, results.dataloader_idx = results.dataloader_idx, call.loader
    levels = {"on_step": call.on_step, "on_epoch": call.on_epoch, "reduce_fx": call.reduction}
    try:
        options: dict[str, Any] = levels | dict(call.others) | {"batch_size": batch_size}
        type(results).log(results, call.hook, call.name, value, sync_dist=True, **options)
    finally:
        results.dataloader_idx = loader
    result = results[call.key]
    return results._extract_batch_size(result, batch_size, result.meta)


def logged_state(trainer: Trainer, call: LogCall) -> dict[str, Any] | None:
    """Return what the call's result has added up so far, or None if it is the first."""
    result = _all_results(trainer)[call.loop].get(call.key)
    return None if result is None else result.metric_state


def restore_logged_state(trainer: Trainer, loop: int, key: str, state: Any) -> None:
    """Take back what was logged since `logged_state`."""
    result = _all_results(trainer)[loop][key]
    if state is None:
        result.reset()
    vars(result).update(state or {}, _computed=None)


def step_value(trainer: Trainer, call: LogCall) -> torch.Tensor | None:
    """Return what a logged torchmetrics object gave for this step, if that is logged."""
    value = _all_results(trainer)[call.loop][call.key]._forward_cache if call.on_step else None
    return value if isinstance(value, torch.Tensor) and value.numel() == 1 else None


def show_value(trainer: Trainer, call: LogCall, value: torch.Tensor) -> None:
    """Have callbacks and loggers see this value for the call, with nothing added up."""
    results = _all_results(trainer)[call.loop]
    if (result := results.get(call.key)) is None:
        return
    if not call.on_step:
        result._computed = value
        return
    result._forward_cache, result.has_reset = value, False
    if results.training:  # Once the batch has ended, the Trainer does not look at it again.
        names = results._forked_name(result, on_step=True)
        trainer._logger_connector._callback_metrics.update(dict.fromkeys(names, value))


def around_ends_of_loaders(
    trainer: Trainer, around: Callable[[int | None, Callable[[int], None]], None]
) -> None:
    """Call `around(index, end_loader)` as an evaluation loop leaves a loader, and last with None.

    `end_loader(index)` computes that loader's metrics.
    """
    for loop in (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
        end_loader = partial(_end_loader, loop)
        vars(loop)["_store_dataloader_outputs"] = partial(_leave_loader, loop, around, end_loader)
        last = partial(around, None, end_loader)
        vars(loop)["on_run_end"] = partial(_in_turn, last, _unpatched(loop, "on_run_end"))


def _unpatched(owner: object, name: str) -> Callable[[], Any]:
    return partial(getattr(type(owner), name), owner)


def _in_turn(first: Callable[[], None], second: Callable[[], Any]) -> Any:
    first()
    return second()


def _leave_loader(loop: Any, around: Any, end_loader: Any) -> None:
    around(loop._results.dataloader_idx or 0, end_loader)


def _end_loader(loop: Any, index: int) -> None:
    has_several = loop._is_sequential and loop.num_dataloaders > 1
    loop._results.dataloader_idx = index if has_several else None
    _unpatched(loop, "_store_dataloader_outputs")()


def metrics_awaiting_sync(trainer: Trainer) -> dict[str, Any]:
    """Describe each logged torchmetrics object that is computed next."""
    results = trainer._results
    return {
        key: replace(metric.meta, _sync=None)
        for key, metric in (results.valid_items() if results is not None else ())
        if not metric.is_tensor and metric.meta.metric_attribute is not None
        if metric.meta.on_epoch and metric._computed is None
    }


def await_sync_of(trainer: Trainer, wanted: dict[str, Any]) -> None:
    """Make these the torchmetrics objects that are computed next, in this order."""
    results, module = trainer._results, trainer.lightning_module
    assert results is not None
    for key, meta in wanted.items():
        metric = results.pop(key, None)
        if metric is None:
            meta.sync = _Sync(_Sync.no_op, True)
            metric = _ResultMetric(meta, False).to(trainer.strategy.root_device)
        metric.value = module.get_submodule(meta.metric_attribute)
        metric.has_reset, metric._computed = False, None
        metric._update_count = max(metric._update_count, 1)  # or it would warn of having no value
        results[key] = metric


def syncs_batchnorm(strategy: DDPStrategy) -> bool:
    """Whether the Trainer was given `sync_batchnorm=True`."""
    return strategy._layer_sync is not None


def given_checkpoint_io(strategy: DDPStrategy) -> CheckpointIO | None:
    """Return the plugin that the user gave. The public property makes one up if there is none."""
    return strategy._checkpoint_io


def set_checkpoint_io(strategy: DDPStrategy, io: CheckpointIO) -> None:
    """Store the plugin where `given_checkpoint_io` finds it."""
    strategy._checkpoint_io = io


def compiler_context(module: LightningModule) -> Any:
    """Return dynamo's context if the Trainer was given `torch.compile(module)`, or else None."""
    return module._compiler_ctx["dynamo_ctx"] if module._compiler_ctx else None


def is_interactive() -> bool:
    """Whether this is a notebook or Python's prompt."""
    return _IS_INTERACTIVE


def before_each_fetch(trainer: Trainer, action: Callable[[], None]) -> None:
    """Call `action` before a training batch is taken from the loaders, but for a fit's first."""
    loop = trainer.fit_loop.epoch_loop
    vars(loop)["_on_before_fetch"] = partial(_in_turn, action, _unpatched(loop, "_on_before_fetch"))


def has_fetched_ahead(trainer: Trainer) -> bool:
    """Whether the Trainer holds a batch for later, as it does for a loader with no length."""
    return bool(getattr(trainer.fit_loop._data_fetcher, "batches", None))


def fetches_ahead(trainer: Trainer) -> bool:
    """Whether the Trainer takes each training batch from its loaders one step early."""
    fetcher: Any = trainer.fit_loop._data_fetcher
    return hasattr(fetcher, "batches") and fetcher.length is None


def steps_fetch_for_themselves(trainer: Trainer) -> bool:
    """Whether `training_step` takes a `dataloader_iter`."""
    return not hasattr(trainer.fit_loop._data_fetcher, "batches")


def training_iterators(trainer: Trainer) -> list[Any]:
    """Return the iterators from which the Trainer takes its training batches."""
    combined: Any = trainer.fit_loop._combined_loader
    return [] if combined._iterator is None else list(combined._iterator.iterators)


def cycles_loaders(trainer: Trainer) -> bool:
    """Whether a training loader starts again if it ends before the others."""
    combined: Any = trainer.fit_loop._combined_loader
    return bool(combined._mode == "max_size_cycle")


def with_launch_hook(cls: type[S]) -> type[S]:
    """Decorate a strategy class, so that the Trainer calls more of its methods.

    Its constructor calls `before_launch()`. Each rank of each run calls
    `run_in_rank(trainer, run)`, which must return what `run()` does.
    Where a parent starts all ranks, each calls `weights_for_parent()` last, and the parent calls
    `load_weights_of_ranks(path)` with what its first rank returned, unless that is None.
    """

    def configure_launcher(strategy: Any) -> None:
        strategy.before_launch()
        DDPStrategy._configure_launcher(strategy)
        launcher = strategy.launcher
        launcher.launch = partial(_launch, _unpatched(launcher, "launch"))
        if strategy._start_method != "popen":
            vars(launcher)["_collect_rank_zero_results"] = partial(_collect, launcher)
            vars(launcher)["_recover_results_in_main_process"] = partial(_recover, launcher)

    cls._configure_launcher = configure_launcher  # type: ignore[assignment, method-assign]
    return cls


def _launch(
    launch: Callable[..., Any], function: Any, *args: Any, trainer: Trainer, **kwargs: Any
) -> Any:
    if start_method_of(trainer.strategy) == "spawn":  # type: ignore[arg-type]
        function = restoring_aliases(function, (args, kwargs))
    return launch(partial(_run_in_rank, trainer, function), *args, trainer=trainer, **kwargs)


def _run_in_rank(trainer: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return trainer.strategy.run_in_rank(trainer, partial(function, *args, **kwargs))


def _collect(launcher: Any, trainer: Any, results: Any) -> Any:
    best = getattr(trainer.checkpoint_callback, "best_model_path", None)
    path = trainer.strategy.weights_for_parent()
    return _WorkerOutput(best, path, trainer.state, results, launcher.get_extra_results(trainer))


def _recover(launcher: Any, output: Any, trainer: Any) -> None:
    if output.weights_path is not None:
        trainer.strategy.load_weights_of_ranks(output.weights_path)
    recover: Callable[..., None] = _unpatched(launcher, "_recover_results_in_main_process")
    recover(output._replace(weights_path=None), trainer)


def start_method_of(strategy: DDPStrategy) -> str:
    """Return the `start_method` that the strategy was given."""
    return strategy._start_method


def around_choice_of_checkpoint(
    trainer: Trainer, begin: Callable[[Any, Any], Any], finish: Callable[[Any, bool | None], Any]
) -> None:
    """Resolve `ckpt_path` in two steps.

    `begin(given, lightnings)` runs before the ranks are connected. `lightnings()` makes Lightning's
    choice, which no longer looks for `hpc_ckpt_`. `finish(begun, weights_only)` returns the path,
    after the `setup` hooks.
    """
    connector = trainer._checkpoint_connector
    parse: Callable[..., Any] = _unpatched(connector, "_parse_ckpt_path")
    resume: Callable[..., None] = _unpatched(connector, "resume_start")

    def parse_path(run: Any, given: Any, **options: Any) -> Any:
        return begin(given, partial(parse, run, given, **options))

    def resume_start(checkpoint_path: Any = None, weights_only: bool | None = None) -> None:
        resume(finish(checkpoint_path, weights_only), weights_only)

    vars(connector).update(_parse_ckpt_path=parse_path, resume_start=resume_start)
    vars(connector)["_CheckpointConnector__max_ckpt_version_in_folder"] = lambda *_: None


def name_saves_for_requeue(trainer: Trainer, path_in: Callable[[Any], str]) -> None:
    """Have SLURM's requeue signal save to `path_in(default_root_dir)`."""
    vars(trainer._checkpoint_connector)["hpc_save_path"] = path_in


def around_choice_to_validate(trainer: Trainer, agree: Callable[[bool], bool]) -> None:
    """If `val_check_interval` is a time, validate after a batch only if `agree(own)` says so."""
    loop = trainer.fit_loop.epoch_loop
    is_due: Callable[..., bool] = _unpatched(loop, "_should_check_val_fx")
    if trainer._val_check_time_interval is not None:  # type: ignore[attr-defined]
        vars(loop)["_should_check_val_fx"] = lambda fetcher: agree(is_due(fetcher))


def count_stepped_batches(fit_loop_state: dict[str, Any], count: int) -> None:
    """Add to a saved fit loop's count of batches, which loggers take for the step."""
    fit_loop_state["epoch_loop.state_dict"]["_batches_that_stepped"] += count


def log_model_of(logger: Logger) -> bool | str:
    """Return the `log_model` that the logger was given, or False if it takes none."""
    return getattr(logger, "_log_model", False)


def is_built_by_cli(module: LightningModule) -> bool:
    """Whether LightningCLI has noted in the hyperparameters that it built the module."""
    return "_instantiator" in module.hparams


def without_instantiator(hyperparameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy without that note."""
    return {name: value for name, value in hyperparameters.items() if name != "_instantiator"}


def class_path_in(hyperparameters: Mapping[str, Any]) -> str | None:
    """Return the module's class as LightningCLI has noted it, if a config named it."""
    return hyperparameters.get("_class_path")


def without_loading_ckpt_path(cli: C) -> C:
    """Decorate a LightningCLI class, so that it loads no checkpoint for its hyperparameters."""
    cli._parse_ckpt_path = lambda _: None  # type: ignore[attr-defined]
    return cli
