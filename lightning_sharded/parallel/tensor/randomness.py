"""Dropout masks: each rank's own on split activations, and the same for all on whole ones."""

import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_sharded.comm.rng import default_generator


class Randomness:
    def __init__(self, rank: int) -> None:
        self.separates = True
        self.has_drawn = False
        self._rank = rank
        self._shared: tuple[torch.Generator, Tensor, Tensor] | None = None

    def separate(self, device: torch.device) -> None:
        # Only a block that draws nothing is compiled.
        if self.separates and self._shared is None and not torch.compiler.is_compiling():
            generator = default_generator(device)
            shared = generator.get_state()
            # Derived from the shared state alone, so that a recomputation draws the same masks.
            generator.manual_seed(zlib.crc32(shared.numpy().data, self._rank))
            self._shared = generator, shared, generator.get_state()

    def share(self) -> None:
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
        self._shared = None

    def run(self, separately: bool, forward: Callable[[Tensor], Any], input: Tensor) -> Any:
        was_separate = self._shared is not None
        self.separate(input.device) if separately else self.share()
        try:
            return forward(input)
        finally:
            self.separate(input.device) if was_separate else self.share()
