"""Naming ranks in messages, and warning once for the whole job."""

import warnings
from collections.abc import Sequence

import torch.distributed as dist

MOST_RANKS_NAMED = 16


class SlowPathWarning(UserWarning):
    """The result is right, but takes more time or memory than the settings would suggest."""


def warn_on_first_rank(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn on rank 0 alone, or in any process that has no process group."""
    if not dist.is_initialized() or dist.get_rank() == 0:
        warnings.warn(message, category, stacklevel=2)


def name_ranks(ranks: Sequence[int]) -> str:
    """Return, for example, "rank 1" or "ranks 0, 2". A long list is cut short."""
    listed = ", ".join(map(str, ranks[:MOST_RANKS_NAMED]))
    if len(ranks) > MOST_RANKS_NAMED:
        listed += f" and {len(ranks) - MOST_RANKS_NAMED} more"
    return f"rank {listed}" if len(ranks) == 1 else f"ranks {listed}"


def describe_by_rank(descriptions: Sequence[str], ranks: Sequence[int]) -> str:
    """Join one description per rank, as in "ranks 0, 2: a; rank 1: b"."""
    grouped: dict[str, list[int]] = {}
    for rank, description in zip(ranks, descriptions, strict=True):
        grouped.setdefault(description, []).append(rank)
    return "; ".join(f"{name_ranks(members)}: {text}" for text, members in grouped.items())
