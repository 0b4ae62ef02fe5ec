"""Compiling a block so that its activations stay split. `compiled.py` says how that works."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from lightning_sharded.comm.messages import SlowPathWarning, warn_on_first_rank
from lightning_sharded.comm.upstream import is_traced
from lightning_sharded.modules.upstream import Compiler
from lightning_sharded.parallel.tensor.activations.compiled import (
    left_split,
    marked_split,
    own_part,
    split_activation,
)
from lightning_sharded.parallel.tensor.activations.rules.common import AVERAGED_BY
from lightning_sharded.parallel.tensor.activations.split_tensor import SplitTensor, make_split
from lightning_sharded.parallel.tensor.activations.upstream import default_compiler, why_untraceable
from lightning_sharded.parallel.tensor.collectives import Peers, even_cut
from lightning_sharded.tensors.activation import made_whole
from lightning_sharded.tensors.cuts import Cut
from lightning_sharded.tensors.lazy import LazyTensor, materialized
from lightning_sharded.tensors.upstream import tree_map_only, version_of

TOKENS = -2  # as in (batch, tokens, width)


class Tracing:
    """While dynamo traces a block with split tokens, what its layers have in common."""

    has_split_tokens = False
    latest_input: tuple[Tensor, bool, Tensor] | None = None  # with the grad mode, and its part


def compile_block(
    forward: Any, compiler: Compiler | None = None, sequence: Peers | None = None
) -> Any:
    """Return the compiled form of a block's forward, in which activations stay split.

    Args:
        compiler: The settings of the user's own `torch.compile`. None is torch's defaults.
        sequence: The peers among which the block's layers split the tokens, if they do.
    """
    # A CUDA graph keeps the addresses of the weights, which are gathered anew for each call.
    backend, dynamic = compiler.without_cuda_graphs() if compiler else (default_compiler, None)
    compile = functools.partial(torch.compile, backend=_Backend(backend), dynamic=dynamic)
    return functools.wraps(forward)(_CompiledBlock(forward, compile, sequence))


class _CompiledBlock:
    """Split tokens go into the graph and come out of it as this rank's plain part."""

    def __init__(self, forward: Any, compile: Callable[..., Any], sequence: Peers | None) -> None:
        self._forward, self._sequence = forward, sequence
        self._on_all_tokens = compile(forward)
        # At a graph break, each rank would gather all tokens and keep them for backward.
        self._on_own_tokens: Any = compile(_on_own_tokens, fullgraph=True)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given = dict(enumerate(args)) | kwargs
        key = next((key for key, value in given.items() if isinstance(value, Tensor)), None)
        peers = self._peers_of(given[key]) if key is not None else None
        if key is None or peers is None:
            args, kwargs = tree_map_only(LazyTensor, materialized, (args, kwargs))
            return self._on_all_tokens(*args, **kwargs)
        if self._on_own_tokens is None:
            return self._forward(*args, **kwargs)
        hidden = given.pop(key)
        length, is_split = hidden.shape[TOKENS], _has_split_tokens(hidden)
        call = hidden.part if is_split else materialized(hidden), is_split, length, peers
        others = tree_map_only(LazyTensor, materialized, given)
        try:
            # Parts differ in length, so one rank alone might reach a lower limit and run eagerly.
            limit = torch.compiler.config.accumulated_recompile_limit
            with torch.compiler.config.patch(recompile_limit=limit):  # type: ignore[attr-defined]
                result, are_split = self._on_own_tokens(
                    self._forward, key, others, len(args), *call
                )
        except Exception as error:
            if (reason := why_untraceable(error)) is None:
                raise
        else:
            cut = Cut(TOKENS, (length,))
            pairs = zip(_results_in(result), are_split, strict=True)
            return _like(result, [make_split(x, cut, peers) if own else x for x, own in pairs])
        self._on_own_tokens = None
        warn_on_first_rank(
            f"A block with split tokens stays eager, since it is not one graph: {reason}",
            SlowPathWarning,
        )
        return self._forward(*args, **kwargs)

    def _peers_of(self, hidden: Any) -> Peers | None:
        """Return those that split its tokens, or that will split the tokens of the result."""
        peers = hidden.peers if _has_split_tokens(hidden) else self._sequence
        if peers is None or hidden.ndim < 3 or not peers.can_split_tokens(hidden.shape[TOKENS]):
            return None
        return peers


