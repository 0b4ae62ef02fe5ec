"""Keeping the copies of a tensor equal across a group."""

import zlib
from collections.abc import Iterable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_sharded.comm.collectives import start_all_reduce
from lightning_sharded.comm.observe import Observed
from lightning_sharded.tensors.shards import has_own_format, placed_like
from lightning_sharded.tensors.upstream import local_of

BUCKET_ELEMENTS = 8 * 2**20


@torch.no_grad()
def broadcast_from_first(
    tensors: Iterable[Tensor], group: dist.ProcessGroup, device: torch.device
) -> None:
    """Overwrite each tensor with that of the group's first rank, passing one at a time."""
    if group.size() == 1:
        return
    for tensor in (inner for outer in tensors for inner in _stored_tensors(outer)):
        if tensor.numel():
            wire = tensor.detach().to(device).contiguous()
            flat = wire.as_strided((wire.numel(),), (1,))  # One element may have any stride.
            dist.broadcast(flat.view(torch.uint8), group=group, group_src=0)
            if wire.data_ptr() != tensor.data_ptr():
                tensor.copy_(wire)


def checksum(tensor: Tensor, start: int = 0) -> int:
    """Return a checksum of the tensor's values, for ranks to compare. It waits for the device."""
    dense = tensor.to_padded_tensor(0) if tensor.is_nested else tensor.to_dense()
    # A copy, since a tensor that NumPy has seen can no longer be resized.
    flat = dense.detach().to("cpu", copy=True).resolve_conj().resolve_neg().contiguous()
    return zlib.crc32(flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy().data, start)


@torch.no_grad()
def weighted_mean(tensor: Tensor, weight: float, group: dist.ProcessGroup) -> Tensor:
    """Return the mean over a group, with each rank's weight. Equal values stay as they are."""
    first = tensor.clone(memory_format=torch.contiguous_format)
    broadcast_from_first([first], group, first.device)
    wide = torch.promote_types(tensor.dtype, torch.float32)
    differences = torch.where(tensor == first, 0, tensor.to(wide) - first).flatten()
    terms = differences * weight if weight else torch.zeros_like(differences)
    terms = torch.cat([terms, terms.new_full((1,), weight)])
    dist.all_reduce(terms, group=group)
    return (first + (terms[:-1] / terms[-1]).view_as(first)).to(tensor.dtype)


def _stored_tensors(tensor: Tensor) -> list[Tensor]:
    """The plain tensors in which a tensor of any class keeps its values."""
    if not (has_own_format(tensor) and hasattr(tensor, "__tensor_flatten__")):
        return [local_of(tensor)]
    names, _ = tensor.__tensor_flatten__()
    return [inner for name in names for inner in _stored_tensors(getattr(tensor, name))]


@torch.no_grad()
def average_gradients(
    parameters: Sequence[Tensor],
    group: dist.ProcessGroup,
    device: torch.device,
    are_alike: bool = False,
) -> None:
    """Replace each gradient by its mean over the group, in at least fp32.

    What earlier micro-batches left is equal on all ranks, so a mean never counts it again.
    A missing gradient counts as zero, unless it is missing everywhere: then it stays None.
    Finding that out waits for the device, unless `are_alike` says that all ranks lack the same.
    """
    if group.size() == 1:
        return
    if are_alike:
        parameters = [parameter for parameter in parameters if parameter.grad is not None]
    pending = []
    for bucket in _buckets(parameters):
        grads = [parameter.grad for parameter in bucket]
        parts = [
            _zeros_for(local_of(parameter)) if grad is None else local_of(grad)
            for parameter, grad in zip(bucket, grads, strict=True)
        ]
        present = torch.tensor([grad is not None for grad in grads], dtype=torch.float32)
        flat = [part.to(device).reshape(-1) for part in parts]
        wire = torch.cat([*flat, present.to(device, non_blocking=True)])  # promotes to fp32
        with Observed("reduce", "replicated gradients", group):
            pending.append((bucket, parts, wire, start_all_reduce(wire, group)))
    for bucket, parts, wire, work in pending:
        with Observed("finish reducing", "replicated gradients", group):
            work.wait()
        *means, shares = wire.div_(group.size()).split([*(p.numel() for p in parts), len(parts)])
        for i, (parameter, part, mean) in enumerate(zip(bucket, parts, means, strict=True)):
            part.copy_(mean.view_as(part))
            # `shares` is read only where a gradient is missing, since that waits for the device.
            if parameter.grad is None and shares[i]:
                parameter.grad = placed_like(parameter, part)


def _zeros_for(local: Tensor) -> Tensor:
    return torch.zeros(local.shape, dtype=local.dtype, device=local.device)


def _buckets(parameters: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    size = 0
    for parameter in parameters:
        if not parameter.requires_grad:
            continue
        bucket.append(parameter)
        size += local_of(parameter).numel()
        if size >= BUCKET_ELEMENTS:
            yield bucket
            bucket, size = [], 0
    if bucket:
        yield bucket
