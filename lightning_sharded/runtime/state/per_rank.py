"""The state that each data-parallel rank has for itself: its generators and its loaders."""

import io
from typing import Any, TypeVar

import torch
from torch import Tensor

from lightning_sharded.comm.agreement import gather_to_first
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.comm.rng import rng_state

T = TypeVar("T")


def gather_for_save(value: T, mesh: Mesh) -> list[T]:
    """Return each data-parallel rank's value on rank 0, which saves them, and none elsewhere.

    All ranks must call it.
    """
    if mesh.same_batch.rank != 0:
        return []
    return gather_to_first(value, mesh.distinct_batches.control)


def rng_for_save(mesh: Mesh) -> list[Tensor]:
    """As `gather_for_save`, for the states of the generators.

    Each is packed as bytes, so that no rank ever takes apart those of the others.
    """
    buffer = io.BytesIO()
    if mesh.same_batch.rank == 0:
        state = rng_state(mesh.device)
        version, words, gauss = state["python"]
        # torch.save calls back into Python for each number in a tuple.
        words = torch.tensor(words, dtype=torch.int64, device="cpu")
        torch.save(state | {"python": (version, words, gauss)}, buffer)
    states = gather_for_save(buffer.getvalue(), mesh)
    # Ranks often have equal states, and one tensor is saved once.
    tensors = {data: torch.frombuffer(bytearray(data), dtype=torch.uint8) for data in set(states)}
    return [tensors[data] for data in states]


def saved_rng(states: list[Any], mesh: Mesh) -> dict[str, Any] | None:
    """Return this rank's state for `set_rng_state`, or None if the number of ranks has changed."""
    ranks = mesh.distinct_batches
    if len(states) != ranks.size:
        return None
    own = states[ranks.rank]
    if isinstance(own, dict):  # Format version 1 does not pack them.
        return own
    state: dict[str, Any] = torch.load(io.BytesIO(own.cpu().numpy().tobytes()), weights_only=True)
    version, words, gauss = state["python"]
    return state | {"python": (version, tuple(words.tolist()), gauss)}
