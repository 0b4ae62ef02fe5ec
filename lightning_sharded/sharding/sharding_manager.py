"""The manager of a model that we shard: it places parameters, and wires units to calls."""

import contextlib
import zlib
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_sharded.comm.agreement import gather_objects, is_lost_connection
from lightning_sharded.comm.ending import wait_for_readers_at_exit
from lightning_sharded.comm.layout import REPLICAS_OF
from lightning_sharded.comm.lockstep.labels import Label
from lightning_sharded.comm.lockstep.protocol import Lockstep, RanksDiverged, Request
from lightning_sharded.comm.lockstep.side_channel import SideChannel
from lightning_sharded.comm.lockstep.watchdog import Watchdog
from lightning_sharded.comm.observe import Observed
from lightning_sharded.comm.reuse import never_reuse
from lightning_sharded.modules.forwards import wrap_forward
from lightning_sharded.sharding.calls import CallSite, CompiledCallSite
from lightning_sharded.sharding.gradients.backward import Backward
from lightning_sharded.sharding.gradients.hooks import GradientPass, is_in_no_unit, postpone_hooks
from lightning_sharded.sharding.gradients.postponed import PostponedGradients
from lightning_sharded.sharding.headroom import GROWTH_IN_GENERATION, Headroom, Size
from lightning_sharded.sharding.manager import ParameterManager, move_all_but_parameters
from lightning_sharded.sharding.options import EngineOptions, ShardingInput
from lightning_sharded.sharding.registry import InflightStats
from lightning_sharded.sharding.scheduler import GatherScheduler
from lightning_sharded.sharding.units.engine import Engine
from lightning_sharded.sharding.units.grouping import choose_units, is_callable
from lightning_sharded.sharding.units.placement import place_parameters, replace_parameters
from lightning_sharded.sharding.units.unit import State
from lightning_sharded.sharding.weights.late_parameters import NewParameterWatch
from lightning_sharded.sharding.weights.weight import Weights
from lightning_sharded.tensors.lazy import explain_refused_pointer
from lightning_sharded.tensors.replicas import average_gradients
from lightning_sharded.tensors.upstream import as_plain_tensors
from lightning_sharded.tensors.whole.access import ShardAccess
from lightning_sharded.tensors.whole.proxies import values_of


