"""The bytes that a rank sends from one optimizer step to the next."""

from collections.abc import Sequence

from lightning_sharded.advisor.state import State
from lightning_sharded.advisor.trace import Event
from lightning_sharded.comm.layout import Role


def bytes_sent(
    state: State, weights: int, events: Sequence[Event] = (), accumulation: int = 1
) -> dict[Role, float]:
    """Return the bytes by the role of the group that they go to.

    Args:
        weights: The bytes of all gathers and reductions, whole.
        events: Those of one batch. With none, activations are left out.
    """
    layout, gradients = state.layout, state.all_wide_gradients
    shards = layout.size(Role.WEIGHT_SHARDS)
    unsharded = sum(share.wide_gradient for share in state.shares.values() if not share.gathered)
    return {
        Role.WEIGHT_SHARDS: weights * (shards - 1) / shards,
        Role.WEIGHT_REPLICAS: _all_reduce(gradients / shards, layout.replicas),
        Role.GRADIENT_AVERAGE: _all_reduce(unsharded, layout.size(Role.GRADIENT_AVERAGE)),
        Role.TENSOR_PARALLEL: accumulation * sum(event.sent[0] for event in events),
        Role.SAME_BATCH: accumulation * sum(event.sent[1] for event in events),
    }


def _all_reduce(nbytes: float, ranks: int) -> float:
    return 2 * nbytes * (ranks - 1) / ranks
