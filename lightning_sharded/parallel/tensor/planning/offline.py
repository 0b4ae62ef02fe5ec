"""Checking a plan in one process, with a thread for each tensor-parallel rank."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from torch import nn

from lightning_sharded.comm.mesh import Axis
from lightning_sharded.comm.upstream import gloo_group
from lightning_sharded.parallel.tensor.checking.conditions import CheckGroup
from lightning_sharded.parallel.tensor.plan import Block, Plan, Style
from lightning_sharded.parallel.tensor.planning.resolve import (
    Checker,
    find_adaptation,
    resolve_with,
)

CPU = torch.device("cpu")


def resolve_offline(model: nn.Module, user_plan: Mapping[str, Style], tp: int) -> Plan:
    """As `resolve_plan`, with no process group. It holds one block for each rank."""
    return resolve_with(model, user_plan, tp, CPU, checker_in_threads(model, tp))


def checker_in_threads(model: nn.Module, ranks: int) -> Checker:
    """Return a checker that splits a block among so many threads."""

    def verdicts_on(block: Block) -> list[Block]:
        store = dist.HashStore()

        def as_rank(rank: int) -> Block:
            group = gloo_group(store, rank, ranks)
            return find_adaptation(
                model, block, CheckGroup(Axis(group, group), CPU, shares_generators=True)
            )

        with ThreadPoolExecutor(ranks) as threads:
            return list(threads.map(as_rank, range(ranks)))

    return verdicts_on
