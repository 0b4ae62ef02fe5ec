"""The public `grad_norm`."""

import torch
from torch import Tensor, nn

from lightning_sharded.optim.clipping import gradient_norms
from lightning_sharded.runtime.sharded_model import sharded_model_around


def grad_norm(
    module: nn.Module, norm_type: float | str = 2, group_separator: str = "/"
) -> dict[str, Tensor]:
    """The norm of each gradient and of all together, under the keys that Lightning's gives.

    Call it on all ranks. It takes one collective, however many parameters there are.
    """
    order = float(norm_type)
    if order <= 0:
        raise ValueError(f'norm_type={norm_type!r} is not a norm. Use a positive number or "inf".')
    names = {id(parameter): name for name, parameter in module.named_parameters()}
    sharded = sharded_model_around(module)
    if sharded is None:
        grads = {names[id(p)]: p.grad for p in module.parameters() if p.grad is not None}
        norms = {
            name: torch.linalg.vector_norm(grad.float(), order) for name, grad in grads.items()
        }
    else:
        engine = sharded.engine
        with engine.writing("a gradient norm"):
            shards = engine.gradient_shards(module.parameters())
            values = gradient_norms(engine, shards, order).unbind() if shards else ()
        norms = {names[id(s.parameter)]: norm for s, norm in zip(shards, values, strict=True)}
    result = {f"grad_{order}_norm{group_separator}{name}": norm for name, norm in norms.items()}
    if norms:
        total = torch.linalg.vector_norm(torch.stack(list(norms.values())), order)
        result[f"grad_{order}_norm_total"] = total
    return result
