"""The memory and traffic of one way to run a job."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from lightning_sharded.advisor.dry_run import Conditions, Memory, dry_run
from lightning_sharded.advisor.plans import can_check_by_values, plan_at
from lightning_sharded.advisor.sample import Sample, short_sample, whole_sample
from lightning_sharded.advisor.state import State, state_at
from lightning_sharded.advisor.trace import CannotTrace, Step, Trace, Tracer
from lightning_sharded.advisor.traffic import bytes_sent
from lightning_sharded.comm.layout import Layout, Role
from lightning_sharded.parallel.tensor.apply import planned_cuts
from lightning_sharded.parallel.tensor.plan import Plan
from lightning_sharded.runtime.options.settings import Settings


class Choice(NamedTuple):
    """One way to run a job."""

    layout: Layout
    settings: Settings  # Its sizes do not count.
    samples: int  # in one rank's batch
    accumulation: int  # batches in one optimizer step


class Estimate(NamedTuple):
    """What the first rank holds at its peak, and sends and computes in one optimizer step."""

    choice: Choice
    memory: Memory
    sent: dict[Role, float]
    flops: int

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
    """

    model: nn.Module
    settings: Settings
    autocast: torch.dtype | None
    moments: Mapping[nn.Parameter, int]
    on_gpu: bool
    steps_all_at_once: bool

    def __post_init__(self) -> None:
        self.has_read_values = False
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
                    self._tracer.trace(Layout(1, 1), Plan(1), Settings(), samples, {})
                except CannotTrace as error:
                    errors[name] = str(error)
                else:
                    return name
        raise CannotTrace("\n".join(f"{name}: {error}" for name, error in errors.items()))

    def estimate(self, choice: Choice) -> Estimate:
        """Return the estimate for a choice, with the step that `choose_step` took.

        Raises:
            ValueError: If the strategy would refuse the choice, or its step cannot be traced.
        """
        settings, accumulation = choice.settings, choice.accumulation
        state = self.state(choice.layout)
        trace = self._trace(choice, state)
        offloads = settings.cpu_offload and self.on_gpu
        budget = settings.resident_bytes
        conditions = Conditions(budget, accumulation, offloads, self.steps_all_at_once)
        outcome = dry_run(state, trace.events, conditions)
        sent = bytes_sent(state, outcome, trace.events, accumulation)
        flops = accumulation * sum(event.flops for event in trace.events)
        return Estimate(choice, outcome.peak, sent, flops)

    def _trace(self, choice: Choice, state: State) -> Trace:
        settings, layout = choice.settings, replace(choice.layout, dp=1, replicas=1)
        dtypes = {name: share.sent_as for name, share in state.shares.items() if share.sent_as}
        options = settings.activation_checkpointing, settings.sequence_parallel
        key = layout, choice.samples, *options, settings.split_logits, bool(dtypes)
        if key not in self._traces:
            plan = self.plan(layout)
            trace = self._tracer.trace(layout, plan, settings, choice.samples, dtypes)
            self._traces[key] = trace
            self.has_read_values |= trace.has_read_values
        return self._traces[key]
