"""Random streams that differ between ranks with distinct batches: `seed_per_rank`."""

import contextlib
import random
import zlib
from collections.abc import Hashable, Iterator

import torch

from lightning_sharded.comm.agreement import extremes_of_each
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.comm.rng import (
    host_fingerprint,
    isolated_host_rng,
    isolated_rng,
    isolated_torch_rng,
    seed_all,
    torch_fingerprint,
)

_MARK = 0x5D2D << 16  # in the upper half of a seed that `separate_streams` has set


def _seed_for(position: Hashable, mesh: Mesh) -> int:
    """32 bits, which is all that the CPU's generators use. No two ranks get the same."""
    shared = zlib.crc32(repr(position).encode(), torch_fingerprint(mesh.device))
    return (shared + mesh.distinct_batches.rank * 0x9E3779B1) % 2**32


def stream_of_step(position: Hashable, mesh: Mesh) -> contextlib.AbstractContextManager[None]:
    """Return a context with this rank's own generators, for the step at this position.

    They follow from the position and from the generators outside, which stay as they are. So a
    checkpoint needs no more state, and code between steps keeps its shared stream.
    """
    return isolated_rng(mesh.device, _seed_for(position, mesh))


def separate_streams(mesh: Mesh) -> None:
    """For a loop with no steps: give this rank its own generators, unless it still has them.

    The first rank keeps those that it has, so a model that is built later starts as on one device.
    """
    mark = _MARK + mesh.distinct_batches.rank
    if mesh.distinct_batches.rank > 0 and torch.initial_seed() >> 32 != mark:
        seed_all(mesh.device, mark << 32 | _seed_for(None, mesh))


@contextlib.contextmanager
def drawing_alike(mesh: Mesh) -> Iterator[None]:
    """Surround code that must draw the same numbers on all ranks, as an optimizer must.

    All ranks must enter it, after a meeting.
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
