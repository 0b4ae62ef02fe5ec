"""The stretch from a block's colwise layers to its rowwise one, where activations are split."""

import inspect
import re
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sharded.modules.forwards import CodeWatch, copy_with
from lightning_sharded.modules.hooks import is_any_watched
from lightning_sharded.modules.upstream import PRUNED_SUFFIX, parameter_slots
from lightning_sharded.parallel.tensor.activations.compiled import split_activation
from lightning_sharded.parallel.tensor.activations.split_tensor import SplitTensor
from lightning_sharded.parallel.tensor.collectives import (
    CopyToTensorParallel,
    GatherFromSequenceParallel,
    Peers,
    ReduceFromTensorParallel,
    ReduceScatterToSequenceParallel,
    ScaleGradient,
    ScatterToTensorParallel,
    even_cut,
)
from lightning_sharded.parallel.tensor.layers.overlap import can_overlap, copy_and_multiply
from lightning_sharded.parallel.tensor.layers.weights import SplitWeight
from lightning_sharded.parallel.tensor.library import is_hugging_face, is_library_code
from lightning_sharded.parallel.tensor.plan import Block, without_numbers
from lightning_sharded.parallel.tensor.slots import ResizeWatch, cut_slots
from lightning_sharded.tensors.cuts import Cut
from lightning_sharded.tensors.lazy import materialized
from lightning_sharded.tensors.upstream import current_backward, is_transforming, tree_leaves
from lightning_sharded.tensors.whole.proxies import Proxy

PER_HEAD_ARGUMENT = re.compile("bias|mask")


def copy_to_peers(whole: Tensor, peers: Peers) -> Tensor:
    """Return the input for layers that each rank computes a part of. Its gradient is summed."""
    result = whole.materialize() if isinstance(whole, Proxy) else whole
    if isinstance(whole, SplitTensor):
        if whole.is_split_among(peers):
            result = GatherFromSequenceParallel.apply(whole.part, whole.cut, peers)
            return result
        result = whole.materialize()
    if torch.is_grad_enabled() and result.requires_grad and peers.size > 1:
        result = CopyToTensorParallel.apply(result, peers)
    return result


def reduce_from_peers(partial_sum: Tensor, peers: Peers) -> Tensor:
    """Return the sum of the peers' terms. Under sequence parallelism, its tokens stay split."""
    if peers.size == 1:  # as under context parallelism alone
        return partial_sum
    if peers.splits_sequence and partial_sum.ndim > 2:
        tokens = even_cut(partial_sum, -2)
        # A part with one token is contiguous in any order, and so acts unlike the whole tensor.
        if tokens.length(peers.size - 1, peers.size) > 1:
            return split_activation(
                ReduceScatterToSequenceParallel.apply(partial_sum, tokens, peers), tokens, peers
            )
    whole: Tensor = ReduceFromTensorParallel.apply(partial_sum, peers)
    return whole


def _with_whole_activations(result: Any, peers: Peers) -> Any:
    """Code on one rank alone may use what a block returns. Only its output's tokens stay split."""

    def is_inner(value: Any) -> bool:
        if not isinstance(value, SplitTensor) or value.peers is not peers:
            return False
        return not (peers.splits_sequence and value.cut.dim == -2)

    if type(result) is Tensor or not any(map(is_inner, tree_leaves(result))):
        return result
    peers.last_gathered_for = "its result"
    for value in filter(is_inner, tree_leaves(result)):
        value.expose()
    return result


