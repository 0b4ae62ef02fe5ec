"""The training step of an idle rank, which has only a repeat of a batch.

Where it can, the rank leaves out `training_step` and only serves the others, so the user's code
sees each sample once. But a step may do what all ranks must do: step an optimizer, write to a
weight, or count up a number that a later step uses. Then the rank runs the step on its repeat,
which adds nothing to gradients, logged values, metrics or buffers.
"""

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_sharded.comm.lockstep.labels import Label
from lightning_sharded.comm.lockstep.protocol import Among
from lightning_sharded.integrations.trainer import upstream
from lightning_sharded.runtime.sharded_model import ShardedModel
from lightning_sharded.sharding.sharding_manager import ShardingManager

_OURS = ("_sharded2d", "_trainer")


def _fields_of(value: Any) -> Iterable[Any]:
    return (value if type(value) is dict else getattr(value, "__dict__", {})).values()


class IdleSteps:
    """Learns from one fit's steps whether an idle rank can leave one out."""

    def __init__(self, trainer: Trainer, sharded: ShardedModel) -> None:
        self._trainer, self._sharded = trainer, sharded
        can_serve = isinstance(sharded.manager, ShardingManager)
        self._may_skip = can_serve and sharded.mesh.distinct_batches.size > 1
        self._steps = 0
        self._dtype: torch.dtype | None = None  # A line search rounds the global loss to it.
        # The module's lists, each with its length after a step.
        self._lists: list[tuple[list[Any], int]] = []

    def skips(self) -> bool:
        """Whether this idle rank leaves out its step. Its peers must ask too."""
        self._note_lists()
        is_automatic = self._trainer.lightning_module.automatic_optimization
        skips = self._may_skip and self._steps > 0 and is_automatic
        return self._sharded.lockstep.barrier(Label.IDLE_STEP, skips, Among.PEERS) and skips

    def loss(self) -> torch.Tensor:
        """Return what stands for the loss of a step that was left out."""
        device = self._sharded.mesh.device
        return torch.zeros((), dtype=self._dtype, device=device, requires_grad=True)

    def run(self, step: Callable[[], Any]) -> Any:
        """Run the user's step, and see whether it does more than compute a loss."""
        if not self._may_skip:
            return step()
        self._steps += 1
        with self._comparing():
            output = step()
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if isinstance(loss, torch.Tensor) and loss.is_floating_point():
            self._dtype = loss.dtype
        self._may_skip &= not isinstance(output, Mapping) or len(output) == 1
        return output

    @contextlib.contextmanager
    def _comparing(self) -> Iterator[None]:
        self._note_lists()
        # A look at all the layers takes time, so it gets ever rarer.
        is_deep = self._steps.bit_count() == 1
        (counts, objects), numbers = self._state(), self._numbers(is_deep)
        yield
        counts_now, objects_now = self._state()
        self._may_skip &= numbers == self._numbers(is_deep)
        self._lists = [(each, len(each)) for each in objects_now if type(each) is list]
        is_same = len(objects) == len(objects_now) and all(map(operator.is_, objects, objects_now))
        self._may_skip &= counts == counts_now and is_same

    def _note_lists(self) -> None:
        """A hook that takes out what each step has put in would find nothing."""
        if self._trainer.fit_loop.epoch_loop.batch_idx > 0:
            self._may_skip &= all(len(each) >= length for each, length in self._lists)

    def _numbers(self, is_deep: bool) -> list[Any]:
        """Return the plain numbers in the layers and in what they hold, such as counters."""
        numbers: list[Any] = []
        for module in self._trainer.lightning_module.modules() if is_deep else ():
            values = [v for name, v in vars(module).items() if not name.startswith(_OURS)]
            for value in (*values, *chain.from_iterable(map(_fields_of, values))):
                if isinstance(value, int | float):
                    numbers.append(value)
        return numbers

    def _state(self) -> tuple[tuple[int, int], list[Any]]:
        trainer, sharded = self._trainer, self._sharded
        attributes = vars(trainer.lightning_module).items()
        objects = [value for name, value in attributes if name not in upstream.SET_BY_LOGGING]
        for optimizer in trainer.optimizers:
            objects += [group.get("lr") for group in optimizer.param_groups]
        return (sharded.lockstep.barriers, sharded.batch.watch.users_collectives), objects
