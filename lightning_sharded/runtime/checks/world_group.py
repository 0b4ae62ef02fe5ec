"""Noticing collectives over all ranks, which count a sample once per tensor-parallel peer."""

from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.comm.messages import warn_on_first_rank


class WorldGroupWatch:
    """For one run. It starts to count at the first step, since set-up has no samples."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._at_first_step: int | None = None
        self._is_done = mesh.same_batch.size == 1

    def check(self) -> None:
        """Warn, once, if other code has used the world group since the first call."""
        if self._is_done:
            return
        count = self._mesh.others_world_collectives()
        if self._at_first_step is None:
            self._at_first_step = count
        elif count != self._at_first_step:
            self._is_done = True
            warn_on_first_rank(
                "Your code or a library ran a torch.distributed collective over the world group. "
                f"There each batch counts {self._mesh.same_batch.size} times, once for each "
                "tensor-parallel peer, so gathered negatives, sums and counts are not those of one "
                "device. Use self.all_gather, set tensor_parallel_size=1, or pass "
                'group=self.device_mesh.get_group("data_parallel"). A barrier or a broadcast does '
                "no harm."
            )
