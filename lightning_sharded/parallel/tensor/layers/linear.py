"""The forward of a linear layer that is split by its outputs or by its inputs."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightning_sharded.modules.forwards import wrap_forward
from lightning_sharded.parallel.tensor.activations.compiled import split_activation
from lightning_sharded.parallel.tensor.collectives import GatherFromTensorParallel, Peers
from lightning_sharded.parallel.tensor.layers.dora import install_split_dora
from lightning_sharded.parallel.tensor.layers.overlap import can_overlap, copy_and_multiply
from lightning_sharded.parallel.tensor.layers.region import Region, copy_to_peers, reduce_from_peers
from lightning_sharded.parallel.tensor.layers.weights import SplitWeight, times_rows
from lightning_sharded.parallel.tensor.linears.layers import (
    dora_layers_of,
    is_adapted,
    products_of,
)
from lightning_sharded.parallel.tensor.linears.plain import INPUTS, OUTPUTS, own
from lightning_sharded.parallel.tensor.plan import Block, Style
from lightning_sharded.parallel.tensor.slots import makes_shared_heads, sections_of
from lightning_sharded.tensors.cuts import Cut


class Pairing(NamedTuple):
    """Who splits the weights of a block, and the forwards of its layers."""

    peers: Peers
    colwise: Callable[..., Tensor]
    rowwise: Callable[..., Tensor]
    shared_heads: Callable[..., Tensor]


def usual_pairing(peers: Peers) -> Pairing:
    """Return the pairing in which activations are split among the peers as the weights are."""
    return Pairing(peers, _colwise, _rowwise, shared_heads)


def install_linear(
    layer: nn.Module, name: str, block: Block, region: Region, pairing: Pairing
) -> None:
    """Give one linear layer of the block the forward that its style asks for."""
    style, cut = block.styles[name], Cut(-1, sections_of(layer, name, block))
    peers, dim = region.peers, OUTPUTS if style.splits_outputs else INPUTS
    shares_heads = makes_shared_heads(layer, name, block)
    spans = _own_spans(cut, block, peers) if shares_heads else cut.spans(peers.rank, peers.size)
    split_weights = {}
    for product in products_of(layer, style.splits_outputs):
        if shares_heads:
            wrap_forward(product, partial(pairing.shared_heads, product, spans, region))
            continue
        weight = split_weights[product] = SplitWeight(product, dim, cut, pairing.peers)
        forward: Callable[..., Tensor]
        if style.needs_partner:
            forward = partial(
                pairing.colwise if dim == OUTPUTS else pairing.rowwise, weight, region
            )
        elif style.splits_outputs:
            forward = partial(split_by_outputs, weight)
        else:
            forward = partial(split_by_inputs, weight)
        wrap_forward(product, forward)
    if dora_layers_of(layer):
        install_split_dora(layer, split_weights, spans, peers)
    if is_adapted(layer) and style.needs_partner:
        wrap_forward(layer, partial(_adapted, region))
        for dropout in layer.get_submodule("lora_dropout").children():
            wrap_forward(dropout, partial(_adapter_dropout, region, style is Style.ROWWISE))


def _own_spans(cut: Cut, block: Block, peers: Peers) -> list[tuple[int, int]]:
    assert block.adaptation.shared_kv is not None
    heads, width = block.adaptation.shared_kv
    evenly = cut.spans(peers.rank, peers.size)
    by_head = cut.spans(peers.rank * heads // peers.size, heads)
    return [by_head[i] if size == width else evenly[i] for i, size in enumerate(cut.sections)]


def own_outputs(weight: SplitWeight, input: Tensor) -> Tensor:
    """Return this rank's part of the layer's output."""
    return weight.times(input, own(weight.layer.bias, 0, weight.cut, weight.peers))


def _colwise(weight: SplitWeight, region: Region, _: Any, input: Tensor) -> Tensor:
    if not region.keeps_split():
        return split_by_outputs(weight, _, input)
    part = region.enter_with_overlap(input, weight)
    if part is None:
        part = own_outputs(weight, region.enter(input, weight.layer.training, weight.peers))
    return (
        split_activation(part, weight.cut, weight.peers) if region.adaptation.is_guarded else part
    )


def shared_heads(
    layer: Any, spans: list[tuple[int, int]], region: Region, forward: Any, input: Tensor
) -> Tensor:
    """Compute the one KV head that this rank uses, from a whole weight."""
    # In a guarded block, attention takes this rank's head from the whole result.
    if not region.keeps_split() or region.adaptation.is_guarded:
        return forward(input)
    return times_rows(layer, spans, region.enter(input, layer.training, region.peers))


def _rowwise(weight: SplitWeight, region: Region, _: Any, input: Tensor) -> Tensor:
    if region.keeps_split():
        region.require_split(input, weight.cut)
    region.leave()
    return split_by_inputs(weight, _, input)


def split_by_outputs(weight: SplitWeight, _: Any, input: Tensor) -> Any:
    """Compute this rank's outputs, and gather them."""
    if can_overlap(weight, input):
        part, _ = copy_and_multiply(weight, input)
    else:
        part = own_outputs(weight, copy_to_peers(input, weight.peers))
    return GatherFromTensorParallel.apply(part, weight.cut, weight.peers)


def split_by_inputs(weight: SplitWeight, _: Any, input: Tensor) -> Tensor:
    """Multiply this rank's columns of the weight by its part of the input, and sum over peers."""
    peers, bias = weight.peers, weight.layer.bias
    whole = reduce_from_peers(weight.times(own(input, -1, weight.cut, peers)), peers)
    return whole if bias is None else whole + bias.to(whole.dtype)


def _adapted(region: Region, forward: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    return forward(region.true_input(input), *args, **kwargs)


def _adapter_dropout(region: Region, on_split: bool, forward: Any, input: Tensor) -> Any:
    """It runs after its base layer has entered or left the region."""
    separately = on_split and region.is_running_split() and not region.adaptation.is_guarded
    return region.randomness.run(separately, forward, input)
