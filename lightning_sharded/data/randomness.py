"""Random streams that differ between ranks with distinct batches: `seed_per_rank`."""

import contextlib
import random
import zlib
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from lightning_sharded.comm.agreement import extremes_of_each
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.comm.rng import (
    host_fingerprint,
    is_freshly_seeded,
    isolated_host_rng,
    isolated_rng,
    isolated_torch_rng,
    rng_state,
    seed_all,
    set_rng_state,
    torch_fingerprint,
)

_MARK = 0x5D2D << 16  # in the upper half of a seed that is a rank's own


def _ranks_own(shared: int, mesh: Mesh) -> int:
    """32 bits, which is all that the CPU's generators use. No two ranks get the same."""
    return (shared + mesh.distinct_batches.rank * 0x9E3779B1) % 2**32


def _marked(shared: int, mesh: Mesh) -> int:
    return (_MARK + mesh.distinct_batches.rank) << 32 | _ranks_own(shared, mesh)


def stream_of_step(position: Hashable, mesh: Mesh) -> contextlib.AbstractContextManager[None]:
    """Return a context with this rank's own generators, for the step at this position.

    They follow from the position and from the generators outside, which stay as they are. So a
    checkpoint needs no more state, and code between steps keeps its shared stream.
    """
    shared = zlib.crc32(repr(position).encode(), torch_fingerprint(mesh.device))
    return isolated_rng(mesh.device, _ranks_own(shared, mesh))


class BatchStreams:
    """This rank's own generators for each batch of a loop that the user writes.

    Code between the passes over loaders keeps the generators that it had, so all ranks still
    split a dataset alike.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self.position: int | None = None  # It counts up from a checksum of those generators.
        self._outside: dict[str, Any] | None = None
        self._seed: int | None = None

    def note_seeding(self) -> None:
        """Start again if the user has just set a seed, which must give the same numbers again."""
        if torch.initial_seed() != self._seed and is_freshly_seeded(self._mesh.device):
            self.position = None

    def begin_batch(self) -> None:
        """Seed the global generators for this rank's next batch."""
        device = self._mesh.device
        self._outside = self.outside()
        self.position = torch_fingerprint(device) if self.position is None else self.position + 1
        self._seed = _marked(zlib.crc32(repr(self.position).encode()), self._mesh)
        seed_all(device, self._seed)

    def outside(self) -> dict[str, Any]:
        """Return the state that the generators have between passes. A new seed replaces it."""
        if self._outside is not None and torch.initial_seed() == self._seed:
            return self._outside
        return rng_state(self._mesh.device)

    def end_pass(self) -> None:
        """Give the global generators that state."""
        if self._outside is not None:
            set_rng_state(self.outside(), self._mesh.device)
        self._outside = self._seed = None


def separate_streams(mesh: Mesh) -> None:
    """For a loop with no loader: give this rank its own generators, unless it still has them.

    The first rank keeps those that it has, so a model that is built later starts as on one device.
    """
    rank = mesh.distinct_batches.rank
    if rank > 0 and torch.initial_seed() >> 32 != _MARK + rank:
        seed_all(mesh.device, _marked(torch_fingerprint(mesh.device), mesh))


@contextlib.contextmanager
def drawing_alike(mesh: Mesh) -> Iterator[None]:
    """Surround code that must draw the same numbers on all ranks, as an optimizer must.

    All ranks must enter it, after a barrier.
    """
    own = host_fingerprint(), torch_fingerprint(mesh.device)
    (host, last_host), (torchs, last_torchs) = extremes_of_each(own, mesh.world.control)
    with contextlib.ExitStack() as stack:
        # After each, a draw from the rank's own generator gives the next call another seed.
        if host != last_host:
            stack.callback(random.random)
            stack.enter_context(isolated_host_rng(host))
        if torchs != last_torchs:
            stack.callback(torch.rand, ())
            stack.enter_context(isolated_torch_rng(mesh.device, torchs))
        yield
