"""What one rank holds of a sharded tensor, and what lets it get the rest."""

import itertools
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lightning_sharded.tensors.sharding import Sharding

_numbers = itertools.count()


class Part:
    """This rank's part of one tensor.

    Args:
        device: Where the whole tensor acts, if not where `local` is, as under `cpu_offload`.
    """

    is_exposed = False  # to writes with no barrier before them

    def __init__(self, sharding: Sharding, local: Tensor, device: torch.device | None) -> None:
        self.sharding, self.local, self.device = sharding, local, device or local.device
        self.number = next(_numbers)  # unique in this process

    @property
    def is_whole(self) -> bool:
        """Whether every rank holds all the values."""
        return not self.sharding.roles

    @property
    def is_offloaded(self) -> bool:
        """Whether the shard rests on another device than the one where the tensor acts."""
        return self.local.device != self.device

    @property
    def is_at_hand(self) -> bool:
        """Whether `local` is the whole tensor, on the device where it acts."""
        return self.is_whole and not self.is_offloaded


class Owner(Protocol):
    """The engine's side of a weight."""

    def gathered(self) -> Tensor | None:
        """Return the whole weight, if this rank has it at hand."""

    def in_use(self) -> Tensor | None:
        """As `gathered`, but only while its layer runs, when a write to it counts."""

    def before_write(self) -> None:
        """Get ready for a write to the shard."""

    def after_write(self) -> None:
        """Note that all ranks have written to their shards."""

    def expose(self) -> None:
        """The user's code gets this rank's shard, and may write to it without a trace."""


class Recipe(NamedTuple):
    """How to make a new tensor whole, from older ones that every rank is known to hold.

    Code that runs on one rank makes copies too, and the other ranks then have no part of those.
    """

    make: Callable[[], Tensor]
    sources: tuple[Part, ...]
    history: tuple[object, ...]  # all that went into it. Ranks with the same have the same values.

    @property
    def is_valid(self) -> bool:
        """Whether none of its sources may have changed unnoticed."""
        return not any(source.is_exposed for source in self.sources)