class ShardingManager(ParameterManager):
    """All ranks must construct it together, and then call `shard`."""

    def __init__(
        self,
        model: nn.Module,
        engine: Engine,
        lockstep: Lockstep,
        after_backward: Callable[[bool], None],
        is_shared: Callable[[Tensor], bool],
    ) -> None:
        mesh = engine.mesh
        super().__init__(model, mesh, lockstep, after_backward)
        self.engine, self._units = engine, engine.units
        channel = SideChannel(mesh)
        self._watchdog = Watchdog(mesh, lockstep, channel)
        self._access = ShardAccess(mesh, lockstep, channel)
        self._scheduler = GatherScheduler(engine, lockstep)
        self._backward = Backward(self._scheduler, self._begin_direct_backward, self._end_backward)
        self._weights = Weights(self._access, self._scheduler, self._backward)
        self._postponed = PostponedGradients(self._weights, is_shared)
        self._is_shared = is_shared
        self._peers_may_differ = False  # in the gradients of unsplit weights
        self._not_averaged: set[Tensor] = set()  # in this backward pass
        self._watch = NewParameterWatch(model)
        self._backward_passes = 0  # in this step
        self._pass: GradientPass | None = None
        # With those that come later, in an order that is the same on all ranks.
        self._parameters: dict[Tensor, None] = {}
        wait_for_readers_at_exit(mesh, channel)

    def shard(self, model: nn.Module, source: ShardingInput) -> None:
        """Shard the manager's model, or a module that was added to it since. A collective."""
        # The root gathers nothing, since its methods are called past its forward.
        root = model if model is self.model else nn.ModuleDict({"model": model})
        for adopted in model.parameters():  # with an optimizer that came first
            self._parameters.pop(adopted, None)
            self._replicated.pop(adopted, None)
        callers = choose_units(root)
        weights = place_parameters(root, source, self.engine, self._weights)
        self._parameters |= {weight.sharded_param: None for weight in weights}
        self._replicated |= {
            weight.sharded_param: None for weight in weights if weight.unit is None
        }
        for module in root.modules():
            # Each layer also gathers for itself, for code that calls it past its block.
            members = list(module.modules()) if module in source.compiled else [module]
            if module is not root and is_callable(module):
                self._gather_around(module, max(members, callers.get(module, []), key=len), source)

    def _gather_around(
        self, module: nn.Module, members: list[nn.Module], source: ShardingInput
    ) -> None:
        if not any(list(member.parameters(recurse=False)) for member in members):
            return
        arguments = module, members, source.split_layers, self._weights
        if module in source.compiled:
            wrap_forward(module, CompiledCallSite(source.compiled[module], *arguments))
        else:
            wrap_forward(module, CallSite(*arguments))

    @override
    def adopt_parameters(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        self._weights.share_resized()
        new = [parameter for parameter in parameters if parameter not in self._parameters]
        if not new:
            return []
        shapes = repr([(tuple(parameter.shape), parameter.dtype) for parameter in new])
        if not self._access.barrier(Label.NEW_PARAMETERS, zlib.crc32(shapes.encode())):
            if len(set(gather_objects(shapes, self.mesh.world.control))) > 1:
                raise RuntimeError("The ranks added different parameters. All must add the same.")
        self._parameters.update(dict.fromkeys(new))
        for parameter in new:
            self._announce_gradients_of(parameter)
        return super().adopt_parameters(new)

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
        """Hold a barrier, and return whether all ranks have this fingerprint and the same hooks."""
        parameters = list(self._parameters)
        with as_plain_tensors():
            hooked = [i for i, parameter in enumerate(parameters) if postpone_hooks(parameter)]
        postpones = self.is_accumulating
        own = hooked, postpones
        agreed = self._access.barrier(
            Label.BACKWARD_START, zlib.crc32(repr(own).encode(), fingerprint)
        )
        if not agreed:  # A hook that logs may be on one rank alone.
            everyones, flags = zip(*gather_objects(own, self.mesh.world.control), strict=True)
            hooked, postpones = sorted(set().union(*everyones)), all(flags)
        self.before_backward()
        is_changed = self._weights.detached or len(parameters) > len(self._weights.all)
        unowned = list(filter(is_in_no_unit, parameters)) if is_changed else []
        with_hooks = [parameters[i] for i in hooked]
        self._not_averaged = self._postponed.begin_pass(postpones, {*with_hooks, *unowned})
        self._pass = GradientPass(self._access, with_hooks, unowned)
        return agreed

    def _begin_direct_backward(self) -> None:
        self.adopt_parameters(self._watch.parameters_if_changed())
        self._begin_backward(0)

    def _end_backward(self) -> None:
        self.lockstep.finish_schedule()
        server = self.engine.server
        sent_zeros, server.has_sent_zeros = server.has_sent_zeros, False
        assert self._pass is not None
        description = repr((sent_zeros, self._which_have_gradients()))
        are_alike = self._access.barrier(Label.BACKWARD_END, zlib.crc32(description.encode()))
        with Observed("finish reducing", "the gradients", self.mesh.gradient_average.group):
            self.engine.wait_for_reductions()
        for unit in self._units:
            unit.finish_reductions()
        if sent_zeros or not are_alike:
            server.drop_unused_gradients()
        for unit in self._units:
            unit.drop_reductions()
        self._weights.deliver_local_gradients()
        self._pass.average_unowned()
        self._average_over_replicas()
        self._average_replicated(are_alike, but=self._not_averaged)
        self._peers_may_differ = self.mesh.tensor_parallel.size > 1
        if self._pass.has_hooks or not self.is_accumulating:
            self._equalize_peers(are_alike)
        self._postponed.end_pass(are_alike)
        finished, self._pass = self._pass, None
        finished.finish(self._parameters)

    def _average_over_replicas(self) -> None:
        for role in REPLICAS_OF:
            if (replicas := self.mesh.replicas_of(role)) is not None:
                units = (unit for unit in self._units if unit.rows_over is role)
                with as_plain_tensors():
                    held = (p for unit in units for p in unit.sharded_params if p.grad is not None)
                    averaged = [p for p in held if p not in self._not_averaged]
                    average_gradients(averaged, replicas.group, self.mesh.device)

    def _equalize_peers(self, are_alike: bool) -> None:
        if self._peers_may_differ:
            unsplit = (p for p in self._parameters if not (_is_split(p) or self._is_shared(p)))
            self._equalize_unsplit(unsplit, are_alike)
        self._peers_may_differ = False

    def _which_have_gradients(self) -> list[list[bool]]:
        unsharded = (weight.unsharded_param for weight in self._weights.all if weight.unit is None)
        with as_plain_tensors():
            present = [p.grad is not None for p in (*unsharded, *self._replicated)]
        return [present, self._postponed.presence(), *(unit.used_mask() for unit in self._units)]

    @override
    def complete_gradients(self) -> None:
        if self._postponed.is_in_window or self._peers_may_differ:
            with self.writing(Label.WINDOW_END):
                self._postponed.complete_all()
                self._equalize_peers(are_alike=False)

    @override
    def gradient_terms(self, parameters: Collection[Tensor]) -> list[Tensor]:
        return super().gradient_terms(parameters) + self._postponed.unreduced(parameters)

    @override
    def leaves(self) -> Collection[Tensor]:
        return [*self._parameters, *(weight.unsharded_param for weight in self._weights.all)]

    @override
    def note_samples(self, samples: int) -> None:
        self._access.samples = samples

    @override
    def note_sampling(self, has_sampled: bool) -> None:
        self._access.may_have_sampled = has_sampled

    @override
    def run_compiled_blocks_in(
        self, context: Callable[[], contextlib.AbstractContextManager[None]]
    ) -> None:
        self._weights.around_compiled = context

    @override
    def take_written_weights(self) -> tuple[int, ...]:
        return self._weights.take_written()

    @override
    def share_written_weights(self, everyones: Sequence[Sequence[int]]) -> None:
        self._weights.share_written(everyones)

    @override
    def attach(self, options: EngineOptions, training: bool) -> None:
        rounds = any(unit.lowers_precision for unit in self._units)
        sharded_for = self.engine.options.autocast_dtype
        allowed = (sharded_for,) if training else (sharded_for, None)
        if rounds and options.autocast_dtype not in allowed:
            raise ValueError(
                f"This model was sharded for mixed precision in {sharded_for}. Keep that "
                "precision, or build the model again and load a checkpoint."
            )
        self.drain()
        self._scheduler.set_budget(options.resident_bytes)
        host = self.mesh.device, self.mesh.layout.world_size
        self._headroom = Headroom(*host)
        self._evaluation_headroom = Headroom(*host, GROWTH_IN_GENERATION)
        self._has_updated = False
        self._shard_bytes = sum(shard.nbytes for unit in self._units for shard in unit.shards)
        sizes = sorted(unit.gathered_bytes for unit in self._units)
        # One unit computes while the next arrives, and a backend may copy what it sends.
        self._working_bytes = sum(sizes[-2:]) + max(sizes, default=0)
        # A budget that the user gave also keeps whole gradients, in fp32 for weights of 16 bits.
        copies = 1 if self._scheduler.is_automatic else 3 if sharded_for else 2
        self._most_resident_bytes = copies * sum(sizes)
        self._move_shards_back()
        move_all_but_parameters(self.model, self.mesh.device)
        self.adopt_parameters(self._watch.parameters_if_changed())

    def _move_shards_back(self) -> None:
        """`model.cpu()` between Trainer calls gives the parameters other storage."""
        for weight in list(self._weights.detached):
            parameter, shard = weight.sharded_param, weight.shard
            if parameter.dtype != shard.dtype:
                raise ValueError(
                    f"{weight.name} was sharded as {shard.dtype}, and is now {parameter.dtype}. "
                    "Keep one dtype, or build the model again and load a checkpoint."
                )
            if parameter.device != weight.device:
                parameter.grad, parameter.data = None, parameter.data.to(weight.device)

    @override
    def replace_stale_parameters(self, holder: object) -> None:
        replacements = {id(w.sharded_param.hashes_as): w.sharded_param for w in self._weights.all}
        replace_parameters(vars(holder), replacements, depth=5)  # type: ignore[arg-type]

    @override
    @contextlib.contextmanager
    def updating(self, label: str, written: Callable[[], Iterable[object]]) -> Iterator[None]:
        with self._access.spmd_region(label):
            yield
        self._access.end_write([values_of(tensor) for tensor in written()])

    @override
    @contextlib.contextmanager
    def writing(self, label: str) -> Iterator[None]:
        self._access.barrier(label)
        yield
        self._access.end_write()

    @override
    def load_model_state(self, state: Mapping[str, Any], strict: bool) -> None:
        with self.updating(Label.LOAD, lambda: self._parameters):
            super().load_model_state(state, strict)

    @override
    @contextlib.contextmanager
    def step(self, loop: str, route: Hashable) -> Iterator[None]:
        if loop == "fit":
            self._access.has_local_gradients = False
            self.adopt_parameters(self._watch.parameters_if_changed())
        self._scheduler.begin_step(loop, route)
        self._backward_passes = 0
        has_schedule = loop != "fit" and not self._scheduler.keeps_all_units(loop)
        if has_schedule:
            barrier = partial(self.lockstep.ask, Request.BEGIN_STEP, 0, label=Label.STEP_START)
            self.lockstep.begin_pass((loop, route), barrier)
        yield
        if has_schedule:
            self.lockstep.finish_schedule()
        self._access.forget_latest()
        # In fit, a backward pass may still follow. The runtime says when the step is over.
        if loop != "fit":
            self._scheduler.end_step()

    @override
    @contextlib.contextmanager
    def call(self, loop: str, route: Hashable) -> Iterator[None]:
        barrier = partial(self.lockstep.ask, Request.BEGIN_STEP, 0, label=Label.MODEL_CALL)
        self.lockstep.begin_pass((loop, route, self._scheduler.resident_units), barrier)
        self._scheduler.set_spare_memory(self.lockstep.lowest_offer, loop)
        self._scheduler.begin_step(loop, route)
        yield
        self.lockstep.end_pass()
        self._access.forget_latest()
        if loop != "fit":
            self._scheduler.end_step()

    @override
    def begin_evaluation(self, free_bytes: int | None = None) -> None:
        self._scheduler.measure_free_memory(free_bytes)

    @override
    def gathered_bytes(self) -> int:
        return sum(unit.gathered_bytes for unit in self._units if unit.state is not State.SHARDED)

    @override
    def working_bytes(self) -> int:
        return self._working_bytes

    @override
    def resident_bytes(self, only_if_given: bool = False) -> int:
        if only_if_given and self._scheduler.is_automatic:
            return 0
        return min(self._scheduler.training_budget, self._most_resident_bytes)

    @override
    def spare_memory(self, size: Size, loop: str = "fit") -> int:
        if not self._scheduler.is_automatic:
            return 0
        if loop != "fit":
            return self._evaluation_headroom.spare_for(size)
        return self._headroom.spare_for(size, self._shard_bytes) if self._has_updated else 0

    @override
    def use_spare_memory(self, nbytes: int) -> None:
        self._scheduler.set_spare_memory(nbytes, "fit")

    @override
    def before_update(self, parameters: Iterable[Tensor]) -> None:
        super().before_update(parameters)
        self._has_updated = True

    @override
    def end_training_step(self) -> None:
        self._backward.reset()
        self._scheduler.end_step()
        self._backward_passes = 0

    @override
    def backward(self) -> contextlib.AbstractContextManager[None]:
        self._backward_passes += 1
        self.adopt_parameters(self._watch.parameters_if_changed())
        kind = self._backward_passes, self.is_accumulating, self._scheduler.resident_units
        self.lockstep.begin_pass(kind, self._begin_backward, reduces=True)
        return self._backward.run()

    @override
    def drain(self, keeps_frozen: bool = False) -> None:
        self._backward.reset()
        self._scheduler.drain(keeps_frozen)
        self._access.forget_latest()
        self._access.mirrors.unpin()
        self._access.mirrors.drop_unused()

    @override
    def recover(self, error: BaseException) -> None:
        self._watchdog.explain(error)
        explain_refused_pointer(error)
        if isinstance(error, RanksDiverged) or is_lost_connection(error):
            never_reuse(self.mesh)
        self.lockstep.abandon_schedule()
        self.engine.server.has_sent_zeros = False
        self._backward.reset()
        unfinished, self._pass = self._pass, None
        with contextlib.suppress(RuntimeError):  # A peer may be gone; its error came first.
            self.engine.finish_reduction_in_flight()  # or it would go on writing to its buffers
        with torch.inference_mode(False), as_plain_tensors():
            if unfinished is not None:
                unfinished.abandon()
            for weight in self._weights.all:
                weight.unsharded_param.grad = None
            for unit in self._units:
                unit.drop_reductions()
        self._postponed.abandon_pass()
        with contextlib.suppress(RuntimeError):
            self._scheduler.end_step()
            self._scheduler.drain()

    @override
    def realign(self) -> None:
        super().realign()
        self._access.realign()

    @override
    def inflight_stats(self) -> dict[str, InflightStats]:
        return {loop: registry.stats for loop, registry in self._scheduler.registries.items()}


def _is_split(parameter: Tensor) -> bool:
    values = values_of(parameter)
    return values is not None and values.sharding.cut is not None
