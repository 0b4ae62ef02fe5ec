"""bitsandbytes' `Linear4bit`, whose weight is a column of packed bytes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from typing_extensions import override

from lightning_sharded.modules.four_bit import dequantize, state_of
from lightning_sharded.parallel.tensor.collectives import GatherFromTensorParallel, Peers
from lightning_sharded.parallel.tensor.linears.plain import OUTPUTS, LinearKind, Spans
from lightning_sharded.tensors.cuts import Cut, take_spans

Unpack = Callable[[Tensor, torch.dtype | None], Tensor]


class FourBit(LinearKind):
    """One that has the library's own forward, and is already quantized."""

    is_plain = stores_matrix = False

    @override
    def matches(self, layer: nn.Module) -> bool:
        # Not by the function's __qualname__, which the compiler misreads.
        is_stock = type(layer).forward.__module__ == "bitsandbytes.nn.modules"
        return is_stock and isinstance(layer, nn.Linear) and state_of(layer) is not None

    @override
    def stored_cut(self, layer: Any, cut: Cut) -> Cut:
        """Rows lie side by side in the bytes. For columns, the bytes are simply cut evenly."""
        width, per_element = layer.in_features, _weights_per_element(layer)
        if cut.dim == OUTPUTS and width % per_element == 0:
            return Cut(0, tuple(rows * width // per_element for rows in cut.sections))
        return Cut(0, (math.ceil(width * layer.out_features / per_element),))

    @override
    def weight(self, layer: Any) -> Tensor:
        return dequantize(layer.weight, state_of(layer))

    @override
    def stand_in(self, layer: Any) -> tuple[Tensor, list[object]]:
        state = state_of(layer)
        zero = torch.zeros((), dtype=state.dtype, device=layer.weight.device)
        return zero.expand(state.shape), [state]

    @override
    def part(self, layer: Any, cut: Cut, peers: Peers) -> Tensor:
        return self._unpack_part(layer, cut, peers, layer.weight, None)

    @override
    def times_part(
        self, layer: Any, input: Tensor, bias: Tensor | None, cut: Cut, peers: Peers
    ) -> Tensor:
        return _packed_product(layer, input, partial(self._unpack_part, layer, cut, peers), bias)

    @override
    def times_rows(self, layer: Any, input: Tensor, bias: Tensor | None, rows: Spans) -> Tensor:
        def unpack(packed: Tensor, dtype: torch.dtype | None) -> Tensor:
            return take_spans(dequantize(packed, state_of(layer), dtype), OUTPUTS, rows)

        return _packed_product(layer, input, unpack, bias)

    def _unpack_part(
        self, layer: Any, cut: Cut, peers: Peers, packed: Tensor, dtype: torch.dtype | None
    ) -> Tensor:
        state, stored = state_of(layer), self.stored_cut(layer, cut)
        if len(packed) != sum(stored.sections):
            if _holds_own_rows(layer, cut, peers.size):
                return dequantize(packed, state, dtype, cut.spans(peers.rank, peers.size))
            packed = GatherFromTensorParallel.apply(packed, stored, peers)
        return cut.part(dequantize(packed, state, dtype), peers.rank, peers.size)


def _weights_per_element(layer: Any) -> int:
    return int(2 * layer.weight.dtype.itemsize)


def _holds_own_rows(layer: Any, cut: Cut, ranks: int) -> bool:
    width, block = layer.in_features, state_of(layer).blocksize
    has_whole_elements = width % _weights_per_element(layer) == 0
    has_whole_blocks = all(
        rows % ranks == 0 and rows // ranks * width % block == 0 for rows in cut.sections
    )
    return cut.dim == OUTPUTS and has_whole_elements and has_whole_blocks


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
