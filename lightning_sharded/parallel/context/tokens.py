"""Splitting a batch's tokens among the context-parallel ranks, and computing on a rank's own."""

import math
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sharded.comm.lockstep.labels import Label
from lightning_sharded.comm.messages import SlowPathWarning, warn_on_first_rank
from lightning_sharded.parallel.tensor.activations.backend import TOKENS, Tracing
from lightning_sharded.parallel.tensor.activations.compiled import (
    marked_among,
    own_part,
    split_activation,
)
from lightning_sharded.parallel.tensor.activations.split_tensor import SplitTensor, make_split
from lightning_sharded.parallel.tensor.collectives import (
    Peers,
    ScaleGradient,
    ScaleGradientOfView,
    ScatterToTensorParallel,
    even_cut,
)
from lightning_sharded.parallel.tensor.layers.experts import are_routes
from lightning_sharded.parallel.tensor.linears.layers import linear_kind
from lightning_sharded.tensors.cuts import Cut
from lightning_sharded.tensors.upstream import (
    is_transforming,
    tree_leaves,
    tree_map_only,
    version_of,
)

_SCALED_PART = "scaled_part"
_NO_FUNCTION = "a layer or a custom function"


class Tokens:
    """The tokens of one model. Its methods that take a `forward` go around a module's."""

    def __init__(self, peers: Peers) -> None:
        self.peers = replace(peers, on_gather=self._report, last_gathered_for=_NO_FUNCTION)
        self._without_rules = replace(self.peers, has_rules=False)
        self._hidden_elements = 0  # of the latest input of a block
        self._reported: set[str] = set()

    def cut_of(self, whole: Tensor) -> Cut | None:
        """Return how to split the tensor's tokens, or None if a rank would get fewer than two."""
        if whole.ndim < 3 or not whole.numel() or is_transforming():
            return None
        return even_cut(whole, TOKENS) if self.peers.can_split_tokens(whole.shape[TOKENS]) else None

    def are_split(self, value: Any) -> bool:
        """Whether each of these ranks has some of the value's rows."""
        is_split = isinstance(value, SplitTensor) and value.is_split_among(self.peers)
        return is_split and value.cut.dim != -1 and not is_transforming()

    def around_block(self, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Split the tokens of the block's first tensor, unless they are split already."""
        hidden = next((v for v in (*args, *kwargs.values()) if isinstance(v, Tensor)), None)
        if hidden is None or not hidden.is_floating_point():
            return forward(*args, **kwargs)
        self._hidden_elements = hidden.numel()
        is_plain = type(hidden) is Tensor and hidden.layout == torch.strided
        if not is_plain or hidden.is_nested or (cut := self.cut_of(hidden)) is None:
            return forward(*args, **kwargs)
        self.peers.barrier(Label.BLOCK_CALL)
        # Outside inference mode, so that torch counts the writes to it.
        is_tracked = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(is_tracked):
            part = ScatterToTensorParallel.apply(hidden, cut, self.peers)
        split, version = make_split(part, cut, self.peers), version_of(part)
        split.scattered_from = weakref.ref(hidden.untyped_storage())
        result = forward(
            *[split if value is hidden else value for value in args],
            **{key: split if value is hidden else value for key, value in kwargs.items()},
        )
        if split.differs_from(hidden, version):  # The caller must see what the block wrote.
            hidden.copy_(split)
        return result

    def around_linear(self, layer: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run a linear layer of any kind on this rank's tokens."""
        if kwargs or len(args) != 1 or not self.suit(layer, args[0]):
            return forward(*args, **kwargs)
        return self._result(forward(self.part_of(args[0])), self.cut_in_use(args[0]))

    def cut_in_use(self, split: Any) -> Cut:
        """Return the cut of an input that suits its layer."""
        return even_cut(split, TOKENS) if torch.compiler.is_dynamo_compiling() else split.cut

    def suit(self, layer: nn.Module, input: Any) -> bool:
        """Whether the input's tokens are split, in shares that the linear layer can take."""
        if torch.compiler.is_dynamo_compiling():  # It sees no SplitTensor. A whole one is cut.
            if not (Tracing.has_split_tokens and isinstance(input, Tensor) and self.cut_of(input)):
                return False
        elif not self.are_split(input):
            return False
        size, cut = self.peers.size, self.cut_in_use(input)
        others = math.prod(input.shape[:-1]) // input.shape[cut.dim]
        lengths = (others * cut.length(rank, size) for rank in range(size))
        return not any(linear_kind(layer).why_not_length(layer, length) for length in lengths)

    def around_experts(self, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run Hugging Face's stacked experts on this rank's tokens and their routes."""
        if Tracing.has_split_tokens:
            _leave_the_graph()
        is_usual = not kwargs and len(args) == 3 and self.are_split(args[0])
        if not (is_usual and all(isinstance(x, Tensor) and x.ndim == 2 for x in args)):
            return forward(*args, **kwargs)
        if not are_routes(*args):
            return forward(*args)
        cut = args[0].cut
        routes = [make_split(own_part(each, cut, self.peers), cut, self.peers) for each in args[1:]]
        return self._result(forward(*map(self.part_of, (args[0], *routes))), cut)

    def part_of(self, split: Any) -> Tensor:
        """Return the input for a layer whose output's gradient is multiplied by the ranks' number.

        Layers with one input get one tensor, so that they can share an all-reduce.
        """
        if torch.compiler.is_dynamo_compiling():
            return self._traced_part_of(split)
        part: Tensor = split.part
        if not (part.requires_grad and torch.is_grad_enabled()):
            return part
        version, scaled = vars(split).get(_SCALED_PART, (None, part))
        if version != version_of(part):
            scaled = ScaleGradientOfView.apply(part, 1 / self.peers.size)
            vars(split)[_SCALED_PART] = version_of(part), scaled
        result: Tensor = scaled
        return result

    def _traced_part_of(self, whole: Tensor) -> Tensor:
        latest, is_tracked = Tracing.latest_input, torch.is_grad_enabled()
        if latest is None or latest[0] is not whole or latest[1] != is_tracked:
            part = own_part(whole, self.cut_in_use(whole), self.peers)
            scaled = ScaleGradientOfView.apply(part, 1 / self.peers.size)
            latest = Tracing.latest_input = whole, is_tracked, scaled
        return latest[2]

    def _result(self, part: Tensor, cut: Cut) -> Tensor:
        if part.requires_grad:
            part = ScaleGradient.apply(part, self.peers.size)
        return split_activation(part, cut, self.peers)

    def without_rules(self, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        """For a block with no guard, whose bare heads a rule would take for a whole tensor."""
        return self._call_among(self._without_rules, forward, args, kwargs)

    def with_rules(self, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        """For LoRA's layers in such a block, which hold no heads before their last product."""
        return self._call_among(self.peers, forward, args, kwargs)

    def _call_among(self, peers: Peers, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            args, kwargs = _traced_among(peers, args, kwargs)
            return forward(*args, **kwargs)
        other = self._without_rules if peers is self.peers else self.peers
        made: dict[int, Tensor] = {}

        def is_others(value: Any) -> bool:
            return isinstance(value, SplitTensor) and value.peers is other

        def convert(split: SplitTensor) -> Tensor:
            if not is_others(split):
                return split
            if not split.has_current_part():
                return split.materialize()
            if id(split) not in made:
                made[id(split)] = make_split(split.part, split.cut, peers)
            return made[id(split)]

        def converted(value: Any) -> Any:
            """Any other list or dict stays the caller's own, since the block may fill it."""
            has_tokens = any(map(is_others, tree_leaves(value)))
            return tree_map_only(SplitTensor, convert, value) if has_tokens else value

        return forward(*map(converted, args), **{k: converted(v) for k, v in kwargs.items()})

    def _report(self, split: SplitTensor) -> None:
        cause, split.peers.last_gathered_for = split.peers.last_gathered_for, _NO_FUNCTION
        is_costly = split.part.requires_grad and split.numel() >= self._hidden_elements
        if is_costly and cause not in self._reported:
            self._reported.add(cause)
            warn_on_first_rank(
                f"Context parallelism gathers the tokens for {cause}, which is right, but takes "
                "the memory of the whole sequence there.",
                SlowPathWarning,
            )


def _traced_among(peers: Peers, args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
    """As `_call_among` converts its arguments. One that is given twice stays one tensor."""
    made: list[tuple[Tensor, Tensor]] = []

    def convert(value: Any) -> Any:
        if not isinstance(value, Tensor) or not value.is_floating_point():
            return value
        for source, result in made:
            if source is value:
                return result
        made.append((value, marked_among(value, peers.number)))
        return made[-1][1]

    return [convert(value) for value in args], {k: convert(v) for k, v in kwargs.items()}


@torch.compiler.disable(reason="Experts take a rank's own tokens only in eager code.")
def _leave_the_graph() -> None:
    pass
