"""What the strategy asks of an engine. All that crosses here is canonical state."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_sharded.comm.lockstep.protocol import Lockstep
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.sharding.inflight.registry import InflightStats
from lightning_sharded.tensors.cuts import Cut


@dataclass(frozen=True)
class EngineOptions:
    autocast_dtype: torch.dtype | None = None  # under mixed precision, what matrices are sent as
    resident_bytes: int | Literal["auto"] = "auto"
    cpu_offload: bool = False
    prefetch: bool = True
    largest_unsharded: int = 0  # A parameter with at most so many elements stays whole over dp.
    zero_options: Mapping[str, Any] = field(default_factory=dict)  # for DeepSpeed itself


@dataclass(frozen=True)
class Unsharded:
    """How an engine finds a model: what tensor parallelism will cut, and where values come from."""

    values_of: Callable[[nn.Parameter], Tensor]  # whole, and equal on all ranks; a collective
    cuts: Mapping[nn.Parameter, Cut]
    split_layers: Collection[nn.Module]  # those that compute with a part of their parameters
    # How to compile the forward of some of the `stacked_layers`.
    compiled: Mapping[nn.Module, Callable[[Any], Any]]


class GradientShard(NamedTuple):
    """This rank's part of a gradient. Writing to `values` changes the gradient."""

    parameter: Tensor
    values: Tensor
    copies: int  # the ranks that hold these same values


class Engine(ABC):
    """Shards one model over the data-parallel group, and lives as long as that model."""

    def __init__(self, model: nn.Module, mesh: Mesh) -> None:
        self.model = model
        self.mesh = mesh
        self.lockstep = Lockstep(mesh.dp, peers=mesh.tp)
        # Run when a backward pass has left its gradients reduced over the data-parallel group.
        self.after_backward: list[Callable[[], None]] = []

    @abstractmethod
    def attach(self, options: EngineOptions, training: bool) -> None:
        """Get ready for one Trainer call, or refuse it."""

    @abstractmethod
    def step(self, loop: str, route: Hashable) -> AbstractContextManager[None]:
        """Surround a `*_step`. Each route of a loop has its own order of units."""

    @abstractmethod
    def end_training_step(self) -> None:
        """A step of fit lasts until here, after its last backward pass."""

    @abstractmethod
    def backward(self) -> AbstractContextManager[None]:
        """Surround a backward pass. After it, the gradients are complete."""

    @abstractmethod
    def drain(self) -> None:
        """Leave nothing in flight or gathered. Starts no collective."""

    @abstractmethod
    def recover(self, error: BaseException) -> None:
        """Drop what an exception left half done, and add any known cause. Starts no collective."""

    @abstractmethod
    def writing(self, place: str) -> AbstractContextManager[None]:
        """Surround direct use of the shards, which no rank is then reading. All ranks meet."""

    @abstractmethod
    def inflight_stats(self) -> dict[str, InflightStats]: ...

    @abstractmethod
    def held_elements(self) -> tuple[int, int]:
        """How many of the model's parameter elements this rank holds, and how many there are."""

    @abstractmethod
    def adopt_optimizer(self, optimizer: Optimizer) -> None:
        """Make its step right for sharded parameters."""

    @abstractmethod
    def gradient_shards(self, parameters: Iterable[Tensor]) -> list[GradientShard]:
        """For those of the parameters that have a gradient. The same ones on all ranks."""

    @abstractmethod
    def model_state(self) -> dict[str, Any]:
        """As `state_dict`, with this rank's pieces of each logical tensor."""

    @abstractmethod
    def share_of(self, parameter: Tensor, whole: Tensor) -> Tensor:
        """Read this rank's pieces of a tensor that is shaped like `parameter`."""

    @abstractmethod
    def load_model_state(self, state: Mapping[str, Any], strict: bool) -> None:
        """The values are whole tensors, or come from `share_of`."""

    @abstractmethod
    def optimizer_parameters(self, optimizer: Optimizer) -> list[list[Tensor]]:
        """The model's parameters in each of the optimizer's groups."""

    @abstractmethod
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """As `optimizer.state_dict`, with this rank's pieces of each logical tensor."""

    @abstractmethod
    def load_optimizer_state(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        """The inverse of `optimizer_state`. Its large tensors come from `share_of`."""
