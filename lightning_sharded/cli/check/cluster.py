"""The devices and nodes that `check` runs on, and the Trainers for them."""

import os
import socket
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment

from lightning_sharded.integrations.trainer.strategy import Sharded2DStrategy

TIMEOUT = timedelta(minutes=2)
RANKS_ON_ONE_DEVICE = 4  # the fewest with both axes at work


@dataclass(frozen=True)
class Cluster:
    """`devices` has an entry for each rank of a node. Ranks may share a device."""

    accelerator: Any
    devices: list[torch.device]
    nodes: int

    @classmethod
    def found(cls, accelerator: str, ranks_per_node: int | None) -> "Cluster":
        """Return what torchrun or SLURM has started, or else what this machine has.

        Raises a ValueError if that does not fit the arguments.
        """
        gpus = torch.cuda.device_count() if accelerator != "cpu" else 0
        if accelerator == "cuda" and not gpus:
            raise ValueError("torch finds no GPU here. Use --accelerator cpu, or fix the driver.")
        started, nodes = _started_ranks()
        if started and ranks_per_node not in (None, started):
            raise ValueError(
                f"--devices is {ranks_per_node}, and the launcher has started {started} ranks on "
                "each node. Leave --devices out."
            )
        count = started or ranks_per_node or (gpus if gpus > 1 else RANKS_ON_ONE_DEVICE)
        if not gpus:
            return cls("cpu", [torch.device("cpu")] * count, nodes)
        if gpus < count and SLURMEnvironment.detect():
            raise ValueError(
                f"SLURM has started {count} ranks on each node, and shows this one {gpus} GPUs. "
                "Lightning needs to see all of a node's: use --gpus-per-node, not --gpus-per-task."
            )
        if gpus < count:  # NCCL allows a GPU only once on a host, so each rank poses as a host.
            rank = os.environ.get("LOCAL_RANK", "0")
            os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-{rank}"
        return cls("cuda", [torch.device("cuda", rank % gpus) for rank in range(count)], nodes)

    @property
    def world_size(self) -> int:
        """The number of all ranks."""
        return len(self.devices) * self.nodes

    def trainer(self, tp: int = 1, engine: str = "fsdp2", cp: int = 1, **options: Any) -> Trainer:
        """Return a quiet Trainer on all ranks, with these sizes and this engine."""
        strategy = Sharded2DStrategy(
            tensor_parallel_size=tp,
            context_parallel_size=cp,
            engine=engine,
            parallel_devices=self.devices,
            timeout=TIMEOUT,
        )
        return Trainer(
            strategy=strategy,
            accelerator=self.accelerator,
            num_nodes=self.nodes,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            num_sanity_val_steps=0,
            **options,
        )


def _started_ranks() -> tuple[int | None, int]:
    """The ranks on each node and the nodes, by torchrun or srun."""
    if "LOCAL_WORLD_SIZE" in os.environ:
        per_node = int(os.environ["LOCAL_WORLD_SIZE"])
        return per_node, int(os.environ["WORLD_SIZE"]) // per_node
    if SLURMEnvironment.detect():
        nodes = int(os.environ.get("SLURM_NNODES", 1))
        return int(os.environ["SLURM_NTASKS"]) // nodes, nodes
    return None, 1
