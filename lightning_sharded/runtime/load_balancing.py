"""A mixture of experts' load-balancing loss, over the global batch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def global_load_balancing_loss(
    owner: Any, router_logits: Sequence[Tensor], top_k: int, attention_mask: Tensor | None = None
) -> Tensor:
    """Compute a mixture of experts' auxiliary loss, as one device does on the global batch.

    This is the Switch Transformer's load-balancing loss. A model's own covers only its rank's
    batch, and so depends on the number of data-parallel ranks. All ranks must call this one. It
    works under any strategy.

    Args:
        owner: The LightningModule or the Fabric, for its `all_gather`.
        router_logits: For each layer, a tensor of (tokens, experts), as Hugging Face's models
            return with `output_router_logits=True`.
        top_k: How many experts each token goes to.
        attention_mask: Zero for the tokens to leave out, such as padding. The default, `None`,
            counts all tokens.

    Returns:
        A scalar that is the same on all ranks. Scale it, and add it to your loss.

    Raises:
        ValueError: If `router_logits` is empty.
    """
    if not router_logits:
        raise ValueError(
            "There are no router logits. Call the model with output_router_logits=True."
        )
    sums = torch.stack([_sums_by_expert(each, top_k, attention_mask) for each in router_logits])
    own = sums.sum(0)
    by_rank = owner.all_gather(own, sync_grads=True).reshape(-1, *own.shape)
    routes, probabilities = by_rank.sum(0)
    tokens = (routes.detach().sum() / top_k).clamp(min=1)
    loss: Tensor = len(routes) * (routes / tokens * probabilities / tokens).sum()
    return loss


def _sums_by_expert(logits: Tensor, top_k: int, mask: Tensor | None) -> Tensor:
    """The number of routes to each expert, and the sum of its probabilities."""
    wide = torch.promote_types(logits.dtype, torch.float32)
    probabilities = logits.flatten(0, -2).to(wide).softmax(-1)
    chosen = probabilities.topk(top_k).indices
    routes = torch.zeros_like(probabilities).scatter(-1, chosen, 1.0)
    both = torch.stack([routes, probabilities])
    return (both if mask is None else both * (mask.reshape(-1, 1) != 0)).sum(1)
