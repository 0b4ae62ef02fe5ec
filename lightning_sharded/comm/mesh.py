"""The process groups of a layout."""

import itertools
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property, partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from lightning_sharded.comm.agreement import extremes, values_agree
from lightning_sharded.comm.collectives import (
    TUNING_VARIABLE,
    is_tuned_for_gloo,
    threads_that_wait_their_turn,
)
from lightning_sharded.comm.layout import DIMENSIONS_OF, REPLICAS_OF, Layout, Role
from lightning_sharded.comm.upstream import collectives_started, groups_held

DATA_PARALLEL = "data_parallel"
CONTEXT_PARALLEL = "context_parallel"
TENSOR_PARALLEL = "tensor_parallel"
FIRST_TAG = 0x2D2E


@dataclass(frozen=True)
class Axis:
    """This rank's group in one role."""

    group: dist.ProcessGroup
    # A gloo group of the same ranks: decisions cross it without waiting for the device's queue.
    control: dist.ProcessGroup
    inner: tuple[dist.ProcessGroup, ...] = ()  # smaller groups, in which its ranks also run alike

    def count_collectives(self) -> int:
        """Return how many collectives this rank has started on the group and the inner ones."""
        return sum(map(collectives_started, (self.group, *self.inner)))

    @property
    def size(self) -> int:
        """The number of ranks in the group."""
        return self.group.size()

    @property
    def rank(self) -> int:
        """This rank's index in the group."""
        return self.group.rank()

    @property
    def global_ranks(self) -> list[int]:
        """The group's ranks, as the world numbers them."""
        return dist.get_process_group_ranks(self.group)


