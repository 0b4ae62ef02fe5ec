"""Keeping the buffers that `forward` changes equal on all ranks.

A changed buffer takes the mean over the ranks that changed it, weighted by their samples. That is
one device's value for a moving average of batch means. A running maximum or minimum takes that. A
buffer that is written by index takes each element from the first rank that changed it. A mean would
mix up the rows of a queue of samples and shrink noise, so those take the first such rank's values,
as integers do. A buffer that is not persistent is a rank's own.
"""

import zlib
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_sharded.batch import upstream
from lightning_sharded.comm.agreement import gather_objects, values_agree
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.modules.upstream import persistent_buffers
from lightning_sharded.tensors.replicas import broadcast_from_first, checksum, weighted_mean
from lightning_sharded.tensors.upstream import called_name, version_of


class Rule(IntEnum):
    """How the ranks' values give one. The highest that any call asks for holds."""

    MEAN = 0
    MAXIMUM = 1
    MINIMUM = 2
    BY_ELEMENT = 3
    FIRST = 4


_RULE_OF_CALL = {
    **dict.fromkeys(["max", "maximum", "fmax"], Rule.MAXIMUM),
    **dict.fromkeys(["min", "minimum", "fmin"], Rule.MINIMUM),
    **dict.fromkeys(["__setitem__", "index_copy_", "index_put_", "scatter_"], Rule.BY_ELEMENT),
    **dict.fromkeys(["cat", "concat", "roll"], Rule.FIRST),
}
_ARITHMETIC = frozenset("add add_ sub sub_ mul mul_ div div_ lerp lerp_ __rsub__".split())
_PARTS = ("__getitem__", "narrow", "select")


class Change(NamedTuple):
    """A buffer that this rank's step has changed."""

    position: int
    shape: tuple[int, ...]
    rule: Rule
    # For BatchNorm. Ranks that called it equally often have the same statistics.
    writes: int | None


