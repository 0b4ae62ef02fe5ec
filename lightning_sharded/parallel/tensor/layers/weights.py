"""A rank's part of a linear layer's weight, and the product with it."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightning_sharded.parallel.tensor.collectives import Peers
from lightning_sharded.parallel.tensor.linears.layers import linear_kind
from lightning_sharded.parallel.tensor.linears.plain import OUTPUTS, Spans
from lightning_sharded.tensors.cuts import Cut, take_spans


@dataclass
class SplitWeight:
    """The weight of a layer that is split by its `OUTPUTS` or its `INPUTS`. Use it in its call."""

    layer: Any
    dim: int
    cut: Cut  # of the activations on that side
    peers: Peers
    # Whether it is the first layer to take its input. The first call with gradients settles that.
    is_first: bool | None = None

    def __post_init__(self) -> None:
        self.kind = linear_kind(self.layer)
        self._matrix_cut = Cut(self.dim, self.cut.sections)

    def part(self) -> Tensor:
        """Return this rank's part, as (outputs, inputs)."""
        return self.kind.part(self.layer, self._matrix_cut, self.peers)

    def times(self, input: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return the layer's product with this rank's part."""
        return self.kind.times_part(self.layer, input, bias, self._matrix_cut, self.peers)


def held_weight(layer: Any) -> Tensor:
    """Return all of the weight that the layer holds now, as (outputs, inputs)."""
    return linear_kind(layer).weight(layer)


def times_rows(layer: Any, rows: Spans, input: Tensor) -> Tensor:
    """Return some outputs of a layer that every rank holds whole."""
    bias = None if layer.bias is None else take_spans(layer.bias, OUTPUTS, rows)
    return linear_kind(layer).times_rows(layer, input, bias, rows)
