"""The colwise and rowwise layers of a block that trades its split tokens for split heads."""

import math
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from lightning_sharded.comm.observe import Observed
from lightning_sharded.parallel.context.tokens import Tokens
from lightning_sharded.parallel.tensor.activations.split_tensor import make_split
from lightning_sharded.parallel.tensor.collectives import (
    GatherFromTensorParallel,
    Peers,
    ScaleGradientOfView,
    ScatterToTensorParallel,
)
from lightning_sharded.parallel.tensor.layers.linear import (
    Pairing,
    own_outputs,
    split_by_inputs,
    split_by_outputs,
)
from lightning_sharded.parallel.tensor.layers.region import Region
from lightning_sharded.parallel.tensor.layers.weights import SplitWeight, own
from lightning_sharded.tensors.cuts import Cut


class AllToAll(torch.autograd.Function):
    """A tensor that is split by the cut `before` becomes split by the cut `after`."""

    @staticmethod
    @override
    def forward(ctx: Any, part: Tensor, before: Cut, after: Cut, peers: Peers) -> Tensor:
        ctx.way_back, ranks = (after, before, peers), range(peers.size)
        outgoing = [after.part(part, rank, peers.size) for rank in ranks]
        shapes = [list(outgoing[peers.rank].shape) for _ in ranks]
        for rank, shape in enumerate(shapes):
            shape[before.dim] = before.length(rank, peers.size)
        sent_sizes, sizes = [piece.numel() for piece in outgoing], list(map(math.prod, shapes))
        sent, received = part.new_empty(sum(sent_sizes)), part.new_empty(sum(sizes))
        for slot, piece in zip(sent.split(sent_sizes), outgoing, strict=True):
            slot.view(piece.shape).copy_(piece)
        with Observed("exchange", "tokens and heads", peers.group):
            dist.all_to_all_single(received, sent, sizes, sent_sizes, group=peers.group)
        pieces = zip(received.split(sizes), shapes, strict=True)
        return before.joined([piece.view(shape) for piece, shape in pieces])

    @staticmethod
    @override
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return AllToAll.apply(grad, *ctx.way_back), None, None, None


def exchanging_pairing(tokens: Tokens, tensor_parallel: Peers) -> Pairing:
    """Return the pairing for a block whose activations all ranks with this batch split."""
    return Pairing(tensor_parallel, partial(_colwise, tokens), partial(_rowwise, tokens))


def _own_features(weight: SplitWeight) -> Cut:
    """How the context-parallel ranks divide their tensor-parallel part of the features."""
    return Cut(-1, tuple(section // weight.peers.size for section in weight.cut.sections))


def _colwise(tokens: Tokens, weight: SplitWeight, region: Region, _: Any, input: Any) -> Any:
    layer, peers = weight.layer, tokens.peers
    if not region.keeps_split():
        return tokens.around_linear(layer, partial(split_by_outputs, weight, False, None), input)
    input = region.true_input(input)
    if tokens.suit(layer, input):
        own_tokens = region.enter(tokens.part_of(input), layer.training, weight.peers)
        outputs = ScaleGradientOfView.apply(own_outputs(weight, own_tokens), peers.size)
        part = AllToAll.apply(outputs, input.cut, _own_features(weight), peers)
    else:  # as for a generated token
        outputs = own_outputs(weight, region.enter(input, layer.training, weight.peers))
        part = ScatterToTensorParallel.apply(outputs, _own_features(weight), peers)
    return make_split(part, weight.cut, region.peers) if region.adaptation.is_guarded else part


def _rowwise(tokens: Tokens, weight: SplitWeight, region: Region, _: Any, input: Tensor) -> Any:
    if region.keeps_split():
        region.require_split(input, weight.cut)
        part, features = own(input, -1, weight.cut, region.peers), _own_features(weight)
        if (cut := tokens.cut_of(part)) is None:
            input = GatherFromTensorParallel.apply(part, features, tokens.peers)
        else:
            input = make_split(AllToAll.apply(part, features, cut, tokens.peers), cut, tokens.peers)
    region.leave()
    return tokens.around_linear(weight.layer, partial(split_by_inputs, weight, None), input)