class Buffers:
    """The persistent buffers of a model. A method that names no other rank involves none."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self._local_batchnorm = mesh, False
        self._places: list[tuple[nn.Module, str]] = []
        self._rules: dict[int, Rule] = {}
        self._marks: list[tuple[Tensor | None, int]] = []
        self._aliases: dict[int, tuple[int, bool, Tensor]] = {}  # position, and whether a part
        self._touched: set[int] = set()  # through `.data`, which leaves no other trace
        self._averaged: set[int] = set()  # whose old values go into arithmetic
        self._before_writes: dict[int, Tensor] = {}  # of those that are written by index
        self.has_sampled = False  # whether the step has drawn numbers, other than for dropout

    def take_up(self, model: nn.Module, local_batchnorm: bool) -> None:
        """Find the model's buffers."""
        self._local_batchnorm = local_batchnorm
        self._places = [(m, name) for m in model.modules() for name in persistent_buffers(m)]
        self._rules, self._averaged, self._before_writes = {}, set(), {}
        self._mark()

    def must_watch(self, layer: nn.Module) -> bool:
        """Whether the layer has buffers whose rule depends on how it writes to them."""
        others = (
            module for module in layer.modules() if not isinstance(module, upstream.BatchNorm)
        )
        return any(map(persistent_buffers, others))

    def _buffer(self, position: int) -> Tensor | None:
        """Ours are sharded copies of weights, which are equal on all ranks."""
        buffer = getattr(*self._places[position], None)
        return buffer if type(buffer) is Tensor and not buffer.is_inference() else None

    def _mark(self) -> None:
        buffers = map(self._buffer, range(len(self._places)))
        self._marks = [(each, -1 if each is None else version_of(each)) for each in buffers]
        self._touched = set()
        self._aliases = {
            id(buffer): (position, False, buffer)
            for position, (buffer, _) in enumerate(self._marks)
            if buffer is not None
        }

    def before(self, name: str, args: tuple[Any, ...]) -> None:
        """Note a torch call that is about to run."""
        if _RULE_OF_CALL.get(name) is Rule.BY_ELEMENT and id(args[0]) in self._aliases:
            position = self._aliases[id(args[0])][0]
            if position not in self._before_writes:
                self._before_writes[position] = getattr(*self._places[position]).detach().clone()

    def note(self, func: Any, args: tuple[Any, ...], result: Any) -> None:
        """Note a torch call that has returned."""
        if not (self._aliases and args):
            return
        operands = args[0] if isinstance(args[0], list | tuple) else args
        for operand in operands:
            if (alias := self._aliases.get(id(operand))) is not None:
                self._note_use(called_name(func), args, result, *alias)

    def _note_use(
        self, name: str, args: Any, result: Any, position: int, is_part: bool, alias: Tensor
    ) -> None:
        takes_all = len(args) > 1 and (args[1] is ... or _is_everything(args[1]))
        is_target = alias is args[0]
        if name in _ARITHMETIC:
            self._averaged.add(position)
        if name == "data":
            self._touched.add(position)
        if name in ("data", "detach", *_PARTS) and is_target and isinstance(result, Tensor):
            is_part |= name in _PARTS and not takes_all
            self._aliases[id(result)] = position, is_part, result
        rule = _RULE_OF_CALL.get(name, Rule.FIRST if is_part and name == "copy_" else Rule.MEAN)
        compares_two = len(args) > 1 and isinstance(args[1], Tensor)
        if rule in (Rule.MAXIMUM, Rule.MINIMUM) and not compares_two:
            return
        if rule >= Rule.BY_ELEMENT and (takes_all or not (is_target or name in ("cat", "concat"))):
            return
        self._rules[position] = max(rule, self._rules.get(position, Rule.MEAN))

    def take_changes(self) -> tuple[Change, ...]:
        """Return what has changed since the last call."""
        changes = []
        for position, (earlier, version) in enumerate(self._marks):
            if (buffer := self._buffer(position)) is None:
                continue
            writes = version_of(buffer) - version
            if buffer is not earlier or writes or position in self._touched:
                is_norm = isinstance(self._places[position][0], upstream.BatchNorm)
                if not (is_norm and self._local_batchnorm):
                    changes.append(self._change(position, buffer, writes if is_norm else None))
        self._mark()
        return tuple(changes)

    def _change(self, position: int, buffer: Tensor, writes: int | None) -> Change:
        rule = self._rules.get(position, Rule.MEAN)
        is_norm = isinstance(self._places[position][0], upstream.BatchNorm)
        may_be_noise = self.has_sampled and position not in self._averaged
        if is_norm or (rule is Rule.MEAN and (may_be_noise or not buffer.is_floating_point())):
            rule = Rule.FIRST
        return Change(position, tuple(buffer.shape), rule, writes)

    def share(self, everyones: Sequence[Sequence[Change]], samples: int) -> None:
        """Give all data-parallel ranks the same values of what any has changed. A collective.

        Args:
            everyones: Each rank's changes.
            samples: In this rank's batch.
        """
        by_position: dict[int, dict[int, Change]] = {}
        for rank, changes in enumerate(everyones):
            for change in changes:
                by_position.setdefault(change.position, {})[rank] = change
        for position, by_rank in sorted(by_position.items()):
            first = next(iter(by_rank.values()))
            is_on_all = len(by_rank) == len(everyones) and len(set(by_rank.values())) == 1
            has_one_shape = len({change.shape for change in by_rank.values()}) == 1
            if has_one_shape and not (is_on_all and first.writes is not None):
                self._share(position, by_rank, samples)
        self._before_writes = {}
        if by_position:
            self._mark()

    @torch.no_grad()
    def _share(self, position: int, by_rank: dict[int, Change], samples: int) -> None:
        ranks, first = self._mesh.distinct_batches, next(iter(by_rank.values()))
        rule, has_changed = max(change.rule for change in by_rank.values()), ranks.rank in by_rank
        buffer = getattr(*self._places[position])
        if buffer.shape != first.shape:
            setattr(*self._places[position], buffer := buffer.new_zeros(first.shape))
        own = buffer.to(self._mesh.device, copy=True).contiguous()
        if rule is Rule.FIRST:
            source = max(by_rank, key=lambda rank: by_rank[rank].writes or 0)
            dist.broadcast(own.view(-1).view(torch.uint8), group=ranks.group, group_src=source)
        elif rule is Rule.BY_ELEMENT:
            earlier = self._before_writes.get(position, own) if has_changed else own
            own = self._by_element(own, earlier, first_rank=min(by_rank))
        elif rule is Rule.MEAN:
            own = weighted_mean(own, samples * has_changed, ranks.group)
        else:
            operation = dist.ReduceOp.MAX if rule is Rule.MAXIMUM else dist.ReduceOp.MIN
            dist.all_reduce(own, operation, group=ranks.group)
        # Past autograd, which may have saved the buffer for a later backward pass.
        buffer.data.copy_(own)

    def _by_element(self, own: Tensor, earlier: Tensor, first_rank: int) -> Tensor:
        ranks = self._mesh.distinct_batches
        is_new = own != earlier.to(own.device) if own.shape == earlier.shape else own == own
        source = torch.where(is_new, ranks.rank, ranks.size).int()
        dist.all_reduce(source, dist.ReduceOp.MIN, group=ranks.group)
        is_source = source.where(source < ranks.size, first_rank) == ranks.rank
        merged = torch.where(is_source, own, torch.zeros_like(own))
        dist.all_reduce(merged.view(-1).view(torch.uint8), group=ranks.group)
        return merged

    def make_equal(self) -> None:
        """Compare all the values, to find the changes that no step saw. All ranks must call it.

        It waits for the device, so it is for the start of an evaluation and for a save.
        """
        mesh, positions = self._mesh, range(len(self._places))
        buffers = {p: buffer for p in positions if (buffer := self._buffer(p)) is not None}
        own = {p: (tuple(each.shape), checksum(each)) for p, each in buffers.items()}
        if not self._places or values_agree(zlib.crc32(repr(own).encode()), mesh.world.control):
            return
        everyones = gather_objects(own, mesh.world.control)
        for position, buffer in buffers.items():
            found = {each.get(position, ((), None)) for each in everyones}
            if len(found) > 1 and all(s == buffer.shape and c is not None for s, c in found):
                change = self._change(position, buffer, None)
                changes = gather_objects(change, mesh.distinct_batches.control)
                self._share(position, dict(enumerate(changes)), samples=1)
                broadcast_from_first([buffer], mesh.same_batch.group, mesh.device)
        self._before_writes = {}
        self._mark()


def _is_everything(index: object) -> bool:
    return isinstance(index, slice) and index.start is index.stop is index.step is None
