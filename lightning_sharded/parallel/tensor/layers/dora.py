"""DoRA, which scales each row of an adapted weight to a learned length.

PEFT's forward takes the rows' norms from the whole weight. Here each rank takes them from its part.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_sharded.modules.forwards import wrap_forward
from lightning_sharded.parallel.tensor.collectives import (
    GatherFromTensorParallel,
    Peers,
    ReduceFromTensorParallel,
)
from lightning_sharded.parallel.tensor.layers.region import copy_to_peers
from lightning_sharded.parallel.tensor.layers.weights import SplitWeight, held_weight
from lightning_sharded.parallel.tensor.linears.layers import base_of, dora_layers_of
from lightning_sharded.parallel.tensor.linears.plain import OUTPUTS
from lightning_sharded.tensors.cuts import take_spans
from lightning_sharded.tensors.upstream import is_transforming

# A layer holds its part only in its own call. Called with this, it returns that part.
_GIVE_WEIGHT = "weight"


def install_split_dora(
    layer: Any,
    split_weights: dict[nn.Module, SplitWeight],
    own_rows: list[tuple[int, int]],
    peers: Peers,
) -> None:
    """Make a LoRA layer's DoRA adapters work with its split products. Magnitudes stay whole."""
    base = base_of(layer)
    for product in (base, *layer.lora_A.values(), *layer.lora_B.values()):
        split = split_weights.get(product)
        give = partial(held_weight, product) if split is None else split.part
        wrap_forward(product, partial(_giving_weight, give))
    for dora in dora_layers_of(layer):
        wrap_forward(dora, partial(_split_dora, dora, split_weights.get(base), own_rows, peers))


def _giving_weight(give: Any, forward: Any, input: Any) -> Any:
    return give() if input is _GIVE_WEIGHT else forward(input)


def _split_dora(
    dora: Any,
    split: SplitWeight | None,
    own_rows: list[tuple[int, int]],
    peers: Peers,
    forward: Any,
    x: Tensor,
    **given: Any,
) -> Any:
    if is_transforming():
        return forward(x, **given)
    base, first, second = given["base_layer"], given["lora_A"], given["lora_B"]
    with torch.no_grad():  # DoRA treats the norms as constants.
        weight, down, up = (each.forward(_GIVE_WEIGHT) for each in (base, first, second))
        norms = _row_norms(weight.to(x.dtype) + given["scaling"] * (up @ down), split)
    adapted = second(first(x))
    scale = dora.weight / norms
    if adapted.shape[-1] != len(scale):
        scale = take_spans(copy_to_peers(scale, peers), 0, own_rows)
    product = given.get("base_result")
    if product is None:  # after the adapter's dropout
        product = base.forward(x.to(weight.dtype))
    if "bias" in dict(base.named_parameters(recurse=False)):
        # This gives the bias, split or whole as the product is.
        zeros = torch.zeros(1, x.shape[-1], dtype=weight.dtype, device=x.device)
        product = product - base.forward(zeros)
    return (scale - 1) * product + scale * adapted * given["scaling"]


def _row_norms(part: Tensor, split: SplitWeight | None) -> Tensor:
    squares = part.to(torch.promote_types(part.dtype, torch.float32)).square().sum(1)
    if split is not None and split.dim == OUTPUTS:
        squares = GatherFromTensorParallel.apply(squares, split.cut, split.peers)
    elif split is not None:
        squares = ReduceFromTensorParallel.apply(squares, split.peers)
    return squares.sqrt().to(part.dtype)


def unpack_for_dora(layer: nn.Module) -> None:
    """For a 4-bit layer that is not split. PEFT knows packed bytes only by their class's name."""
    for dora in dora_layers_of(layer):
        wrap_forward(dora, _with_unpacked_base)


class _UnpackedLayer(NamedTuple):
    weight: Tensor
    bias: Tensor | None


def _with_unpacked_base(forward: Any, x: Tensor, *, base_layer: Any, **others: Any) -> Any:
    unpacked = _UnpackedLayer(held_weight(base_layer), base_layer.bias)
    return forward(x, base_layer=unpacked, **others)
