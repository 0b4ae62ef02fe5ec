"""The sizes of a run, and which ranks belong together."""

import math
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Literal

LARGEST_AUTO_DEGREE = 8
Size = int | Literal["auto"]


class Role(Enum):
    """What a group of ranks has in common. Code asks for a role, and never for a dimension."""

    DISTINCT_BATCHES = auto()  # The global batch is divided among them.
    SAME_BATCH = auto()  # They get one batch, and share a random state.
    GRADIENT_AVERAGE = auto()  # Their gradients are averaged, so they gather and reduce in step.
    WEIGHT_SHARDS = auto()  # Together they hold one copy of a weight, or of its split part.
    WEIGHT_REPLICAS = auto()  # They hold the same shard of a weight.
    TENSOR_PARALLEL = auto()  # They are peers, and each computes a part of a split layer.
    CONTEXT_PARALLEL = auto()  # Each computes a share of the tokens of one batch.


# The dimensions of the grid of ranks along which each role's group runs, outermost first.
# A new axis gets a size in `Layout.dimensions`, and a place in the roles that it plays.
DIMENSIONS_OF = {
    Role.DISTINCT_BATCHES: ("replica", "shard"),
    Role.SAME_BATCH: ("context", "tensor"),
    Role.GRADIENT_AVERAGE: ("replica", "shard", "context"),
    Role.WEIGHT_SHARDS: ("shard", "context"),
    Role.WEIGHT_REPLICAS: ("replica",),
    Role.TENSOR_PARALLEL: ("tensor",),
    Role.CONTEXT_PARALLEL: ("context",),
}
# The roles over which a unit may be sharded, each with that of the ranks that hold the same shard.
# The two together make up the ranks whose gradients are averaged.
REPLICAS_OF = {Role.WEIGHT_SHARDS: Role.WEIGHT_REPLICAS, Role.GRADIENT_AVERAGE: None}


@dataclass(frozen=True)
class Layout:
    """The sizes that the user chose, and the arithmetic of ranks. It needs no process group."""

    dp: int
    tp: int
    replicas: int = 1  # copies of the weights, each sharded over dp / replicas x cp ranks
    cp: int = 1

    @cached_property
    def dimensions(self) -> dict[str, int]:
        """The grid of ranks. Those along the last dimension are consecutive."""
        shards = self.dp // self.replicas
        return {"replica": self.replicas, "shard": shards, "context": self.cp, "tensor": self.tp}

    @cached_property
    def world_size(self) -> int:
        """The number of all ranks."""
        return math.prod(self.dimensions.values())

    def size(self, role: Role) -> int:
        """Return how many ranks are in each group of the role."""
        return math.prod(self.dimensions[name] for name in DIMENSIONS_OF[role])

    def index(self, role: Role, rank: int) -> int:
        """Return the position of a global rank within its group of the role."""
        index = 0
        for size, stride in self._sizes_and_strides(role):
            index = index * size + rank // stride % size
        return index

    def members(self, role: Role, rank: int) -> list[int]:
        """Return the global ranks of the role's group that holds `rank`, in order."""
        ranks = [rank]
        for size, stride in self._sizes_and_strides(role):
            own = rank // stride % size
            ranks = [start + (i - own) * stride for start in ranks for i in range(size)]
        return ranks

    def step(self, role: Role) -> int:
        """Return how far apart neighbours are in a group of the role."""
        return self._sizes_and_strides(role)[-1][1]

    def groups(self, role: Role) -> list[list[int]]:
        """Return the global ranks of each group of the role."""
        firsts = (rank for rank in range(self.world_size) if self.index(role, rank) == 0)
        return [self.members(role, first) for first in firsts]

    def _sizes_and_strides(self, role: Role) -> list[tuple[int, int]]:
        stride, found = self.world_size, []
        for name, size in self.dimensions.items():
            stride //= size
            if name in DIMENSIONS_OF[role]:
                found.append((size, stride))
        return found

    def __str__(self) -> str:
        replicas = f" in {self.replicas} replicas" if self.replicas > 1 else ""
        context = f" with context {self.cp}" if self.cp > 1 else ""
        return f"{self.dp}x{self.tp}{context}{replicas}"


def divisors(number: int) -> list[int]:
    """Return all the divisors of a number, in order."""
    return [d for d in range(1, number + 1) if number % d == 0]


def check_size(name: str, size: object) -> None:
    """Raise a ValueError that names the setting, unless the size is "auto" or from 1 up."""
    if size != "auto" and (type(size) is not int or size < 1):
        raise ValueError(f'{name}={size!r} is not a size. Use a whole number from 1 up, or "auto".')


def resolve_layout(
    dp: Size, tp: Size, replicas: int, world_size: int, node_size: int, cp: int = 1
) -> Layout:
    """Return the layout with the "auto" sizes filled in, or raise a ValueError.

    The model has no say, so a plan never changes a global batch.
    """
    if world_size % cp:
        raise ValueError(
            f"context_parallel_size={cp} does not divide the {world_size} processes of this run "
            "(devices x num_nodes). Change devices, or use one of: "
            f"{', '.join(map(str, divisors(world_size)))}."
        )
    others = world_size // cp
    if tp == "auto" and dp == "auto":
        limit = min(LARGEST_AUTO_DEGREE, others**0.5)
        layout_tp = max(d for d in divisors(math.gcd(node_size, others)) if d <= limit)
    else:
        layout_tp = others // int(dp) if tp == "auto" else tp
    layout_dp = others // layout_tp if dp == "auto" else dp
    if layout_dp * layout_tp != others:
        choices = ", ".join(f"{others // d}x{d}" for d in divisors(others))
        context = f", with context_parallel_size={cp}," if cp > 1 else ""
        raise ValueError(
            f"data_parallel_size={dp} and tensor_parallel_size={tp}{context} cannot multiply to "
            f"the {world_size} processes of this run (devices x num_nodes). Change devices, or use "
            f"one of these dp x tp layouts: {choices}."
        )
    if layout_dp % replicas:
        without_tp = ", or set tensor_parallel_size=1" if others % replicas == 0 else ""
        raise ValueError(
            f"replicate_size={replicas} does not divide the {layout_dp} data-parallel ranks of the "
            f"{layout_dp}x{layout_tp} layout. Use one of: "
            f"{', '.join(map(str, divisors(layout_dp)))}{without_tp}."
        )
    return Layout(layout_dp, layout_tp, replicas, cp)
