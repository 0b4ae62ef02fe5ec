"""The private names of transformers' experts that we use. Each has a test."""

from typing import Any

SKIPS_ROUTES = "_is_expert_parallel"
"""With this attribute set, the experts skip each route whose index is their number."""


def can_skip_routes(experts: Any) -> bool:
    """Whether these experts run on one of the kernels that know `SKIPS_ROUTES`."""
    kernel = getattr(getattr(experts, "config", None), "_experts_implementation", None)
    return SKIPS_ROUTES in vars(experts) and kernel in ("grouped_mm", "batched_mm", "auto")
