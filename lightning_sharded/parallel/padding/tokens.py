"""Which positions of one batch are kept, and moving them out of a padded tensor and back."""

from collections.abc import Callable
from typing import Any, TypeGuard

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharded.parallel.padding.shares import Share
from lightning_sharded.parallel.tensor.activations.split_tensor import SplitTensor, make_split
from lightning_sharded.parallel.tensor.collectives import Peers
from lightning_sharded.tensors.activation import writes_to
from lightning_sharded.tensors.cuts import Cut
from lightning_sharded.tensors.lazy import materialized
from lightning_sharded.tensors.nested import entry_of

Report = Callable[[Tensor], None]
"""Takes a scalar that is above zero if something has depended on a hidden position."""


def mask_in(batch: Any) -> Tensor | None:
    """Return the `attention_mask` of a dict, if it has a flag for each sample and token."""
    mask = entry_of(batch, "attention_mask")
    return mask if type(mask) is Tensor and mask.ndim == 2 and mask.numel() else None


def is_split_by_token(value: Any) -> TypeGuard[SplitTensor]:
    """Whether ranks divide its positions, as under sequence or context parallelism."""
    return type(value) is SplitTensor and value.cut.dim != -1


def _local(value: Tensor) -> Tensor:
    return value.part if isinstance(value, SplitTensor) else value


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
        self._on_host = is_kept
        self._shares: dict[tuple[Any, ...], Share] = {}
        self.checked_mask: Tensor | None = None  # of attention, which most layers share
        self._latest: tuple[Tensor, tuple[int, bool], Tensor] | None = None

    def fit(self, value: Any, is_flat: bool = False) -> bool:
        """Whether it has features for each position: as (samples, tokens, width), or flattened."""
        positions = (self.shape.numel(),) if is_flat else self.shape
        if type(value) is SplitTensor:
            if not value.has_current_part():
                return False
            if value.cut.dim == -1:
                return self.fit(value.part)
            is_usual = type(value.part) is Tensor and not value.has_gaps
            can_share = value.peers.can_split_tokens(len(self._kept))
            return is_usual and can_share and value.shape[:-1] == positions
        if type(value) is not Tensor or value.layout != torch.strided or value.is_nested:
            return False
        # A stride of zero marks the dummy input of a split block, which is known by its identity.
        return value.shape[:-1] == positions and bool(value.stride(-1))

    def packed(self, padded: Tensor) -> Tensor:
        """Return the kept tokens as one sample.

        Layers with one input get one tensor, so that they can share an all-reduce.
        """
        if isinstance(padded, SplitTensor) and padded.cut.dim == -1:
            return make_split(self.packed(padded.part), padded.cut, padded.peers)
        local = _local(padded)
        state = writes_to(local), torch.is_grad_enabled()
        if self._latest and self._latest[0] is padded and self._latest[1] == state:
            return self._latest[2]
        if isinstance(padded, SplitTensor):
            share = self._share(padded.ndim, padded.cut, padded.peers)
            rows = share.dealt(local.flatten(0, -2).index_select(0, share.kept))
            part = rows if padded.ndim == 2 else rows[None]
            packed: Tensor = make_split(part, share.packed_cut, padded.peers)
        else:
            rows = padded.flatten(0, -2).index_select(0, self._kept)
            packed = rows if padded.ndim == 2 else rows[None]
        self._latest = None if local.is_inference() else (padded, state, packed)
        return packed

    def _share(self, ndim: int, cut: Cut, peers: Peers) -> Share:
        if (key := (ndim, cut, peers.group)) not in self._shares:
            is_kept = self._on_host.flatten() if ndim == 2 else self._on_host
            self._shares[key] = Share(is_kept, cut, peers, self.is_kept.device)
        return self._shares[key]

    def flags_for(self, padded: Tensor) -> Tensor:
        """Return which positions are kept, of those that this rank has of a tensor that fits."""
        if is_split_by_token(padded):
            return self._share(padded.ndim, padded.cut, padded.peers).is_kept
        return self.is_kept

    def forget_input(self) -> None:
        """Let go of the latest input."""
        self._latest = None

    def padded(self, packed: Tensor, report: Report, input: Tensor) -> Tensor:
        """Return the reverse of `packed`, with zeros at the hidden positions.

        Tokens that are split become split as those of the module's padded `input` are.
        """
        if isinstance(packed, SplitTensor) and packed.has_current_part():
            peers = packed.peers
            if packed.cut.dim == -1:
                return make_split(self.padded(packed.part, report, input), packed.cut, peers)
            cut = input.cut if is_split_by_token(input) else Cut(-2, (input.shape[-2],))
            share = self._share(packed.ndim, cut, peers)
            if packed.cut == share.packed_cut and peers.can_split_tokens(cut.sections[0]):
                rows = share.returned(packed.part.flatten(0, -2))
                return make_split(_Pad.apply(rows, share.kept, share.is_kept, report), cut, peers)
        is_kept = self.is_kept if packed.ndim == 3 else self.is_kept.flatten()
        result: Tensor = _Pad.apply(materialized(packed), self._kept, is_kept, report)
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
        padded = packed.new_zeros(*is_kept.shape, packed.shape[-1])
        padded.flatten(0, -2).index_copy_(0, kept, packed.flatten(0, -2))
        return padded

    @staticmethod
    @override
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        ctx.report(sizes_of_gradient(grad, ctx.is_kept)[0])
        return grad.flatten(0, -2).index_select(0, ctx.kept).view(ctx.shape), None, None, None
