"""The process groups of a layout."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from lightning_sharded.comm.collectives import threads_that_wait_their_turn
from lightning_sharded.comm.layout import Layout
from lightning_sharded.comm.upstream import collectives_started

DATA_PARALLEL = "data_parallel"
TENSOR_PARALLEL = "tensor_parallel"
FIRST_TAG = 0x2D2E


@dataclass(frozen=True)
class Axis:
    """One dimension of the mesh, as this rank sees it."""

    group: dist.ProcessGroup
    # A gloo group of the same ranks: decisions cross it without waiting for the device's queue.
    control: dist.ProcessGroup

    @property
    def size(self) -> int:
        return self.group.size()

    @property
    def rank(self) -> int:
        return self.group.rank()

    @property
    def global_ranks(self) -> list[int]:
        return dist.get_process_group_ranks(self.group)


class Mesh:
    """The process groups of a layout. Tensor-parallel peers have consecutive ranks."""

    def __init__(
        self,
        layout: Layout,
        device: torch.device,
        timeout: timedelta | None = None,
        control_backend: str = "gloo",
    ) -> None:
        self.layout = layout
        self._control_backend = control_backend
        self.device = device
        self.timeout = timeout
        self._own_world_collectives = 0
        self._tags = itertools.count(FIRST_TAG)
        grid = torch.arange(layout.world_size).view(layout.dp, layout.tp)
        self.dp = self._new_axis(grid.T)
        self.tp = self._new_axis(grid)
        assert dist.group.WORLD is not None
        self.world = Axis(dist.group.WORLD, self.new_control_group())
        # init_device_mesh would give its groups torch's default timeout.
        self.device_mesh = DeviceMesh.from_group(
            [self.dp.group, self.tp.group],
            device.type,
            mesh=grid,
            mesh_dim_names=(DATA_PARALLEL, TENSOR_PARALLEL),
        )
        # The ranks that share one copy of the weights, and those that hold the same shard of it.
        self.shard, self.weight_mesh = self.dp, self.device_mesh
        self.replica: Axis | None = None
        if layout.replicas > 1:
            cube = grid.view(layout.replicas, layout.shards, layout.tp)
            self.shard = self._new_axis(cube.transpose(1, 2).flatten(0, 1))
            self.replica = self._new_axis(cube.flatten(1).T)
            self.weight_mesh = DeviceMesh.from_group(
                [self.replica.group, self.shard.group, self.tp.group],
                device.type,
                mesh=cube,
                mesh_dim_names=("replica", DATA_PARALLEL, TENSOR_PARALLEL),
            )[DATA_PARALLEL, TENSOR_PARALLEL]

    @property
    def axes(self) -> list[Axis]:
        every = (self.tp, self.dp, self.shard, self.replica, self.world)
        return [axis for axis in dict.fromkeys(every) if axis is not None]

    @contextmanager
    def own_world_collectives(self) -> Iterator[None]:
        """Surround our uses of the world group, to tell them from those of the user's code."""
        before = collectives_started(self.world.group)
        yield
        self._own_world_collectives += collectives_started(self.world.group) - before

    def others_world_collectives(self) -> int:
        return collectives_started(self.world.group) - self._own_world_collectives

    def new_tag(self) -> int:
        """For sends on a control group that must match no others. Equal on all ranks."""
        return next(self._tags)

    def new_control_group(self) -> dist.ProcessGroup:
        with threads_that_wait_their_turn():
            group: dist.ProcessGroup = dist.new_group(
                timeout=self.timeout, backend=self._control_backend
            )
        return group

    def _new_axis(self, rows: torch.Tensor) -> Axis:
        new_groups = partial(dist.new_subgroups_by_enumeration, rows.tolist(), self.timeout)
        with threads_that_wait_their_turn() if self.device.type == "cpu" else nullcontext():
            group, _ = new_groups()
        with threads_that_wait_their_turn():
            control, _ = new_groups(self._control_backend)
        return Axis(group, control)

    def __deepcopy__(self, memo: dict[int, object]) -> "Mesh":
        return self
