"""Parameters that are gathered, used and reduced together."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from lightning_sharded.comm.layout import Role
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.comm.observe import Observed
from lightning_sharded.sharding.weights.working import (
    StaleParameter,
    WorkingParameter,
    own_gradient,
    set_own_gradient,
    take_hint_of_write,
)
from lightning_sharded.tensors.cuts import chunk_span
from lightning_sharded.tensors.shards import placed_like
from lightning_sharded.tensors.upstream import as_plain_tensors, local_of, version_of
from lightning_sharded.tensors.whole.proxies import values_of


class State(Enum):
    """Where a unit's weights are."""

    SHARDED = auto()
    IN_FLIGHT = auto()
    GATHERED = auto()


class Unit(ABC):
    """This tensor-parallel rank's parts of some weights, with their rows sharded in chunks.

    We drive it, so that it never depends on who calls whom.
    """

    shards: list[Tensor]
    # The same objects after every gather, with no storage in between.
    unsharded_params: list[Tensor]

    def __init__(
        self,
        index: int,
        name: str,
        parts: Sequence[Tensor],
        mesh: Mesh,
        rows_over: Role,
        sent_as: torch.dtype | None,
    ) -> None:
        self.index, self.name = index, name
        self.sharded_params: list[Tensor] = []  # DTensors around `shards`
        self.state = State.SHARDED
        self._callers = self._holds = 0
        self.was_written = False  # by all ranks, since the gather
        self._versions_at_call: list[int] = []  # the working tensors' counts of writes
        self.lowers_precision = sent_as is not None
        self.call: Any = None  # that of the forward call in progress
        self.gathered_bytes = sum(p.numel() * (sent_as or p.dtype).itemsize for p in parts)
        self.rows_over, self.axis = rows_over, mesh.axis(rows_over)  # its shard group
        self._gathered_at: list[int] | None = None  # the shards' counts of writes
        # In this backward pass: what was reduced, and whether it had a gradient before.
        self._reduced: dict[int, bool] = {}
        self._used: set[int] = set()  # those that `reduce_gradients` sent
        # Through an accumulation window, the gradients at these positions stay whole and local.
        self.kept: set[int] = set()
        self.unreduced: dict[int, Tensor] = {}  # their sums so far, in at least fp32

    @property
    def callers(self) -> int:
        """Forward calls in progress."""
        return self._callers

    def begin_call(self) -> None:
        """Count a forward call that uses the weights."""
        self._callers += 1
        self.note_users()

    def end_call(self) -> None:
        """Count the end of a forward call."""
        self._callers -= 1
        self._versions_at_call = []
        self.note_users()

    @property
    def holds(self) -> int:
        """Backward passes, in progress or to come, that need the weights."""
        return self._holds

    @holds.setter
    def holds(self, count: int) -> None:
        if count != self._holds:
            self._holds = count
            self.note_users()

    def note_users(self) -> None:
        """Make the working tensors act as their parameters, unless a call or a pass holds them."""
        kind = WorkingParameter if self._callers or self._holds else StaleParameter
        if self.unsharded_params and type(self.unsharded_params[0]) is not kind:
            for parameter in self.unsharded_params:
                object.__setattr__(parameter, "__class__", kind)

    @abstractmethod
    def _start_gather(self) -> None: ...

    @abstractmethod
    def _finish_gather(self) -> None: ...

    @abstractmethod
    def _release(self) -> None: ...

    @abstractmethod
    def _reduce(self, gradients: dict[int, Tensor]) -> None:
        """Start to add the mean over ranks to the sharded gradients, and empty the dict."""

    @abstractmethod
    def gather_buffer(self, position: int) -> Tensor:
        """Return the tensor that a gather fills, whose storage that unsharded parameter shares."""

    def _finish_reductions(self, positions: Iterable[int]) -> None:
        pass

    @contextlib.contextmanager
    def _communicating(self, action: str) -> Iterator[None]:
        observed = Observed(action, self.name, self.axis.group)
        # Buffers made under inference mode could never be trained with.
        is_inferring = torch.is_inference_mode_enabled()
        mode = torch.inference_mode(False) if is_inferring else contextlib.nullcontext()
        with observed, as_plain_tensors(), mode, torch.set_grad_enabled(False):
            yield

    def _write_counts(self) -> list[int]:
        return [version_of(shard) for shard in self.shards]

    def is_outdated(self) -> bool:
        """Whether a shard may have changed since the gather, by a write that we did not make."""
        return self._gathered_at != self._write_counts()

    def is_frozen(self) -> bool:
        """Whether no weight trains, and any write to a shard would be noticed."""
        with as_plain_tensors():
            if any(p.requires_grad or own_gradient(p) is not None for p in self.sharded_params):
                return False
        shards = map(values_of, self.sharded_params)
        return all(own is not None and not (own.is_exposed or own.is_lent) for own in shards)

    def mark_outdated(self, on_all_ranks: bool = False) -> None:
        """Note that a shard may have changed since the gather."""
        self._gathered_at = None
        self.was_written |= on_all_ranks

    def start_gather(self) -> None:
        """Start the gather, unless it has started. A collective."""
        if self.state is State.SHARDED:
            self._gathered_at, self.was_written = self._write_counts(), False
            with self._communicating("gather"):
                self._start_gather()
            self.state = State.IN_FLIGHT

    def finish_gather(self) -> None:
        """Give the working tensors their values, and first start the gather if need be."""
        self.start_gather()
        if self.state is State.IN_FLIGHT:
            with self._communicating("finish gathering"):
                self._finish_gather()
            self.state = State.GATHERED

    def release(self) -> None:
        """Free the gathered weights."""
        if self.state is not State.SHARDED:
            self.finish_gather()  # A gather left in flight would later serve stale weights.
            with as_plain_tensors():
                self._release()
            self.state = State.SHARDED

    def watch_for_writes(self) -> None:
        """Start to notice writes to the gathered weights, for `keep_writes`."""
        self._versions_at_call = [version_of(parameter) for parameter in self.unsharded_params]

    def keep_writes(self) -> None:
        """Copy to the shards what a forward wrote to the gathered weights, as a clamp does."""
        for position, version in enumerate(self._versions_at_call):
            unsharded_param, shard = self.unsharded_params[position], self.shards[position]
            if take_hint_of_write(unsharded_param) or version_of(unsharded_param) != version:
                rows = chunk_span(len(unsharded_param), self.axis.rank, self.axis.size)
                with torch.no_grad():
                    own = unsharded_param.narrow(0, *rows).to(shard.device)
                    shard.copy_(torch.where(own == shard.to(own.dtype), shard, own))
                self._versions_at_call[position] = version_of(unsharded_param)
                self.mark_outdated()  # Other ranks may have written other values.
                if (values := values_of(self.sharded_params[position])) is not None:
                    values.expose()

    def keep_gradients(self) -> None:
        """Add the new gradients that are `kept` to their sums."""
        with as_plain_tensors(), torch.no_grad():
            for position in self.kept:
                if own_gradient(self.unsharded_params[position]) is not None:
                    self.unreduced[position] = widened(self._take_gradient(position))

    def _take_gradient(self, position: int) -> Tensor:
        parameter = self.unsharded_params[position]
        new = own_gradient(parameter)
        set_own_gradient(parameter, None)
        earlier = self.unreduced.pop(position, None)
        if earlier is None:
            return self._zeros(position) if new is None else new
        return earlier if new is None else earlier.add_(new)

    def _zeros(self, position: int) -> Tensor:
        like = self.unsharded_params[position]
        return torch.zeros(like.shape, dtype=like.dtype, device=like.device)

    def gradient_mask(self) -> list[bool]:
        """Return which of the working tensors have a gradient to reduce in this pass."""
        with as_plain_tensors():
            return [
                position not in self.kept
                and (own_gradient(p) is not None or position in self.unreduced)
                for position, p in enumerate(self.unsharded_params)
            ]

    def reduce_gradients(self, mask: Sequence[bool]) -> None:
        """Reduce the gradients in `mask`, which must be the same on all ranks. A collective.

        This rank sends zeros for those that it lacks.
        """
        self._used.update(self._reduce_masked(mask, self._take_gradient))

    def reduce_zeros(self, mask: Sequence[bool]) -> None:
        """Send zeros for the gradients in `mask`. This rank's own wait for a later reduction."""
        self._reduce_masked(mask, self._zeros)

    def _reduce_masked(self, mask: Sequence[bool], take: Callable[[int], Tensor]) -> list[int]:
        positions = [position for position, wanted in enumerate(mask) if wanted]
        with self._communicating("reduce"):
            for position in positions:
                self._reduced.setdefault(position, self.sharded_params[position].grad is not None)
            self._reduce({position: take(position) for position in positions})
        return positions

    def finish_reductions(self) -> None:
        """Give the parameters their reduced gradients, after the engine has waited for them."""
        with as_plain_tensors():
            self._finish_reductions(self._reduced)

    def used_mask(self) -> list[bool]:
        """Return which gradients were reduced in this pass, other than by `reduce_zeros`."""
        return [position in self._used for position in range(len(self.unsharded_params))]

    def keep_only(self, used: Sequence[bool]) -> None:
        """Drop the new gradients that no rank has `used`."""
        for position in [position for position in self._reduced if not used[position]]:
            if not self._reduced.pop(position):
                self.sharded_params[position].grad = None

    def drop_reductions(self) -> None:
        """Forget this backward pass's reductions."""
        self._reduced, self._used = {}, set()


def widened(gradient: Tensor) -> Tensor:
    """Return the gradient in at least fp32."""
    return gradient.to(torch.promote_types(gradient.dtype, torch.float32))


def add_gradient(sharded_param: Tensor, local: Tensor) -> None:
    """Add this rank's shard of a gradient to the parameter's `.grad`."""
    if sharded_param.grad is None:
        sharded_param.grad = placed_like(sharded_param, local)
    else:
        local_of(sharded_param.grad).add_(local)
