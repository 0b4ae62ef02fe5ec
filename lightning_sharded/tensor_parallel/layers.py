"""The split layers. They keep their classes, and compute on local tensors under either engine."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_sharded.cuts import Cut
from lightning_sharded.forwards import wrap_forward
from lightning_sharded.tensor_parallel import rules  # noqa: F401  (fills Split's rules)
from lightning_sharded.tensor_parallel.attention import headwise
from lightning_sharded.tensor_parallel.collectives import (
    GatherParts,
    Peers,
    TakePart,
    even_cut,
)
from lightning_sharded.tensor_parallel.compiled import own_part, split_activation
from lightning_sharded.tensor_parallel.embedding import embedding_rowwise
from lightning_sharded.tensor_parallel.linears import (
    is_adapted,
    is_transposed,
    products_of,
)
from lightning_sharded.tensor_parallel.plan import Block, Style
from lightning_sharded.tensor_parallel.region import Region, forked, summed
from lightning_sharded.tensor_parallel.slots import cut_slots, makes_shared_heads, sections_of
from lightning_sharded.upstream import is_transforming, outside_transforms, parameter_slots


def install_split_layers(
    module: nn.Module, block: Block, peers: Peers, gives_logits: bool = False
) -> Region:
    """Make the block compute on this rank's part of its weights, which the caller cuts."""
    region = Region(module, block, peers)
    cuts: dict[nn.Module, dict[str, Cut]] = {}
    for (layer, name), cut in cut_slots(module, block).items():
        cuts.setdefault(layer, {})[name] = cut
    own_forwards = {layer: layer.forward for layer in cuts}
    for name in block.styles:
        layer = module.get_submodule(name)
        if isinstance(layer, nn.MultiheadAttention):
            wrap_forward(layer, partial(headwise, layer, region))
            columns = Cut(-1, (layer.embed_dim,))
            wrap_forward(layer.out_proj, partial(_by_inputs, layer.out_proj, columns, peers))
        elif isinstance(layer, nn.Embedding):
            wrap_forward(layer, partial(embedding_rowwise, layer, peers))
        else:
            _install_linear(layer, name, block, region, gives_logits)
    for layer, own in own_forwards.items():
        wrap_forward(layer, partial(_unless_transformed, layer, cuts[layer], peers, own))
    if any(style.needs_partner for style in block.styles.values()):
        for table in module.modules():  # as T5's bias for each relative position and head
            if isinstance(table, nn.Embedding) and table.embedding_dim == block.fitting.heads:
                wrap_forward(table, partial(_own_heads, region))
        wrap_forward(module, region.around_block)
    return region


def _install_linear(
    layer: nn.Module, name: str, block: Block, region: Region, gives_logits: bool
) -> None:
    style, cut = block.styles[name], Cut(-1, sections_of(layer, name, block))
    for product in products_of(layer, style.splits_outputs):
        forward: Callable[..., Tensor]
        if makes_shared_heads(layer, name, block):
            forward = partial(_shared_heads, product, _own_spans(cut, block, region.peers), region)
        elif style.needs_partner:
            forward = partial(_colwise if style.splits_outputs else _rowwise, product, cut, region)
        elif style.splits_outputs:
            forward = partial(_by_outputs, product, cut, region.peers, gives_logits)
        else:
            forward = partial(_by_inputs, product, cut, region.peers)
        wrap_forward(product, forward)
    if is_adapted(layer) and style.needs_partner:
        wrap_forward(layer, partial(_adapted, region))
        for dropout in layer.get_submodule("lora_dropout").children():
            wrap_forward(dropout, partial(_adapter_dropout, region, style is Style.ROWWISE))


def _own_spans(cut: Cut, block: Block, peers: Peers) -> list[tuple[int, int]]:
    assert block.fitting.shared_kv is not None
    heads, width = block.fitting.shared_kv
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
        return _by_outputs(layer, cut, region.peers, False, _, input)
    part = _own_outputs(layer, cut, region.peers, region.enter(input, layer.training))
    return split_activation(part, cut, region.peers) if region.fitting.is_guarded else part


def _shared_heads(
    layer: Any, spans: list[tuple[int, int]], region: Region, forward: Any, input: Tensor
) -> Tensor:
    # In a guarded block, attention takes this rank's head from the whole result.
    if not region.keeps_split() or region.fitting.is_guarded:
        return forward(input)

    def own_rows(whole: Tensor) -> Tensor:
        return torch.cat([whole.narrow(0, *span) for span in spans])

    bias = None if layer.bias is None else own_rows(layer.bias)
    return F.linear(region.enter(input, layer.training), own_rows(_weight(layer)), bias)


def _rowwise(layer: Any, cut: Cut, region: Region, _: Any, input: Tensor) -> Tensor:
    if (
        region.keeps_split()
        and not region.fitting.is_guarded
        and input.shape[-1] == cut.sections[0]
    ):
        raise RuntimeError(f"A rowwise layer of {region.path} got an input that is not split.")
    region.leave()
    return _by_inputs(layer, cut, region.peers, _, input)


def _by_outputs(layer: Any, cut: Cut, peers: Peers, is_logits: bool, _: Any, input: Tensor) -> Any:
    part = _own_outputs(layer, cut, peers, forked(input, peers))
    if is_logits:
        return split_activation(part, cut, peers, is_logits=True)
    return GatherParts.apply(part, cut, peers)


def _by_inputs(layer: Any, cut: Cut, peers: Peers, _: Any, input: Tensor) -> Tensor:
    partial_sum = F.linear(_own(input, -1, cut, peers), _own(_weight(layer), 1, cut, peers))
    whole = summed(partial_sum, peers)
    return whole if layer.bias is None else whole + layer.bias.to(whole.dtype)


def _unless_transformed(
    layer: nn.Module,
    cuts: dict[str, Cut],
    peers: Peers,
    own: Any,
    split: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Collectives have no rules for vmap or jvp, so there the layer gets its whole weights."""
    if not is_transforming():
        return split(*args, **kwargs)
    slots = parameter_slots(layer)
    parts: dict[str, Any] = {name: slots[name] for name in cuts if name in slots}
    try:
        with outside_transforms():
            for name, part in parts.items():
                if part.shape[cuts[name].dim] != sum(cuts[name].sections):
                    slots[name] = GatherParts.apply(part, cuts[name], peers)
        return own(*args, **kwargs)
    finally:
        slots.update(parts)


def _own_heads(region: Region, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    whole = forward(*args, **kwargs)
    if not region.is_running_split():
        return whole
    return TakePart.apply(whole, even_cut(whole, -1), region.peers)


def _adapted(region: Region, forward: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    return forward(region.true_input(input), *args, **kwargs)


def _adapter_dropout(region: Region, on_split: bool, forward: Any, input: Tensor) -> Any:
    """It runs after its base layer has entered or left the region."""
    separately = on_split and region.is_running_split() and not region.fitting.is_guarded
    return region.randomness.run(separately, forward, input)
