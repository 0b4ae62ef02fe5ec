"""The loaders of a loop that the user writes, which does not say what it does with them."""

from typing import Any, NamedTuple

import torch
from typing_extensions import override

from lightning_sharded.comm.lockstep.protocol import Lockstep
from lightning_sharded.data.context import LoaderContext, Purpose, Seeds
from lightning_sharded.integrations.trainer.loaders import seeding_workers_by
from lightning_sharded.runtime.users_loop import UsersLoop


class _Counts(NamedTuple):
    """What the loop has done so far."""

    backward_passes: int
    syncs: int
    calls_without_gradients: int

    @classmethod
    def of(cls, loop: UsersLoop) -> "_Counts":
        syncs = loop.syncs + loop.sharded.batch.watch.users_collectives
        return cls(loop.backward_passes, syncs, loop.calls_without_gradients)


class FabricContext(LoaderContext):
    """For one loader that was given to `setup_dataloaders`."""

    def __init__(self, loop: UsersLoop, number: int, divides: bool) -> None:
        sharded = loop.sharded
        super().__init__(sharded.mesh, Purpose.ANY, number, divides, sharded.seed_per_rank)
        self._loop = loop
        self._at_start = _Counts.of(loop)  # of the latest pass
        self._fetches = 0  # in that pass
        self._passes_since_training = 0

    @property
    @override
    def lockstep(self) -> Lockstep:
        return self._loop.sharded.lockstep

    @override
    def seeds(self) -> Seeds:
        return self._loop.seeds or Seeds.own()._replace(noise=Seeds.own().order)

    @override
    def epoch(self) -> None:
        return None

    @override
    def batches_before(self) -> int:
        return self._loop.backward_passes << 64 | self._passes_since_training << 32

    @override
    def stream_epoch(self) -> int:
        return self._loop.backward_passes

    @override
    def worker_init(self, given: Any, rank: int) -> Any:
        return seeding_workers_by(rank, given)

    @override
    def is_training(self, has_batches: bool) -> bool:
        """A loop that syncs for each batch needs all ranks too."""
        if not has_batches:
            return torch.is_grad_enabled()
        return self.has_trained or _Counts.of(self._loop).syncs > self._at_start.syncs

    @property
    @override
    def has_trained(self) -> bool:
        return self._loop.backward_passes > self._at_start.backward_passes

    @override
    def is_evaluating(self) -> bool:
        has_called = self._loop.calls_without_gradients > self._at_start.calls_without_gradients
        return not self.has_trained and (has_called or not torch.is_grad_enabled())

    @override
    def was_a_peek(self) -> bool:
        return self._fetches == 1 and not self.has_trained

    @override
    def begin_pass(self) -> None:
        passes = self._passes_since_training + (self._fetches > 1)
        self._passes_since_training = 0 if self.has_trained else passes
        self._at_start, self._fetches = _Counts.of(self._loop), 0
        self._loop.streams.note_seeding()

    @override
    def on_batch(self, source: object, batch: Any, samples: int) -> None:
        self._loop.on_batch(source, batch, samples)

    @override
    def before_fetch(self, source: object) -> None:
        self._fetches += 1
        self._loop.before_fetch(source)