class Mesh:
    """The process groups of a layout, with an `Axis` for each `Role`. All ranks must construct it.

    Args:
        device: This rank's own.
        timeout: For every group, or None for torch's default.
    """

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
        self.users: weakref.WeakSet[object] = weakref.WeakSet()  # With none, it may be reused.
        self.before_reuse = ExitStack()  # All ranks close it together.
        self._own_world_collectives = 0
        self._tags = itertools.count(FIRST_TAG)
        self._axes: dict[tuple[str, ...], Axis] = {}
        assert dist.group.WORLD is not None
        self.world = Axis(dist.group.WORLD, self._new_control_group())
        if control_backend == "gloo":
            self._even_out_groups()
        self._by_role = {role: self._axis_for(role) for role in Role if self._has_use_for(role)}
        if layout.cp > 1 and layout.tp > 1:
            inner = self.axis(Role.CONTEXT_PARALLEL).group, self.axis(Role.TENSOR_PARALLEL).group
            self._by_role[Role.SAME_BATCH] = replace(self.axis(Role.SAME_BATCH), inner=inner)
        self._name_axes()
        self.axes = [*self._axes.values(), self.world]
        if device.type == "cpu" and control_backend == "gloo":
            _require_same_tuning(self.world)

        context = {CONTEXT_PARALLEL: self.context_parallel} if self.context_parallel else {}
        tensor = {TENSOR_PARALLEL: self.tensor_parallel}
        self.device_mesh = self._device_mesh(
            {DATA_PARALLEL: self.distinct_batches} | context | tensor
        )
        self._weight_meshes = {role: self._new_weight_mesh(role) for role in REPLICAS_OF}

    def _has_use_for(self, role: Role) -> bool:
        is_optional = role in (Role.WEIGHT_REPLICAS, Role.CONTEXT_PARALLEL)
        return not is_optional or self.layout.size(role) > 1

    def _name_axes(self) -> None:
        self.distinct_batches = self.axis(Role.DISTINCT_BATCHES)
        self.same_batch = self.axis(Role.SAME_BATCH)
        self.gradient_average = self.axis(Role.GRADIENT_AVERAGE)
        self.tensor_parallel = self.axis(Role.TENSOR_PARALLEL)
        self.context_parallel = self._by_role.get(Role.CONTEXT_PARALLEL)

    def axis(self, role: Role) -> Axis:
        """Return this rank's group in a role that the layout has."""
        return self._by_role[role]

    def replicas_of(self, rows_over: Role) -> Axis | None:
        """Return the other holders of this rank's shard, for a weight that is sharded so."""
        role = REPLICAS_OF[rows_over]
        return None if role is None else self._by_role.get(role)

    def weight_mesh(self, rows_over: Role) -> DeviceMesh:
        """Return the mesh of the DTensors that are sharded so. Users see `device_mesh`."""
        return self._weight_meshes[rows_over]

    def _new_weight_mesh(self, rows_over: Role) -> DeviceMesh:
        axes = {DATA_PARALLEL: self.axis(rows_over), TENSOR_PARALLEL: self.tensor_parallel}
        if (replicas := self.replicas_of(rows_over)) is not None:
            return self._device_mesh({"replica": replicas} | axes)[DATA_PARALLEL, TENSOR_PARALLEL]
        return self.device_mesh if self.context_parallel is None else self._device_mesh(axes)

    def _axis_for(self, role: Role) -> Axis:
        """Roles that run along the same dimensions share their process groups."""
        sizes = self.layout.dimensions
        unused = {name for name in ("replica", "context") if sizes[name] == 1}
        if self.layout.cp > 1 and self.layout.tp == 1:
            unused.add("tensor")
        dimensions = tuple(name for name in DIMENSIONS_OF[role] if name not in unused)
        if dimensions not in self._axes:
            self._axes[dimensions] = self._new_axis(role)
        return self._axes[dimensions]

    def _device_mesh(self, axes: dict[str, Axis]) -> DeviceMesh:
        # init_device_mesh would give its groups torch's default timeout.
        grid = torch.arange(self.layout.world_size).view([axis.size for axis in axes.values()])
        groups = [axis.group for axis in axes.values()]
        return DeviceMesh.from_group(groups, self.device.type, grid, mesh_dim_names=tuple(axes))

    @contextmanager
    def own_world_collectives(self) -> Iterator[None]:
        """Surround our uses of the world group, to tell them from those of the user's code."""
        before = collectives_started(self.world.group)
        yield
        self._own_world_collectives += collectives_started(self.world.group) - before

    def others_world_collectives(self) -> int:
        """Return how many collectives other code has started on the world group."""
        return collectives_started(self.world.group) - self._own_world_collectives

    def new_tag(self) -> int:
        """Return a tag for sends on a control group that must match no others.

        All ranks call it.
        """
        return next(self._tags)

    @cached_property
    def background_group(self) -> dist.ProcessGroup:
        """A gloo group for saves in the background. All ranks must first ask for it together."""
        return self._new_control_group()

    def _new_control_group(self) -> dist.ProcessGroup:
        with threads_that_wait_their_turn():
            group: dist.ProcessGroup = dist.new_group(
                timeout=self.timeout, backend=self._control_backend
            )
        return group

    def _new_axis(self, role: Role) -> Axis:
        """Each rank makes its own group alone, so that start-up does not grow with the world."""
        own = self.layout.members(role, dist.get_rank())
        new_group = partial(dist.new_group, own, self.timeout, use_local_synchronization=True)
        with threads_that_wait_their_turn() if self.device.type == "cpu" else nullcontext():
            group = new_group()
        with threads_that_wait_their_turn():
            return Axis(group, control=new_group(backend=self._control_backend))

    def _even_out_groups(self) -> None:
        """torch names such a group by how many the rank has, and the user may have made some."""
        own = len(groups_held())
        for _ in range(extremes(own, self.world.control)[1] - own):
            dist.new_group([dist.get_rank()], backend="gloo", use_local_synchronization=True)

    def __deepcopy__(self, memo: dict[int, object]) -> "Mesh":
        return self


def _require_same_tuning(world: Axis) -> None:
    if not values_agree(is_tuned_for_gloo(), world.control):
        raise ValueError(f"{TUNING_VARIABLE} differs between the ranks. Set it on all, or on none.")
