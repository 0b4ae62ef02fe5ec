"""Taking part in the gathers and reductions that only other ranks need."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from lightning_sharded.comm.lockstep.protocol import Request
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.sharding.units.unit import State, Unit


class UnitServer:
    """The lockstep protocol's `Server` for one model. `units` may still grow."""

    def __init__(self, units: Sequence[Unit], mesh: Mesh) -> None:
        self._units, self._control = units, mesh.gradient_average.control
        self.has_sent_zeros = False  # in this backward pass

    def name_of(self, subject: int) -> str:
        """Return the name of the unit with this index."""
        return self._units[subject].name

    def serve(self, request: Request, subject: int) -> None:
        """Take part in a gather or a reduction of the unit with this index."""
        unit = self._units[subject]
        if request is Request.REDUCE:
            self.reduce_union(unit)
            return
        was_gathered = unit.state is not State.SHARDED
        unit.release()
        unit.finish_gather()
        if not was_gathered:
            unit.release()

    def reduce_zeros(self, subject: int, note: list[bool]) -> None:
        """Take part with zeros in a reduction of the gradients that the mask in `note` names."""
        self.has_sent_zeros = True
        self._units[subject].reduce_zeros(note)

    def reduce_union(self, unit: Unit) -> None:
        """Reduce each of the unit's gradients that any rank has. A collective."""
        mask = torch.tensor(unit.gradient_mask(), dtype=torch.int32)
        dist.all_reduce(mask, dist.ReduceOp.MAX, group=self._control)
        unit.reduce_gradients(mask.bool().tolist())

    def drop_unused_gradients(self) -> None:
        """Drop the gradients to which all ranks sent zeros: one device has none. A collective."""
        flags = [flag for unit in self._units for flag in unit.used_mask()]
        used = torch.tensor(flags, dtype=torch.int32)
        dist.all_reduce(used, dist.ReduceOp.MAX, group=self._control)
        masks = used.bool().split([len(unit.unsharded_params) for unit in self._units])
        for unit, mask in zip(self._units, masks, strict=True):
            unit.keep_only(mask.tolist())
