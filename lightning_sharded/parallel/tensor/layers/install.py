"""Putting split forwards on the layers of a block."""

from functools import partial
from typing import Any

from torch import nn

from lightning_sharded.modules.forwards import wrap_forward
from lightning_sharded.modules.upstream import parameter_slots
from lightning_sharded.parallel.tensor.activations.rules.all import register_all_rules
from lightning_sharded.parallel.tensor.collectives import (
    GatherFromTensorParallel,
    Peers,
    ScatterToTensorParallel,
    even_cut,
)
from lightning_sharded.parallel.tensor.layers.attention import headwise
from lightning_sharded.parallel.tensor.layers.bare_region import BareRegion
from lightning_sharded.parallel.tensor.layers.embedding import embedding_rowwise
from lightning_sharded.parallel.tensor.layers.experts import SplitExperts
from lightning_sharded.parallel.tensor.layers.linear import (
    Pairing,
    install_linear,
    split_by_inputs,
    usual_pairing,
)
from lightning_sharded.parallel.tensor.layers.region import GuardedRegion, Region
from lightning_sharded.parallel.tensor.layers.weights import SplitWeight
from lightning_sharded.parallel.tensor.linears.plain import INPUTS
from lightning_sharded.parallel.tensor.plan import Block, Style
from lightning_sharded.parallel.tensor.slots import ResizeWatch, cut_slots
from lightning_sharded.tensors.cuts import Cut
from lightning_sharded.tensors.upstream import is_transforming, outside_transforms


def install_split_layers(
    module: nn.Module,
    block: Block,
    peers: Peers,
    pairing: Pairing | None = None,
) -> Region:
    """Make the block compute on this rank's part of its weights, which the caller cuts.

    `peers` split its activations. They split its weights too, unless a `pairing` says otherwise.
    """
    register_all_rules()
    pairing = pairing or usual_pairing(peers)
    region = (GuardedRegion if block.adaptation.is_guarded else BareRegion)(module, block, peers)
    cuts: dict[nn.Module, dict[str, Cut]] = {}
    for (layer, name), cut in cut_slots(module, block).items():
        cuts.setdefault(layer, {})[name] = cut
    own_forwards = {layer: layer.forward for layer in cuts}
    for name, style in block.styles.items():
        layer = module.get_submodule(name)
        if style is Style.EXPERTS:
            wrap_forward(layer, SplitExperts(layer, peers))
        elif isinstance(layer, nn.MultiheadAttention):
            wrap_forward(layer, partial(headwise, layer, region))
            columns = Cut(-1, (layer.embed_dim,))
            weight = SplitWeight(layer.out_proj, INPUTS, columns, peers)
            wrap_forward(layer.out_proj, partial(split_by_inputs, weight))
        elif isinstance(layer, nn.Embedding):
            wrap_forward(layer, partial(embedding_rowwise, layer, peers))
        else:
            install_linear(layer, name, block, region, pairing)
    for layer, own in own_forwards.items():
        watch = ResizeWatch({(layer, name): cut for name, cut in cuts[layer].items()})
        wrap_forward(layer, partial(_split_or_own, layer, cuts[layer], watch, pairing.peers, own))
    if any(style.needs_partner for style in block.styles.values()):
        for table in module.modules():  # as T5's bias for each relative position and head
            if isinstance(table, nn.Embedding) and table.embedding_dim == block.adaptation.heads:
                wrap_forward(table, partial(_own_heads, region))
        wrap_forward(module, region.around_block)
    return region


def _split_or_own(
    layer: nn.Module,
    cuts: dict[str, Cut],
    watch: ResizeWatch,
    peers: Peers,
    own: Any,
    split: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Run the layer's split forward, or where that cannot work its own, on whole weights."""
    if watch.has_changed():
        return own(*args, **kwargs)
    if not is_transforming():  # Collectives have no rules for vmap or jvp.
        return split(*args, **kwargs)
    slots = parameter_slots(layer)
    parts: dict[str, Any] = {name: slots[name] for name in cuts if name in slots}
    try:
        with outside_transforms():
            for name, part in parts.items():
                if part.shape[cuts[name].dim] != sum(cuts[name].sections):
                    slots[name] = GatherFromTensorParallel.apply(part, cuts[name], peers)
        return own(*args, **kwargs)
    finally:
        slots.update(parts)


def _own_heads(region: Region, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    whole = forward(*args, **kwargs)
    if not region.is_running_split():
        return whole
    return ScatterToTensorParallel.apply(whole, even_cut(whole, -1), region.peers)
