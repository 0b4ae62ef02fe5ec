"""What the Trainer's strategy and Fabric's have in common."""

from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.plugins.collectives.torch_collective import default_pg_timeout
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins import CheckpointIO, ClusterEnvironment, Precision

from lightning_sharded.comm.layout import Layout, Role
from lightning_sharded.integrations.trainer import guards
from lightning_sharded.runtime.options.settings import Settings


class Sharded2DStrategyBase:
    """Put it before a `DDPStrategy`. `lightning_sharded.Sharded2DStrategy` has the arguments."""

    _layout: Layout
    _precision_argument = "precision_plugin"  # as that `DDPStrategy` names it

    def __init__(
        self,
        *,
        tensor_parallel_size: int | str = "auto",
        data_parallel_size: int | str = "auto",
        context_parallel_size: int = 1,
        replicate_size: int = 1,
        engine: str = "fsdp2",
        tp_plan: dict[str, str] | str = "auto",
        sequence_parallel: bool = False,
        activation_checkpointing: bool | list[str] | str = False,
        memory_limit: int | float | str | None = None,
        compile: bool = False,
        cpu_offload: bool = False,
        activation_offload: bool = False,
        split_logits: bool = False,
        skip_padding: bool = False,
        resident_bytes: int | float | str = "auto",
        deepspeed_config: dict[str, Any] | str | Path | None = None,
        loss_weight: str | bool | Callable[[Any], Any] | None = None,
        seed_per_rank: bool = True,
        local_batchnorm: bool = False,
        global_batch_size: int | None = None,
        timeout: timedelta | int | float | str | None = default_pg_timeout,
        process_group_backend: str | None = None,
        start_method: str = "popen",
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
    ) -> None:
        self.settings = Settings.checked(
            dp=data_parallel_size,
            tp=tensor_parallel_size,
            cp=context_parallel_size,
            replicate_size=replicate_size,
            engine=engine,
            tp_plan=tp_plan,
            sequence_parallel=sequence_parallel,
            activation_checkpointing=activation_checkpointing,
            memory_limit=memory_limit,
            compile=compile,
            cpu_offload=cpu_offload,
            activation_offload=activation_offload,
            split_logits=split_logits,
            skip_padding=skip_padding,
            resident_bytes=resident_bytes,
            deepspeed_config=deepspeed_config,
            timeout=timeout,
            loss_weight=loss_weight,
            seed_per_rank=seed_per_rank,
            local_batchnorm=local_batchnorm,
            global_batch_size=global_batch_size,
        )
        self._given: dict[str, Any] = {  # The Trainer fills in those that are None.
            "accelerator": accelerator,
            "parallel_devices": parallel_devices,
            "cluster_environment": cluster_environment,
            "checkpoint_io": checkpoint_io,
            "precision_plugin": precision_plugin,
        }
        plugins = dict(self._given)
        plugins[self._precision_argument] = plugins.pop("precision_plugin")
        super().__init__(  # type: ignore[call-arg]
            **plugins,
            process_group_backend=process_group_backend,
            timeout=self.settings.timeout,
            start_method=guards.checked_start_method(start_method),
        )

    def _settle_layout(self, nodes: int, node_size: int) -> None:
        self._layout = self.settings.layout(nodes * node_size, node_size)

    def _sampler_arguments(self, rank: int) -> dict[str, Any]:
        role, layout = Role.DISTINCT_BATCHES, self._layout
        return {"num_replicas": layout.size(role), "rank": layout.index(role, rank)}
