"""The engine for a model that we shard: it places parameters, and wires units to calls."""

import contextlib
from collections.abc import Hashable, Iterator

import torch
from torch import nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_sharded.engines.base import EngineOptions, Unsharded
from lightning_sharded.engines.resting import DTensorEngine, move_all_but_parameters
from lightning_sharded.engines.sharded.backward import Backward
from lightning_sharded.engines.sharded.calls import CallSite, CompiledCallSite
from lightning_sharded.engines.sharded.grouping import choose_units, is_callable
from lightning_sharded.engines.sharded.logical import make_logical
from lightning_sharded.engines.sharded.placement import place_parameters, replace_parameters
from lightning_sharded.engines.sharded.reader import Reader
from lightning_sharded.engines.sharded.traffic import Traffic
from lightning_sharded.engines.sharded.unit import Sharder, Weight
from lightning_sharded.forwards import wrap_forward
from lightning_sharded.inflight.lockstep import Need
from lightning_sharded.inflight.registry import InflightStats
from lightning_sharded.mesh import Mesh
from lightning_sharded.replicas import average_gradients
from lightning_sharded.upstream import as_plain_tensors, local_of, set_local


class ShardedEngine(DTensorEngine):
    def __init__(
        self,
        model: nn.Module,
        mesh: Mesh,
        options: EngineOptions,
        source: Unsharded,
        sharder: Sharder,
    ) -> None:
        super().__init__(model, mesh)
        callers = choose_units(model)
        self.sharder = sharder
        self._reader = Reader(mesh, self.lockstep)
        self._units, self._weights = place_parameters(model, source, sharder, self._reader)
        self._autocast_dtype = options.autocast_dtype
        self._replicated = {w.at_rest: None for w in self._weights if w.unit is None}
        self._traffic = Traffic(self._units, sharder, self.lockstep)
        self._backward = Backward(self._traffic, self._end_backward)
        self._reader.weights = self._weights
        self._reader.views.before_write = self._traffic.drain
        self._reader.on_gradient = self._backward.notice
        self.lockstep.serve, self.lockstep.stand_in = self._serve, self._traffic.stand_in
        self._backward_passes = 0  # in this step

        weights = {id(weight.at_rest): weight for weight in self._weights}
        for module in model.modules():
            # Each layer also gathers for itself, for code that calls it past its block.
            members = callers.get(module, [module])
            owns_weights = any(True for m in members for _ in m.parameters(recurse=False))
            if owns_weights and is_callable(module) and module is not model:
                site = (CompiledCallSite if module in source.compiled else CallSite)(
                    module,
                    members,
                    weights,
                    source.split_layers,
                    self._traffic,
                    self._backward,
                    self._reader,
                )
                wrap_forward(module, site)

    def _serve(self, need: Need, subject: int) -> None:
        if need is Need.READ:
            self._reader.serve(subject)
        else:
            self._traffic.serve(need, subject)

    def _end_backward(self) -> None:
        self.lockstep.finish_script()
        stood_in, self._traffic.has_stood_in = self._traffic.has_stood_in, False
        agreed = self.lockstep.meet("the end of a backward pass", with_peers=False, value=stood_in)
        self.sharder.wait_for_reductions()
        for unit in self._units:
            unit.finish_reductions()
        if stood_in or not agreed:
            self._traffic.drop_unused_gradients()
        if self.mesh.replica is not None:
            with as_plain_tensors():
                sharded = [p for unit in self._units for p in unit.at_rest if p.grad is not None]
                average_gradients(sharded, self.mesh.replica.group, self.mesh.device)
        self._average_replicated()
        for unit in self._units:
            unit.end_backward()

    @override
    def attach(self, options: EngineOptions, training: bool) -> None:
        rounds = any(unit.lowers_precision for unit in self._units)
        allowed = (self._autocast_dtype,) if training else (self._autocast_dtype, None)
        if rounds and options.autocast_dtype not in allowed:
            raise ValueError(
                f"This model was sharded for mixed precision in {self._autocast_dtype}. Keep that "
                "precision, or build the model again and load a checkpoint."
            )
        self.drain()
        self._traffic.set_budget(options.resident_bytes)
        self._reclaim_shards()
        move_all_but_parameters(self.model, self.mesh.device)
        self._adopt_plain(self.model.parameters())

    def _reclaim_shards(self) -> None:
        """`model.cpu()` between Trainer calls gives the parameters other storage."""
        for index, weight in enumerate(self._weights):
            make_logical(weight.at_rest, self._reader, index)
            local = local_of(weight.at_rest)
            if local.dtype != weight.shard.dtype:
                raise ValueError(
                    f"{weight.name} was sharded as {weight.shard.dtype}, and is now {local.dtype}. "
                    "Keep one dtype, or build the model again and load a checkpoint."
                )
            if local.data_ptr() != weight.shard.data_ptr():
                if local.device != weight.shard.device:
                    self._move_back(weight)
                    make_logical(weight.at_rest, self._reader, index)
                weight.shard.detach().copy_(local)
                set_local(weight.at_rest, weight.shard)  # type: ignore[arg-type]

    @staticmethod
    def _move_back(weight: Weight) -> None:
        """As `Module.to` does, but for one parameter, since offloaded ones belong on the CPU."""
        with torch.no_grad():
            moved = nn.Parameter(
                weight.at_rest.to(weight.shard.device), weight.at_rest.requires_grad
            )
        weight.at_rest.grad = None
        torch.utils.swap_tensors(weight.at_rest, moved)

    @override
    def _parameters_of(self, optimizer: Optimizer) -> list[torch.Tensor]:
        for group in optimizer.param_groups:  # They may be from before the model was sharded.
            replace_parameters(group["params"])
        return super()._parameters_of(optimizer)

    @override
    @contextlib.contextmanager
    def step(self, loop: str, route: Hashable) -> Iterator[None]:
        self._traffic.begin_step(loop, route)
        self._backward_passes = 0
        yield
        self._reader.views.check()
        # In fit, a backward pass may still follow. The strategy says when the step is over.
        if loop != "fit":
            self._traffic.end_step()

    @override
    def end_training_step(self) -> None:
        self._backward.reset()
        self._traffic.end_step()

    @override
    def backward(self) -> contextlib.AbstractContextManager[None]:
        self._backward_passes += 1
        self.lockstep.begin_pass(
            "the start of a backward pass", self._backward_passes, reduces=True
        )
        return self._backward.run()

    @override
    def drain(self) -> None:
        self._backward.reset()
        self._traffic.drain()
        self._reader.views.check()

    @override
    def recover(self) -> None:
        super().recover()
        self.lockstep.leave_script()
        self._traffic.has_stood_in = False
        self._backward.reset()
        with torch.inference_mode(False):
            for weight in self._weights:
                weight.at_work.grad = None
            for unit in self._units:
                unit.drop_reductions()
        with contextlib.suppress(RuntimeError):  # A peer may be gone; its error came first.
            self.sharder.abandon_reductions()
            self._traffic.end_step()
            self._traffic.drain()

    @override
    def inflight_stats(self) -> dict[str, InflightStats]:
        return {loop: registry.stats for loop, registry in self._traffic.registries.items()}
