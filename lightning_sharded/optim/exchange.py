"""Moving whole tensors between their shards and one rank, all in one collective."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.comm.observe import Observed
from lightning_sharded.tensors.sharding import Sharding

ALIGNMENT = 16  # bytes, so that each tensor in a buffer can be viewed as its dtype

Expected = tuple[Sequence[int], torch.dtype]


def collect(shards: Sequence[tuple[Tensor, Sharding, int]], mesh: Mesh) -> list[Tensor | None]:
    """For each (shard, sharding, rank), return the whole tensor on that rank, or else None."""
    own = mesh.world.rank
    outgoing: list[list[Tensor]] = [[] for _ in range(mesh.world.size)]
    expected: list[list[Expected]] = [[] for _ in outgoing]
    for shard, sharding, rank in shards:
        if own in sharding.at(rank).holders():
            outgoing[rank].append(shard)
        for holder in sharding.holders() if rank == own else ():
            expected[holder].append((sharding.at(holder).local_shape, shard.dtype))
    arrived = [iter(tensors) for tensors in _all_to_all(outgoing, expected, mesh)]
    wholes: list[Tensor | None] = []
    for shard, sharding, rank in shards:
        wholes.append(None)
        if rank == own:
            wholes[-1] = whole = torch.empty(sharding.shape, dtype=shard.dtype, device=mesh.device)
            for holder in sharding.holders():
                for piece in sharding.at(holder).pieces(next(arrived[holder])):
                    whole[piece.box] = piece.values
    return wholes


def distribute(
    wholes: Sequence[tuple[Tensor | None, torch.dtype, Sharding, int]], mesh: Mesh
) -> list[Tensor]:
    """For each (whole, dtype, sharding, rank), return this rank's shard of what that rank has."""
    outgoing: list[list[Tensor]] = [[] for _ in range(mesh.world.size)]
    expected: list[list[Expected]] = [[] for _ in outgoing]
    for whole, dtype, sharding, rank in wholes:
        expected[rank].append((sharding.local_shape, dtype))
        if whole is not None:
            for receiver, tensors in enumerate(outgoing):
                tensors.append(sharding.at(receiver).share_of(whole))
    arrived = [iter(tensors) for tensors in _all_to_all(outgoing, expected, mesh)]
    return [next(arrived[rank]) for *_, rank in wholes]


def _all_to_all(
    outgoing: list[list[Tensor]], expected: list[list[Expected]], mesh: Mesh
) -> list[list[Tensor]]:
    described = [[(tensor.shape, tensor.dtype) for tensor in tensors] for tensors in outgoing]
    sent, sent_sizes, slots = _buffer(described, mesh.device)  # type: ignore[arg-type]
    for tensors, own_slots in zip(outgoing, slots, strict=True):
        for tensor, slot in zip(tensors, own_slots, strict=True):
            slot.copy_(tensor)
    received, received_sizes, arrivals = _buffer(expected, mesh.device)
    group = mesh.world.group
    with Observed("exchange", "the optimizer's matrices", group), mesh.own_world_collectives():
        dist.all_to_all_single(received, sent, received_sizes, sent_sizes, group)
    return arrivals


def _buffer(
    by_rank: list[list[Expected]], device: torch.device
) -> tuple[Tensor, list[int], list[list[Tensor]]]:
    """One tensor of bytes, the length of each rank's part, and the tensors that lie in each."""

    def length(shape: Sequence[int], dtype: torch.dtype) -> int:
        return math.ceil(math.prod(shape) * dtype.itemsize / ALIGNMENT) * ALIGNMENT

    sizes = [sum(length(*each) for each in own) for own in by_rank]
    buffer = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
    slots = iter(buffer.split([length(*each) for own in by_rank for each in own] or [0]))
    views = [
        [next(slots).view(dtype)[: math.prod(shape)].view(tuple(shape)) for shape, dtype in own]
        for own in by_rank
    ]
    return buffer, sizes, views
