"""The markers by which the compiler traces code with split activations.

Dynamo traces a block on whole shapes, with a marker where an activation is split and one where a
rank takes its part. As it stands that graph gathers, and is right. Our backend (`backend.py`) then
lets SplitTensors flow through it as it is lowered, so the rules run once and leave local
operations. Dynamo does not look into a marker, which so may ask whether a tensor is split.
"""

from typing import Any

import torch
from torch import Tensor

from lightning_sharded.parallel.tensor.activations.split_tensor import SplitTensor, make_split
from lightning_sharded.parallel.tensor.collectives import (
    AllToAll,
    CopyToTensorParallel,
    GatherFromSequenceParallel,
    GatherFromTensorParallel,
    Peers,
    ReduceScatterToSequenceParallel,
    ScatterToTensorParallel,
)
from lightning_sharded.tensors.cuts import Cut
from lightning_sharded.tensors.lazy import materialized

_COLLECTIVES: dict[str, Any] = {
    "exchange": AllToAll,
    "gather": GatherFromTensorParallel,
    "gather tokens": GatherFromSequenceParallel,
    "reduce-scatter": ReduceScatterToSequenceParallel,
    "scatter": ScatterToTensorParallel,
}


def split_activation(part: Tensor, cut: Cut, peers: Peers) -> Tensor:
    """Return a tensor that acts as the whole activation, of which this rank has `part`."""
    if torch.compiler.is_compiling():
        return marked_split(part, cut.dim, cut.sections, peers.number)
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


def collective(name: str, tensor: Tensor, *cuts: Cut, peers: Peers) -> Tensor:
    """Apply one of `_COLLECTIVES`, which dynamo could not trace itself."""
    if torch.compiler.is_dynamo_compiling():
        fields = tuple((cut.dim, cut.sections) for cut in cuts)
        return _marked_collective(tensor, name, fields, peers.number)
    result: Tensor = _COLLECTIVES[name].apply(tensor, *cuts, peers)
    return result


@torch.compiler.allow_in_graph
def marked_split(part: Tensor, dim: int, sections: tuple[int, ...], peers: int) -> Tensor:
    """Gather the parts. The backend puts `left_split` in its place."""
    whole: Tensor = GatherFromTensorParallel.apply(
        part, _cut(dim, sections), Peers.by_number[peers]
    )
    return whole


def left_split(part: Tensor, dim: int, sections: tuple[int, ...], peers: int) -> Tensor:
    """Return a SplitTensor, as the graph is lowered."""
    return make_split(part, _cut(dim, sections), Peers.by_number[peers])


@torch.compiler.allow_in_graph
def _marked_own_part(whole: Tensor, dim: int, sections: tuple[int, ...], peers: int) -> Tensor:
    return _own_part(whole, _cut(dim, sections), Peers.by_number[peers])


@torch.compiler.allow_in_graph
def _marked_collective(tensor: Tensor, name: str, cuts: Any, peers: int) -> Tensor:
    arguments = *(_cut(*fields) for fields in cuts), Peers.by_number[peers]
    result: Tensor = _COLLECTIVES[name].apply(materialized(tensor), *arguments)
    return result


@torch.compiler.allow_in_graph
def marked_copy(whole: Tensor, peers: int) -> Tensor:
    """Return the input for split layers under sequence parallelism, as `copy_to_peers` does."""
    among, result = Peers.by_number[peers], whole
    if isinstance(whole, SplitTensor) and whole.is_split_among(among):
        result = GatherFromSequenceParallel.apply(whole.part, whole.cut, among)
    else:
        result = CopyToTensorParallel.apply(materialized(whole), among)
    return result


@torch.compiler.allow_in_graph
def marked_among(tensor: Tensor, peers: int) -> Tensor:
    """Return the same activation, as one of other `Peers` for the ranks that have its parts."""
    among = Peers.by_number[peers]
    if isinstance(tensor, SplitTensor) and tensor.is_split_among(among):
        return make_split(tensor.part, tensor.cut, among)
    return tensor


def _cut(dim: int, sections: tuple[int, ...]) -> Cut:
    """A number of tokens stays symbolic, so that one graph serves many lengths."""
    return Cut(int(dim), tuple(sections if dim == -2 else map(int, sections)))
