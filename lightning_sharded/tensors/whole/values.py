"""The values behind a sharded tensor. Its aliases and views share them, as they do a storage."""

import itertools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
from torch import Tensor

from lightning_sharded.tensors.sharding import Sharding

if TYPE_CHECKING:
    from lightning_sharded.tensors.whole.access import ShardAccess

_LIBRARIES = ("torch.", "lightning_sharded.tensors.", "lightning_sharded.batch.")
_numbers = itertools.count()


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
    sources: tuple["Values", ...]
    history: tuple[object, ...]  # all that went into it. Ranks with the same have the same values.

    @property
    def is_valid(self) -> bool:
        """Whether none of its sources may have changed unnoticed."""
        return not any(source.is_exposed for source in self.sources)


class Values:
    """This rank's part of one tensor, and how the rest can be had.

    Args:
        device: Where the whole tensor acts, if not where `local` is, as under `cpu_offload`.
    """

    key: int | None = None  # by which all ranks know it
    recipe: Recipe | None = None  # for as long as it has no key
    owner: Owner | None = None
    is_shared = False  # as a weight is. A copy of one may become each rank's own instead.
    is_exposed = False  # to writes with no barrier before them

    def __init__(
        self,
        access: "ShardAccess",
        sharding: Sharding,
        local: Tensor,
        device: torch.device | None = None,
    ) -> None:
        self.access, self.sharding, self.local = access, sharding, local
        self.device = device or local.device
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

    def become_whole(self, whole: Tensor) -> None:
        """Hold `whole` in place of a shard, since other ranks may not have this tensor."""
        self.sharding, self.local = Sharding.whole(self.access.mesh, whole.shape), whole
        self.key = self.recipe = None
        self.is_shared = False

    def expose(self) -> None:
        """Note that from now on a shard may change with no barrier before it."""
        self.is_exposed = True
        self.access.forget_latest()

    def __del__(self) -> None:
        if self.key is not None:
            self.access.dropped.append(self.key)


def caller() -> str:
    """Return the line of user code that is running, which tells equal copies apart."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
        frame = frame.f_back
    return f"{frame.f_code.co_name}:{frame.f_lineno}"
