"""Which positions of one batch are kept, and moving them out of a padded tensor and back."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharded.parallel.tensor.activations.split_tensor import SplitTensor, make_split
from lightning_sharded.tensors.activation import writes_to
from lightning_sharded.tensors.nested import entry_of

Report = Callable[[Tensor], None]
"""Takes a scalar that is above zero if something has depended on a hidden position."""


def mask_in(batch: Any) -> Tensor | None:
    """Return the `attention_mask` of a dict, if it has a flag for each sample and token."""
    mask = entry_of(batch, "attention_mask")
    return mask if type(mask) is Tensor and mask.ndim == 2 and mask.numel() else None


class Tokens:
    """The kept and the hidden positions of one mask. Making it waits for the device once."""

    def __init__(self, mask: Tensor, device: torch.device) -> None:
        is_real = mask.cpu() != 0
        # The position before a real token predicts it, so it may have a label.
        is_kept = is_real.clone()
        is_kept[:, :-1] |= is_real[:, 1:]
        self.shape = mask.shape
        self.has_both = bool(is_kept.any() and not is_kept.all())
        # Causal code hides trailing padding by itself, so passing with that says nothing of more.
        self.is_trailing = bool((is_real[:, :-1] >= is_real[:, 1:]).all())
        starts, from_end = is_kept.byte().argmax(1), is_kept.flip(1).byte().argmax(1)
        lengths = (self.shape[1] - from_end - starts) * is_kept.any(1)
        self.spans = list(zip(starts.tolist(), lengths.tolist(), strict=True))
        self.is_kept = is_kept.to(device, non_blocking=True)
        self._kept = is_kept.flatten().nonzero()[:, 0].to(device, non_blocking=True)
        self.checked_mask: Tensor | None = None  # of attention, which most layers share
        self._latest: tuple[Tensor, tuple[int, bool], Tensor] | None = None

    def fit(self, value: Any, is_flat: bool = False) -> bool:
        """Whether it has features for each position: as (samples, tokens, width), or flattened."""
        if type(value) is SplitTensor:
            return value.cut.dim == -1 and value.has_current_part() and self.fit(value.part)
        if type(value) is not Tensor or value.layout != torch.strided or value.is_nested:
            return False
        # A stride of zero marks the dummy input of a split block, which is known by its identity.
        positions = (self.shape.numel(),) if is_flat else self.shape
        return value.shape[:-1] == positions and bool(value.stride(-1))

    def packed(self, padded: Tensor) -> Tensor:
        """Return the kept tokens as one sample.

        Layers with one input get one tensor, so that they can share an all-reduce.
        """
        if isinstance(padded, SplitTensor):
            return make_split(self.packed(padded.part), padded.cut, padded.peers)
        state = writes_to(padded), torch.is_grad_enabled()
        if self._latest and self._latest[0] is padded and self._latest[1] == state:
            return self._latest[2]
        rows = padded.flatten(0, -2).index_select(0, self._kept)
        packed = rows if padded.ndim == 2 else rows[None]
        self._latest = None if padded.is_inference() else (padded, state, packed)
        return packed

    def forget_input(self) -> None:
        """Let go of the latest input."""
        self._latest = None

    def padded(self, packed: Tensor, report: Report) -> Tensor:
        """Return the reverse of `packed`, with zeros at the hidden positions."""
        if isinstance(packed, SplitTensor) and packed.cut.dim == -1 and packed.has_current_part():
            return make_split(self.padded(packed.part, report), packed.cut, packed.peers)
        result: Tensor = _Pad.apply(packed, self._kept, self.is_kept, report)
        return result


def sizes_of_gradient(grad: Tensor, is_kept: Tensor) -> Tensor:
    """Return two sums, which are zero only if the gradient is at all hidden or kept positions."""
    norms = torch.linalg.vector_norm(grad.detach(), dim=-1).float().flatten()
    kept = is_kept.flatten()
    return torch.stack([norms.masked_fill(kept, 0).sum(), norms.masked_fill(~kept, 0).sum()])


class _Pad(torch.autograd.Function):
    @staticmethod
    @override
    def forward(ctx: Any, packed: Tensor, kept: Tensor, is_kept: Tensor, report: Report) -> Tensor:
        ctx.kept, ctx.is_kept, ctx.report, ctx.shape = kept, is_kept, report, packed.shape
        positions = is_kept.shape if packed.ndim == 3 else (is_kept.numel(),)
        padded = packed.new_zeros(*positions, packed.shape[-1])
        padded.flatten(0, -2).index_copy_(0, kept, packed.flatten(0, -2))
        return padded

    @staticmethod
    @override
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        ctx.report(sizes_of_gradient(grad, ctx.is_kept)[0])
        return grad.flatten(0, -2).index_select(0, ctx.kept).view(ctx.shape), None, None, None
