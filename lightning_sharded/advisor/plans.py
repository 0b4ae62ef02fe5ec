"""A layout's plan, also for blocks that are too large to check on this machine."""

import contextlib

from torch import nn

from lightning_sharded.advisor.absent_ranks import absent_axis
from lightning_sharded.advisor.shape_only import ShapeOnlyMode
from lightning_sharded.comm.layout import Layout
from lightning_sharded.parallel.context.planning import with_exchanges
from lightning_sharded.parallel.tensor.checking.conditions import CheckGroup
from lightning_sharded.parallel.tensor.plan import Plan
from lightning_sharded.parallel.tensor.planning.offline import CPU, checker_in_threads
from lightning_sharded.parallel.tensor.planning.resolve import (
    Checker,
    find_adaptation,
    resolve_with,
)
from lightning_sharded.runtime.options.settings import Settings
from lightning_sharded.sharding.units.grouping import choose_units

# A check by values holds the largest layer once for each rank, in fp32, and its gradient.
MOST_CHECKED_ELEMENTS = 2**26


def can_check_by_values(model: nn.Module, layout: Layout) -> bool:
    """Whether a check with real numbers is quick, and fits in a small machine."""
    sizes = (
        sum(parameter.numel() for member in members for parameter in member.parameters(False))
        for members in choose_units(model).values()
    )
    return max(sizes, default=0) * layout.cp * layout.tp <= MOST_CHECKED_ELEMENTS


def plan_at(model: nn.Module, settings: Settings, layout: Layout, by_values: bool) -> Plan:
    """Return the plan that a run would find, or raise the PlanError that it would.

    Without `by_values`, a block passes if it runs split and its results have the right shapes.
    """
    checker = checker_in_threads if by_values else _checker_by_shapes
    with contextlib.nullcontext() if by_values else ShapeOnlyMode():
        plan = resolve_with(model, settings.tp_plan, layout.tp, CPU, checker(model, layout.tp))
        if layout.cp == 1:
            return plan
        among_all_peers = checker(model, layout.cp * layout.tp)
        return with_exchanges(model, plan, settings.tp_plan, layout, CPU, among_all_peers)


def _checker_by_shapes(model: nn.Module, ranks: int) -> Checker:
    group = CheckGroup(absent_axis(ranks), CPU, shares_generators=True)
    return lambda block: [find_adaptation(model, block, group)]
