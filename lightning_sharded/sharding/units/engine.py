"""The interface of an engine, which makes the units of one model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from lightning_sharded.comm.layout import Role
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.sharding.options import EngineOptions
from lightning_sharded.sharding.server import UnitServer
from lightning_sharded.sharding.units.unit import Unit
from lightning_sharded.tensors.upstream import as_plain_tensors


class PlaceholderModule(nn.Module):
    """Holds weights for FSDP2 or DeepSpeed, which would change a user's module and its hooks."""

    def __init__(self, parts: Sequence[Tensor] = ()) -> None:
        super().__init__()
        for position, part in enumerate(parts):
            trainable = part.is_floating_point() or part.is_complex()
            self.register_parameter(str(position), nn.Parameter(part, trainable))

    def forward(self, *_: Tensor) -> None:
        """Do nothing. FSDP2 refuses a module that has no forward."""


class Engine(ABC):
    """What differs between the engines: the library that makes one model's units."""

    allows_own_parallelism = False
    reads_own_rows_alone = False  # of the parts that `add_unit` gets, so the others need no values

    def __init__(self, mesh: Mesh, options: EngineOptions) -> None:
        self.mesh, self.options = mesh, options
        self.units: list[Unit] = []
        self.server = UnitServer(self.units, mesh)
        self.loop: str | None = None  # that of the step in progress
        self._finish_latest: Callable[[], None] | None = None

    @staticmethod
    def require_installed() -> None:
        """Raise an ImportError if the backend's library is missing."""

    def add_unit(
        self, name: str, parts: Sequence[Tensor], rows_over: Role, sent_as: torch.dtype | None
    ) -> Unit:
        """Shard some weights as one unit, and return it. A collective.

        Args:
            name: For logs, profiles and errors.
            parts: This tensor-parallel rank's part of each weight, equal on the ranks that shard.
            rows_over: The role of those ranks. Each unit has its own.
            sent_as: The dtype in which to gather them, if not their own.
        """
        self.units.append(self._make_unit(name, parts, rows_over, sent_as))
        return self.units[-1]

    @abstractmethod
    def _make_unit(
        self, name: str, parts: Sequence[Tensor], rows_over: Role, sent_as: torch.dtype | None
    ) -> Unit:
        """Make the unit whose index is `len(self.units)`."""

    def start(self) -> None:
        """Give the units made since the last call their `shards` and `unsharded_params`."""

    def leave_in_flight(self, finish: Callable[[], None]) -> None:
        """Let a reduction go on beside the next unit's backward. `finish` waits for its result."""
        self._finish_latest = finish

    def finish_reduction_in_flight(self) -> None:
        """Call it before the next one starts, so that only one holds its buffers."""
        finish, self._finish_latest = self._finish_latest, None
        if finish is not None:
            with as_plain_tensors(), torch.no_grad():
                finish()

    def wait_for_reductions(self) -> None:
        """Wait for the reductions of this backward pass."""
        self.finish_reduction_in_flight()
