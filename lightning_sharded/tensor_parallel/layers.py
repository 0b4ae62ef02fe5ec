"""The split layers. They keep their classes, and compute on local tensors under either engine."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_sharded.forwards import wrap_forward
from lightning_sharded.tensor_parallel.collectives import Fork, GatherColumns, Join, TakeColumns
from lightning_sharded.tensor_parallel.plan import Block, Style
from lightning_sharded.tensor_parallel.region import Region


def layer_type(style: Style) -> type[nn.Module]:
    return nn.Embedding if style is Style.EMBEDDING_ROWWISE else nn.Linear


def split_dims(style: Style) -> dict[str, int]:
    """The dimension that the style splits, for each parameter that it splits."""
    if style in (Style.ROWWISE, Style.ROWWISE_SPLIT_INPUT):
        return {"weight": 1}
    return {"weight": 0, "bias": 0}


def split_parameters_of(module: nn.Module, block: Block) -> dict[nn.Parameter, int]:
    return {
        parameter: split_dims(style)[name]
        for layer, style in block.styles.items()
        for name, parameter in module.get_submodule(layer).named_parameters(recurse=False)
        if name in split_dims(style)
    }


def own_part(whole: Tensor, dim: int, group: dist.ProcessGroup) -> Tensor:
    part = whole.detach().chunk(group.size(), dim)[group.rank()]
    return part.clone(memory_format=torch.contiguous_format)


def install_split_layers(module: nn.Module, block: Block, group: dist.ProcessGroup) -> Region:
    """Make the block compute on this rank's part of its weights, which the caller cuts."""
    region = Region(block.path, group)
    for name, style in block.styles.items():
        layer = module.get_submodule(name)
        wrap_forward(layer, partial(_FORWARDS[style], layer, region))
    if any(style.needs_partner for style in block.styles.values()):
        wrap_forward(module, region.around_block)
    for path in block.divided:
        owner, _, name = path.rpartition(".")
        holder = module.get_submodule(owner)
        setattr(holder, name, getattr(holder, name) // group.size())
    return region


def _part(tensor: Any, dim: int, whole_size: int, region: Region) -> Any:
    """Pruning and functional_call put a whole tensor where this rank's part was."""
    if tensor is None or tensor.shape[dim] != whole_size:
        return tensor
    return TakeColumns.apply(tensor.transpose(dim, -1), region.group).transpose(dim, -1)


def _own_outputs(layer: nn.Linear, region: Region, forked: Tensor) -> Tensor:
    weight, bias = (_part(p, 0, layer.out_features, region) for p in (layer.weight, layer.bias))
    return F.linear(forked, weight, bias)


def _colwise(layer: nn.Linear, region: Region, _: Any, input: Tensor) -> Tensor:
    return _own_outputs(layer, region, region.enter(input, layer.training))


def _rowwise(layer: nn.Linear, region: Region, _: Any, input: Tensor) -> Tensor:
    region.leave()
    return _joined_product(layer, region, input)


def _colwise_gather_output(layer: nn.Linear, region: Region, _: Any, input: Tensor) -> Tensor:
    part = _own_outputs(layer, region, Fork.apply(input, region.group))
    whole: Tensor = GatherColumns.apply(part, region.group)
    return whole


def _rowwise_split_input(layer: nn.Linear, region: Region, _: Any, input: Tensor) -> Tensor:
    return _joined_product(layer, region, TakeColumns.apply(input, region.group))


def _joined_product(layer: nn.Linear, region: Region, part: Tensor) -> Tensor:
    weight = _part(layer.weight, 1, layer.in_features, region)
    whole: Tensor = Join.apply(F.linear(part, weight), region.group)
    return whole if layer.bias is None else whole + layer.bias.to(whole.dtype)


def _embedding_rowwise(layer: nn.Embedding, region: Region, _: Any, input: Tensor) -> Tensor:
    weight = _part(layer.weight, 0, layer.num_embeddings, region)
    rows, rank = weight.shape[0], region.group.rank()
    index = input - rank * rows
    # An id outside the whole vocabulary stays in, so that it fails as it does on one device.
    elsewhere = ((index < 0) | (index >= rows)) & (input >= 0) & (input < layer.num_embeddings)
    padding = layer.padding_idx
    own_padding = padding % rows if padding is not None and padding // rows == rank else None
    found = F.embedding(index.masked_fill(elsewhere, 0), weight, own_padding)
    whole: Tensor = Join.apply(found.masked_fill(elsewhere.unsqueeze(-1), 0), region.group)
    return whole


_FORWARDS: dict[Style, Callable[..., torch.Tensor]] = {
    Style.COLWISE: _colwise,
    Style.ROWWISE: _rowwise,
    Style.COLWISE_GATHER_OUTPUT: _colwise_gather_output,
    Style.ROWWISE_SPLIT_INPUT: _rowwise_split_input,
    Style.EMBEDDING_ROWWISE: _embedding_rowwise,
}
