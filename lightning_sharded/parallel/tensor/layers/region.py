"""The stretch from a block's colwise layers to its rowwise one, where activations are split."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_sharded.comm.messages import SlowPathWarning
from lightning_sharded.modules.hooks import is_any_watched
from lightning_sharded.parallel.tensor.activations.compiled import (
    collective,
    marked_copy,
    split_activation,
)
from lightning_sharded.parallel.tensor.activations.split_tensor import SplitTensor
from lightning_sharded.parallel.tensor.collectives import (
    CopyToTensorParallel,
    GatherFromSequenceParallel,
    Peers,
    ReduceFromTensorParallel,
    even_cut,
)
from lightning_sharded.parallel.tensor.layers.overlap import can_overlap, copy_and_multiply
from lightning_sharded.parallel.tensor.layers.weights import SplitWeight
from lightning_sharded.parallel.tensor.library import is_library_code
from lightning_sharded.parallel.tensor.plan import Block, without_numbers
from lightning_sharded.tensors.activation import writes_to
from lightning_sharded.tensors.cuts import Cut
from lightning_sharded.tensors.upstream import current_backward, is_transforming, tree_leaves
from lightning_sharded.tensors.whole.proxies import Proxy


def copy_to_peers(whole: Tensor, peers: Peers) -> Tensor:
    """Return the input for layers that each rank computes a part of. Its gradient is summed."""
    if peers.splits_sequence and torch.compiler.is_dynamo_compiling():
        return marked_copy(whole, peers.number)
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
    splits_tokens = peers.splits_sequence and partial_sum.ndim > 2
    if splits_tokens and peers.can_split_tokens(partial_sum.shape[-2]):
        tokens = even_cut(partial_sum, -2)
        part = collective("reduce-scatter", partial_sum, tokens, peers=peers)
        return split_activation(part, tokens, peers)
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


class _Copy(NamedTuple):
    source: Tensor
    state: tuple[bool, int]  # as `_state_of` gives it
    peers: Peers
    tensor: Tensor


def _state_of(input: Tensor) -> tuple[bool, int]:
    """Whether autograd tracks its use, and how often it was written to."""
    is_counted = type(input) is Tensor and not torch.compiler.is_compiling()
    return torch.is_grad_enabled(), writes_to(input) if is_counted else 0


class Region(ABC):
    """Where someone could see a split activation, the layers gather it and the block runs whole.

    A `GuardedRegion` hands the block's code SplitTensors, and a `BareRegion` this rank's parts.
    """

    def __init__(self, module: nn.Module, block: Block, peers: Peers) -> None:
        self.path, self.peers, self.adaptation = block.path, peers, block.adaptation
        self.randomness = peers.randomness
        self.block = block  # It is replaced when a call shows more than the check at start-up did.
        self._inner = [inner for inner in module.modules() if inner is not module]
        self._shows_heads = [module] if block.returns_heads else []
        self._in_block, self._is_split = False, True
        # Several, since an adapter's own input comes between the layers that share one.
        self._copies: list[_Copy] = []

    def _switch(self, split: bool) -> None:
        """It lasts past the call, for a recomputation of a part of the block."""
        self._is_split = split

    def _must_gather(self, kwargs: dict[str, Any]) -> bool:
        """Whether code that no rule guards and no check has seen could meet a split activation."""
        if self.block.late_refusal is not None or is_transforming():
            return True
        if self._shows_heads and kwargs.get("output_attentions"):
            return True
        if torch.compiler.is_compiling():  # A block is compiled only where nothing has changed.
            return False
        return self._has_changed() or is_any_watched((*self._inner, *self._shows_heads))

    def _has_changed(self) -> bool:
        return False

    def _report(self, reason: str) -> None:
        if self.block.gathers is None:
            self.block = replace(self.block, gathers=reason)
            warnings.warn(
                f"{without_numbers(self.path)} gathers its split activations, which is right but "
                f"slower: {reason}.",
                SlowPathWarning,
                stacklevel=2,
            )

    def around_block(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run the block's forward, with split activations wherever that is safe."""
        self._switch(split=not self._must_gather(kwargs))
        # A partial recomputation may have entered and never left; it restored the RNG itself.
        self._copies = []
        self.randomness.forget()
        outer, self._in_block = self._in_block, True
        try:
            return self._run(forward, args, kwargs)
        finally:
            self._in_block = outer
            self.leave()

    @abstractmethod
    def _run(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any: ...

    def is_running_split(self) -> bool:
        """Whether the block, or a recomputation of it, is running with split activations."""
        return self._is_split and (self._in_block or current_backward() != -1)

    def keeps_split(self) -> bool:
        """Whether the activations of a split layer that is being called stay split."""
        if not self._in_block and current_backward() == -1:
            self._begin_call_from_outside()
        return self._is_split

    def _begin_call_from_outside(self) -> None:
        self.peers.barrier(f"a call of a layer of {self.path}")
        self._switch(split=False)

    @abstractmethod
    def require_split(self, input: Tensor, cut: Cut) -> None:
        """Raise a RuntimeError if a rowwise layer cannot take this input."""

    def true_input(self, given: Tensor) -> Tensor:
        """Return the block's real input, if `given` is the narrow dummy that replaced it."""
        return given

    def enter(self, given: Tensor, training: bool, peers: Peers) -> Tensor:
        """Return the input for a colwise layer, which these peers each compute a part of.

        Layers with one input share one all-reduce.
        """
        whole = self._begin_layer(given, training)
        if (copy := self._copy_of(whole, peers)) is None:
            copy = copy_to_peers(whole, peers)
            self._copies.append(_Copy(whole, _state_of(whole), peers, copy))
        return copy

    def enter_with_overlap(self, given: Tensor, weight: SplitWeight) -> Tensor | None:
        """Return the layer's own outputs, if it is the one whose backward hides the all-reduce."""
        whole = self.true_input(given)
        if weight.is_first is False or not can_overlap(weight, whole):
            return None
        # Once for all calls: a recomputation of only this layer must save the same tensors.
        if weight.is_first is None:
            weight.is_first = self._copy_of(whole, weight.peers) is None
        if not weight.is_first:
            return None
        part, copy = copy_and_multiply(weight, self._begin_layer(given, weight.layer.training))
        self._copies.append(_Copy(whole, _state_of(whole), weight.peers, copy))
        return part

    def _begin_layer(self, given: Tensor, training: bool) -> Tensor:
        return self.true_input(given)

    def _copy_of(self, whole: Tensor, peers: Peers) -> Tensor | None:
        for copy in self._copies:
            if copy.source is whole and copy.peers is peers and copy.state == _state_of(whole):
                return copy.tensor
        return None

    def leave(self) -> None:
        """End the stretch of split activations, at a rowwise layer."""
        self._copies = []
        self.randomness.share()


class GuardedRegion(Region):
    """For any code: an operation that has no rule for a SplitTensor gathers it."""

    def __init__(self, module: nn.Module, block: Block, peers: Peers) -> None:
        super().__init__(module, block, peers)
        self._is_library_code = is_library_code(module)

    @override
    def _run(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return forward(*args, **kwargs)
        gathers = self.peers.lazy_gathers
        result = forward(*args, **kwargs)
        if not self._is_library_code:  # Its attention weights are only for hooks.
            result = _with_whole_activations(result, self.peers)
        if self.peers.lazy_gathers != gathers and not self.peers.splits_sequence:
            self._report(f"{self.peers.last_gathered_for} needs them whole")
        return result

    @override
    def require_split(self, input: Tensor, cut: Cut) -> None:
        """A whole input is simply cut."""
