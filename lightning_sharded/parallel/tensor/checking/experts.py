"""What stacked experts are checked with: a few of them, and routes that reach each."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from lightning_sharded.parallel.tensor.checking.copies import copy_module
from lightning_sharded.parallel.tensor.checking.probe import Call, constant_weight
from lightning_sharded.parallel.tensor.experts import (
    expert_count,
    signature_order,
    stored_counts,
)

EXPERTS_PER_RANK = 2


def with_few_experts(module: nn.Module, ranks: int) -> nn.Module:
    """Return a copy with no weights and a few experts. All of one layer may not fit a device."""
    count = expert_count(module)
    few = min(count, EXPERTS_PER_RANK * ranks)

    def fewer(weight: Tensor) -> Tensor:
        return constant_weight(weight[:few] if weight.shape[:1] == (count,) else weight)

    copied = copy_module(module, fewer)
    paths = {owner: path for path, owner in module.named_modules()}
    for owner, name in stored_counts(module):
        setattr(copied.get_submodule(paths[owner]), name, few)
    return copied


def expert_calls(module: nn.Module) -> Iterator[Call]:
    """Yield a call for each width that the tokens may have. A router might leave experts idle."""
    count, seeds = expert_count(module), torch.Generator().manual_seed(0)
    matrices = [weight for weight in module.parameters(recurse=False) if weight.ndim == 3]
    first = torch.arange(3 * count) % count
    indices = torch.stack([first, (first + 1) % count], dim=1)
    weights = torch.rand(indices.shape, generator=seeds).requires_grad_()
    for width in dict.fromkeys(size for matrix in matrices for size in matrix.shape[1:]):
        tokens = torch.randn(len(indices), width, generator=seeds)
        values = tokens, indices, weights
        yield Call(tuple(values[i] for i in signature_order(module)), {})
