"""One training step of the first rank, on shape-only tensors and with the real split layers."""

import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_sharded.advisor.absent_ranks import AbsentMesh
from lightning_sharded.advisor.sample import Sample
from lightning_sharded.advisor.shape_only import ShapeOnlyMode, shape_only_tensor
from lightning_sharded.advisor.work import Work
from lightning_sharded.comm.layout import Layout
from lightning_sharded.modules.forwards import tensors_in, wrap_forward
from lightning_sharded.parallel.tensor.apply import AppliedPlan
from lightning_sharded.parallel.tensor.checking.copies import copy_module
from lightning_sharded.parallel.tensor.plan import Plan
from lightning_sharded.runtime.options.recompute import modules_to_recompute
from lightning_sharded.runtime.options.settings import Recomputed, Settings
from lightning_sharded.runtime.parallelize import Sharder, run_stages
from lightning_sharded.sharding.units.grouping import choose_units, stacked_layers
from lightning_sharded.tensors.cuts import Cut
from lightning_sharded.tensors.sharding import Sharding
from lightning_sharded.tensors.upstream import current_backward

Step = Callable[[nn.Module, int], Tensor]
"""Runs a copy of the model on a batch of so many samples, and returns the loss."""


class CannotTrace(ValueError):
    """The model's step does not run on shape-only tensors. The message has the step's own error."""


class Kind(Enum):
    """What happens at an event."""

    FORWARD = auto()  # A module that gathers weights is called.
    BACKWARD = auto()  # The backward pass reaches such a call.
    GRADIENT = auto()  # A parameter's gradient is complete.
    LOSS = auto()  # The backward pass begins.
    END = auto()


class Event(NamedTuple):
    """A moment in a step. Its bytes leave out weights and their complete gradients."""

    kind: Kind
    name: str  # of the module or the parameter
    live: int
    peak: int  # since the event before
    sent: tuple[int, int]  # since then: among tensor-parallel peers, and in any other group
    collectives: tuple[float, float]  # that sent those
    work: Work  # since then


@dataclass
class Trace:
    """The events of one step, in order."""

    events: list[Event]
    has_read_values: bool


@dataclass
class Tracer:
    """Traces a model's step under any layout.

    Args:
        on_gpu: Whether the run will have a GPU's attention kernels.
    """

    model: nn.Module
    sample: Sample
    step: Step
    autocast: torch.dtype | None
    on_gpu: bool

    def __post_init__(self) -> None:
        self._paths = {module: path for path, module in self.model.named_modules()}
        self._callers = [self._paths[module] for module in choose_units(self.model)]
        self._blocks = [self._paths[module] for module in stacked_layers(self.model)]

    def trace(
        self,
        layout: Layout,
        plan: Plan,
        settings: Settings,
        samples: int,
        dtypes: Mapping[str, torch.dtype],
    ) -> Trace:
        """Return the trace of a batch of so many samples.

        Args:
            dtypes: By name, those of the weights that are gathered in a lower precision.

        Raises:
            CannotTrace: If the step raises.
            ValueError: If the strategy would refuse the settings.
        """
        copied = copy_module(self.sample.model, lambda weight: weight)
        mesh, mode = AbsentMesh(layout), ShapeOnlyMode()
        recorder = _Recorder(mode, mesh)
        self._split(copied, mesh, plan, settings, recorder, dtypes)
        autocast = torch.autocast("cpu", self.autocast, enabled=self.autocast is not None)
        try:
            with warnings.catch_warnings(action="ignore"), mode:
                with autocast:
                    loss = self.step(copied, samples)
                recorder.note(Kind.LOSS)
                loss.backward()
                recorder.note(Kind.END)
        except Exception as error:
            raise CannotTrace(_in_one_line(error)) from error
        events = _with_all_blocks(recorder.events, self.sample.left_out)
        return Trace(list(events), mode.has_read_values)

    def _split(
        self,
        copied: nn.Module,
        mesh: AbsentMesh,
        plan: Plan,
        settings: Settings,
        recorder: "_Recorder",
        dtypes: Mapping[str, torch.dtype],
    ) -> None:
        """Run the real stages, with the recorder in place of the engine."""
        modules = dict(copied.named_modules())

        def in_copy(paths: list[str]) -> list[nn.Module]:
            return [modules[path] for path in paths if path in modules]

        def shard(cuts: Mapping[nn.Parameter, Cut], _: object) -> None:
            for name, parameter in copied.named_parameters():
                shape = Sharding(mesh.layout, 0, parameter.shape, cuts.get(parameter)).local_shape
                parameter.data = shape_only_tensor(shape, dtypes.get(name, parameter.dtype))
                parameter.requires_grad = self.model.get_parameter(name).requires_grad
                if parameter.requires_grad:
                    hook = partial(recorder.on_gradient, name)
                    parameter.register_post_accumulate_grad_hook(hook)
            for path in modules.keys() & self._callers:
                wrap_forward(modules[path], partial(recorder.around_call, path))
            for block in in_copy(self._blocks) if self.on_gpu else ():
                wrap_forward(block, _with_fused_dropout)

        kept = tuple(replace(b, checked=True) for b in plan.blocks if b.path in modules)
        applied = AppliedPlan(replace(plan, blocks=kept), checks_calls=False)
        sharder = Sharder(
            shard,
            lambda tensor: isinstance(tensor, nn.Parameter),
            lambda *_, **__: None,
            lambda: True,
        )
        recomputed = in_copy(self._recomputed(settings.activation_checkpointing))
        run_stages(copied, mesh, settings, applied, sharder, recomputed, in_copy(self._blocks))

    def _recomputed(self, setting: Recomputed) -> list[str]:
        if setting is True and self._blocks:
            return self._blocks
        return [self._paths[module] for module in modules_to_recompute(self.model, setting)]


