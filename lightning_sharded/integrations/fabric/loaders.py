"""The loaders of a loop that the user writes, which does not say what it does with them."""

from typing import Any

import torch
from typing_extensions import override

from lightning_sharded.comm.lockstep.protocol import Lockstep
from lightning_sharded.data.context import LoaderContext, Purpose, Seeds
from lightning_sharded.integrations.trainer.data.loaders import seeding_workers_by
from lightning_sharded.runtime.users_loop import UsersLoop


class FabricContext(LoaderContext):
    """For one loader that was given to `setup_dataloaders`."""

    def __init__(self, loop: UsersLoop, number: int, divides: bool) -> None:
        sharded = loop.sharded
        super().__init__(sharded.mesh, Purpose.ANY, number, divides, sharded.seed_per_rank)
        self._loop = loop
        self._backward_passes = 0  # at the start of the latest pass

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
        return self._loop.backward_passes << 32

    @override
    def worker_init(self, given: Any, rank: int) -> Any:
        return seeding_workers_by(rank, given)

    @override
    def is_training(self, has_batches: bool) -> bool:
        if has_batches:
            return self._loop.backward_passes > self._backward_passes
        return torch.is_grad_enabled()

    @override
    def begin_pass(self) -> None:
        self._backward_passes = self._loop.backward_passes

    @override
    def on_batch(self, source: object, samples: int) -> None:
        self._loop.on_batch(source, samples)

    @override
    def before_fetch(self, source: object) -> None:
        self._loop.before_fetch(source)
