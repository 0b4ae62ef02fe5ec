"""torch's Muon, with each matrix orthogonalized on one rank.

Muon's momentum and weight decay are elementwise, so they run on the shards. Only the Newton-Schulz
iteration needs a whole matrix. The ranks divide the matrices by their cost, send each one's
direction to its rank, and get their shards of the result back: two all-to-alls for a whole batch
of matrices. Any other Muon class runs its own code on whole tensors, as any optimizer does.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.optim import upstream
from lightning_sharded.optim.exchange import collect, distribute
from lightning_sharded.optim.local_step import all_have_shards, with_local_shards
from lightning_sharded.tensors.sharding import Sharding
from lightning_sharded.tensors.whole.proxies import values_of

BYTES_PER_RANK = 2**28  # of whole directions at a time
DIRECTION_DTYPE = torch.bfloat16  # torch casts to it before the iteration.


class _Matrix(NamedTuple):
    shard: Tensor
    sharding: Sharding
    group: dict[str, Any]

    @property
    def cost(self) -> int:
        """It is proportional to the multiplications of its iteration."""
        shape = self.sharding.shape
        steps: int = self.group["ns_steps"]
        return steps * shape.numel() * min(shape)


def is_torchs_muon(optimizer: Optimizer) -> bool:
    """Whether `distributed_muon` gives its result. A subclass may compute another."""
    return type(optimizer) is optim.Muon and all_have_shards(optimizer)


@contextlib.contextmanager
def distributed_muon(optimizer: Optimizer, mesh: Mesh) -> Iterator[None]:
    """Update the parameters that we manage, and leave the others to the step that this surrounds.

    All ranks must enter it, after the closure has run.
    """
    values = [[values_of(p) for p in group["params"]] for group in optimizer.param_groups]
    with with_local_shards(optimizer):
        matrices = []
        for group, own_values in zip(optimizer.param_groups, values, strict=True):
            pairs = list(zip(group["params"], own_values, strict=True))
            group["params"] = [shard for shard, each in pairs if each is None]
            matrices += [
                _Matrix(shard, each.sharding, group)
                for shard, each in pairs
                if each is not None and shard.grad is not None
            ]
        with torch.no_grad():
            for batch in _batches(matrices, BYTES_PER_RANK * mesh.world.size):
                _update(batch, optimizer, mesh)
        yield


def _batches(matrices: list[_Matrix], most_bytes: int) -> Iterator[list[_Matrix]]:
    batch, size = [], 0
    for position, matrix in enumerate(matrices, start=1):
        batch.append(matrix)
        size += matrix.sharding.shape.numel() * DIRECTION_DTYPE.itemsize
        if size >= most_bytes or position == len(matrices):
            yield batch
            batch, size = [], 0


def _update(matrices: list[_Matrix], optimizer: Optimizer, mesh: Mesh) -> None:
    assigned = list(zip(matrices, _assign_ranks(matrices, mesh.world.size), strict=True))
    wholes = collect([(_direction(m, optimizer), m.sharding, rank) for m, rank in assigned], mesh)
    results = []
    for (matrix, rank), whole in zip(assigned, wholes, strict=True):
        result = None if whole is None else upstream.orthogonalized(whole, matrix.group)
        results.append((result, DIRECTION_DTYPE, matrix.sharding, rank))
    for (shard, sharding, group), update in zip(matrices, distribute(results, mesh), strict=True):
        rate = float(group["lr"])
        shard.mul_(1 - rate * group["weight_decay"])
        shard.add_(update.to(shard.device), alpha=-upstream.muon_rate(group, sharding.shape))


def _direction(matrix: _Matrix, optimizer: Optimizer) -> Tensor:
    """Advance the momentum, and return this rank's shard of what is to be orthogonalized."""
    grad, state = matrix.shard.grad, optimizer.state[matrix.shard]
    assert grad is not None
    if "momentum_buffer" not in state:
        state["momentum_buffer"] = torch.zeros_like(grad)
    momentum, beta = state["momentum_buffer"], matrix.group["momentum"]
    momentum.lerp_(grad, 1 - beta)
    direction: Tensor = grad.lerp(momentum, beta) if matrix.group["nesterov"] else momentum
    return direction.to(DIRECTION_DTYPE)


def _assign_ranks(matrices: list[_Matrix], ranks: int) -> list[int]:
    """The most costly matrix goes first, each to the rank with the least work so far."""
    loads, assigned = [0] * ranks, [0] * len(matrices)
    for index in sorted(range(len(matrices)), key=lambda index: -matrices[index].cost):
        assigned[index] = loads.index(min(loads))
        loads[assigned[index]] += matrices[index].cost
    return assigned
