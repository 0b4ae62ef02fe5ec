"""Running a few steps with a batch size, on all ranks, and leaving no trace of them."""

import contextlib
import copy
import gc
import signal
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities.memory import is_oom_error
from lightning.pytorch.utilities.parsing import lightning_setattr
from torch import Tensor
from torchmetrics import Metric

from lightning_sharded.comm.agreement import extremes, share_errors, value_of_rank
from lightning_sharded.comm.lockstep.gate import Gate
from lightning_sharded.comm.rng import rng_state, set_rng_state
from lightning_sharded.integrations.trainer.tuning import upstream
from lightning_sharded.runtime.sharded_model import ShardedModel
from lightning_sharded.runtime.state.canonical import copy_weights_to_host

Undo = Callable[[], None]


class Trials:
    """Make it as a fit or an evaluation starts. All ranks must call each method."""

    def __init__(self, trainer: Any, sharded: ShardedModel, search: upstream.Search) -> None:
        self._trainer, self._sharded, self._search = trainer, sharded, search
        self._loop, self._is_fitting = upstream.active_loop(trainer), trainer.training
        self.samples: int | None = None  # of the dataset, once a trial has shown that
        module, plugin = trainer.lightning_module, trainer.precision_plugin
        self._rng = rng_state(sharded.mesh.device)
        self._weights = copy_weights_to_host(sharded.manager) if self._is_fitting else None
        self._undo: list[Undo] = [
            upstream.keep_loops(trainer, self._loop),
            partial(setattr, trainer.state, "stage", trainer.state.stage),
            _keep_signal_handlers(),
            _keep_attributes(module, skips_private=True),
            *(_keep_layer(layer) for layer in module.modules()),
            *(
                _keep_attributes(owner)
                for owner in (trainer.datamodule, getattr(plugin, "scaler", None))
                if owner is not None
            ),
        ]

    def fits(self, size: int) -> bool:
        """Return whether no rank ran out of memory. Any other error is raised on all ranks."""
        control = self._sharded.mesh.world.control
        gate = Gate(value_of_rank(uuid.uuid4().hex, 0, control), self._sharded.settings.timeout)
        with self._in_short():
            self._start_over(size, {})
            self._limit_steps()
            has_run, error = self._run(gate)
        is_fit = extremes(int(has_run), control)[0] == 1
        if not is_fit:
            self._sharded.manager.realign()
            share_errors(partial(_raise, error), control)
        return is_fit

    def _run(self, gate: Gate) -> tuple[bool, Exception | None]:
        with gate.in_place():
            try:
                self._loop.setup_data()
                self.samples = upstream.samples_in(self._loop)
                self._loop.run()
            except Exception as error:
                self._sharded.manager.recover(error)
                is_for_memory = isinstance(error, torch.OutOfMemoryError) or is_oom_error(error)
                return False, None if is_for_memory or gate.was_stopped else error
        return True, None

    def finish(self, size: int) -> None:
        """Leave everything as in a run that had this size from the start."""
        self._start_over(size, upstream.loaded_checkpoint(self._trainer))
        if not self._is_fitting:  # That loop is running, and has loaded its data already.
            self._loop.setup_data()
            self._loop.reset()
        set_rng_state(self._rng, self._sharded.mesh.device)

    def _start_over(self, size: int, checkpoint: dict[str, Any]) -> None:
        trainer, device = self._trainer, self._sharded.mesh.device
        trainer.lightning_module.zero_grad()
        for optimizer in trainer.optimizers if self._is_fitting else ():
            optimizer.state.clear()
        gc.collect()
        if device.type != "cpu":
            torch.get_device_module(device).empty_cache()
        if self._weights is not None:
            with torch.inference_mode(False):
                self._sharded.manager.load_model_state(self._weights, strict=False)
        for undo in self._undo:
            undo()
        set_rng_state(self._rng, device)
        lightning_setattr(trainer.lightning_module, self._search.attribute, size)
        trainer.strategy.start_over(checkpoint)

    @contextlib.contextmanager
    def _in_short(self) -> Iterator[None]:
        """Return a context with no callbacks, no loggers, and few batches."""
        trainer, steps = self._trainer, self._search.steps
        loggers = [DummyLogger()] if trainer.loggers else []
        stage = "val" if self._is_fitting else trainer.state.stage.dataloader_prefix
        limit = f"limit_{stage}_batches"
        changed = {"callbacks": [], "loggers": loggers, limit: getattr(trainer, limit) and steps}
        before = {name: getattr(trainer, name) for name in (*changed, "should_stop")}
        try:
            for name, value in changed.items():
                setattr(trainer, name, value)
            yield
        finally:
            for name, value in before.items():
                setattr(trainer, name, value)

    def _limit_steps(self) -> None:
        loop = self._loop
        if self._is_fitting:
            loop.epoch_loop.max_steps = self._trainer.global_step + self._search.steps
            # A step needs the most memory once the optimizer has its state, so one is too few.
            loop.max_epochs = self._trainer.current_epoch + self._search.steps
        elif hasattr(loop, "verbose"):
            loop.verbose = False


def _raise(error: Exception | None) -> None:
    if error is not None:
        raise error


def _keep_attributes(owner: Any, skips_private: bool = False) -> Undo:
    """Return a function that puts back its attributes, and what its lists and generators hold."""

    def attributes() -> dict[str, Any]:
        return {k: v for k, v in vars(owner).items() if not (skips_private and k.startswith("_"))}

    kept = attributes()
    filled = [(v, copy.copy(v)) for v in kept.values() if isinstance(v, list | dict | set)]
    generators = [(v, v.get_state()) for v in kept.values() if isinstance(v, torch.Generator)]

    def put_back() -> None:
        for name in attributes().keys() - kept.keys():
            del vars(owner)[name]
        vars(owner).update(kept)
        for container, items in filled:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(items)
        for generator, state in generators:
            generator.set_state(state)

    return put_back


def _keep_layer(layer: torch.nn.Module) -> Undo:
    """Return a function that puts back its mode and its buffers, which a `state_dict` may lack."""
    is_training = layer.training
    is_empty_metric = isinstance(layer, Metric) and not layer.update_called
    buffers: list[tuple[str, Tensor, Tensor]] = [
        (name, buffer, buffer.detach().to("cpu", copy=True))
        for name, buffer in layer.named_buffers(recurse=False)
    ]

    def put_back() -> None:
        layer.training = is_training
        for name, buffer, values in buffers:
            buffer.detach().copy_(values)
            setattr(layer, name, buffer)
        if is_empty_metric:
            layer.reset()  # type: ignore[operator]

    return put_back


def _keep_signal_handlers() -> Undo:
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}

    def put_back() -> None:
        for number, handler in handlers.items():
            if handler is not None and signal.getsignal(number) != handler:
                signal.signal(number, handler)

    return put_back
