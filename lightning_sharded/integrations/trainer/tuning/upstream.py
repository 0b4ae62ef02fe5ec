"""The private names of Lightning that the search for a batch size uses. Each has a test."""

import copy
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BatchSizeFinder
from lightning.pytorch.loops.progress import _BaseProgress
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from lightning.pytorch.utilities.exceptions import _TunerExitException

_REFUSING_MODULES = (".tuner.tuning", ".callbacks.batch_size_finder")


class _Connector(_AcceleratorConnector):
    @property
    def is_distributed(self) -> bool:
        """The Tuner and the callback ask only to refuse, and have no hook for a strategy."""
        frame: Any = inspect.currentframe()
        asker = frame.f_back.f_globals.get("__name__", "")
        return not asker.endswith(_REFUSING_MODULES) and super().is_distributed


def allow_search() -> None:
    """Let the Trainer whose constructor is running accept a search for a batch size."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "_lazy_init_strategy":
            if type(connector := frame.f_locals["self"]) is _AcceleratorConnector:
                connector.__class__ = _Connector
            return
        frame = frame.f_back


class Search(NamedTuple):
    """The arguments of a `BatchSizeFinder`. With `is_tuners`, the Trainer's call ends after it."""

    mode: str
    steps: int
    first: int
    trials: int
    attribute: str
    margin: float
    largest: int
    is_tuners: bool


def search_of(finder: BatchSizeFinder) -> Search:
    """Return what the callback was given."""
    sizes = finder._steps_per_trial, finder._init_val, finder._max_trials
    limits = finder._margin, finder._max_val
    return Search(finder._mode, *sizes, finder._batch_arg_name, *limits, finder._early_exit)


def end_tuners_call() -> None:
    """Leave the Trainer's call, as the Tuner expects."""
    raise _TunerExitException


def active_loop(trainer: Trainer) -> Any:
    """Return the loop of the current stage."""
    return trainer._active_loop


def loaded_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """Return the checkpoint that a fit is about to resume from, or an empty dict."""
    return trainer._checkpoint_connector._loaded_checkpoint


def samples_in(loop: Any) -> int | None:
    """Return the length of the dataset that the loop has loaded, if it has one."""
    try:
        return int(loop._combined_loader._dataset_length())
    except (AttributeError, NotImplementedError):
        return None


def keep_loops(trainer: Trainer, loop: Any) -> Callable[[], None]:
    """Return a function that puts the loop and its inner ones back, with no loader and no logs.

    Their own `load_state_dict` would leave them as after a resume.
    """
    loops = [loop]
    if loop is trainer.fit_loop:
        inner = loop.epoch_loop
        loops += [inner, inner.val_loop, inner.automatic_optimization, inner.manual_optimization]
    # The strategy's wrappers of methods are its own to undo.
    kept = [{k: v for k, v in vars(each).items() if not callable(v)} for each in loops]
    loaders = "_combined_loader", "_data_fetcher"
    metrics = dict(trainer.callback_metrics)

    def put_back() -> None:
        for each, attributes in zip(loops, kept, strict=True):
            if getattr(each, "_data_fetcher", None) is not None:
                each._data_fetcher.teardown()
            for name, value in attributes.items():
                is_changed_in_place = isinstance(value, _BaseProgress | list)
                vars(each)[name] = copy.deepcopy(value) if is_changed_in_place else value
            vars(each).update({name: None for name in loaders if name in attributes})
            if "_module_mode" in attributes:
                each._module_mode = copy.copy(each._module_mode)
                each._module_mode.mode = dict(each._module_mode.mode)
            if attributes.get("_results") is not None:
                each._results.clear()
        trainer._logger_connector.reset_metrics()
        trainer._logger_connector._callback_metrics.update(metrics)

    return put_back
