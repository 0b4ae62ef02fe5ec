"""The strategy's state, and the collectives that Lightning and the user's code call."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch.distributed as dist
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor
from typing_extensions import override

from lightning_sharded.comm.agreement import values_agree
from lightning_sharded.comm.layout import Layout
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.integrations.trainer import loaders as data
from lightning_sharded.integrations.trainer.resume.progress import Progress
from lightning_sharded.integrations.trainer.sharded_model import ShardedModel
from lightning_sharded.runtime.settings import Settings
from lightning_sharded.runtime.syncs import Syncs
from lightning_sharded.sharding.options import Engine


class StrategyBase(DDPStrategy):
    _layout: Layout
    settings: Settings
    # These last as long as the strategy drives one model.
    _current_mesh: Mesh | None = None
    _record: ShardedModel | None = None
    # Each Trainer call makes these anew.
    _syncs: Syncs
    _peers: data.PeerWatch
    _progress: Progress | None = None  # of the latest fit

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def _mesh(self) -> Mesh:
        if self._current_mesh is None:
            raise RuntimeError("There is no mesh until the Trainer starts a fit or an evaluation.")
        return self._current_mesh

    @property
    def _sharded(self) -> ShardedModel:
        if self._record is None:
            raise RuntimeError("The model is not sharded yet. That happens after configure_model.")
        return self._record

    @property
    def _engine(self) -> Engine:
        return self._sharded.engine

    @override
    def reduce(self, tensor: Any, group: Any | None = None, reduce_op: Any = "mean") -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        if group not in (None, dist.group.WORLD) or self._current_mesh is None:
            return super().reduce(tensor, group, reduce_op)
        return self._syncs.reduce(tensor, reduce_op)

    @override
    def all_gather(
        self, tensor: Tensor, group: Any | None = None, sync_grads: bool = False
    ) -> Tensor:
        # LightningModule.all_gather passes the world where the user names no group.
        if group not in (None, dist.group.WORLD) or self._current_mesh is None:
            return super().all_gather(tensor, group, sync_grads)
        return self._syncs.all_gather(tensor, sync_grads)

    @override
    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if self._current_mesh is None:
            return decision
        self._meet("a decision of all ranks")
        agreed = values_agree(int(decision), self._mesh.world.control)
        return decision if agreed else not all

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        with self._world_collective("a barrier"):
            super().barrier(*args, **kwargs)

    @override
    def broadcast(self, obj: Any, src: int = 0) -> Any:
        with self._world_collective("a broadcast"):
            return super().broadcast(obj, src)

    def _world_collective(self, place: str) -> AbstractContextManager[None]:
        self._meet(place)
        return self._current_mesh.own_world_collectives() if self._current_mesh else nullcontext()

    def _meet(self, place: str) -> None:
        if self._record is not None:
            self._engine.lockstep.meet(place)
