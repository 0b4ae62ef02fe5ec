"""Telling a loop over a batch's samples from a loop over heads, classes or time steps.

The means of the first belong to one rank's samples, and match none of another rank. Those of the
second match the other ranks' turn by turn.
"""

import functools
import sys
import traceback
from collections import defaultdict
from collections.abc import Mapping
from itertools import islice
from types import CodeType
from typing import Any, NamedTuple

from torch import Tensor

from lightning_sharded.batch.formulas import Formula, Leaf, Operation, walk

_ORIGIN_DEPTH = 16  # frames


class LoopSigns(NamedTuple):
    """A formula is a loop over samples if all ranks have the first sign, and any has the second."""

    has_a_turn_for_each: bool = False
    takes_them_apart: bool = False


class SampleLoops:
    """For one batch."""

    def __init__(self, samples: int, batch: Any) -> None:
        self.samples = samples
        self.taken: set[int] = set()  # out of a tensor, one by one
        self._is_listed = _lists_samples(batch, samples)

    def note_taken(self, name: str, args: tuple[Any, ...], result: Any) -> None:
        """Note a call of `__getitem__`, `select`, `unbind`, `split` or `chunk`."""
        index = args[-1][0] if isinstance(args[-1], tuple) and args[-1] else args[-1]
        if isinstance(index, slice) and type(index.start) is type(index.stop) is int:
            index = index.start if index.stop == index.start + 1 else None
        index = 0 if name == "unbind" else index
        if type(index) is not int or not args[0].ndim or args[0].size(0) != self.samples:
            return
        cuts_rows = args[1 if name == "unbind" else 2 :] in ((), (0,))
        if name == "__getitem__" or (name == "select" and args[1] == 0):
            self.taken.add(index)
        elif isinstance(result, tuple) and len(result) == self.samples and cuts_rows:
            self.taken.update(range(self.samples))

    def signs_in(self, formula: Formula) -> LoopSigns:
        """Return what this rank has seen."""
        parts, samples = list(walk(formula)), max(self.samples, 1)
        operations = [part for part in parts if isinstance(part, Operation)]
        shapes = defaultdict(list)
        for part in parts:
            if isinstance(part, Leaf) and part.origin is not None:
                shapes[part.origin].append(part.reduced_shape)
        turns = [each for each in shapes.values() if len(each) > 1]
        # A loop of one turn shows only in how its sum begins.
        is_loop = any(map(_begins_a_sum, operations)) if samples == 1 else bool(turns)
        scales = {(each.name, each.operands[-1]) for each in operations}
        is_averaged = bool(scales & {("div", samples), ("mul", 1 / samples)})
        are_taken = len(self.taken) >= samples
        if not (is_loop and (is_averaged or are_taken)):
            return LoopSigns()
        are_ragged = any(len(set(each)) > 1 for each in turns)
        return LoopSigns(True, are_taken or are_ragged or self._is_listed)


def origin() -> int:
    """Return where in the program we are. The turns of a loop have the same, on all ranks."""
    frames = islice(traceback.walk_stack(sys._getframe()), _ORIGIN_DEPTH)
    return hash(tuple(_position(frame.f_code, frame.f_lasti) for frame, _ in frames))


@functools.lru_cache(maxsize=4096)
def _position(code: CodeType, offset: int) -> tuple[int, ...]:
    """Lines and columns, since Python makes a call from another offset once it has optimized it."""
    return tuple(each or 0 for each in next(islice(code.co_positions(), offset // 2, None)))


def _begins_a_sum(operation: Operation) -> bool:
    """Whether it adds to 0 or to a tensor of unknown origin, or adds up a stack of one."""
    starts = (each for each in operation.operands if not isinstance(each, Operation))
    has_start = any(each == 0 or getattr(each, "origin", 0) is None for each in starts)
    return operation.name == "add" and (has_start or len(operation.operands) == 1)


def _lists_samples(batch: Any, samples: int) -> bool:
    """Whether a field of the batch is a list of its samples, as in object detection."""
    if not isinstance(batch, Mapping | list | tuple):
        return False
    for field in (batch, *(batch.values() if isinstance(batch, Mapping) else batch)):
        if isinstance(field, list | tuple) and len(field) == samples > 0:
            first = field[0]
            is_stacked = isinstance(first, Tensor) and first.ndim and first.size(0) == samples
            if isinstance(first, Tensor | Mapping) and not is_stacked:
                return True
    return False
