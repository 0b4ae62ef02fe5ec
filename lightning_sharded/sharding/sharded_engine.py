"""The engine for a model that we shard: it places parameters, and wires units to calls."""

import contextlib
import weakref
import zlib
from collections.abc import Hashable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_sharded.comm.agreement import gather_objects
from lightning_sharded.comm.lockstep.protocol import Need
from lightning_sharded.comm.lockstep.side_channel import SideChannel
from lightning_sharded.comm.lockstep.watchdog import Watchdog
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.modules.forwards import wrap_forward
from lightning_sharded.optim.state import shard_whole_state, state_values
from lightning_sharded.optim.step import parameters_of
from lightning_sharded.sharding.calls import CallSite, CompiledCallSite
from lightning_sharded.sharding.engine import DTensorEngine, move_all_but_parameters
from lightning_sharded.sharding.gradients import derivatives  # noqa: F401  (its rules for proxies)
from lightning_sharded.sharding.gradients.backward import Backward
from lightning_sharded.sharding.gradients.hooks import GradientPass, is_loose, postpone_hooks
from lightning_sharded.sharding.inflight.registry import InflightStats
from lightning_sharded.sharding.inflight.scheduler import Traffic
from lightning_sharded.sharding.options import EngineOptions, Unsharded
from lightning_sharded.sharding.units.grouping import choose_units, is_callable
from lightning_sharded.sharding.units.placement import place_parameters, replace_parameters
from lightning_sharded.sharding.units.sharder import Sharder
from lightning_sharded.sharding.weights.late_parameters import ModelWatch
from lightning_sharded.sharding.weights.weight import Weights
from lightning_sharded.sharding.weights.working import successor_of
from lightning_sharded.tensors.replicas import average_gradients
from lightning_sharded.tensors.upstream import as_plain_tensors
from lightning_sharded.tensors.whole.access import Access
from lightning_sharded.tensors.whole.proxies import values_of

