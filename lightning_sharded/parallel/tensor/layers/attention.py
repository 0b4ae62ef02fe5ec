"""nn.MultiheadAttention on this rank's heads. torch's own code needs all of them."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_sharded.parallel.tensor.collectives import (
    GatherFromTensorParallel,
    Peers,
    ReduceFromTensorParallel,
    ScatterToTensorParallel,
    even_cut,
)
from lightning_sharded.parallel.tensor.layers.region import Region, copy_to_peers
from lightning_sharded.tensors.cuts import Cut


def headwise(
    layer: nn.MultiheadAttention,
    region: Region,
    _: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Compute `layer` on this rank's heads. The arguments after `_` are those of its forward."""
    peers, batched = region.peers, query.ndim == 3
    if is_causal and attn_mask is None:
        raise RuntimeError("is_causal is only a hint about attn_mask, which is missing.")
    q, k, v = (_by_head(layer, x) for x in _projections(layer, peers, query, key, value))
    trusts_hint = is_causal and key_padding_mask is None and not need_weights
    mask = None if trusts_hint else _own_mask(layer, peers, attn_mask, key_padding_mask, q.dtype)
    dropout, weights = layer.dropout if layer.training else 0.0, None
    if dropout:
        region.randomness.separate(q.device)
    try:
        if need_weights:
            scores = (q / math.sqrt(layer.head_dim)) @ k.mT
            weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout)
            mixed = weights @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout, trusts_hint)
    finally:
        region.randomness.share()
    mixed = mixed.transpose(1, 2).flatten(2)
    if not batched:
        mixed = mixed[0]
    elif not layer.batch_first:
        mixed = mixed.transpose(0, 1)
    if weights is not None and average_attn_weights:
        weights = ReduceFromTensorParallel.apply(weights.sum(1) / layer.num_heads, peers)
    elif weights is not None:
        weights = GatherFromTensorParallel.apply(weights, Cut(1, (layer.num_heads,)), peers)
    # torch's own code does not call out_proj either, so its hooks must not run.
    return layer.out_proj.forward(mixed), weights if batched or weights is None else weights[0]


def _projections(layer: nn.MultiheadAttention, peers: Peers, *inputs: Tensor) -> list[Tensor]:
    query, key, value = inputs
    fused, bias = layer.in_proj_weight, layer.in_proj_bias
    own_query = copy_to_peers(query, peers)
    if fused is not None and query is key and key is value:
        return list(F.linear(own_query, fused, bias).chunk(3, -1))
    own_key = own_query if key is query else copy_to_peers(key, peers)
    own_value = own_key if value is key else copy_to_peers(value, peers)
    apart = (layer.q_proj_weight, layer.k_proj_weight, layer.v_proj_weight)
    weights = apart if fused is None else fused.chunk(3)
    biases = (None,) * 3 if bias is None else bias.chunk(3)
    return [
        F.linear(x, weights[i], biases[i]) for i, x in enumerate((own_query, own_key, own_value))
    ]


def _by_head(layer: nn.MultiheadAttention, x: Tensor) -> Tensor:
    """As (batch, heads, tokens, head width)."""
    if x.ndim == 2:
        x = x[None]
    elif not layer.batch_first:
        x = x.transpose(0, 1)
    return x.unflatten(-1, (-1, layer.head_dim)).transpose(1, 2)


def _own_mask(
    layer: nn.MultiheadAttention,
    peers: Peers,
    mask: Tensor | None,
    padding: Tensor | None,
    dtype: torch.dtype,
) -> Tensor | None:
    def additive(given: Tensor) -> Tensor:
        if given.dtype == torch.bool:
            return torch.zeros_like(given, dtype=dtype).masked_fill(given, -torch.inf)
        return given.to(dtype)

    if mask is not None and mask.ndim == 3:
        mask = additive(mask).unflatten(0, (-1, layer.num_heads))
        mask = ScatterToTensorParallel.apply(mask, even_cut(mask, 1), peers)
    elif mask is not None:
        mask = copy_to_peers(additive(mask), peers)
    if padding is None:
        return mask
    padding = copy_to_peers(additive(padding), peers).view(-1, 1, 1, padding.shape[-1])
    return padding if mask is None else mask + padding
