"""Proving a plan in one process, with a thread for each tensor-parallel rank."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from torch import nn

from lightning_sharded.mesh import Axis
from lightning_sharded.tensor_parallel.laboratory import Bench
from lightning_sharded.tensor_parallel.plan import Block, Plan, Style
from lightning_sharded.tensor_parallel.resolve import prove, resolve_with
from lightning_sharded.upstream import gloo_group

CPU = torch.device("cpu")


def resolve_offline(model: nn.Module, user_plan: Mapping[str, Style], tp: int) -> Plan:
    """Needs no process group. It holds one block for each rank."""

    def verdicts_on(block: Block) -> list[Block]:
        store = dist.HashStore()

        def as_rank(rank: int) -> Block:
            group = gloo_group(store, rank, tp)
            return prove(model, block, Bench(Axis(group, group), CPU, shares_generators=True))

        with ThreadPoolExecutor(tp) as threads:
            return list(threads.map(as_rank, range(tp)))

    return resolve_with(model, user_plan, tp, CPU, verdicts_on)
