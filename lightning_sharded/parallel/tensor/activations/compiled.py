"""Guarded blocks under torch.compile.

Dynamo traces a block on whole shapes, with a marker where an activation is split and one where a
rank takes its part. As it stands that graph gathers, and is right. Our backend then lets
SplitTensors flow through it as it is lowered, so the rules run once and leave local operations.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from lightning_sharded.modules.upstream import Compiler
from lightning_sharded.parallel.tensor.activations.split_tensor import (
    SplitTensor,
    make_split,
)
from lightning_sharded.parallel.tensor.activations.upstream import default_compiler
from lightning_sharded.parallel.tensor.collectives import (
    GatherFromTensorParallel,
    Peers,
    ScatterToTensorParallel,
)
from lightning_sharded.tensors.activation import made_whole
from lightning_sharded.tensors.cuts import Cut
from lightning_sharded.tensors.lazy import materialized


def split_activation(part: Tensor, cut: Cut, peers: Peers) -> Tensor:
    """Return a tensor that acts as the whole activation, of which this rank has `part`."""
    if torch.compiler.is_compiling():
        return _gathered(part, cut.dim, cut.sections, peers.number)
    return make_split(part, cut, peers)


def own_part(whole: Tensor, cut: Cut, peers: Peers) -> Tensor:
    """Return this rank's part of an activation. It sends nothing if that has stayed split."""
    if torch.compiler.is_compiling():
        return _marked_own_part(whole, cut.dim, cut.sections, peers.number)
    return _own_part(whole, cut, peers)


def _own_part(whole: Tensor, cut: Cut, peers: Peers) -> Tensor:
    if isinstance(whole, SplitTensor) and whole.cut == cut and whole.is_split_among(peers):
        return whole.part
    part: Tensor = ScatterToTensorParallel.apply(materialized(whole), cut, peers)
    return part


@torch.compiler.allow_in_graph
def _gathered(part: Tensor, dim: int, sections: tuple[int, ...], peers: int) -> Tensor:
    whole: Tensor = GatherFromTensorParallel.apply(
        part, _cut(dim, sections), Peers.by_number[peers]
    )
    return whole


def _left_split(part: Tensor, dim: int, sections: tuple[int, ...], peers: int) -> Tensor:
    return make_split(part, _cut(dim, sections), Peers.by_number[peers])


@torch.compiler.allow_in_graph
def _marked_own_part(whole: Tensor, dim: int, sections: tuple[int, ...], peers: int) -> Tensor:
    return _own_part(whole, _cut(dim, sections), Peers.by_number[peers])


def _cut(dim: int, sections: tuple[int, ...]) -> Cut:
    return Cut(int(dim), tuple(map(int, sections)))


def compile_block(forward: Any, compiler: Compiler | None = None) -> Any:
    """Return the compiled form of a block's forward, in which activations stay split.

    `compiler` has the settings of the user's own `torch.compile`. None is torch's defaults.
    """
    # A CUDA graph keeps the addresses of the weights, which are gathered anew for each call.
    backend, dynamic = compiler.without_cuda_graphs() if compiler else (default_compiler, None)
    return torch.compile(forward, backend=_Backend(backend), dynamic=dynamic)


@dataclass
class _Backend:
    """Blocks share their compiled code where their backends compare equal."""

    compiler: Any

    def __call__(self, module: fx.GraphModule, inputs: list[Tensor]) -> Any:
        _keep_activations_split(module)
        return self.compiler(module, inputs)


def _keep_activations_split(module: fx.GraphModule) -> None:
    graph = module.graph
    markers = [node for node in graph.nodes if node.target is _gathered]
    for node in markers:
        node.target = _left_split
    if not markers:
        return
    for node in list(graph.nodes):
        # A result, or the operand of a subgraph, must be a real tensor.
        if node.op == "output" or getattr(node.target, "namespace", None) == "higher_order":
            for source in (source for source in node.all_input_nodes if source.op != "get_attr"):
                with graph.inserting_before(node):
                    whole = graph.call_function(made_whole, (source,))
                whole.meta.update(source.meta)
                node.replace_input_with(source, whole)
    module.recompile()
