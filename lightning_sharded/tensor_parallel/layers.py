"""The split layers. They keep their classes, and compute on local tensors under either engine."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_sharded.cuts import Cut
from lightning_sharded.forwards import wrap_forward
from lightning_sharded.tensor_parallel import split_rules  # noqa: F401  (fills Split's rules)
from lightning_sharded.tensor_parallel.attention import headwise
from lightning_sharded.tensor_parallel.collectives import (
    GatherParts,
    Join,
    JoinAndTake,
    Peers,
    TakePart,
    even_cut,
)
from lightning_sharded.tensor_parallel.linears import (
    is_adapted,
    is_transposed,
    products_of,
    widths_of,
)
from lightning_sharded.tensor_parallel.plan import Block, Style
from lightning_sharded.tensor_parallel.region import Region, forked
from lightning_sharded.tensor_parallel.split_tensor import Split, stand_for_whole
from lightning_sharded.upstream import is_transforming, outside_transforms, parameter_slots

Slot = tuple[nn.Module, str]


def cut_slots(module: nn.Module, block: Block) -> dict[Slot, Cut]:
    """Each place in the block that holds a parameter to split, with its cut."""
    slots: dict[Slot, Cut] = {}
    for name, style in block.styles.items():
        layer = module.get_submodule(name)
        if isinstance(layer, nn.MultiheadAttention):
            slots[layer.out_proj, "weight"] = Cut(1, (layer.embed_dim,))
            slots |= {(layer, f"{x}_proj_weight"): Cut(0, (layer.embed_dim,)) for x in "qkv"}
            slots |= {
                (layer, f"in_proj_{x}"): Cut(0, (layer.embed_dim,) * 3) for x in ("weight", "bias")
            }
        elif isinstance(layer, nn.Embedding):
            slots[layer, "weight"] = Cut(0, (layer.num_embeddings,))
        elif not _makes_shared_heads(layer, name, block):
            sections = _sections(layer, name, block)
            for product in products_of(layer, style.splits_outputs):
                dim = int(is_transposed(product) == style.splits_outputs)
                slots[product, "weight"] = Cut(dim, sections)
                if style.splits_outputs:
                    slots[product, "bias"] = Cut(0, sections)
    return {slot: cut for slot, cut in slots.items() if parameter_at(slot) is not None}


def parameter_at(slot: Slot) -> Any:
    return parameter_slots(slot[0]).get(slot[1])


def cuts_of(module: nn.Module, block: Block) -> dict[nn.Parameter, Cut]:
    return {parameter_at(slot): cut for slot, cut in cut_slots(module, block).items()}


def _sections(layer: nn.Module, name: str, block: Block) -> tuple[int, ...]:
    width = widths_of(layer)[block.styles[name].splits_outputs]
    return block.fitting.sections.get(name, (width,))


def _makes_shared_heads(layer: nn.Module, name: str, block: Block) -> bool:
    shared = block.fitting.shared_kv
    is_colwise = block.styles[name] is Style.COLWISE
    return shared is not None and is_colwise and shared[1] in _sections(layer, name, block)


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
            wrap_forward(layer, partial(_embedding_rowwise, layer, peers))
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
    style, cut = block.styles[name], Cut(-1, _sections(layer, name, block))
    for product in products_of(layer, style.splits_outputs):
        forward: Callable[..., Tensor]
        if _makes_shared_heads(layer, name, block):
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
    if isinstance(tensor, Split) and tensor.cut == cut and tensor.has_current_part():
        return tensor.part
    whole = tensor.whole() if isinstance(tensor, Split) else tensor
    return TakePart.apply(whole, Cut(dim, cut.sections), peers)


def _own_outputs(layer: Any, cut: Cut, peers: Peers, input: Tensor) -> Tensor:
    return F.linear(input, _own(_weight(layer), 0, cut, peers), _own(layer.bias, 0, cut, peers))


def _colwise(layer: Any, cut: Cut, region: Region, _: Any, input: Tensor) -> Tensor:
    if not region.keeps_split():
        return _by_outputs(layer, cut, region.peers, False, _, input)
    part = _own_outputs(layer, cut, region.peers, region.enter(input, layer.training))
    return stand_for_whole(part, cut, region.peers) if region.fitting.is_guarded else part


def _shared_heads(
    layer: Any, spans: list[tuple[int, int]], region: Region, forward: Any, input: Tensor
) -> Tensor:
    if not region.keeps_split():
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
    if is_logits and peers.splits_logits:
        return stand_for_whole(part, cut, peers, is_logits=True)
    return GatherParts.apply(part, cut, peers)


def _by_inputs(layer: Any, cut: Cut, peers: Peers, _: Any, input: Tensor) -> Tensor:
    partial_sum = F.linear(_own(input, -1, cut, peers), _own(_weight(layer), 1, cut, peers))
    whole = _summed(partial_sum, peers)
    return whole if layer.bias is None else whole + layer.bias.to(whole.dtype)


def _summed(partial_sum: Tensor, peers: Peers) -> Tensor:
    if peers.splits_sequence and partial_sum.ndim > 2:
        tokens = even_cut(partial_sum, -2)
        if tokens.length(peers.size - 1, peers.size):
            return stand_for_whole(JoinAndTake.apply(partial_sum, tokens, peers), tokens, peers)
    whole: Tensor = Join.apply(partial_sum, peers)
    return whole


def _embedding_rowwise(layer: nn.Embedding, peers: Peers, forward: Any, input: Tensor) -> Any:
    if len(layer.weight) == layer.num_embeddings:  # as after pruning
        return forward(input)
    if type(layer).forward is nn.Embedding.forward:
        return _look_up(layer, peers, input)
    with _SplitLookUp(layer, peers):  # Its own code may scale the rows, or change the ids.
        return forward(input)


class _SplitLookUp(TorchFunctionMode):
    def __init__(self, layer: nn.Embedding, peers: Peers) -> None:
        self._layer, self._peers = layer, peers

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.embedding and args[1] is self._layer.weight:
            return _look_up(self._layer, self._peers, args[0])
        return func(*args, **(kwargs or {}))


def _look_up(layer: nn.Embedding, peers: Peers, ids: Tensor) -> Tensor:
    size, padding = layer.num_embeddings, layer.padding_idx
    ((start, rows),) = Cut(0, (size,)).spans(peers.rank, peers.size)
    index = ids - start
    # An id outside the whole vocabulary stays in, so that it fails as it does on one device.
    elsewhere = ((index < 0) | (index >= rows)) & (ids >= 0) & (ids < size)
    own_padding = padding - start if padding is not None and 0 <= padding - start < rows else None
    found = F.embedding(index.masked_fill(elsewhere, 0), layer.weight, own_padding)
    return _summed(found.masked_fill(elsewhere.unsqueeze(-1), 0), peers)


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
