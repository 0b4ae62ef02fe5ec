"""Telling from a Trainer's hooks and settings where only Lightning's own code will run."""

import inspect
from collections.abc import Iterable

from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_sharded.optim.local_step import can_step_on_shards
from lightning_sharded.optim.upstream import has_step_hooks
from lightning_sharded.runtime.forecast import Forecast

BEFORE_BACKWARD = ("on_before_zero_grad", "optimizer_zero_grad", "on_before_backward")
BEFORE_UPDATE = (
    *("on_after_backward", "on_before_optimizer_step", "optimizer_step"),
    *("configure_gradient_clipping", "clip_gradients"),
)
BEFORE_NEXT_STEP = (
    *("lr_scheduler_step", "on_train_batch_end", "on_train_batch_start"),
    *("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"),
)
_LIBRARIES = ("lightning.pytorch.", "pytorch_lightning.", "lightning_sharded.integrations.")


def forecast_of(trainer: Trainer, stepping: Optimizer | None, needs_meeting: bool) -> Forecast:
    """Return what follows the backward pass that is ending.

    Args:
        stepping: The optimizer whose closure this is, or None in the middle of a window.
        needs_meeting: Whether the ranks must meet before the next batch, as after a signal.
    """
    module, plugins = trainer.lightning_module, (trainer.strategy, trainer.precision_plugin)
    if not (module.automatic_optimization and all(_is_from_library(type(p)) for p in plugins)):
        return Forecast()
    plain_update = _has_no_hooks(trainer, BEFORE_UPDATE) and (
        stepping is None or (can_step_on_shards(stepping) and not has_step_hooks(stepping))
    )
    is_plain = plain_update and _has_no_hooks(trainer, BEFORE_NEXT_STEP) and not needs_meeting
    is_plain = is_plain and all(_is_from_library(type(logger)) for logger in trainer.loggers)
    epoch, following = next_batch_of(trainer)
    return Forecast(
        plain_update=plain_update and stepping is not None,
        plain_zero_grad=_has_no_hooks(trainer, BEFORE_BACKWARD),
        next_batch=(epoch, following) if is_plain and _goes_by_batches(trainer) else None,
        next_opens_window=following % trainer.accumulate_grad_batches == 0,
        state=(
            *(trainer.is_last_batch, trainer.should_stop),
            *(trainer.num_training_batches, trainer.val_check_batch),
        ),
    )


def augments_on_device(trainer: Trainer) -> bool:
    """Whether the user's code runs as a batch moves to the device."""
    return not _has_no_hooks(trainer, ("transfer_batch_to_device", "on_after_batch_transfer"))


def next_batch_of(trainer: Trainer) -> tuple[int, int]:
    """Return the epoch, and the index of the batch that the Trainer fetches next."""
    return trainer.current_epoch, trainer.fit_loop.epoch_loop.batch_idx + 1


def _goes_by_batches(trainer: Trainer) -> bool:
    """Whether no rank's own clock starts a validation, and the loop knows its last batch."""
    arguments = inspect.signature(trainer.lightning_module.training_step).parameters
    is_counted = trainer.val_check_batch is not None
    return is_counted and "dataloader_iter" not in arguments


def _has_no_hooks(trainer: Trainer, names: Iterable[str]) -> bool:
    owners = trainer.lightning_module, trainer.datamodule, *trainer.callbacks  # type: ignore[attr-defined]
    hooks = (getattr(owner, name, None) for name in names for owner in owners)
    return all(hook is None or _is_from_library(hook) for hook in hooks)


def _is_from_library(code: object) -> bool:
    return (getattr(code, "__module__", None) or "").startswith(_LIBRARIES)
