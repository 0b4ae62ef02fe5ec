"""Keeping the average of Lightning's `WeightAveraging` sharded.

The callback's own code runs, on tensors that act as whole ones. Its `setup` waits until the model
is sharded, so that the copy which it makes is sharded too. Its loops over all weights run as an
optimizer's step does, where elementwise operations stay on the shards. Packed weights and constant
integers keep their values.

For the length of a Trainer call, attributes of the callback object hide the methods of its class.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from types import MethodType
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn

from lightning_sharded.checkpoint.names import canonical
from lightning_sharded.checkpoint.tree import CURRENT_WEIGHTS
from lightning_sharded.comm.lockstep.labels import Label
from lightning_sharded.data.randomness import drawing_alike
from lightning_sharded.integrations.trainer import upstream
from lightning_sharded.runtime.sharded_model import sharded_model_around
from lightning_sharded.runtime.state.restore import sharded_copy_of
from lightning_sharded.sharding.manager import ParameterManager


@dataclass
class _Wrapper:
    """Stands for a method of one object, and calls `around(method, ...)`. It can be pickled."""

    method: Callable[..., Any]
    around: Callable[..., Any]
    hides_attribute: bool  # The object had its own, and not only that of its class.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.around(self.method, *args, **kwargs)


def _wrap(owner: object, name: str, around: Callable[..., Any]) -> None:
    vars(owner)[name] = _Wrapper(getattr(owner, name), around, name in vars(owner))


def _unwrap(owner: object) -> None:
    for name, wrapper in list(vars(owner).items()):
        if isinstance(wrapper, _Wrapper):
            del vars(owner)[name]
            if wrapper.hides_attribute:
                vars(owner)[name] = wrapper.method


def _callbacks_of(trainer: Trainer) -> list[WeightAveraging]:
    return [c for c in trainer.callbacks if isinstance(c, WeightAveraging)]  # type: ignore[attr-defined]


def postpone_setup(trainer: Trainer) -> None:
    """Keep the callbacks from copying the whole model. Call it before the `setup` hooks."""
    release(trainer)
    if trainer.state.fn == TrainerFn.FITTING:
        for callback in _callbacks_of(trainer):
            _wrap(callback, "setup", _PostponedSetup())


def set_up(trainer: Trainer) -> None:
    """Let the callbacks copy the model, which is sharded by now. All ranks must call it."""
    for callback in _callbacks_of(trainer):
        setup = vars(callback).get("setup")
        _unwrap(callback)
        if isinstance(setup, _Wrapper) and isinstance(setup.around, _PostponedSetup):
            setup.around.run(callback, trainer)
        _wrap(callback, "on_load_checkpoint", _load_shards)
        for name in upstream.stock_transfers_of(callback):
            _wrap(callback, name, _transfer)
        average: Any = upstream.average_of(callback)
        if hasattr(average, "update_parameters"):
            _wrap(average, "update_parameters", partial(_update_average, average))


def release(trainer: Trainer) -> None:
    """Give the callbacks their own methods back. Their averages stay sharded, as the model does."""
    for callback in _callbacks_of(trainer):
        _unwrap(callback)
        if (average := upstream.average_of(callback)) is not None:
            _unwrap(average)


def _named_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    named = chain(module.named_parameters(), module.named_buffers())
    return ((canonical(name), tensor) for name, tensor in named)


def _manager_of(module: nn.Module) -> ParameterManager:
    sharded = sharded_model_around(module)
    assert sharded is not None
    return sharded.manager


@dataclass
class _PostponedSetup:
    """A call takes the place of the callback's `setup`, and `run` makes up for it."""

    # The stock callback copies the model before `precision="bf16-true"` casts it.
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)

    def __call__(self, _: Any, trainer: Trainer, module: LightningModule, stage: str) -> None:
        # The stock callback builds the model here too, so the initial weights are one device's.
        if is_overridden("configure_model", module):
            with trainer.strategy.model_sharded_context():
                module.configure_model()
        self.dtypes = {name: tensor.dtype for name, tensor in _named_tensors(module)}

    def run(self, callback: WeightAveraging, trainer: Trainer) -> None:
        """Call the callback's `setup`. All ranks must, once the model is sharded."""
        module = trainer.lightning_module
        # Otherwise the callback would build the model again, and warn that it cannot be sharded.
        own = vars(module).pop("configure_model", None)
        vars(module)["configure_model"] = MethodType(LightningModule.configure_model, module)
        # With all ranks in step, even a weight whose shard the user's code holds is copied as a
        # shard. A subclass may do something on one rank alone.
        is_stock = type(callback).setup is WeightAveraging.setup
        in_step = _manager_of(module).updating(Label.NEW_MODEL, tuple)
        try:
            with in_step if is_stock else contextlib.nullcontext():
                callback.setup(trainer, module, stage=TrainerFn.FITTING)
        finally:
            del vars(module)["configure_model"]
            if own is not None:
                vars(module)["configure_model"] = own
        if (copy := getattr(upstream.average_of(callback), "module", None)) is not None:
            vars(copy).pop("configure_model", None)
            self._restore_dtypes(copy, module)

    def _restore_dtypes(self, copy: nn.Module, module: LightningModule) -> None:
        present = {name: tensor.dtype for name, tensor in _named_tensors(module)}
        with _manager_of(module).updating(Label.NEW_MODEL, copy.parameters):
            for name, tensor in _named_tensors(copy):
                if tensor.dtype == present.get(name) != self.dtypes.get(name, tensor.dtype):
                    tensor.data = tensor.data.to(self.dtypes[name])


