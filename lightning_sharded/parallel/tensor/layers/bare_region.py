"""A block whose own code computes on this rank's parts, as if it were a narrower block."""

import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_sharded.modules.forwards import CodeWatch, copy_with
from lightning_sharded.modules.upstream import PRUNED_SUFFIX, parameter_slots
from lightning_sharded.parallel.tensor.activations.compiled import split_activation
from lightning_sharded.parallel.tensor.activations.split_tensor import SplitTensor
from lightning_sharded.parallel.tensor.collectives import (
    Peers,
    ScaleGradient,
    ScatterToTensorParallel,
)
from lightning_sharded.parallel.tensor.layers.region import Region
from lightning_sharded.parallel.tensor.library import is_hugging_face
from lightning_sharded.parallel.tensor.plan import Block
from lightning_sharded.parallel.tensor.slots import ResizeWatch, cut_slots
from lightning_sharded.tensors.cuts import Cut
from lightning_sharded.tensors.lazy import materialized

PER_HEAD_ARGUMENT = re.compile("bias|mask")


class BareRegion(Region):
    """For known code that has passed the check. It costs no time for each operation.

    The block's stored sizes, such as its number of heads, are this rank's while it runs split.
    """

    def __init__(self, module: nn.Module, block: Block, peers: Peers) -> None:
        super().__init__(module, block, peers)
        self._code, self._lengths = CodeWatch(module), ResizeWatch(cut_slots(module, block))
        # Whole parameters that work on split activations, each as (its module, its name).
        self.summed: list[tuple[nn.Module, str]] = []
        self._is_hugging_face = is_hugging_face(module)
        self._arguments = list(inspect.signature(module.forward).parameters)
        self._per_head = {name for name in self._arguments if PER_HEAD_ARGUMENT.search(name)}
        self._sizes = []
        for path, own in block.adaptation.sizes.items():
            owner, _, name = path.rpartition(".")
            holder = module.get_submodule(owner)
            self._sizes.append((holder, name, getattr(holder, name), own))
        for holder in {holder for holder, *_ in self._sizes}:
            copy_with(holder, {name: whole for h, name, whole, _ in self._sizes if h is holder})
        self._narrowed: tuple[Tensor, Tensor] | None = None
        self._switch(split=True)
        self._leave_sizes()

    @override
    def _switch(self, split: bool) -> None:
        self._is_split = split
        for holder, name, whole, own in self._sizes:
            vars(holder)[name] = own if split else whole

    def _leave_sizes(self) -> None:
        if self.adaptation.restores_sizes:
            for holder, name, whole, _ in self._sizes:
                vars(holder)[name] = whole

    @override
    def _has_changed(self) -> bool:
        is_resized = self._lengths.has_changed()
        if is_resized and self._sizes:  # Each call overwrites those, so the user's are lost.
            raise RuntimeError(
                f"A weight of {self.path} was resized after the block was split, and the block "
                "stores sizes such as its number of heads. Resize it before the Trainer runs, "
                f'or set "{self.path}": "replicate" in tp_plan.'
            )
        if is_resized or self._code.has_changed():
            self._report("one of its layers or functions was replaced or resized")
            return True
        return False

    @override
    def _run(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        summed = self.summed if self._is_split and torch.is_grad_enabled() else []
        slots = [self._slot(owner, name) for owner, name in summed]
        try:
            for slot, name, parameter in slots:
                # The mean over ranks that follows is then a sum for this use, and not for others.
                slot[name] = ScaleGradient.apply(materialized(parameter), self.peers.size)
            if not self._is_split or not (self.adaptation.heads or self.adaptation.narrows_input):
                return forward(*args, **kwargs)
            own = tuple(self._own_argument(i, value) for i, value in enumerate(args))
            result = forward(*own, **{k: self._own_argument(k, v) for k, v in kwargs.items()})
            return self._with_all_heads(result, (*args, *kwargs.values()))
        finally:
            for slot, name, parameter in slots:
                slot[name] = parameter
            self._narrowed = None
            self._leave_sizes()

    def _own_argument(self, key: int | str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        name = self._arguments[min(key, len(self._arguments) - 1)] if isinstance(key, int) else key
        if self.adaptation.narrows_input and name == self._arguments[0]:
            # NaN, so that no use of it but for its shape can go unnoticed.
            nothing = torch.full((), torch.nan, dtype=value.dtype, device=value.device)
            narrow = nothing.expand(*value.shape[:-1], value.shape[-1] // self.peers.size)
            self._narrowed = narrow, value
            return narrow
        if name in self._per_head and value.ndim == 4 and value.shape[1] == self.adaptation.heads:
            if (
                isinstance(value, SplitTensor)
                and value.cut == self._by_head
                and value.is_split_among(self.peers)
            ):
                return value.part
            return ScatterToTensorParallel.apply(materialized(value), self._by_head, self.peers)
        return value

    @property
    def _by_head(self) -> Cut:
        return Cut(-3, (self.adaptation.heads,))

    def _with_all_heads(self, result: Any, given: tuple[Any, ...]) -> Any:
        """Hugging Face's attention also returns weights and biases, which only hooks look at."""
        if type(result) is not tuple or not self._is_hugging_face:
            return result
        own_heads = self.adaptation.heads // self.peers.size

        def complete(value: Any) -> Any:
            per_head = isinstance(value, Tensor) and value.ndim == 4 and value.shape[1] == own_heads
            if not per_head or any(value is argument for argument in given):
                return value
            return split_activation(value, self._by_head, self.peers)

        return (*result[:1], *[complete(value) for value in result[1:]])

    def _slot(self, owner: nn.Module, name: str) -> tuple[dict[str, Any], str, Any]:
        slots = parameter_slots(owner)
        for current in (name, name + PRUNED_SUFFIX):
            if current in slots:
                return slots, current, slots[current]
        raise RuntimeError(
            f"A {type(owner).__name__} in {self.path} lost its {name} after the block was split. "
            f'Change the model before the Trainer runs, or set "{self.path}": "replicate" in '
            "tp_plan."
        )

    @override
    def _begin_call_from_outside(self) -> None:
        if self._sizes and not self.adaptation.restores_sizes:
            raise RuntimeError(
                f"A split layer of {self.path} was called from outside that module's forward, "
                f'where its stored sizes do not fit. Set "{self.path}": "replicate" in '
                "tp_plan, or call the module itself."
            )
        super()._begin_call_from_outside()

    @override
    def require_split(self, input: Tensor, cut: Cut) -> None:
        if input.shape[-1] == cut.sections[0]:
            raise RuntimeError(
                f"A rowwise layer of {self.path} got an input that is not split. "
                'Set that block to "replicate" in tp_plan.'
            )

    @override
    def true_input(self, given: Tensor) -> Tensor:
        return self._narrowed[1] if self._narrowed and given is self._narrowed[0] else given

    @override
    def _begin_layer(self, given: Tensor, training: bool) -> Tensor:
        whole = self.true_input(given)
        if training:
            self.randomness.separate(whole.device)
        return whole
