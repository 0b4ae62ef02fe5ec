"""Plain whole copies for code that needs real memory: NumPy arrays, pointers and `x.data = w`."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor

from lightning_sharded.tensors.whole.parts import Part
from lightning_sharded.tensors.whole.upstream import storage_users

P = TypeVar("P", bound=Part)
P_contra = TypeVar("P_contra", bound=Part, contravariant=True)


class Shards(Protocol[P_contra]):
    """How mirrors read and write the tensors that they copy."""

    def whole(self, values: P_contra) -> Tensor:
        """Return the whole tensor, which the caller must not write to."""

    def from_shards(self, values: P_contra) -> Tensor:
        """As `whole`, but past any mirror."""

    def writing(self, targets: Sequence[P_contra]) -> contextlib.AbstractContextManager[None]:
        """Surround a write to the targets' shards."""


@dataclass
class Mirror:
    """A plain whole copy of a sharded tensor."""

    whole: Tensor
    last_synced: Tensor
    is_pinned: bool = False  # Someone has its address, so it stays until the next barrier.

    def was_written(self) -> bool:
        """Whether it has changed since it was last equal to the shards."""
        return not torch.equal(_bits(self.whole), _bits(self.last_synced))


def _bits(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)


class Mirrors(Generic[P]):
    """While anything aliases a mirror, a write to either side reaches the other."""

    def __init__(self, shards: Shards[P]) -> None:
        self._shards = shards
        self.active: dict[P, Mirror] = {}
        self._is_absorbing = False

    def applies_to(self, values: P) -> bool:
        """Whether these values have a mirror."""
        return values in self.active

    def is_ahead(self, values: P) -> bool:
        """Whether a mirror holds a write that the shards lack."""
        return values in self.active and self.active[values].was_written()

    def is_pinned(self, values: P) -> bool:
        """Whether these values have a mirror whose address was given out."""
        return values in self.active and self.active[values].is_pinned

    def of(self, values: P, pinned: bool = False) -> Tensor:
        """Return real memory with the whole values, in which a write counts."""
        if values not in self.active:
            if values.is_at_hand:
                return values.local
            with torch.inference_mode(False):
                self.attach(values, self._shards.whole(values).clone())
        mirror = self.active[values]
        mirror.is_pinned |= pinned
        return mirror.whole

    def attach(self, values: P, whole: Tensor) -> None:
        """Make `whole` the mirror of these values. It must have them, and be a new object."""
        self.active[values] = Mirror(whole, whole.clone())

    def absorb(self, among: Iterable[P] | None = None) -> None:
        """Carry writes from mirrors to the shards. All ranks must have made the same ones."""
        if not self.active or self._is_absorbing:
            return
        candidates = self.active if among is None else filter(self.applies_to, among)
        written = {v: self.active[v] for v in candidates if self.active[v].was_written()}
        self._is_absorbing = True
        try:
            for values, mirror in written.items():
                with self._shards.writing([values]), torch.no_grad():
                    values.sharding.fill(values.local, mirror.whole)
                    mirror.last_synced.copy_(mirror.whole)
        finally:
            self._is_absorbing = False
        self.drop_unused()

    def refresh(self, among: Iterable[P] | None = None) -> None:
        """Carry writes from the shards to the mirrors."""
        if not self.active or self._is_absorbing:
            return
        self.drop_unused()
        for values in list(self.active if among is None else filter(self.applies_to, among)):
            if (mirror := self.active.get(values)) is not None and not mirror.was_written():
                whole = values.local if values.is_whole else self._shards.from_shards(values)
                mirror.whole.copy_(whole)
                mirror.last_synced.copy_(whole)

    def drop_unused(self) -> None:
        """Free the mirrors that nothing aliases, and that hold no write."""
        for values, mirror in list(self.active.items()):
            if not (mirror.is_pinned or storage_users(mirror.whole) > 1 or mirror.was_written()):
                del self.active[values]

    def unpin(self) -> None:
        """Count the addresses that were given out as no longer in use."""
        for mirror in self.active.values():
            mirror.is_pinned = False

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Surround code in which all ranks must read alike, though only some have mirrors."""
        earlier, self.active = self.active, {}
        try:
            yield
        finally:
            self.active |= earlier
