"""Parameters that are gathered, used and reduced together."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sharded.cuts import Cut, chunk_span
from lightning_sharded.engines.base import EngineOptions
from lightning_sharded.mesh import Mesh
from lightning_sharded.shards import placed_like
from lightning_sharded.upstream import (
    as_plain_tensors,
    local_of,
    run_accumulation_hooks,
    version_of,
)


@dataclass(eq=False)
class Weight:
    """One parameter: the DTensor that rests on the module, and the plain tensor that computes."""

    name: str
    at_rest: Tensor
    at_work: Tensor  # this TP rank's part, whole over the data-parallel group
    shard: Tensor  # the storage of `at_rest`
    cut: Cut | None
    unit: "Unit | None"  # None for a weight that every data-parallel rank holds


class WorkingParameter(nn.Parameter):
    """Notes the use of `.data`, through which a layer can write without a trace."""

    may_be_written = False

    @property
    def data(self) -> Tensor:
        self.may_be_written = True
        values: Tensor = Tensor.data.__get__(self)  # type: ignore[attr-defined]
        return values

    @data.setter
    def data(self, values: Tensor) -> None:
        if values.shape != self.shape:
            raise ValueError("A sharded weight cannot change its shape.")
        self.data.copy_(values)  # Other storage would cut it off from its shard.


class State(Enum):
    SHARDED = auto()
    IN_FLIGHT = auto()
    GATHERED = auto()


class Holder(nn.Module):
    """Stands in for the user's modules, whose classes and hooks FSDP2 or DeepSpeed would change."""

    def __init__(self, parts: Sequence[Tensor] = ()) -> None:
        super().__init__()
        for position, part in enumerate(parts):
            trainable = part.is_floating_point() or part.is_complex()
            self.register_parameter(str(position), nn.Parameter(part, trainable))

    def forward(self, *_: Tensor) -> None:
        pass


