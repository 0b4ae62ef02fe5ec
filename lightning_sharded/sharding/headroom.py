"""How much memory a loop has left over, for `resident_bytes="auto"`."""

from typing import Any

import torch
from torch import Tensor

from lightning_sharded.comm.memory import memory_above_peak
from lightning_sharded.tensors.nested import leaves_in

SPARE_SHARE = 0.25  # The rest is for what no batch's shape shows, such as a layer that thaws.
STEPS_BETWEEN_READINGS = 20
MOST_SIZES = 16
GROWTH_IN_GENERATION = 1.125  # Its mask is one token longer in each call.

Size = tuple[int, ...]


class Headroom:
    """Finds the bytes that a batch may spend on resident weights.

    The peak so far covers a batch only if one at least as large has run, with the optimizer's state
    in place. Any other batch gets nothing, and so needs no more than it would with no budget.

    Args:
        growth: How many times as long as an earlier one a batch may be, and still count as covered.
    """

    def __init__(self, device: torch.device, ranks_on_host: int, growth: float = 1) -> None:
        self._growth = growth
        self._device, self._ranks_on_host = device, ranks_on_host
        self._largest: list[Size] = []  # None of them is covered by another.
        self._spare = self._steps_to_reading = 0

    def spare_for(self, size: Size, reserved: int = 0) -> int:
        """Return the budget for the batch that is about to run.

        Args:
            size: What `size_of` gives for it.
            reserved: Bytes that the peak may lack, such as gradients that were not there then.
        """
        if not any(covers(earlier, size) for earlier in self._largest):
            is_near = any(covers(earlier, size, self._growth) for earlier in self._largest)
            uncovered = [earlier for earlier in self._largest if not covers(size, earlier)]
            self._largest = [size, *uncovered][:MOST_SIZES]
            if not is_near:
                self._steps_to_reading = 0
                return 0
        if not self._steps_to_reading:
            unused = memory_above_peak(self._device, self._ranks_on_host) - reserved
            self._spare = max(int(SPARE_SHARE * unused), 0)
            self._steps_to_reading = STEPS_BETWEEN_READINGS
        self._steps_to_reading -= 1
        return self._spare


def size_of(batch: Any) -> Size:
    """Return the lengths of all its tensors and texts, in order."""
    lengths: list[int] = []
    for leaf in leaves_in(batch, depth=4):
        if isinstance(leaf, Tensor) and leaf.is_nested:
            lengths.append(leaf.numel())
        else:
            lengths += [len(leaf)] if isinstance(leaf, str) else getattr(leaf, "shape", ())
    return tuple(lengths)


def covers(larger: Size, smaller: Size, growth: float = 1) -> bool:
    """Return whether no length of a batch is more than `growth` times that of the larger one."""
    if len(larger) != len(smaller):
        return False
    return all(old * growth >= new for old, new in zip(larger, smaller, strict=True))
