"""What a loader needs to know of the run that iterates it."""

import math
import os
from abc import ABC, abstractmethod
from enum import Enum, auto
from typing import Any, NamedTuple, TypeVar

import torch

from lightning_sharded.comm.agreement import value_of_rank
from lightning_sharded.comm.lockstep.protocol import Lockstep
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.comm.rng import torch_fingerprint

T = TypeVar("T")


class Purpose(Enum):
    """What a loader's batches are for."""

    TRAIN = auto()
    EVALUATE = auto()
    PREDICT = auto()
    ANY = auto()  # The loop is the user's, and does not say.


class Seeds(NamedTuple):
    """They must be equal on all ranks."""

    order: int
    noise: int  # for what a dataset draws

    @classmethod
    def own(cls) -> "Seeds":
        """Return those that follow from `seed_everything`, and from what torch has drawn since."""
        return cls(int(os.environ.get("PL_GLOBAL_SEED", 0)), torch_fingerprint(torch.device("cpu")))

    @classmethod
    def of_first_rank(cls, mesh: Mesh) -> "Seeds":
        """Return rank 0's, since many scripts add the rank to their seed. A collective."""
        return value_of_rank(cls.own(), 0, mesh.world.control)


class LoaderContext(ABC):
    """A front end makes one for each loader.

    Args:
        number: Tells the loader from the others of its purpose, also after a resume.
        divides: Whether we may divide the data, as `use_distributed_sampler` says.
    """

    batch_limit: float = math.inf  # after which the loop leaves an evaluation loader
    # Whether a pass must leave the global generators alone, since a resume may skip it.
    interrupts_training = False
    window = 1  # the batches that stand for one of a `global_batch_size`
    is_spare = False  # whether this rank's latest pass over a stream was one repeat

    def __init__(
        self, mesh: Mesh, purpose: Purpose, number: int, divides: bool, seed_per_rank: bool
    ) -> None:
        self.mesh, self.ranks = mesh, mesh.distinct_batches
        self.purpose, self.number, self.divides = purpose, number, divides
        self.seed_per_rank = seed_per_rank and self.ranks.size > 1

    @property
    @abstractmethod
    def lockstep(self) -> Lockstep:
        """What keeps the ranks in step."""

    @abstractmethod
    def seeds(self) -> Seeds:
        """Return the run's seeds."""

    @abstractmethod
    def epoch(self) -> int | None:
        """Return the current epoch, or None if the loader must count its own passes."""

    @abstractmethod
    def batches_before(self) -> int:
        """Return a number that is equal on all ranks, and grows as batches are trained on."""

    def stream_epoch(self) -> int:
        """Return what tells a stream's passes apart. It stays equal if one rank iterates alone."""
        return self.epoch() or 0

    def worker_init(self, given: Any, rank: int) -> Any:
        """Return the `worker_init_fn` to use for the loader's own, with this rank's seeds."""
        return given

    def is_training(self, has_batches: bool) -> bool:
        """Whether the pass in progress needs all ranks for each batch."""
        return self.purpose is Purpose.TRAIN

    @property
    def has_trained(self) -> bool:
        """Whether the latest pass is known to be for training."""
        return self.purpose is Purpose.TRAIN

    def is_evaluating(self) -> bool:
        """Whether the pass in progress is known to need no repeats."""
        return self.purpose is Purpose.EVALUATE

    def was_a_peek(self) -> bool:
        """Whether the latest pass was only a look at one batch, which rank 0 may take alone."""
        return False

    def begin_pass(self) -> None:
        """Note that an iteration of the loader starts."""

    def on_batch(self, source: object, batch: Any, samples: int) -> None:
        """Note that the pass `source` hands out a batch. One of 0 samples is a repeat."""

    def before_fetch(self, source: object) -> None:
        """Note that the loop asks for the next batch."""

    def exchange(self, label: str, value: T) -> list[T] | None:
        """Return each data-parallel rank's value, or None if this one iterates the loader alone."""
        if self.ranks.size == 1:
            return [value]
        values = self.lockstep.compare(f"{label} ({self.purpose.name} {self.number})", value)
        # Context-parallel ranks are in this exchange too, each with the same batches.
        return values and values[:: len(values) // self.ranks.size]
