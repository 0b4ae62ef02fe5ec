"""How the tensor-parallel ranks divide a tensor."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_sharded.comm.collectives import all_gather


def chunk_span(length: int, rank: int, ranks: int) -> tuple[int, int]:
    """Return the start and length of a rank's chunk.

    As in `torch.chunk`, the last ones may be short.
    """
    full = (length + ranks - 1) // ranks
    start = min(full * rank, length)
    return start, min(full, length - start)


def take_spans(whole: Tensor, dim: int, spans: Iterable[tuple[int, int]]) -> Tensor:
    """Return these starts and lengths of `dim`, side by side. Of one span, that is a view."""
    parts = [whole.narrow(dim, *span) for span in spans]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


@dataclass(frozen=True)
class Cut:
    """A rank gets its chunk of each section of `dim`. A fused q, k and v has three sections."""

    dim: int
    sections: tuple[int, ...]

    def spans(self, rank: int, ranks: int) -> list[tuple[int, int]]:
        """Return the starts and lengths, in the whole tensor, of what a rank holds side by side."""
        spans, section_start = [], 0
        for section in self.sections:
            start, length = chunk_span(section, rank, ranks)
            spans.append((section_start + start, length))
            section_start += section
        return spans

    def length(self, rank: int, ranks: int) -> int:
        """Return the length of a rank's part along `dim`."""
        return sum(length for _, length in self.spans(rank, ranks))

    def part(self, whole: Tensor, rank: int, ranks: int) -> Tensor:
        """Return a rank's part of the whole tensor. With one section, that is a view."""
        return take_spans(whole, self.dim, self.spans(rank, ranks))

    def joined(self, parts: list[Tensor]) -> Tensor:
        """Return the whole tensor, from the parts of all ranks."""
        by_rank = [
            part.split([length for _, length in self.spans(rank, len(parts))], self.dim)
            for rank, part in enumerate(parts)
        ]
        return torch.cat([p for section in zip(*by_rank, strict=True) for p in section], self.dim)


def gather_parts(
    part: Tensor, cut: Cut, group: dist.ProcessGroup, order: Sequence[int] | None = None
) -> Tensor:
    """Return the whole tensor, from each rank's part of it. A collective.

    `order` has the group's rank that holds each part, if the ranks do not hold them in turn.
    """
    lengths = [cut.length(rank, group.size()) for rank in range(group.size())]
    padded = padded_to(part, cut.dim, lengths[0]).contiguous()
    parts = all_gather(padded, group)
    if order is not None:
        parts = [parts[rank] for rank in order]
    return cut.joined([p.narrow(cut.dim, 0, n) for p, n in zip(parts, lengths, strict=True)])


def padded_to(tensor: Tensor, dim: int, length: int) -> Tensor:
    """Return the tensor with zeros added along `dim`, up to this length."""
    shape = list(tensor.shape)
    shape[dim] = length - shape[dim]
    return torch.cat([tensor, tensor.new_zeros(shape)], dim) if shape[dim] else tensor
