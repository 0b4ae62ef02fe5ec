"""The stretch from a block's colwise layers to its rowwise one, where activations are split."""

import zlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_sharded.rng import default_generator
from lightning_sharded.tensor_parallel.collectives import Fork
from lightning_sharded.upstream import current_backward, parameter_slots


class Region:
    """Shares one Fork among the layers that read one input, and gives each rank its own dropout."""

    def __init__(self, path: str, group: dist.ProcessGroup) -> None:
        self.path = path
        self.group = group
        self.separates_randomness = True
        # Whole parameters that work on split activations, each as (its module, its name).
        self.summed: list[tuple[nn.Module, str]] = []
        self._in_block = False
        self._forked: tuple[Tensor, Tensor] | None = None
        self._shared_rng: tuple[torch.Generator, Tensor, Tensor] | None = None

    def around_block(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # A partial recomputation may have entered and never left; it restored the RNG itself.
        self._forked = self._shared_rng = None
        outer, self._in_block = self._in_block, True
        summed = self.summed if torch.is_grad_enabled() else []
        slots = [self._slot(owner, name) for owner, name in summed]
        try:
            for slot, name, parameter in slots:
                slot[name] = self._counting_for_all_ranks(parameter)
            return forward(*args, **kwargs)
        finally:
            for slot, name, parameter in slots:
                slot[name] = parameter
            self._in_block = outer
            self._close()

    def _slot(self, owner: nn.Module, name: str) -> tuple[dict[str, Any], str, Any]:
        slots = parameter_slots(owner)
        for current in (name, f"{name}_orig"):  # as torch's pruning renames it
            if current in slots:
                return slots, current, slots[current]
        raise RuntimeError(
            f"A {type(owner).__name__} in {self.path} lost its {name} after the block was split. "
            f'Change the model before the Trainer runs, or set "{self.path}": "replicate" in '
            "tp_plan."
        )

    def _counting_for_all_ranks(self, parameter: Tensor) -> Any:
        """The mean over ranks that follows is then a sum for this use, and not for any outside."""
        if not parameter.requires_grad:
            return parameter
        stand_in = parameter.clone()
        stand_in.register_hook(lambda grad: grad * self.group.size())
        return stand_in

    def enter(self, whole: Tensor, training: bool) -> Tensor:
        self._require_block()
        if training and self.separates_randomness and self._shared_rng is None:
            self._separate_rng(default_generator(whole.device))
        if not (torch.is_grad_enabled() and whole.requires_grad):
            return whole
        if self._forked is None or self._forked[0] is not whole:
            self._forked = whole, Fork.apply(whole, self.group)
        return self._forked[1]

    def leave(self) -> None:
        self._require_block()
        self._close()

    def _require_block(self) -> None:
        recomputing = current_backward() != -1
        if not self._in_block and not recomputing:
            raise RuntimeError(
                f"A split layer of {self.path} was called from outside that module's forward, "
                f'where it would give only a part of its result. Set "{self.path}": "replicate" '
                "in tp_plan, or call the module itself."
            )

    def _separate_rng(self, generator: torch.Generator) -> None:
        # Derived from the shared state alone, so that a recomputation draws the same masks.
        shared = generator.get_state()
        generator.manual_seed(zlib.crc32(shared.numpy().data, self.group.rank()))
        self._shared_rng = generator, shared, generator.get_state()

    def _close(self) -> None:
        self._forked = None
        if self._shared_rng is None:
            return
        generator, shared, seeded = self._shared_rng
        self._shared_rng = None
        drew = not torch.equal(generator.get_state(), seeded)
        generator.set_state(shared)
        if drew:  # Move on, or the next region would draw the same masks.
            torch.rand(1, device=generator.device)
