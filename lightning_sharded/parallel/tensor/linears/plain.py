"""The interface of a kind of linear layer, as `nn.Linear` and GPT-2's `Conv1D` have it."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from typing_extensions import override

from lightning_sharded.parallel.tensor.activations.compiled import own_part
from lightning_sharded.parallel.tensor.collectives import Peers
from lightning_sharded.tensors.cuts import Cut, take_spans

OUTPUTS, INPUTS = 0, 1
Spans = Sequence[tuple[int, int]]  # each a start and a length


def own(tensor: Any, dim: int, cut: Cut, peers: Peers) -> Any:
    """Return this rank's part, also where pruning or functional_call has put a whole tensor."""
    if tensor is None or peers.size == 1 or tensor.shape[dim] != sum(cut.sections):
        return tensor
    return own_part(tensor, Cut(dim, cut.sections), peers)


class LinearKind:
    """`nn.Linear`. A weight is seen as (outputs, inputs), and a `cut` is one of that matrix."""

    is_plain = True  # Its product is `F.linear`, with no rounding or unpacking of its own.
    stores_matrix = True  # Its `weight` has the values themselves.

    def matches(self, layer: nn.Module) -> bool:
        """Whether the layer is of this kind."""
        return isinstance(layer, nn.Linear)

    def widths(self, layer: Any) -> tuple[int, int]:
        """Return the widths of the layer's input and output."""
        return layer.in_features, layer.out_features

    def why_not_length(self, layer: Any, length: int) -> str | None:
        """Return why its kernel cannot take a matrix with a side of this length, or None."""
        return None

    def stored_cut(self, layer: Any, cut: Cut) -> Cut:
        """Return the cut of the `weight` parameter that serves this cut of the matrix."""
        return cut

    def weight(self, layer: Any) -> Tensor:
        """Return all of the matrix that the layer holds now."""
        weight: Tensor = layer.weight
        return weight

    def stand_in(self, layer: Any) -> tuple[Tensor, list[object]]:
        """For a copy with other values: a tensor like its weight, and what it leaves out."""
        return layer.weight, []

    def part(self, layer: Any, cut: Cut, peers: Peers) -> Tensor:
        """Return this rank's part of the matrix."""
        part: Tensor = own(self.weight(layer), cut.dim, cut, peers)
        return part

    def times_part(
        self, layer: Any, input: Tensor, bias: Tensor | None, cut: Cut, peers: Peers
    ) -> Tensor:
        """Return the layer's product with this rank's part."""
        return self._product(layer, input, self.part(layer, cut, peers), bias)

    def times_rows(self, layer: Any, input: Tensor, bias: Tensor | None, rows: Spans) -> Tensor:
        """Return the product with some rows of a matrix that every rank holds whole."""
        return self._product(layer, input, take_spans(self.weight(layer), OUTPUTS, rows), bias)

    def _product(self, layer: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(input, weight, bias)


class Transposed(LinearKind):
    """GPT-2's `Conv1D`, which stores its weight as (inputs, outputs)."""

    @override
    def matches(self, layer: nn.Module) -> bool:
        kind = type(layer)
        return (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")

    @override
    def widths(self, layer: Any) -> tuple[int, int]:
        return layer.nx, layer.nf

    @override
    def stored_cut(self, layer: Any, cut: Cut) -> Cut:
        return Cut(1 - cut.dim, cut.sections)

    @override
    def weight(self, layer: Any) -> Tensor:
        weight: Tensor = layer.weight.T
        return weight
