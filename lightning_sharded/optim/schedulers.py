"""A scheduler's saved state, for an optimizer whose parameter groups have changed."""

from typing import Any

from lightning_sharded.optim.upstream import inner_scheduler_states

_LISTS_BY_GROUP = ("lr", "lrs", "lambdas", "momentums")


def regroup_scheduler_state(
    saved: dict[str, Any], own: dict[str, Any], matches: list[int | None], saved_count: int
) -> None:
    """Edit `saved`, so that each list with an item per parameter group follows its groups.

    Args:
        saved: The scheduler's state in the checkpoint.
        own: The running scheduler's state, which serves for groups that are new.
        matches: For each live group, the index of its saved one.
        saved_count: How many groups were saved.
    """
    inner = zip(inner_scheduler_states(saved), inner_scheduler_states(own), strict=False)
    for saved_inner, own_inner in inner:
        regroup_scheduler_state(saved_inner, own_inner, matches, saved_count)
    for key, value in saved.items():
        if isinstance(value, list) and key.endswith(_LISTS_BY_GROUP):
            if len(value) == saved_count and len(own.get(key, ())) == len(matches):
                saved[key] = [own[key][i] if m is None else value[m] for i, m in enumerate(matches)]
