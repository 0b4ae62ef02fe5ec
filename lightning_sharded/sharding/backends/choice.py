"""The backends by name, and whether a model needs one."""

from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.sharding.backends.fsdp2.unit import FSDP2Engine
from lightning_sharded.sharding.backends.zero3.unit import Zero3Engine
from lightning_sharded.sharding.options import EngineOptions
from lightning_sharded.sharding.units.engine import Engine
from lightning_sharded.tensors.whole.proxies import LogicalTensor

ENGINES: dict[str, type[Engine]] = {"fsdp2": FSDP2Engine, "zero3": Zero3Engine}


def parallelizes_itself(model: nn.Module) -> bool:
    """Whether `configure_model` used the device mesh, as `ModelParallelStrategy` asks it to."""
    for name, parameter in model.named_parameters():
        if isinstance(parameter, LogicalTensor):
            raise ValueError(
                f"{name} was sharded as part of another LightningModule. Build the new module "
                "from fresh layers, and load the weights from a checkpoint."
            )
    return any(isinstance(p, DTensor) for p in model.parameters()) or any(
        isinstance(module, FSDPModule) for module in model.modules()
    )


def needs_sharding(model: nn.Module, name: str, mesh: Mesh, options: EngineOptions) -> bool:
    """Whether we shard the model. Raises a ValueError if the engine cannot leave it as it is."""
    if not parallelizes_itself(model):
        return mesh.layout.world_size > 1 or options.cpu_offload
    if not ENGINES[name].allows_own_parallelism:
        raise ValueError(
            f'The module parallelizes itself with DTensor or fully_shard, which engine="{name}" '
            'cannot shard. Use engine="fsdp2", or leave the parallelism to the strategy.'
        )
    return False
