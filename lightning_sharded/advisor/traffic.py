"""The bytes that a rank sends from one optimizer step to the next."""

from collections.abc import Sequence

from lightning_sharded.advisor.dry_run import Outcome
from lightning_sharded.advisor.state import State
from lightning_sharded.advisor.trace import Event
from lightning_sharded.comm.layout import Layout, Role


def bytes_sent(
    state: State, outcome: Outcome, events: Sequence[Event] = (), accumulation: int = 1
) -> dict[Role, float]:
    """Return the bytes by the role of the group that they go to.

    `events` are those of one batch. With none, activations are left out.
    """
    layout, gradients = state.layout, state.all_wide_gradients
    shards = layout.size(Role.WEIGHT_SHARDS)
    unsharded = sum(share.wide_gradient for share in state.shares.values() if not share.gathered)
    return {
        Role.WEIGHT_SHARDS: (outcome.gathered + outcome.reduced) * (shards - 1) / shards,
        Role.WEIGHT_REPLICAS: _all_reduce(gradients / shards, layout.replicas),
        Role.GRADIENT_AVERAGE: _all_reduce(unsharded, layout.size(Role.GRADIENT_AVERAGE)),
        Role.TENSOR_PARALLEL: accumulation * sum(event.sent[0] for event in events),
        Role.SAME_BATCH: accumulation * sum(event.sent[1] for event in events),
    }


def between_nodes(sent: dict[Role, float], layout: Layout, node_size: int) -> float:
    """Return the bytes of the groups that have ranks on several nodes."""
    return sum(count for role, count in sent.items() if max(layout.members(role, 0)) >= node_size)


def _all_reduce(nbytes: float, ranks: int) -> float:
    return 2 * nbytes * (ranks - 1) / ranks
