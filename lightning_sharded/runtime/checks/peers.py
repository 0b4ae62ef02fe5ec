"""Checking before each step that tensor-parallel peers will compute the same thing."""

from typing import Any

from lightning_sharded.comm.lockstep.labels import Label
from lightning_sharded.comm.lockstep.protocol import Among, Lockstep
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.comm.rng import rng_fingerprint
from lightning_sharded.data.peers import require_same_batch, share_rng
from lightning_sharded.parallel.tensor.peer_hooks import PeerHooks


class PeerCheck:
    """Peers compute parts of one result, so they need one batch and one random state."""

    def __init__(self, mesh: Mesh, lockstep: Lockstep, hooks: PeerHooks) -> None:
        self._mesh, self._lockstep, self._hooks = mesh, lockstep, hooks
        self._checked: set[object] = set()

    def check_next_batches(self) -> None:
        """Compare the next batch of each loader again, as at the start of an epoch."""
        self._checked.clear()

    def before_step(self, batch: Any, source: object) -> None:
        """Make the peers' generators and hooks equal, and raise if their batches differ.

        All peers must call it. Only the first batch of each `source` is compared, unless they had
        drifted.
        """
        mesh = self._mesh
        if mesh.same_batch.size == 1:
            return
        # Code that runs on rank 0 alone, such as a callback that samples, sets it apart.
        fingerprint = self._hooks.fingerprint(rng_fingerprint(mesh.device))
        drifted = not self._lockstep.barrier(Label.STEP_START, fingerprint, Among.PEERS)
        if drifted:
            share_rng(mesh)
            self._hooks.equalize()
        if drifted or source not in self._checked:
            self._checked.add(source)
            require_same_batch(batch, mesh)
