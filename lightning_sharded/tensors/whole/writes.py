"""What a write to a proxy means, where the ranks may write different values.

A sharded tensor is one tensor, so all ranks must write the same to it. That is known of sharded
operands, and is compared for numbers and plain tensors. Where those differ:

- A copy of a weight, such as an accumulator, becomes each rank's own whole tensor.
- A weight, a gradient or an optimizer's state takes the mean of the ranks' results, weighted by
  their samples. If the difference may be random noise, it takes rank 0's, since a mean has less.
"""

import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_sharded.comm.agreement import gather_objects
from lightning_sharded.comm.lockstep.labels import Label
from lightning_sharded.comm.rng import is_freshly_seeded, torch_fingerprint
from lightning_sharded.tensors.lazy import materialized
from lightning_sharded.tensors.replicas import broadcast_from_first, checksum, weighted_mean
from lightning_sharded.tensors.upstream import tree_leaves
from lightning_sharded.tensors.whole.access import ShardAccess
from lightning_sharded.tensors.whole.proxies import values_of

Combine = Callable[[Tensor], Tensor]
"""Returns the value that all ranks take, where each has its own. A collective."""


def is_ranks_own(tensor: Tensor) -> bool:
    """Whether nothing says that the other ranks have the same values."""
    values = values_of(tensor)
    return values is None or (values.is_whole and not values.is_shared)


def constants_in(arguments: Any) -> list[Any]:
    """Return the plain numbers among an operation's arguments."""
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, int | float | complex)]


def compare_operands(
    access: ShardAccess, tensors: Sequence[Tensor], constants: Sequence[Any]
) -> Combine | None:
    """Hold a barrier, and return None if all ranks are about to write the same. A collective.

    It waits for the device if a tensor is a rank's own.
    """
    described = [constants, [getattr(values_of(tensor), "key", None) for tensor in tensors]]
    agreed = access.barrier(Label.WRITE, zlib.crc32(repr(described).encode()))
    # The barrier has made whole what only some ranks hold.
    own = [materialized(tensor) for tensor in tensors if is_ranks_own(tensor)]
    if agreed and not own:
        return None
    if own and access.has_local_gradients:
        return partial(mean_over_batches, access)
    keys = [getattr(values_of(tensor), "key", None) for tensor in tensors]
    description = repr([constants, keys, [(tuple(each.shape), checksum(each)) for each in own]])
    if access.lockstep.barrier(Label.WRITE, zlib.crc32(description.encode())):
        return None
    mesh = access.mesh
    # A rank's own generators are freshly seeded, until it draws. The first may have shared ones.
    has_drawn = mesh.distinct_batches.rank > 0 and not is_freshly_seeded(mesh.device)
    state = torch_fingerprint(mesh.device), has_drawn and access.may_have_sampled
    streams, have_drawn = zip(*gather_objects(state, mesh.world.control), strict=True)
    may_be_noise = len(set(streams)) > 1 and any(have_drawn)
    return partial(first_ranks if may_be_noise else mean_over_batches, access)


def first_ranks(access: ShardAccess, tensor: Tensor) -> Tensor:
    """A `Combine` that takes rank 0's values."""
    shared = tensor.clone(memory_format=torch.contiguous_format)
    access.lockstep.barrier(Label.WRITE)
    with access.mesh.own_world_collectives():
        broadcast_from_first([shared], access.mesh.world.group, access.mesh.device)
    return shared


def mean_over_batches(access: ShardAccess, tensor: Tensor) -> Tensor:
    """A `Combine` for values that come from each rank's batch."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return first_ranks(access, tensor)
    mesh = access.mesh
    access.lockstep.barrier(Label.WRITE)
    mean = weighted_mean(tensor.to(mesh.device), access.samples, mesh.gradient_average.group)
    broadcast_from_first([mean], mesh.tensor_parallel.group, mesh.device)
    return mean.to(tensor.device)
