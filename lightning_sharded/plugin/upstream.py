"""The private names of Lightning that we use. tests/test_upstream.py holds each to its meaning."""

import copy
from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.core.optimizer import _init_optimizers_and_lr_schedulers
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer
from torch.utils.data import DataLoader


def set_device_mesh(module: LightningModule, mesh: DeviceMesh) -> None:
    module._device_mesh = mesh


def optimizers_of(module: LightningModule) -> list[Optimizer]:
    """From whichever form `configure_optimizers` returns."""
    return _init_optimizers_and_lr_schedulers(module)[0]


def rebuild_train_loader_on_next_use(trainer: Trainer) -> None:
    """`estimated_stepping_batches` builds the loader before the checkpoint's position is known."""
    trainer.fit_loop._combined_loader = None


def set_sampler_injection(trainer: Trainer, enabled: bool) -> bool:
    """Change `use_distributed_sampler`, and return what it was."""
    connector = trainer._accelerator_connector
    before, connector.use_distributed_sampler = connector.use_distributed_sampler, enabled
    return before


def loader_with(loader: DataLoader[Any], **attributes: Any) -> DataLoader[Any]:
    """A copy, made without the constructor, whose arguments a subclass may have changed."""
    changed = copy.copy(loader)
    vars(changed).update(attributes, _iterator=None)
    return changed


def unwrap_index_recorder(batch_sampler: Any) -> Any:
    """In predict, Lightning wraps the batch sampler to record the indices that it gives."""
    return getattr(batch_sampler, "_batch_sampler", None)


def check_overflow_with(scaler: Any, replacement: Any) -> None:
    """Put `replacement(original, optimizer, *args)` in place of the scaler's look at gradients."""
    original = type(scaler)._unscale_grads_.__get__(scaler)
    scaler._unscale_grads_ = lambda *args: replacement(original, *args)


def before_each_training_batch(trainer: Trainer, action: Callable[[], None]) -> None:
    """In place of the broadcast by which Lightning asks for a SIGTERM, past the strategy."""
    vars(trainer.fit_loop.epoch_loop)["_broadcast_sigterm_tensor"] = action


def earlier_handler(trainer: Trainer, number: int) -> Any:
    """What handled the signal before this Trainer call."""
    return trainer._signal_connector._original_handlers.get(number)


def note_sigterm(trainer: Trainer) -> None:
    trainer._signal_connector.received_sigterm = True