def _has_split_tokens(value: Any) -> bool:
    if not isinstance(value, SplitTensor) or not value.has_current_part():
        return False
    return value.cut == even_cut(value, TOKENS) if value.ndim > 2 else False


def _on_own_tokens(
    forward: Any,
    key: int | str,
    others: dict[Any, Any],
    positional: int,
    hidden: Tensor,
    is_split: bool,
    length: int,
    peers: Peers,
) -> tuple[Any, list[bool]]:
    """Dynamo traces this. It returns the block's result, and which of its items are parts."""
    cut = Cut(TOKENS, (length,))
    if is_split:
        hidden = split_activation(hidden, cut, peers)
    given = {**others, key: hidden}
    args = [given.pop(index) for index in range(positional)]
    Tracing.has_split_tokens = True
    result = forward(*args, **given)
    Tracing.has_split_tokens, Tracing.latest_input = False, None
    items = _results_in(result)
    are_split = [
        isinstance(x, Tensor) and x.is_floating_point() and x.shape[:-1] == hidden.shape[:-1]
        for x in items
    ]
    pairs = zip(items, are_split, strict=True)
    return _like(result, [own_part(x, cut, peers) if own else x for x, own in pairs]), are_split


def _results_in(result: Any) -> list[Any]:
    return list(result) if type(result) in (tuple, list) else [result]


def _like(result: Any, items: list[Any]) -> Any:
    return type(result)(items) if type(result) in (tuple, list) else items[0]


@dataclass
class _Backend:
    """Blocks share their compiled code where their backends compare equal."""

    compiler: Any

    def __call__(self, module: fx.GraphModule, inputs: list[Tensor]) -> Any:
        markers = [node for node in module.graph.nodes if node.target is marked_split]
        if markers:
            _require_input_unchanged(markers)
            _mark_weights(module.graph, inputs, {node.args[3] for node in markers})
            _keep_activations_split(module.graph, markers)
            module.recompile()
        return self.compiler(module, inputs)


def _require_input_unchanged(markers: list[Any]) -> None:
    """The caller would not see a write that went to a gathered copy."""
    for node in markers:
        is_input = node.args[0].op == "placeholder" and node.args[1] == TOKENS
        if is_input and version_of(node.meta["example_value"]):
            raise NotImplementedError("it writes to its input")


def _mark_weights(graph: fx.Graph, inputs: list[Tensor], peers: set[Any]) -> None:
    """The compiler's tensors do not show whose gradients the engine averages over the peers."""
    placeholders = graph.find_nodes(op="placeholder")
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for node, value in zip(placeholders, inputs, strict=True):
        if averaging := tuple(n for n in sorted(peers) if Peers.by_number[n].is_averaged(value)):
            with graph.inserting_before(first):
                marked = graph.call_function(_as_averaged, (node, averaging))
            marked.meta.update(node.meta)
            node.replace_all_uses_with(marked, lambda user: user.target is not _as_averaged)


def _as_averaged(weight: Tensor, peers: tuple[int, ...]) -> Tensor:
    if is_traced(weight):
        vars(weight)[AVERAGED_BY] = peers
    return weight


def _keep_activations_split(graph: fx.Graph, markers: list[fx.Node]) -> None:
    for node in markers:
        node.target = left_split
    for node in list(graph.nodes):
        # A result, or the operand of a subgraph, must be a real tensor.
        if node.op == "output" or getattr(node.target, "namespace", None) == "higher_order":
            for source in (source for source in node.all_input_nodes if source.op != "get_attr"):
                with graph.inserting_before(node):
                    whole = graph.call_function(made_whole, (source,))
                whole.meta.update(source.meta)
                node.replace_input_with(source, whole)
