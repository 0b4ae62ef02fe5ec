"""How much memory training has left over, for `resident_bytes="auto"`."""

from typing import Any

import torch
from torch import Tensor

from lightning_sharded.comm.memory import memory_above_peak
from lightning_sharded.tensors.nested import leaves_in

SPARE_SHARE = 0.25  # The rest is for what no batch's shape shows, such as a layer that thaws.
STEPS_BETWEEN_READINGS = 20
MOST_SIZES = 16

Size = tuple[int, ...]


class Headroom:
    """Finds the bytes that a batch may spend on resident weights.

    The peak so far covers a batch only if one at least as large has run, with the optimizer's state
    in place. Any other batch gets nothing, and so needs no more than it would with no budget.
    """

    def __init__(self, device: torch.device, ranks_on_host: int) -> None:
        self._device, self._ranks_on_host = device, ranks_on_host
        self._largest: list[Size] = []  # None of them is covered by another.
        self._spare = self._steps_to_reading = 0

    def spare_for(self, batch: Any, has_updated: bool, reserved: int) -> int:
        """Return the budget for the training batch that is about to run.

        Args:
            has_updated: Whether an optimizer has stepped.
            reserved: Bytes that the peak may lack, such as gradients that were not there then.
        """
        if not has_updated:
            return 0
        size = _size_of(batch)
        if not any(_covers(earlier, size) for earlier in self._largest):
            uncovered = [earlier for earlier in self._largest if not _covers(size, earlier)]
            self._largest, self._steps_to_reading = [size, *uncovered][:MOST_SIZES], 0
            return 0
        if not self._steps_to_reading:
            unused = memory_above_peak(self._device, self._ranks_on_host) - reserved
            self._spare = max(int(SPARE_SHARE * unused), 0)
            self._steps_to_reading = STEPS_BETWEEN_READINGS
        self._steps_to_reading -= 1
        return self._spare


def _size_of(batch: Any) -> Size:
    """The lengths of all its tensors and texts, in order."""
    lengths: list[int] = []
    for leaf in leaves_in(batch, depth=4):
        if isinstance(leaf, Tensor) and leaf.is_nested:
            lengths.append(leaf.numel())
        else:
            lengths += [len(leaf)] if isinstance(leaf, str) else getattr(leaf, "shape", ())
    return tuple(lengths)


def _covers(larger: Size, smaller: Size) -> bool:
    return len(larger) == len(smaller) and all(map(int.__ge__, larger, smaller))
