"""What is refused or changed in a model before it is sharded."""

import zlib

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from lightning_sharded.comm.agreement import gather_objects, values_agree
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.parallel.tensor.checking.probe import given_inputs
from lightning_sharded.tensors.shards import shares_memory_with
from lightning_sharded.tensors.upstream import tree_map_only


def require_same_model(model: nn.Module, mesh: Mesh) -> None:
    """Raise a ValueError on all ranks unless they built the same model. A collective."""
    tensors = [*model.named_parameters(), *model.named_buffers()]
    own = [f"{name} {tuple(tensor.shape)} {tensor.dtype}" for name, tensor in tensors]
    aliases = ((name, shares_memory_with(tensor)) for name, tensor in tensors)
    own += [f"{name} in the memory of {other}" for name, other in aliases if other]
    if values_agree(zlib.crc32(repr(own).encode()), mesh.world.control):
        return
    first, *others = gather_objects(own, mesh.world.control)
    rank, other = next((r, o) for r, o in enumerate(others, start=1) if o != first)
    pairs = zip([*first, "nothing"], [*other, "nothing"], strict=False)
    found, instead = next(pair for pair in pairs if pair[0] != pair[1])
    raise ValueError(
        f"The ranks built different models: rank 0 has {found} where rank {rank} has {instead}. "
        "Build the same layers in the same order on every rank."
    )


def shape_lazy_modules(model: nn.Module, mesh: Mesh) -> None:
    """Run the model once on its example input, if it has one and a lazy module."""
    if mesh.layout.world_size == 1 or not any(map(is_lazy, model.parameters())):
        return
    if (call := next(given_inputs(model), None)) is None:
        return
    device = next(model.parameters()).device
    args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to(device), (call.args, call.kwargs))
    modes = {module: module.training for module in model.modules()}
    with torch.no_grad():
        model.eval()(*args, **kwargs)
    for module, was_training in modes.items():
        module.training = was_training


def require_shardable(model: nn.Module, mesh: Mesh) -> None:
    """Raise a ValueError that names the first layer that cannot be sharded."""
    if mesh.layout.world_size == 1:
        return
    for name, module in model.named_modules():
        problem = None
        if any(map(is_lazy, module.parameters(recurse=False))):
            problem = (
                "is a lazy module with no shape yet. Give the model an example_input_array that "
                "reaches it, or run it once"
            )
        elif isinstance(module, nn.Embedding | nn.EmbeddingBag):
            if module.sparse:
                problem = "has sparse gradients, which cannot be sharded. Set sparse=False"
            elif module.max_norm is not None and mesh.distinct_batches.size > 1:
                problem = "rewrites the rows that each rank reads. Set max_norm=None"
        elif isinstance(module, torch.jit.ScriptModule):
            problem = "is TorchScript, whose weights cannot be swapped. Use the plain module"
        if problem is not None:
            raise ValueError(f"{name} {problem}.")
