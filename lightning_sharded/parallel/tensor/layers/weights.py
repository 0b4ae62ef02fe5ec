"""A rank's part of a linear layer's weight, and the product with it. The weight may be packed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from typing_extensions import override

from lightning_sharded.modules.float8 import float8_product, is_float8_linear
from lightning_sharded.modules.four_bit import dequantize, is_packed_linear, packed_cut, state_of
from lightning_sharded.parallel.tensor.activations.compiled import own_part
from lightning_sharded.parallel.tensor.collectives import GatherFromTensorParallel, Peers
from lightning_sharded.parallel.tensor.linears import is_transposed
from lightning_sharded.tensors.cuts import Cut, take_spans

OUTPUTS, INPUTS = 0, 1


def own(tensor: Any, dim: int, cut: Cut, peers: Peers) -> Any:
    """Return this rank's part, also where pruning or functional_call has put a whole tensor."""
    if tensor is None or peers.size == 1 or tensor.shape[dim] != sum(cut.sections):
        return tensor
    return own_part(tensor, Cut(dim, cut.sections), peers)


def held_weight(layer: Any) -> Tensor:
    """Return all of the weight that the layer holds now, as (outputs, inputs)."""
    if is_packed_linear(layer):
        return dequantize(layer.weight, state_of(layer))
    return _plain_weight(layer)


def _plain_weight(layer: Any) -> Tensor:
    weight: Tensor = layer.weight.T if is_transposed(layer) else layer.weight
    return weight


@dataclass
class SplitWeight:
    """The weight of a layer that is split by its `OUTPUTS` or its `INPUTS`. Use it in its call."""

    layer: Any
    dim: int
    cut: Cut
    peers: Peers
    # Whether it is the first layer to take its input. The first call with gradients settles that.
    is_first: bool | None = None

    def __post_init__(self) -> None:
        self._is_packed = is_packed_linear(self.layer)
        self.is_plain = not (self._is_packed or is_float8_linear(self.layer))

    def part(self) -> Tensor:
        """Return this rank's part, as (outputs, inputs)."""
        if self._is_packed:
            return self._unpacked(self.layer.weight, None)
        part: Tensor = own(_plain_weight(self.layer), self.dim, self.cut, self.peers)
        return part

    def times(self, input: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return `F.linear` with this rank's part."""
        if self._is_packed:
            return _packed_product(self.layer, input, self._unpacked, bias)
        return _product(self.layer, input, self.part(), bias)

    def _unpacked(self, packed: Tensor, dtype: torch.dtype | None) -> Tensor:
        state, peers = state_of(self.layer), self.peers
        stored = packed_cut(self.layer, self.cut.sections if self.dim == OUTPUTS else None)
        if len(packed) != sum(stored.sections):
            if self._holds_own_rows(state):
                return dequantize(packed, state, dtype, self.cut.spans(peers.rank, peers.size))
            # Columns do not lie side by side in the bytes, so the peers send each other theirs.
            packed = GatherFromTensorParallel.apply(packed, stored, peers)
        whole = dequantize(packed, state, dtype)
        return Cut(self.dim, self.cut.sections).part(whole, peers.rank, peers.size)

    def _holds_own_rows(self, state: Any) -> bool:
        width, size = self.layer.in_features, self.peers.size
        has_whole_elements = width % (2 * self.layer.weight.dtype.itemsize) == 0
        has_whole_blocks = all(
            rows % size == 0 and rows // size * width % state.blocksize == 0
            for rows in self.cut.sections
        )
        return self.dim == OUTPUTS and has_whole_elements and has_whole_blocks


def times_rows(layer: Any, spans: list[tuple[int, int]], input: Tensor) -> Tensor:
    """Return some outputs of a layer that every rank holds whole."""

    def unpacked(packed: Tensor, dtype: torch.dtype | None) -> Tensor:
        return take_spans(dequantize(packed, state_of(layer), dtype), 0, spans)

    bias = None if layer.bias is None else take_spans(layer.bias, 0, spans)
    if is_packed_linear(layer):
        return _packed_product(layer, input, unpacked, bias)
    return _product(layer, input, take_spans(_plain_weight(layer), 0, spans), bias)


def _product(layer: nn.Module, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if is_float8_linear(layer):
        return float8_product(layer, input, weight, bias)
    return F.linear(input, weight, bias)


Unpack = Callable[[Tensor, torch.dtype | None], Tensor]


def _packed_product(layer: Any, input: Tensor, unpack: Unpack, bias: Tensor | None) -> Tensor:
    """With the casts of `Linear4bit.forward`."""
    if not layer.compute_type_is_set:
        layer.set_compute_type(input)
        layer.compute_type_is_set = True
    cast = input.to(layer.compute_dtype or input.dtype)
    output: Tensor = _PackedProduct.apply(cast, layer.weight, unpack)
    return (output if bias is None else output + bias.to(output.dtype)).to(input.dtype)


class _PackedProduct(torch.autograd.Function):
    """It unpacks the weight again in backward, so that only the bytes are kept."""

    @staticmethod
    @override
    def forward(ctx: Any, input: Tensor, packed: Tensor, unpack: Unpack) -> Tensor:
        ctx.save_for_backward(packed)
        ctx.unpack = unpack
        return F.linear(input, unpack(packed, input.dtype))

    @staticmethod
    @override
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (packed,) = ctx.saved_tensors
        return grad @ ctx.unpack(packed, None).to(grad.dtype), None, None
