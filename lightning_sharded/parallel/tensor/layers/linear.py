"""The forward of a linear layer that is split by its outputs or by its inputs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_sharded.modules.forwards import wrap_forward
from lightning_sharded.parallel.tensor.activations.compiled import own_part, split_activation
from lightning_sharded.parallel.tensor.collectives import GatherFromTensorParallel, Peers
from lightning_sharded.parallel.tensor.layers.region import Region, copy_to_peers, reduce_from_peers
from lightning_sharded.parallel.tensor.linears import is_adapted, is_transposed, products_of
from lightning_sharded.parallel.tensor.plan import Block, Style
from lightning_sharded.parallel.tensor.slots import makes_shared_heads, sections_of
from lightning_sharded.tensors.cuts import Cut


def install_linear(
    layer: nn.Module, name: str, block: Block, region: Region, gives_logits: bool
) -> None:
    """Give one linear layer of the block the forward that its style asks for."""
    style, cut = block.styles[name], Cut(-1, sections_of(layer, name, block))
    for product in products_of(layer, style.splits_outputs):
        forward: Callable[..., Tensor]
        if makes_shared_heads(layer, name, block):
            forward = partial(_shared_heads, product, _own_spans(cut, block, region.peers), region)
        elif style.needs_partner:
            forward = partial(_colwise if style.splits_outputs else _rowwise, product, cut, region)
        elif style.splits_outputs:
            forward = partial(_split_by_outputs, product, cut, region.peers, gives_logits)
        else:
            forward = partial(split_by_inputs, product, cut, region.peers)
        wrap_forward(product, forward)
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


def _weight(layer: Any) -> Tensor:
    weight: Tensor = layer.weight.T if is_transposed(layer) else layer.weight
    return weight


def _own(tensor: Any, dim: int, cut: Cut, peers: Peers) -> Any:
    """Pruning and functional_call put a whole tensor where this rank's part was."""
    if tensor is None or tensor.shape[dim] != sum(cut.sections):
        return tensor
    return own_part(tensor, Cut(dim, cut.sections), peers)


def _own_outputs(layer: Any, cut: Cut, peers: Peers, input: Tensor) -> Tensor:
    return F.linear(input, _own(_weight(layer), 0, cut, peers), _own(layer.bias, 0, cut, peers))


def _colwise(layer: Any, cut: Cut, region: Region, _: Any, input: Tensor) -> Tensor:
    if not region.keeps_split():
        return _split_by_outputs(layer, cut, region.peers, False, _, input)
    part = _own_outputs(layer, cut, region.peers, region.enter(input, layer.training))
    return split_activation(part, cut, region.peers) if region.adaptation.is_guarded else part


def _shared_heads(
    layer: Any, spans: list[tuple[int, int]], region: Region, forward: Any, input: Tensor
) -> Tensor:
    # In a guarded block, attention takes this rank's head from the whole result.
    if not region.keeps_split() or region.adaptation.is_guarded:
        return forward(input)

    def own_rows(whole: Tensor) -> Tensor:
        return torch.cat([whole.narrow(0, *span) for span in spans])

    bias = None if layer.bias is None else own_rows(layer.bias)
    return F.linear(region.enter(input, layer.training), own_rows(_weight(layer)), bias)


def _rowwise(layer: Any, cut: Cut, region: Region, _: Any, input: Tensor) -> Tensor:
    if (
        region.keeps_split()
        and not region.adaptation.is_guarded
        and input.shape[-1] == cut.sections[0]
    ):
        raise RuntimeError(f"A rowwise layer of {region.path} got an input that is not split.")
    region.leave()
    return split_by_inputs(layer, cut, region.peers, _, input)


def _split_by_outputs(
    layer: Any, cut: Cut, peers: Peers, is_logits: bool, _: Any, input: Tensor
) -> Any:
    part = _own_outputs(layer, cut, peers, copy_to_peers(input, peers))
    if is_logits:
        return split_activation(part, cut, peers, is_logits=True)
    return GatherFromTensorParallel.apply(part, cut, peers)


def split_by_inputs(layer: Any, cut: Cut, peers: Peers, _: Any, input: Tensor) -> Tensor:
    """Multiply this rank's columns of the weight by its part of the input, and sum over peers."""
    partial_sum = F.linear(_own(input, -1, cut, peers), _own(_weight(layer), 1, cut, peers))
    whole = reduce_from_peers(partial_sum, peers)
    return whole if layer.bias is None else whole + layer.bias.to(whole.dtype)


def _adapted(region: Region, forward: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    return forward(region.true_input(input), *args, **kwargs)


def _adapter_dropout(region: Region, on_split: bool, forward: Any, input: Tensor) -> Any:
    """It runs after its base layer has entered or left the region."""
    separately = on_split and region.is_running_split() and not region.adaptation.is_guarded
    return region.randomness.run(separately, forward, input)
