"""A unit as an FSDP2 parameter group."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from typing_extensions import override

from lightning_sharded.comm.collectives import is_tuned_for_gloo
from lightning_sharded.comm.layout import Role
from lightning_sharded.comm.mesh import DATA_PARALLEL, Mesh
from lightning_sharded.sharding.backends.fsdp2 import upstream
from lightning_sharded.sharding.backends.fsdp2.gloo import (
    DirectAllGather,
    ReduceScatterWithoutStreams,
)
from lightning_sharded.sharding.options import EngineOptions
from lightning_sharded.sharding.units.engine import Engine, PlaceholderModule
from lightning_sharded.sharding.units.unit import Unit, add_gradient, widened
from lightning_sharded.sharding.weights.working import own_gradient, set_own_gradient
from lightning_sharded.tensors.shards import placed_like
from lightning_sharded.tensors.upstream import as_plain_tensors, local_of


class FSDP2Unit(Unit):
    """FSDP2 sees plain tensors and one mesh dimension, so any cut of a weight suits it."""

    def __init__(
        self,
        name: str,
        parts: Sequence[Tensor],
        rows_over: Role,
        sent_as: torch.dtype | None,
        engine: "FSDP2Engine",
    ) -> None:
        mesh = engine.mesh
        super().__init__(len(engine.units), name, parts, mesh, rows_over, sent_as)
        on_host = CPUOffloadPolicy(pin_memory=mesh.device.type != "cpu")
        holder = PlaceholderModule(parts)
        self.holder: FSDPModule = fully_shard(
            holder,
            mesh=mesh.weight_mesh(rows_over)[DATA_PARALLEL],
            mp_policy=MixedPrecisionPolicy(
                sent_as, torch.promote_types(parts[0].dtype, torch.float32)
            ),
            offload_policy=on_host if engine.options.cpu_offload else OffloadPolicy(),
        )
        self.holder.set_reshard_after_backward(False)
        if engine.on_cpu is not None:
            self.holder.set_custom_reduce_scatter(engine.on_cpu)
            if is_tuned_for_gloo():
                self.holder.set_custom_all_gather(DirectAllGather())
        self._engine = engine
        self._sharded: list[Tensor] = list(holder.parameters())
        self._handle: Any = None
        self.shards, self.unsharded_params = [], []

    def create_gathered_parameters(self) -> None:
        """Make the working tensors, which autograd may need before the first gather."""
        upstream.create_gathered_parameters(self.holder, self.axis.size)
        self.shards = [local_of(parameter).detach() for parameter in self._sharded]
        self.unsharded_params = list(upstream.gathered_parameters(self.holder))

    @override
    def _start_gather(self) -> None:
        self._handle = self.holder.unshard(async_op=True)

    @override
    def _finish_gather(self) -> None:
        # FSDP2 sets these flags to those of its own shards, which are always trainable.
        flags = [parameter.requires_grad for parameter in self.unsharded_params]
        self._handle.wait()
        self._handle = None
        for parameter, flag in zip(self.unsharded_params, flags, strict=True):
            if not flag:
                parameter.requires_grad = False

    @override
    def _release(self) -> None:
        self.holder.reshard()

    @override
    def gather_buffer(self, position: int) -> Tensor:
        return upstream.gather_buffer(self.holder, position)

    @override
    def _reduce(self, gradients: dict[int, Tensor]) -> None:
        self._engine.finish_reduction_in_flight()
        positions, on_cpu = list(gradients), self._engine.on_cpu
        # In fp32, and with nothing to add to, FSDP2 only takes views of the result.
        if on_cpu is not None and self.shards[0].dtype in (torch.float32, torch.float64):
            on_cpu.may_return_early = True
            self._hand_over(gradients)
            self._engine.leave_in_flight(partial(self._finish_on_cpu, on_cpu, positions))
            return
        if on_cpu is not None:
            on_cpu.may_return_early = False
        for position in positions:  # FSDP2 adds to what earlier micro-batches left, in its stream.
            own, earlier = self._sharded[position], self.sharded_params[position].grad
            if own.grad is None and earlier is not None:
                own.grad = placed_like(own, local_of(earlier))
        self._hand_over(gradients)

    def _hand_over(self, gradients: dict[int, Tensor]) -> None:
        """FSDP2 reduces whatever gradients the working tensors have, and takes one dtype."""
        for_later = [own_gradient(parameter) for parameter in self.unsharded_params]
        dtype = self.unsharded_params[0].dtype
        is_wider = any(gradient.dtype != dtype for gradient in gradients.values())
        if is_wider:
            gradients.update({position: widened(grad) for position, grad in gradients.items()})
        for position, parameter in enumerate(self.unsharded_params):
            if is_wider:  # as a window's sum is under mixed precision
                parameter.grad_dtype = None
            set_own_gradient(parameter, gradients.pop(position, None))
        upstream.reduce_gradients(self.holder)
        for parameter, gradient in zip(self.unsharded_params, for_later, strict=True):
            if is_wider:
                parameter.grad_dtype = dtype
            set_own_gradient(parameter, gradient)

    def _finish_on_cpu(self, on_cpu: ReduceScatterWithoutStreams, positions: list[int]) -> None:
        on_cpu.wait()
        for position in positions:
            own = self._sharded[position]
            assert own.grad is not None
            add_gradient(self.sharded_params[position], local_of(own.grad))
            own.grad = None

    @override
    def _finish_reductions(self, positions: Iterable[int]) -> None:
        for position in positions:
            own, sharded_param = self._sharded[position], self.sharded_params[position]
            if own.grad is not None and sharded_param.grad is None:
                sharded_param.grad = placed_like(sharded_param, local_of(own.grad))
            own.grad = None

    @override
    def drop_reductions(self) -> None:
        super().drop_reductions()
        for own in self._sharded:
            own.grad = None


class FSDP2Engine(Engine):
    """Makes each unit an FSDP2 parameter group."""

    allows_own_parallelism = True
    reads_own_rows_alone = True

    def __init__(self, mesh: Mesh, options: EngineOptions) -> None:
        super().__init__(mesh, options)
        self.on_cpu = ReduceScatterWithoutStreams() if mesh.device.type == "cpu" else None
        self._new_units: list[FSDP2Unit] = []
        self._roots: list[FSDPModule] = []

    @override
    def _make_unit(
        self, name: str, parts: Sequence[Tensor], rows_over: Role, sent_as: torch.dtype | None
    ) -> Unit:
        self._new_units.append(FSDP2Unit(name, parts, rows_over, sent_as, self))
        return self._new_units[-1]

    @override
    def start(self) -> None:
        """A root with no parameters makes these units share FSDP2's streams."""
        units, self._new_units = self._new_units, []
        if not units:
            return
        holder = PlaceholderModule()
        for unit in units:
            holder.add_module(str(unit.index), unit.holder)  # type: ignore[arg-type]
        any_mesh = self.mesh.weight_mesh(Role.WEIGHT_SHARDS)[DATA_PARALLEL]
        self._roots.append(fully_shard(holder, mesh=any_mesh))
        upstream.initialize(self._roots[-1])
        for unit in units:
            unit.create_gathered_parameters()

    @override
    def wait_for_reductions(self) -> None:
        super().wait_for_reductions()
        with as_plain_tensors():
            for root in self._roots:
                upstream.wait_for_reductions(root)
