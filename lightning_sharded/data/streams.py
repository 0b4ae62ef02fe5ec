"""Random streams that differ between ranks with distinct batches: `seed_per_rank`."""

import contextlib
import zlib
from collections import Counter
from collections.abc import Hashable, Iterator

import torch
from torch import nn

from lightning_sharded.comm.agreement import values_agree
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.comm.messages import warn_on_first_rank
from lightning_sharded.comm.rng import default_generator, isolated_rng, rng_fingerprint, seed_all

WATCHED_STEPS = 4  # of each loop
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


class SharedStreamWatch:
    """Warns once if one of a loop's first steps samples from a stream that all ranks share."""

    def __init__(self, model: nn.Module, mesh: Mesh) -> None:
        """All ranks must construct it."""
        ranks, self._model, self._device = mesh.distinct_batches, model, mesh.device
        self._is_on = ranks.size > 1 and values_agree(torch.initial_seed() % 2**62, ranks.control)
        self._steps: Counter[str] = Counter()

    @contextlib.contextmanager
    def step(self, loop: str) -> Iterator[None]:
        """Surround a step. It involves no other rank."""
        self._steps[loop] += 1
        if not self._is_on or self._steps[loop] > WATCHED_STEPS:
            yield
            return
        generator = default_generator(self._device)
        before = generator.get_state()
        yield
        if not torch.equal(before, generator.get_state()) and not _drops_out(self._model):
            self._is_on = False
            warn_on_first_rank(
                "A step draws random numbers, and all data-parallel ranks have the same seed, so "
                "they draw the same ones: samples for one prompt repeat. Set seed_per_rank=True."
            )


def _drops_out(model: nn.Module) -> bool:
    """Shared dropout masks are usual, and do no harm."""
    for module in (module for module in model.modules() if module.training):
        is_dropout = "drop" in type(module).__name__.lower()
        for name, value in vars(module).items():
            if isinstance(value, float) and value > 0 and (is_dropout or "drop" in name):
                return True
    return False
