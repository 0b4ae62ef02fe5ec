"""The bytes that a rank sends from one optimizer step to the next."""

from typing import NamedTuple

from lightning_sharded.advisor.state import State
from lightning_sharded.advisor.trace import Kind, Trace
from lightning_sharded.comm.layout import Layout, Role


class Residence(NamedTuple):
    """The shares of the weights and of their gradients that `resident_bytes` keeps, from 0 to 1."""

    weights: float = 0
    gradients: float = 0


def residence_of(state: State, resident_bytes: int | str, accumulation: int) -> Residence:
    """Return what a budget keeps in training: weights first, and then gradients."""
    if isinstance(resident_bytes, str) or not state.all_gathered:
        return Residence()
    weights = min(resident_bytes / state.all_gathered, 1)
    left = max(resident_bytes - state.all_gathered, 0) if accumulation > 1 else 0
    return Residence(weights, min(left / max(state.all_wide_gradients, 1), 1))


def bytes_sent(
    state: State, residence: Residence, accumulation: int = 1, trace: Trace | None = None
) -> dict[Role, float]:
    """Return the bytes by the role of the group that they go to.

    With no `trace`, activations are left out, and each layer is taken to run once.
    """
    layout = state.layout
    shards = layout.size(Role.WEIGHT_SHARDS)
    gathered = 2 * state.all_gathered if trace is None else _gathered_in(trace, state)
    gathers = _mix(residence.weights, state.all_gathered, accumulation * gathered)
    gradients = state.all_wide_gradients
    reductions = _mix(residence.gradients, gradients, accumulation * gradients)
    unsharded = sum(share.wide_gradient for share in state.shares.values() if not share.gathered)
    events = trace.events if trace else []
    return {
        Role.WEIGHT_SHARDS: (gathers + reductions) * (shards - 1) / shards,
        Role.WEIGHT_REPLICAS: _all_reduce(gradients / shards, layout.replicas),
        Role.GRADIENT_AVERAGE: _all_reduce(unsharded, layout.size(Role.GRADIENT_AVERAGE)),
        Role.TENSOR_PARALLEL: accumulation * sum(event.sent[0] for event in events),
        Role.SAME_BATCH: accumulation * sum(event.sent[1] for event in events),
    }


def between_nodes(sent: dict[Role, float], layout: Layout, node_size: int) -> float:
    """Return the bytes of the groups that have ranks on several nodes."""
    return sum(count for role, count in sent.items() if max(layout.members(role, 0)) >= node_size)


def _mix(resident_share: float, if_resident: float, if_not: float) -> float:
    return resident_share * if_resident + (1 - resident_share) * if_not


def _all_reduce(nbytes: float, ranks: int) -> float:
    return 2 * nbytes * (ranks - 1) / ranks


def _gathered_in(trace: Trace, state: State) -> int:
    """The last weights of the forward pass stay gathered for the backward pass."""
    calls = [event for event in trace.events if event.kind in (Kind.FORWARD, Kind.BACKWARD)]
    first = next((event for event in calls if event.kind is Kind.BACKWARD), None)
    return sum(state.gathers[event.name] for event in calls if event is not first)
