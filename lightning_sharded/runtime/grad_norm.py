"""The public `grad_norm`."""

import torch
from torch import Tensor, nn

from lightning_sharded.comm.lockstep.labels import Label
from lightning_sharded.optim.clipping import gradient_norms
from lightning_sharded.runtime.sharded_model import sharded_model_around


def grad_norm(
    module: nn.Module, norm_type: float | str = 2, group_separator: str = "/"
) -> dict[str, Tensor]:
    """Compute the norm of each gradient and of all together, as Lightning's `grad_norm` does.

    All ranks must call it, for example in `on_before_optimizer_step`. It takes one collective,
    however many parameters there are. It also works on a model that is not sharded.

    Args:
        module: The LightningModule, or any module in it.
        norm_type: The p of the p-norm: a positive number, or `"inf"`. The default is 2.
        group_separator: What comes before a parameter's name in its key. The default is `"/"`.

    Returns:
        A dict for `self.log_dict`, with keys such as `"grad_2.0_norm/net.output.weight"` and
            `"grad_2.0_norm_total"`. Parameters with no gradient are left out.

    Raises:
        ValueError: If `norm_type` is not positive.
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
        manager = sharded.manager
        with manager.writing(Label.GRADIENT_NORM):
            shards = manager.gradient_shards(module.parameters())
            values = gradient_norms(manager, shards, order).unbind() if shards else ()
        norms = {names[id(s.parameter)]: norm for s, norm in zip(shards, values, strict=True)}
    result = {f"grad_{order}_norm{group_separator}{name}": norm for name, norm in norms.items()}
    if norms:
        total = torch.linalg.vector_norm(torch.stack(list(norms.values())), order)
        result[f"grad_{order}_norm_total"] = total
    return result
