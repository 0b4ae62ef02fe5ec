"""The colwise and rowwise layers of a block that trades its split tokens for split heads."""

from functools import partial
from typing import Any

from torch import Tensor

from lightning_sharded.parallel.context.tokens import Tokens
from lightning_sharded.parallel.tensor.activations.compiled import (
    collective,
    own_part,
    split_activation,
)
from lightning_sharded.parallel.tensor.collectives import (
    Peers,
    ScaleGradientOfView,
)
from lightning_sharded.parallel.tensor.layers.linear import (
    Pairing,
    own_outputs,
    shared_heads,
    split_by_inputs,
    split_by_outputs,
)
from lightning_sharded.parallel.tensor.layers.region import Region
from lightning_sharded.parallel.tensor.layers.weights import SplitWeight
from lightning_sharded.parallel.tensor.linears.plain import own
from lightning_sharded.tensors.cuts import Cut, take_spans
from lightning_sharded.tensors.lazy import materialized


def exchanging_pairing(tokens: Tokens, tensor_parallel: Peers) -> Pairing:
    """Return the pairing for a block whose activations all ranks with this batch split."""
    shared = partial(_shared_heads, tokens, tensor_parallel)
    return Pairing(tensor_parallel, partial(_colwise, tokens), partial(_rowwise, tokens), shared)


def _own_features(weight: SplitWeight) -> Cut:
    """How the context-parallel ranks divide their tensor-parallel part of the features."""
    return Cut(-1, tuple(section // weight.peers.size for section in weight.cut.sections))


def _colwise(tokens: Tokens, weight: SplitWeight, region: Region, _: Any, input: Any) -> Any:
    layer, peers = weight.layer, tokens.peers
    if not region.keeps_split():
        return tokens.around_linear(layer, partial(split_by_outputs, weight, None), input)
    input = region.true_input(input)
    if tokens.suit(layer, input):
        own_tokens = region.enter(tokens.part_of(input), layer.training, weight.peers)
        outputs = ScaleGradientOfView.apply(own_outputs(weight, own_tokens), peers.size)
        part = collective(
            "exchange", outputs, tokens.cut_in_use(input), _own_features(weight), peers=peers
        )
    else:  # as for a generated token
        outputs = own_outputs(weight, region.enter(input, layer.training, weight.peers))
        part = collective("scatter", outputs, _own_features(weight), peers=peers)
    return (
        split_activation(part, weight.cut, region.peers) if region.adaptation.is_guarded else part
    )


def _shared_heads(
    tokens: Tokens,
    tensor_parallel: Peers,
    layer: Any,
    spans: list[tuple[int, int]],
    region: Region,
    forward: Any,
    input: Any,
) -> Any:
    """With fewer KV heads than ranks. Those are narrower than the input, so they are gathered."""
    if not region.keeps_split() or region.adaptation.is_guarded:
        return materialized(tokens.around_linear(layer, forward, input))
    input = region.true_input(input)
    if not tokens.suit(layer, input):
        return shared_heads(layer, spans, region, forward, input)
    # The weight's gradient needs no factor here: the block sums it over all of its ranks.
    cut, peers = tokens.cut_in_use(input), tokens.peers
    heads = forward(region.enter(own_part(input, cut, peers), layer.training, tensor_parallel))
    return take_spans(collective("gather tokens", heads, cut, peers=peers), -1, spans)


def _rowwise(tokens: Tokens, weight: SplitWeight, region: Region, _: Any, input: Tensor) -> Any:
    if region.keeps_split():
        region.require_split(input, weight.cut)
        part, features = own(input, -1, weight.cut, region.peers), _own_features(weight)
        if (cut := tokens.cut_of(part)) is None:
            input = collective("gather", part, features, peers=tokens.peers)
        else:
            own_tokens = collective("exchange", part, features, cut, peers=tokens.peers)
            input = split_activation(own_tokens, cut, tokens.peers)
    region.leave()
    return tokens.around_linear(weight.layer, partial(split_by_inputs, weight, None), input)
