"""Which engine a model gets."""

from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from lightning_sharded.engines.base import Engine, EngineOptions
from lightning_sharded.engines.fsdp2.as_found import AsFoundEngine
from lightning_sharded.engines.fsdp2.engine import FSDP2Engine
from lightning_sharded.engines.fsdp2.logical import LogicalTensor
from lightning_sharded.mesh import Mesh

ENGINES = ("fsdp2",)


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


def create_engine(name: str, model: nn.Module, mesh: Mesh, options: EngineOptions) -> Engine:
    """Shard the model. A collective."""
    if mesh.layout.world_size == 1 or parallelizes_itself(model):
        return AsFoundEngine(model, mesh)
    return FSDP2Engine(model, mesh, options)