BACKWARD = "the start of a backward pass"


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
        channel = SideChannel(mesh)
        assert self.lockstep.peers is not None
        self._watchdog = Watchdog(mesh, self.lockstep.peers, channel)
        self._access = Access(mesh, self.lockstep, channel)
        self._weights = Weights(self._access)
        self._units = place_parameters(model, source, sharder, self._weights)
        # With those that come later, in an order that is the same on all ranks.
        self._parameters: dict[Tensor, None] = {w.at_rest: None for w in self._weights.all}
        self._watch = ModelWatch(model)
        self._autocast_dtype = options.autocast_dtype
        self._replicated = {w.at_rest: None for w in self._weights.all if w.unit is None}
        self._traffic = Traffic(self._units, sharder, self.lockstep)
        self._backward = Backward(self._traffic, self._begin_direct_backward, self._end_backward)
        self._weights.before_write = self._traffic.drain
        self._weights.gather = partial(self._traffic.fetch, need=Need.GATHER)
        self._weights.on_gradient = self._backward.notice
        # A gradient leads to the lockstep, and the garbage collector cannot see who holds one.
        traffic = weakref.proxy(self._traffic)
        self.lockstep.serve = lambda need, index: traffic.serve(need, index)
        self.lockstep.stand_in = lambda index, mask: traffic.stand_in(index, mask)
        self._backward_passes = 0  # in this step
        self._pass: GradientPass | None = None

        for module in model.modules():
            # Each layer also gathers for itself, for code that calls it past its block.
            members = callers.get(module, [module])
            owns_weights = any(True for m in members for _ in m.parameters(recurse=False))
            if owns_weights and is_callable(module) and module is not model:
                wiring = source.split_layers, self._traffic, self._backward, self._access
                if module in source.compiled:
                    site: CallSite = CompiledCallSite(
                        source.compiled[module], module, members, *wiring
                    )
                else:
                    site = CallSite(module, members, *wiring)
                wrap_forward(module, site)

    @override
    def _adopt(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        new = [parameter for parameter in parameters if parameter not in self._parameters]
        if not new:
            return []
        shapes = repr([(tuple(parameter.shape), parameter.dtype) for parameter in new])
        if not self._access.meet("new parameters", zlib.crc32(shapes.encode())):
            if len(set(gather_objects(shapes, self.mesh.world.control))) > 1:
                raise RuntimeError("The ranks added different parameters. All must add the same.")
        self._parameters.update(dict.fromkeys(new))
        for parameter in new:
            self._announce_gradients_of(parameter)
        return super()._adopt(new)

    def _announce_gradients_of(self, parameter: Tensor) -> None:
        """So that a direct `loss.backward()` is noticed before this gradient accumulates."""

        def notice(_: Tensor) -> None:
            self._backward.notice()

        notice.runs_on_each_rank = True  # type: ignore[attr-defined]
        notice.__torch_unserializable__ = True  # type: ignore[attr-defined]
        if parameter.is_floating_point() or parameter.is_complex():
            is_trainable = parameter.requires_grad
            parameter.requires_grad_().register_hook(notice)
            parameter.requires_grad_(is_trainable)
            postpone_hooks(parameter)

    def _begin_backward(self, fingerprint: int) -> bool:
        """Meet, and return whether all ranks have this fingerprint and the same hooks."""
        parameters = list(self._parameters)
        with as_plain_tensors():
            hooked = [i for i, parameter in enumerate(parameters) if postpone_hooks(parameter)]
        agreed = self._access.meet(BACKWARD, zlib.crc32(repr(hooked).encode(), fingerprint))
        if not agreed:  # A hook that logs may be on one rank alone.
            hooked = sorted(set().union(*gather_objects(hooked, self.mesh.world.control)))
        is_changed = self._weights.detached or len(parameters) > len(self._weights.all)
        loose = list(filter(is_loose, parameters)) if is_changed else []
        self._pass = GradientPass(self._access, [parameters[i] for i in hooked], loose)
        return agreed

    def _begin_direct_backward(self) -> None:
        self._adopt(self._watch.parameters_if_changed())
        self._begin_backward(0)

    def _end_backward(self) -> None:
        self.lockstep.finish_script()
        stood_in, self._traffic.has_stood_in = self._traffic.has_stood_in, False
        agreed = self.lockstep.meet("the end of a backward pass", with_peers=False, value=stood_in)
        self.sharder.wait_for_reductions()
        for unit in self._units:
            unit.finish_reductions()
        if stood_in or not agreed:
            self._traffic.drop_unused_gradients()
        for unit in self._units:
            unit.drop_reductions()
        self._weights.deliver_local_gradients()
        assert self._pass is not None
        self._pass.average_loose()
        if self.mesh.replica is not None:
            with as_plain_tensors():
                sharded = [p for unit in self._units for p in unit.at_rest if p.grad is not None]
                average_gradients(sharded, self.mesh.replica.group, self.mesh.device)
        self._average_replicated()
        finished, self._pass = self._pass, None
        finished.finish(self._parameters)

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
        self._move_shards_back()
        move_all_but_parameters(self.model, self.mesh.device)
        self._adopt(self._watch.parameters_if_changed())

    def _move_shards_back(self) -> None:
        """`model.cpu()` between Trainer calls gives the parameters other storage."""
        for weight in list(self._weights.detached):
            parameter, shard = weight.at_rest, weight.shard
            if parameter.dtype != shard.dtype:
                raise ValueError(
                    f"{weight.name} was sharded as {shard.dtype}, and is now {parameter.dtype}. "
                    "Keep one dtype, or build the model again and load a checkpoint."
                )
            if parameter.device != shard.device:
                parameter.grad, parameter.data = None, parameter.data.to(shard.device)

    @override
    def adopt_optimizer(self, optimizer: Optimizer) -> None:
        # It may be from before the model was sharded.
        successors = {id(w.at_rest.hashes_as): w.at_rest for w in self._weights.all}
        replace_parameters(vars(optimizer), successors, depth=5)  # type: ignore[arg-type]
        super().adopt_optimizer(optimizer)

    @override
    def before_update(self, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups:  # A callback may add what it took in its `setup`.
            group["params"][:] = map(successor_of, group["params"])
        super().before_update(optimizer)

    @override
    @contextlib.contextmanager
    def updating(self, optimizer: Optimizer, on_shards: bool) -> Iterator[None]:
        with self._access.together("an optimizer step"):
            yield
            if not on_shards:
                shard_whole_state(optimizer)
            for parameter in parameters_of(optimizer) if on_shards else ():
                if (values := values_of(parameter)) is not None and values.owner is not None:
                    values.owner.after_write()
        self._access.end_write(self._made_by(optimizer, on_shards))

    def _made_by(self, optimizer: Optimizer, on_shards: bool) -> list[Any]:
        made = list(state_values(optimizer))
        for parameter in () if on_shards else parameters_of(optimizer):  # It may assign to these.
            made += [values_of(parameter), values_of(parameter.grad)]
        return made

    @override
    @contextlib.contextmanager
    def writing(self, place: str) -> Iterator[None]:
        self._access.meet(place)
        yield
        self._access.end_write()

    @override
    def load_model_state(self, state: Mapping[str, Any], strict: bool) -> None:
        with self._access.together("a load"):
            super().load_model_state(state, strict)
        self._access.end_write(map(values_of, self._parameters))

    @override
    @contextlib.contextmanager
    def step(self, loop: str, route: Hashable) -> Iterator[None]:
        if loop == "fit":
            self._access.has_local_gradients = False
            self._adopt(self._watch.parameters_if_changed())
        self._traffic.begin_step(loop, route)
        self._backward_passes = 0
        yield
        self._access.forget_latest()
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
        self._adopt(self._watch.parameters_if_changed())
        self.lockstep.begin_pass(self._backward_passes, self._begin_backward, reduces=True)
        return self._backward.run()

    @override
    def drain(self) -> None:
        self._backward.reset()
        self._traffic.drain()
        self._access.forget_latest()
        self._access.mirrors.unpin()
        self._access.mirrors.drop_unused()

    @override
    def recover(self, error: BaseException) -> None:
        self._watchdog.explain(error)
        self.lockstep.leave_script()
        self._traffic.has_stood_in = False
        self._backward.reset()
        unfinished, self._pass = self._pass, None
        with torch.inference_mode(False), as_plain_tensors():
            if unfinished is not None:
                unfinished.abandon()
            for weight in self._weights.all:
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