class Unit(ABC):
    """This tensor-parallel rank's parts of some weights, with their rows sharded in chunks.

    We drive it, so that it never depends on who calls whom.
    """

    shards: list[Tensor]
    at_work: list[Tensor]  # the same objects after every gather, with no storage in between

    def __init__(
        self, index: int, parts: Sequence[Tensor], mesh: Mesh, sent_as: torch.dtype | None
    ) -> None:
        self.index = index
        self.at_rest: list[Tensor] = []  # DTensors around `shards`
        self.state = State.SHARDED
        self.callers = 0  # forward calls in progress
        self.holds = 0  # backward passes, in progress or to come, that need the weights
        self.lowers_precision = sent_as is not None
        self.visit: Any = None  # that of the forward call in progress
        self.gathered_bytes = sum(p.numel() * (sent_as or p.dtype).itemsize for p in parts)
        self._axis = mesh.shard
        self._gathered_at: list[int] | None = None  # the shards' counts of writes
        # In this backward pass: what was reduced, and whether it had a gradient before.
        self._reduced: dict[int, bool] = {}
        self._used: set[int] = set()  # those that were not only stood in for

    @abstractmethod
    def _start_gather(self) -> None: ...

    @abstractmethod
    def _finish_gather(self) -> None: ...

    @abstractmethod
    def _release(self) -> None: ...

    @abstractmethod
    def _reduce(self, positions: list[int]) -> None:
        """Take these gradients off `at_work`. Their mean over ranks is added to `at_rest`'s."""

    def _finish_reductions(self, positions: Iterable[int]) -> None:
        pass

    def _write_counts(self) -> list[int]:
        return [version_of(local_of(parameter)) for parameter in self.at_rest]

    def is_outdated(self) -> bool:
        """Whether a shard may have changed since the gather, by a write that we did not make."""
        return self._gathered_at != self._write_counts()

    def mark_outdated(self) -> None:
        self._gathered_at = None

    def start_gather(self) -> None:
        if self.state is State.SHARDED:
            self._gathered_at = self._write_counts()
            # Buffers made under inference mode could never be trained with.
            with torch.inference_mode(False), torch.no_grad():
                self._start_gather()
            self.state = State.IN_FLIGHT

    def finish_gather(self) -> None:
        self.start_gather()
        if self.state is State.IN_FLIGHT:
            with torch.inference_mode(False), torch.no_grad():
                self._finish_gather()
            self.state = State.GATHERED

    def release(self) -> None:
        if self.state is not State.SHARDED:
            self.finish_gather()  # A gather left in flight would later serve stale weights.
            self._release()
            self.state = State.SHARDED

    @torch.no_grad()
    def keep_writes(self, versions: Sequence[int]) -> None:
        """Copy to the shards what a forward wrote to the gathered weights, as a clamp does."""
        for shard, at_work, version in zip(self.shards, self.at_work, versions, strict=True):
            if vars(at_work).pop("may_be_written", False) or version_of(at_work) != version:
                rows = chunk_span(len(at_work), self._axis.rank, self._axis.size)
                own = at_work.narrow(0, *rows).to(shard.device)
                shard.copy_(torch.where(own == shard.to(own.dtype), shard, own))
                self.mark_outdated()  # Other ranks may have written other values.

    def gradient_mask(self) -> list[bool]:
        return [parameter.grad is not None for parameter in self.at_work]

    def reduce_gradients(self, mask: Sequence[bool]) -> None:
        """Those in `mask`, which must be the same on all ranks; zeros stand in for missing ones."""
        self._used.update(self._reduce_masked(mask))

    def reduce_zeros(self, mask: Sequence[bool]) -> None:
        """This rank's own gradients wait for a later reduction."""
        own = [parameter.grad for parameter in self.at_work]
        for parameter in self.at_work:
            parameter.grad = None
        self._reduce_masked(mask)
        for parameter, grad in zip(self.at_work, own, strict=True):
            parameter.grad = grad

    def _reduce_masked(self, mask: Sequence[bool]) -> list[int]:
        positions = [position for position, wanted in enumerate(mask) if wanted]
        with as_plain_tensors(), torch.inference_mode(False), torch.no_grad():
            for position in positions:
                self._reduced.setdefault(position, self.at_rest[position].grad is not None)
                if (p := self.at_work[position]).grad is None:
                    p.grad = torch.zeros(p.shape, dtype=p.dtype, device=p.device)
            self._reduce(positions)
        return positions

    def finish_reductions(self) -> None:
        """After the sharder has waited for them."""
        with as_plain_tensors():
            self._finish_reductions(self._reduced)

    def used_mask(self) -> list[bool]:
        return [position in self._used for position in range(len(self.at_work))]

    def keep_only(self, used: Sequence[bool]) -> None:
        for position in [position for position in self._reduced if not used[position]]:
            if not self._reduced.pop(position):
                self.at_rest[position].grad = None

    def end_backward(self) -> None:
        positions = sorted(self._reduced)
        self.drop_reductions()
        for position in positions:
            run_accumulation_hooks(self.at_rest[position])

    def drop_reductions(self) -> None:
        self._reduced, self._used = {}, set()


class Sharder(ABC):
    """What differs between the engines: the library that makes one model's units."""

    allows_own_parallelism = False

    def __init__(self, mesh: Mesh, options: EngineOptions) -> None:
        self.mesh, self.options = mesh, options
        self.loop: str | None = None  # that of the step in progress

    @staticmethod
    def require_installed() -> None:
        pass

    @abstractmethod
    def make_unit(self, index: int, parts: Sequence[Tensor], sent_as: torch.dtype | None) -> Unit:
        """`parts` are equal on the data-parallel ranks. A collective."""

    def start(self) -> None:
        """Once all units are made. After it, each has its `shards` and `at_work`."""

    def wait_for_reductions(self) -> None:
        pass

    def abandon_reductions(self) -> None:
        """After an exception."""


def add_gradient(at_rest: Tensor, local: Tensor) -> None:
    if at_rest.grad is None:
        at_rest.grad = placed_like(at_rest, local)
    else:
        local_of(at_rest.grad).add_(local)


def local_working_copy(at_rest: Tensor, on_gradient: Callable[[], None]) -> Tensor:
    """A plain alias of a parameter that needs no gather. Its gradient lands on the parameter."""
    at_work = WorkingParameter(local_of(at_rest).detach(), requires_grad=False)
    if not (at_work.is_floating_point() or at_work.is_complex()):
        return at_work

    def deliver(leaf: Tensor) -> None:
        grad, leaf.grad = leaf.grad, None
        assert grad is not None
        with as_plain_tensors(), torch.no_grad():
            add_gradient(at_rest, grad)
        on_gradient()

    at_work.requires_grad_().register_post_accumulate_grad_hook(deliver)
    return at_work
