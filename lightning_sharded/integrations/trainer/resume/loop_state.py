"""Edits to the counters of Lightning's fit loop, so that a resume goes on as the run would have."""

from typing import Any

from lightning.pytorch import Trainer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_sharded.integrations.trainer.upstream import count_stepped_batches

STAGES = ("ready", "started", "processed", "completed")
BATCHES = "epoch_loop.batch_progress"


def is_mid_epoch(loop: dict[str, Any]) -> bool:
    """Whether a saved fit loop had begun an epoch, and not reached its last batch."""
    return bool(loop[BATCHES]["current"]["processed"]) and not loop[BATCHES]["is_last_batch"]


def reopen_epoch(loop: dict[str, Any], epoch: int) -> None:
    """Mark the epoch as in progress in a saved fit loop.

    A run that `max_steps` stopped has closed its epoch, and would not return to it.
    """
    for counts in loop["epoch_progress"].values():
        counts.update(ready=epoch + 1, started=epoch + 1, processed=epoch, completed=epoch)


def close_epoch(loop: dict[str, Any], epoch: int) -> None:
    """Mark the epoch as finished in a saved fit loop.

    Lightning tells that an epoch is over by its count of batches, which a layout changes.
    """
    for counts in loop["epoch_progress"].values():
        counts.update(dict.fromkeys(STAGES, epoch + 1))
    total = loop[BATCHES]["total"]
    count_stepped_batches(loop, total["processed"] - total["completed"])
    total.update(dict.fromkeys(STAGES, total["processed"]))
    loop[BATCHES].update(current=dict.fromkeys(STAGES, 0), is_last_batch=False)


def undo_open_window(loop: dict[str, Any], size: int) -> int:
    """Take a saved fit loop back to its last optimizer step, and return by how many batches.

    A checkpoint does not hold the gradients of the batches since.
    """
    current: dict[str, int] = loop[BATCHES]["current"]
    undone = current["processed"] % size
    if undone or current["ready"] > current["processed"]:
        for counts in (current, loop[BATCHES]["total"]):
            counts.update(dict.fromkeys(STAGES, counts["processed"] - undone))
        loop[BATCHES]["is_last_batch"] = False
    return undone


def go_to_batch(trainer: Trainer, batch: int) -> None:
    """Make the fit loop count as if it had done this many batches of the epoch."""
    counts: Any = trainer.fit_loop.epoch_loop.batch_progress.current
    shift = batch - counts.processed
    for stage in STAGES:
        setattr(counts, stage, getattr(counts, stage) + shift)


def stop_restarting(trainer: Trainer, mid_epoch: bool) -> None:
    """End the fit loop's restart, during which it skips an epoch's ReduceLROnPlateau step."""
    trainer.fit_loop.restarting = False
    trainer.fit_loop.epoch_loop.restarting = mid_epoch


def due_plateau_steps(trainer: Trainer, epoch: int) -> dict[int, float]:
    """Return the metric for each plateau scheduler that has yet to step for this epoch.

    Lightning saves an epoch's checkpoint before it steps these schedulers.
    """
    if trainer.fit_loop.epoch_progress.current.completed > epoch:
        return {}
    return {
        index: float(trainer.callback_metrics[config.monitor])
        for index, config in enumerate(trainer.lr_scheduler_configs)
        if config.reduce_on_plateau
        and config.interval == "epoch"
        and (epoch + 1) % config.frequency == 0
        and config.monitor in trainer.callback_metrics
    }


def take_plateau_steps(trainer: Trainer, due: dict[int, float]) -> None:
    """Step the schedulers as `due_plateau_steps` found at the save."""
    for index, config in enumerate(trainer.lr_scheduler_configs):
        if index in due and isinstance(config.scheduler, ReduceLROnPlateau):
            trainer.lightning_module.lr_scheduler_step(config.scheduler, due[index])
