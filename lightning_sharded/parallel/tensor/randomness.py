"""Dropout masks: each rank's own on split activations, and the same for all on whole ones."""

import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_sharded.comm.rng import default_generator


class Randomness:
    """Switches the device's generator between the peers' shared state and this rank's own."""

    def __init__(self, rank: int) -> None:
        self.separates = True
        self.has_drawn = False
        self._rank = rank
        self._shared: tuple[torch.Generator, Tensor, Tensor] | None = None

    def separate(self, device: torch.device) -> None:
        """Draw this rank's own numbers from now on."""
        # Only a block that draws nothing is compiled.
        if self.separates and self._shared is None and not torch.compiler.is_compiling():
            generator = default_generator(device)
            shared = generator.get_state()
            # Derived from the shared state alone, so that a recomputation draws the same masks.
            generator.manual_seed(zlib.crc32(shared.numpy().data, self._rank))
            self._shared = generator, shared, generator.get_state()

    def share(self) -> None:
        """Go back to the state that all peers share."""
        if self._shared is None:
            return
        generator, shared, seeded = self._shared
        self._shared = None
        drew = not torch.equal(generator.get_state(), seeded)
        generator.set_state(shared)
        if drew:  # Move on, or the next region would draw the same masks.
            self.has_drawn = True
            torch.rand(1, device=generator.device)

    def forget(self) -> None:
        """Count as shared again, where other code has already restored the generator."""
        self._shared = None

    def run(self, separately: bool, forward: Callable[[Tensor], Any], input: Tensor) -> Any:
        """Return `forward(input)`, drawing separately or not, and then switch back."""
        was_separate = self._shared is not None
        self._switch(separately, input.device)
        try:
            return forward(input)
        finally:
            self._switch(was_separate, input.device)

    def _switch(self, separately: bool, device: torch.device) -> None:
        if separately:
            self.separate(device)
        else:
            self.share()