class Region:
    """Where someone could see a split activation, the layers gather it and the block runs whole."""

    def __init__(self, module: nn.Module, block: Block, peers: Peers) -> None:
        self.path, self.peers, self.adaptation = block.path, peers, block.adaptation
        self.randomness = peers.randomness
        self._code = None if self.adaptation.is_guarded else CodeWatch(module)
        self._lengths = ResizeWatch({} if self.adaptation.is_guarded else cut_slots(module, block))
        self._block = block
        # Whole parameters that work on split activations, each as (its module, its name).
        self.summed: list[tuple[nn.Module, str]] = []
        self._inner = [inner for inner in module.modules() if inner is not module]
        self._is_hugging_face = is_hugging_face(module)
        self._is_library_code = is_library_code(module)
        self._shows_heads = [module] if block.returns_heads else []
        self._arguments = list(inspect.signature(module.forward).parameters)
        self._per_head = {name for name in self._arguments if PER_HEAD_ARGUMENT.search(name)}
        self._sizes = []
        for path, own in block.adaptation.sizes.items():
            owner, _, name = path.rpartition(".")
            holder = module.get_submodule(owner)
            self._sizes.append((holder, name, getattr(holder, name), own))
        for holder in {holder for holder, *_ in self._sizes}:
            copy_with(holder, {name: whole for h, name, whole, _ in self._sizes if h is holder})
        self._in_block = self._is_split = False
        self._copied_input: tuple[Tensor, tuple[bool, Peers], Tensor] | None = None
        self._narrowed: tuple[Tensor, Tensor] | None = None
        self._switch(split=True)
        self._leave_sizes()

    def _switch(self, split: bool) -> None:
        """It lasts past the call, for a recomputation of a part of the block."""
        self._is_split = split
        for holder, name, whole, own in self._sizes:
            vars(holder)[name] = own if split else whole

    def _leave_sizes(self) -> None:
        if self.adaptation.restores_sizes:
            for holder, name, whole, _ in self._sizes:
                vars(holder)[name] = whole

    def _must_gather(self, kwargs: dict[str, Any]) -> bool:
        """Whether code that no rule guards and no check has seen could meet a split activation."""
        if self._block.late_refusal is not None or is_transforming():
            return True
        if self._shows_heads and kwargs.get("output_attentions"):
            return True
        if torch.compiler.is_compiling():  # A block is compiled only where nothing has changed.
            return False
        is_resized = self._lengths.has_changed()
        if is_resized and self._sizes:  # Each call overwrites those, so the user's are lost.
            raise RuntimeError(
                f"A weight of {self.path} was resized after the block was split, and the block "
                "stores sizes such as its number of heads. Resize it before the Trainer runs, "
                f'or set "{self.path}": "replicate" in tp_plan.'
            )
        if is_resized or (self._code is not None and self._code.has_changed()):
            self._report("one of its layers or functions was replaced or resized")
            return True
        return is_any_watched((*self._inner, *self._shows_heads))

    def _report(self, reason: str) -> None:
        if self._block.gathers is None:
            self._block.gathers = reason
            warnings.warn(
                f"{without_numbers(self.path)} gathers its split activations, which is right but "
                f"slower: {reason}.",
                stacklevel=2,
            )

    def _run_guarded(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return forward(*args, **kwargs)
        gathers = self.peers.lazy_gathers
        result = forward(*args, **kwargs)
        if not self._is_library_code:  # Its attention weights are only for hooks.
            result = _with_whole_activations(result, self.peers)
        if self.peers.lazy_gathers != gathers and not self.peers.splits_sequence:
            self._report(f"{self.peers.last_gathered_for} needs them whole")
        return result

    def around_block(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run the block's forward, with split activations wherever that is safe."""
        self._switch(split=not self._must_gather(kwargs))
        # A partial recomputation may have entered and never left; it restored the RNG itself.
        self._copied_input = None
        self.randomness.forget()
        outer, self._in_block = self._in_block, True
        summed = self.summed if self._is_split and torch.is_grad_enabled() else []
        slots = [self._slot(owner, name) for owner, name in summed]
        try:
            for slot, name, parameter in slots:
                # The mean over ranks that follows is then a sum for this use, and not for others.
                slot[name] = ScaleGradient.apply(materialized(parameter), self.peers.size)
            if self.adaptation.is_guarded:
                return self._run_guarded(forward, args, kwargs)
            if not self._is_split or not (self.adaptation.heads or self.adaptation.narrows_input):
                return forward(*args, **kwargs)
            own = tuple(self._own_argument(i, value) for i, value in enumerate(args))
            result = forward(*own, **{k: self._own_argument(k, v) for k, v in kwargs.items()})
            return self._with_all_heads(result, (*args, *kwargs.values()))
        finally:
            for slot, name, parameter in slots:
                slot[name] = parameter
            self._in_block, self._narrowed = outer, None
            self._leave_sizes()
            self.leave()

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

    def is_running_split(self) -> bool:
        """Whether the block, or a recomputation of it, is running with split activations."""
        return self._is_split and (self._in_block or current_backward() != -1)

    def keeps_split(self) -> bool:
        """Whether the activations of a split layer that is being called stay split."""
        if not self._in_block and current_backward() == -1:
            if self._sizes and not self.adaptation.restores_sizes:
                raise RuntimeError(
                    f"A split layer of {self.path} was called from outside that module's forward, "
                    f'where its stored sizes do not fit. Set "{self.path}": "replicate" in '
                    "tp_plan, or call the module itself."
                )
            self.peers.barrier(f"a call of a layer of {self.path}")
            self._switch(split=False)
        return self._is_split

    def require_split(self, input: Tensor, cut: Cut) -> None:
        """Raise a RuntimeError if a rowwise layer with no guard got all of its input features."""
        if not self.adaptation.is_guarded and input.shape[-1] == cut.sections[0]:
            raise RuntimeError(
                f"A rowwise layer of {self.path} got an input that is not split. "
                'Set that block to "replicate" in tp_plan.'
            )

    def true_input(self, given: Tensor) -> Tensor:
        """Return the block's real input, if `given` is the narrow dummy that replaced it."""
        return self._narrowed[1] if self._narrowed and given is self._narrowed[0] else given

    def enter(self, given: Tensor, training: bool, peers: Peers) -> Tensor:
        """Return the input for a colwise layer, which these peers each compute a part of.

        Layers with one input share one all-reduce.
        """
        whole = self._begin_layer(given, training)
        if not self._has_copy(whole, peers):
            self._copied_input = (
                whole,
                (torch.is_grad_enabled(), peers),
                copy_to_peers(whole, peers),
            )
        assert self._copied_input is not None
        return self._copied_input[2]

    def enter_with_overlap(self, given: Tensor, weight: SplitWeight) -> Tensor | None:
        """Return the layer's own outputs, if it is the one whose backward hides the all-reduce."""
        whole = self.true_input(given)
        if weight.is_first is False or not can_overlap(weight, whole):
            return None
        # Once for all calls: a recomputation of only this layer must save the same tensors.
        if weight.is_first is None:
            weight.is_first = not self._has_copy(whole, weight.peers)
        if not weight.is_first:
            return None
        part, copy = copy_and_multiply(weight, self._begin_layer(given, weight.layer.training))
        self._copied_input = whole, (True, weight.peers), copy
        return part

    def _begin_layer(self, given: Tensor, training: bool) -> Tensor:
        whole = self.true_input(given)
        if training and not self.adaptation.is_guarded:
            self.randomness.separate(whole.device)
        return whole

    def _has_copy(self, whole: Tensor, peers: Peers) -> bool:
        if self._copied_input is None or self._copied_input[0] is not whole:
            return False
        return self._copied_input[1] == (torch.is_grad_enabled(), peers)

    def leave(self) -> None:
        """End the stretch of split activations, at a rowwise layer."""
        self._copied_input = None
        self.randomness.share()
