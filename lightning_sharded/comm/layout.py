"""The sizes of a run, and which ranks belong together."""

from dataclasses import dataclass
from typing import Literal

LARGEST_AUTO_DEGREE = 8
Size = int | Literal["auto"]


@dataclass(frozen=True)
class Layout:
    dp: int
    tp: int
    replicas: int = 1  # copies of the weights, each sharded over dp / replicas ranks

    @property
    def shards(self) -> int:
        return self.dp // self.replicas

    @property
    def world_size(self) -> int:
        return self.dp * self.tp

    def __str__(self) -> str:
        return f"{self.dp}x{self.tp}" + (f" in {self.replicas} replicas" * (self.replicas > 1))


def divisors(number: int) -> list[int]:
    return [d for d in range(1, number + 1) if number % d == 0]


def check_size(name: str, size: object) -> None:
    if size != "auto" and (type(size) is not int or size < 1):
        raise ValueError(f'{name}={size!r} is not a size. Use a whole number from 1 up, or "auto".')


def resolve_layout(dp: Size, tp: Size, replicas: int, world_size: int, node_size: int) -> Layout:
    """Fill in the "auto" sizes. The model has no say, so a plan never changes a global batch."""
    if tp == "auto" and dp == "auto":
        limit = min(LARGEST_AUTO_DEGREE, world_size**0.5)
        layout_tp = max(d for d in divisors(node_size) if d <= limit)
    else:
        layout_tp = world_size // int(dp) if tp == "auto" else tp
    layout_dp = world_size // layout_tp if dp == "auto" else dp
    if layout_dp * layout_tp != world_size:
        choices = ", ".join(f"{world_size // d}x{d}" for d in divisors(world_size))
        raise ValueError(
            f"data_parallel_size={dp} and tensor_parallel_size={tp} cannot multiply to the "
            f"{world_size} processes of this run (devices x num_nodes). Change devices, or use "
            f"one of these dp x tp layouts: {choices}."
        )
    if layout_dp % replicas:
        raise ValueError(
            f"replicate_size={replicas} does not divide the {layout_dp} data-parallel ranks. Use "
            f"one of: {', '.join(map(str, divisors(layout_dp)))}."
        )
    return Layout(layout_dp, layout_tp, replicas)