class _FusedDropout(TorchFunctionMode):
    """A GPU's attention keeps no matrix of scores for its dropout, as the CPU's does."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is F.scaled_dot_product_attention:
            kwargs.pop("dropout_p", None)
            args = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args
        return func(*args, **kwargs)


def _with_fused_dropout(forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _FusedDropout():
        return forward(*args, **kwargs)


class _Recorder:
    def __init__(self, mode: ShapeOnlyMode, mesh: AbsentMesh) -> None:
        self.events: list[Event] = []
        self._without_graph: list[str] = []
        self._mode, self._tensor_parallel = mode, mesh.tensor_parallel.group

    def note(self, kind: Kind, name: str = "") -> None:
        mode = self._mode
        sent, collectives = (
            (counts.pop(self._tensor_parallel, 0), counts.total())
            for counts in (mode.sent, mode.collectives)
        )
        self.events.append(Event(kind, name, mode.live, mode.peak, sent, collectives, mode.work))
        mode.peak, mode.work = mode.live, Work()
        mode.sent.clear()
        mode.collectives.clear()

    def around_call(self, path: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if current_backward() != -1:  # A recomputation uses the gather of its backward.
            if path in self._without_graph:  # A reentrant one is all that shows that backward.
                self._without_graph.remove(path)
                self.note(Kind.BACKWARD, path)
            return forward(*args, **kwargs)
        if not torch.is_grad_enabled():
            self._without_graph.append(path)
        self.note(Kind.FORWARD, path)
        result = forward(*args, **kwargs)
        unreached = [path]

        def on_backward(_: Tensor) -> None:
            if unreached:
                self.note(Kind.BACKWARD, unreached.pop())

        for output in tensors_in(result):
            if output.grad_fn is not None:
                output.register_hook(on_backward)
        return result

    def on_gradient(self, name: str, parameter: Tensor) -> None:
        parameter.grad = None
        self.note(Kind.GRADIENT, name)


def _with_all_blocks(events: list[Event], left_out: Mapping[str, list[str]]) -> Iterator[Event]:
    """Repeat the events of each block that stands for several. Each leaves as much behind."""
    offset = end = 0
    for start, event in enumerate(events):
        if start < end:
            continue
        if event.name not in left_out:
            yield _raised(event, offset)
            continue
        end, block = start + 1, event.name
        while events[end].kind is Kind.GRADIENT or events[end].name.startswith(f"{block}."):
            end += 1
        paths = [block, *left_out[block]][:: 1 if event.kind is Kind.FORWARD else -1]
        entry = _raised(event, offset)
        for count, path in enumerate(paths):
            if count:  # The event after the block holds the figures of the block's last stretch.
                entry = _raised(events[end], offset)
                offset += events[end].live - event.live
            yield entry._replace(kind=event.kind, name=path)
            for inner in events[start + 1 : end]:
                name = inner.name
                if name.startswith(f"{block}."):
                    name = path + name.removeprefix(block)
                yield _raised(inner, offset)._replace(name=name)


def _raised(event: Event, offset: int) -> Event:
    return event._replace(live=event.live + offset, peak=event.peak + offset)


def _in_one_line(error: Exception) -> str:
    """With the last place in the model's own code."""
    frames = traceback.walk_tb(error.__traceback__)
    libraries = ("torch.", "lightning_sharded.runtime.", "lightning_sharded.cli.")
    places = [
        f" ({frame.f_code.co_filename}:{line})"
        for frame, line in frames
        if not frame.f_globals.get("__name__", "").startswith(libraries)
    ]
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line}{''.join(places[-1:])}"
