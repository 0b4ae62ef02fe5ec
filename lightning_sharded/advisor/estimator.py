"""The memory, traffic and time of one way to run a job."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from lightning_sharded.advisor.clock import Time
from lightning_sharded.advisor.dry_run import Conditions, Memory, dry_run
from lightning_sharded.advisor.hardware import Hardware
from lightning_sharded.advisor.plans import can_check_by_values, plan_at
from lightning_sharded.advisor.sample import Sample, short_sample, whole_sample
from lightning_sharded.advisor.state import State, state_at
from lightning_sharded.advisor.trace import CannotTrace, Kind, Step, Trace, Tracer
from lightning_sharded.comm.layout import Layout, Role
from lightning_sharded.parallel.tensor.apply import planned_cuts
from lightning_sharded.parallel.tensor.plan import Plan
from lightning_sharded.runtime.options.settings import Settings
from lightning_sharded.sharding.units.grouping import stacked_layers

TRACED_OPTIONS = ("activation_checkpointing", "sequence_parallel", "split_logits")


class Choice(NamedTuple):
    """One way to run a job."""

    layout: Layout
    settings: Settings  # Its sizes do not count.
    samples: int  # in one rank's batch
    accumulation: int  # batches in one optimizer step


class Estimate(NamedTuple):
    """What the first rank holds at its peak, and what one optimizer step sends and takes."""

    choice: Choice
    memory: Memory
    sent: dict[Role, float]
    time: Time
    saved_activations: int  # when backward begins

    @property
    def waiting_share(self) -> float:
        """The share of the time in which the device waits for other ranks."""
        return self.time.waiting / self.time.total

    @property
    def all_sent(self) -> int:
        """The bytes to all groups."""
        return round(sum(self.sent.values()))


@dataclass
class Estimator:
    """Estimates one model under many choices, and keeps what those have in common.

    Args:
        settings: The config's own.
        moments: How many tensors the optimizer keeps for each parameter.
        steps_all_at_once: Whether the optimizer updates all parameters with each operation.
        room: The bytes that a choice may take on a device.
    """

    model: nn.Module
    settings: Settings
    autocast: torch.dtype | None
    moments: Mapping[nn.Parameter, int]
    on_gpu: bool
    steps_all_at_once: bool
    hardware: Hardware
    room: int

    def __post_init__(self) -> None:
        self.has_read_values = False
        self.flops_of_sample = 0.0  # as traced on one device
        self._short_sample = short_sample(self.model)
        self._plans: dict[tuple[int, int], Plan] = {}
        self._states: dict[Layout, State] = {}
        self._traces: dict[Any, Trace] = {}

    def plan(self, layout: Layout, by_values: bool = False) -> Plan:
        """Return the layout's plan, or raise a PlanError. Only small blocks get `by_values`."""
        key = layout.tp, layout.cp
        if key not in self._plans:
            by_values = by_values and can_check_by_values(self.model, layout)
            # A user's plan may name the blocks that the short copy lacks.
            sample = Sample(self.model, {}) if self.settings.tp_plan else self._short_sample
            plan = plan_at(sample.model, self.settings, layout, by_values)
            self._plans[key] = sample.for_all_blocks(plan)
        return self._plans[key]

    def state(self, layout: Layout) -> State:
        """Return what the first rank holds at rest."""
        if layout not in self._states:
            cuts, _ = planned_cuts(self.model, self.plan(layout))
            options = self.settings.engine_options(self.autocast)
            self._states[layout] = state_at(self.model, cuts, layout, options, self.moments)
        return self._states[layout]

    def choose_step(self, steps: Mapping[str, Step], samples: int) -> str:
        """Take the first of these steps that runs on one device, and return its name.

        Raises:
            CannotTrace: If none does.
        """
        errors = {}
        samples_of_model = self._short_sample, whole_sample(self.model)
        for name, step in steps.items():
            for sample in samples_of_model:  # Code that counts its blocks needs all of them.
                self._tracer = Tracer(self.model, sample, step, self.autocast, self.on_gpu)
                try:
                    trace = self._tracer.trace(Layout(1, 1), Plan(1), Settings(), samples, {})
                except CannotTrace as error:
                    errors[name] = str(error)
                else:
                    works = [event.work for event in trace.events]
                    self.flops_of_sample = sum(w.half_flops + w.full_flops for w in works) / samples
                    return name
        raise CannotTrace("\n".join(f"{name}: {error}" for name, error in errors.items()))

    def estimate(self, choice: Choice) -> Estimate:
        """Return the estimate for a choice, with the step that `choose_step` took.

        Raises:
            ValueError: If the strategy would refuse the choice, or its step cannot be traced.
        """
        settings, accumulation = choice.settings, choice.accumulation
        if _is_automatic(settings.activation_checkpointing):
            return self._with_least_recomputation(choice)
        state, events = self.state(choice.layout), self.trace(choice).events
        offloads = settings.cpu_offload and self.on_gpu
        conditions = Conditions(
            self.hardware, settings.resident_bytes, accumulation, offloads, self.steps_all_at_once
        )
        saved = next(event.live for event in events if event.kind is Kind.LOSS)
        return Estimate(choice, *dry_run(state, events, conditions), saved)

    def _with_least_recomputation(self, choice: Choice) -> Estimate:
        """Lies between no recomputation and that of all blocks, by the share that must be."""

        def estimate_with(setting: bool) -> Estimate:
            settings = replace(choice.settings, activation_checkpointing=setting)
            return self.estimate(choice._replace(settings=settings))._replace(choice=choice)

        none = estimate_with(False)
        if none.memory.total <= self.room or not (blocks := len(stacked_layers(self.model))):
            return none
        full = estimate_with(True)
        if full.memory.total >= self.room:
            return full
        needed = (none.memory.total - self.room) / (none.memory.total - full.memory.total)
        share = math.ceil(needed * blocks) / blocks

        def between(low: float, high: float) -> float:
            return low + share * (high - low)

        memory = Memory(*map(int, map(between, none.memory, full.memory)))
        sent = {role: between(none.sent[role], full.sent[role]) for role in none.sent}
        time = Time(*map(between, none.time, full.time))
        return Estimate(choice, memory, sent, time, full.saved_activations)

    def trace(self, choice: Choice) -> Trace:
        """Return the trace of one of the choice's batches. It raises as `estimate` does."""
        state, layout = self.state(choice.layout), replace(choice.layout, dp=1, replicas=1)
        options = {name: getattr(choice.settings, name) for name in TRACED_OPTIONS}
        dtypes = {name: share.sent_as for name, share in state.shares.items() if share.sent_as}
        key = layout, choice.samples, *options.values(), bool(dtypes)
        if key not in self._traces:
            plan = self.plan(layout)
            trace = self._tracer.trace(layout, plan, Settings(**options), choice.samples, dtypes)
            self._traces[key] = trace
            self.has_read_values |= trace.has_read_values
        return self._traces[key]


def _is_automatic(checkpointing: object) -> bool:
    return checkpointing == "auto"