def _update(update: Callable[[nn.Module], None], model: nn.Module) -> None:
    """Elementwise operations run on the shards. Any other gathers its operands."""
    if (sharded := sharded_model_around(model)) is None:
        update(model)
        return
    with sharded.manager.updating(Label.WRITE, tuple), drawing_alike(sharded.mesh):
        update(model)


def _update_average(
    average: nn.Module, update: Callable[[nn.Module], None], model: nn.Module
) -> None:
    _update(partial(_keep_integers, average, update), model)


def _keep_integers(
    average: nn.Module, update: Callable[[nn.Module], None], model: nn.Module
) -> None:
    """Torch averages integers as floats and rounds down, so the mean of 7 and 7 may be 6."""
    means = dict(_named_tensors(average))
    kept: list[tuple[Tensor, Tensor, Tensor | None]] = []
    for name, tensor in _named_tensors(model):
        if (mean := means.get(f"module.{name}")) is None:
            continue
        if hasattr(tensor, "bnb_quantized"):  # Its bytes are packed, whatever its dtype.
            kept.append((mean.detach(), tensor.detach(), None))
        elif not (mean.is_floating_point() or mean.is_complex()):
            current = tensor.detach().to(mean.device)
            kept.append((mean.detach(), current, mean == current))
    update(model)
    for mean, current, is_same in kept:
        mean.copy_(current if is_same is None else torch.where(is_same, current, mean))


def _transfer(transfer: Callable[[LightningModule], None], pl_module: LightningModule) -> None:
    """For the swap around validation, and the copy at the end of training."""
    _update(transfer, pl_module)  # type: ignore[arg-type]
    if (sharded := sharded_model_around(pl_module)) is not None:
        sharded.batch.buffers.make_equal()  # With local_batchnorm, each rank averages its own.


def _load_shards(
    load: Callable[..., None], trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
) -> None:
    """The callback would read each stored tensor whole, so it is given sharded ones."""
    stored = {key: checkpoint[key] for key in ("state_dict", CURRENT_WEIGHTS) if key in checkpoint}
    checkpoint.update({key: sharded_copy_of(stored[key], _manager_of(module)) for key in stored})
    try:
        load(trainer, module, checkpoint)
    finally:
        checkpoint.update(stored)
