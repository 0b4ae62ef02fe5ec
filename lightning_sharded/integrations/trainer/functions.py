"""The public functions that work with a LightningModule."""

import io
import os
from typing import Any, TypeVar

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch import Tensor, nn

from lightning_sharded.checkpoint.read import open_checkpoint
from lightning_sharded.checkpoint.storage.location import Location
from lightning_sharded.checkpoint.stored import loaded
from lightning_sharded.checkpoint.tree import map_leaves
from lightning_sharded.integrations.trainer.sharded_model import engine_of
from lightning_sharded.optim.clipping import gradient_norms

M = TypeVar("M", bound=LightningModule | LightningDataModule)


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
    engine = engine_of(module)
    if engine is None:
        grads = {names[id(p)]: p.grad for p in module.parameters() if p.grad is not None}
        norms = {
            name: torch.linalg.vector_norm(grad.float(), order) for name, grad in grads.items()
        }
    else:
        with engine.writing("a gradient norm"):
            shards = engine.gradient_shards(module.parameters())
            values = gradient_norms(engine, shards, order).unbind() if shards else ()
        norms = {names[id(s.parameter)]: norm for s, norm in zip(shards, values, strict=True)}
    result = {f"grad_{order}_norm{group_separator}{name}": norm for name, norm in norms.items()}
    if norms:
        total = torch.linalg.vector_norm(torch.stack(list(norms.values())), order)
        result[f"grad_{order}_norm_total"] = total
    return result


def load_from_checkpoint(cls: type[M], path: str | os.PathLike[str], **kwargs: Any) -> M:
    """As `cls.load_from_checkpoint`, for any checkpoint that we read. Needs no process group."""
    weights_only = kwargs.pop("weights_only", None) is not False
    buffer = io.BytesIO()
    checkpoint = open_checkpoint(Location.of(path), weights_only)
    checkpoint.pop("optimizer_states", None)
    torch.save(map_leaves(lambda _, value: loaded(value), checkpoint), buffer)
    del checkpoint
    buffer.seek(0)
    module: Any = cls.load_from_checkpoint(buffer, weights_only=weights_only, **kwargs)
    return module
