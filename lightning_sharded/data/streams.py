"""Random streams that differ between ranks with distinct batches: `seed_per_rank`."""

import contextlib
import zlib
from collections.abc import Hashable, Iterator

import torch

from lightning_sharded.comm.agreement import extremes
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.comm.rng import isolated_rng, rng_fingerprint, seed_all

_MARK = 0x5D2D << 16  # in the upper half of a seed that `separate_streams` has set


def _seed_for(position: Hashable, mesh: Mesh) -> int:
    """32 bits, which is all that the CPU's generators use. No two ranks get the same."""
    shared = zlib.crc32(repr(position).encode(), rng_fingerprint(mesh.device))
    return (shared + mesh.distinct_batches.rank * 0x9E3779B1) % 2**32


def stream_of_step(position: Hashable, mesh: Mesh) -> contextlib.AbstractContextManager[None]:
    """Return a context with this rank's own generators, for the step at this position.

    They follow from the position and from the generators outside, which stay as they are. So a
    checkpoint needs no more state, and code between steps keeps its shared stream.
    """
    return isolated_rng(mesh.device, _seed_for(position, mesh))


def separate_streams(mesh: Mesh) -> None:
    """For a loop with no steps: give this rank its own generators, unless it still has them."""
    mark = _MARK + mesh.distinct_batches.rank
    if torch.initial_seed() >> 32 != mark:
        seed_all(mesh.device, mark << 32 | _seed_for(None, mesh))


@contextlib.contextmanager
def drawing_alike(mesh: Mesh) -> Iterator[None]:
    """Surround code that must draw the same numbers on all ranks, as an optimizer must.

    All ranks must enter it, after a meeting.
    """
    lowest, highest = extremes(rng_fingerprint(mesh.device), mesh.world.control)
    if lowest == highest:
        yield
        return
    with isolated_rng(mesh.device, lowest):
        yield
    torch.rand(())  # So the next call has another seed.
