"""The search for a batch size, in place of Lightning's own, which serves only one process."""

from bisect import bisect_right
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import BatchSizeFinder
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.parsing import lightning_getattr
from torch import OutOfMemoryError

from lightning_sharded.comm.agreement import extremes
from lightning_sharded.comm.layout import divisors
from lightning_sharded.comm.rng import rng_state, set_rng_state
from lightning_sharded.integrations.trainer.tuning import upstream
from lightning_sharded.integrations.trainer.tuning.trials import Trials
from lightning_sharded.integrations.trainer.upstream import start_method_of
from lightning_sharded.runtime.options.global_batch_size import accumulation_for
from lightning_sharded.runtime.sharded_model import ShardedModel, sharded_model_of

_RANDOM_STATE = "_sharded2d_random_state"


def take_over_finders(trainer: Any) -> None:
    """Have each `BatchSizeFinder` of this Trainer search on all ranks together."""
    for finder in trainer.callbacks:
        if isinstance(finder, BatchSizeFinder):
            if (
                upstream.search_of(finder).is_tuners
                and start_method_of(trainer.strategy) != "popen"
            ):
                raise ValueError(
                    "Tuner.scale_batch_size cannot return a size from spawned or forked ranks. "
                    "Use Trainer(callbacks=[BatchSizeFinder()]), which goes on to train with it."
                )
            vars(finder)["scale_batch_size"] = partial(_scale_batch_size, finder)
    note_random_state(trainer, is_model_made=False)


def note_random_state(trainer: Any, is_model_made: bool) -> None:
    """Note the state to go back to after the Tuner's call, whose set-up the next call repeats.

    That is the one at the call's start, but for `configure_model`, which draws only once.
    """
    if is_model_made and not is_overridden("configure_model", trainer.lightning_module):
        return
    for finder in trainer.callbacks:
        if isinstance(finder, BatchSizeFinder):
            vars(finder)[_RANDOM_STATE] = rng_state(trainer.strategy.root_device)


def _scale_batch_size(finder: BatchSizeFinder, trainer: Trainer, module: LightningModule) -> None:
    search, sharded = upstream.search_of(finder), sharded_model_of(module)
    if sharded is None:  # A later Trainer with another strategy has the callback.
        type(finder).scale_batch_size(finder, trainer, module)
        return
    if trainer.fast_dev_run:  # type: ignore[attr-defined]
        rank_zero_warn("The search for a batch size is skipped, since fast_dev_run is on.")
        finder.optimal_batch_size = None
    else:
        _require_start(trainer)
        trials = Trials(trainer, sharded, search)
        size: Any = lightning_getattr(module, search.attribute)
        try:
            size = _search(trials, search, sharded, _allowed_sizes(trainer, sharded, search))
        except OutOfMemoryError:  # on all ranks
            trials.finish(size)
            raise
        trials.finish(size)
        finder.optimal_batch_size = size
        rank_zero_info(f"The search has chosen {search.attribute}={size} for each rank.")
    if search.is_tuners:
        set_rng_state(vars(finder)[_RANDOM_STATE], sharded.mesh.device)
        upstream.end_tuners_call()


def _require_start(trainer: Trainer) -> None:
    is_in_fit = trainer.state.fn == "fit"
    epochs = trainer.fit_loop.epoch_progress.current
    if is_in_fit and (not trainer.training or epochs.ready > epochs.completed):
        raise ValueError(
            "The search for a batch size cannot run in the middle of a fit. Search in "
            "on_fit_start, as BatchSizeFinder does, and call fit again for each later search."
        )


def _allowed_sizes(trainer: Trainer, sharded: ShardedModel, search: upstream.Search) -> list[int]:
    samples, ranks = sharded.settings.global_batch_size, sharded.mesh.distinct_batches.size
    if samples is None or not trainer.training:
        return list(range(1, search.largest + 1))
    accumulation_for(samples, 1, ranks)  # It raises if no size can work.
    return [size for size in divisors(samples // ranks) if size <= search.largest]


def _search(
    trials: Trials, search: upstream.Search, sharded: ShardedModel, sizes: list[int]
) -> int:
    """Double the size until it fails, or halve it until it fits. "binsearch" then narrows it."""
    has_all_sizes, mesh = len(sizes) == search.largest, sharded.mesh
    best, successes, has_failed = 0, 0, False
    size = _nearest(sizes, search.first)
    while True:  # `sizes` are those that are still worth a trial.
        is_fit = trials.fits(size)
        rank_zero_info(f"Batch size {size} {'fits' if is_fit else 'runs out of memory'}.")
        if is_fit:
            best, successes = size, successes + 1
            samples = extremes(trials.samples or 2**62, mesh.world.control)[0]
            sizes = [each for each in sizes if size < each <= samples // mesh.distinct_batches.size]
        else:
            has_failed, sizes = True, [each for each in sizes if each < size]
        is_bracketed = has_failed and best > 0
        if not sizes or successes >= search.trials or (is_bracketed and search.mode == "power"):
            break
        if is_bracketed:
            size = sizes[len(sizes) // 2]
        else:
            size = _nearest(sizes, 2 * size if is_fit else size // 2)
    if not best:
        raise OutOfMemoryError(
            f"The search found no batch that fits in memory, not even {search.attribute}={size}."
        )
    has_margin = search.mode == "binsearch" and has_all_sizes
    return max(int(best * (1 - search.margin)), 1) if has_margin else best


def _nearest(sizes: list[int], wanted: int) -> int:
    """Return the largest size that is at most `wanted`, or else the smallest."""
    return sizes[max(bisect_right(sizes, wanted) - 1, 0)]
