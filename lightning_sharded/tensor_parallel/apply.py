"""Splitting a model as its plan says."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from lightning_sharded.forwards import wrap_forward
from lightning_sharded.mesh import Mesh
from lightning_sharded.tensor_parallel.blocks import kind_of
from lightning_sharded.tensor_parallel.check import (
    Disproved,
    UnusableInput,
    check_block,
    laboratory,
)
from lightning_sharded.tensor_parallel.layers import (
    install_split_layers,
    own_part,
    split_parameters_of,
)
from lightning_sharded.tensor_parallel.plan import Block, Plan
from lightning_sharded.tensor_parallel.probe import Call
from lightning_sharded.tensor_parallel.resolve import refusal_error
from lightning_sharded.tensor_parallel.shared import is_marked, mark_of, set_mark
from lightning_sharded.tensor_parallel.twin import make_twin


def apply_plan(model: nn.Module, plan: Plan, mesh: Mesh) -> dict[nn.Parameter, int]:
    """Leave each split parameter with this rank's part. Return the dimension that each lost."""
    blocks = [(model.get_submodule(b.path), b) for b in plan.blocks if b.refusal is None]
    dims = {p: dim for pair in blocks for p, dim in split_parameters_of(*pair).items()}
    late_checks: dict[object, _LateCheck] = {}
    checks = []
    for module, block in blocks:  # before any block changes, since one may hold another
        if not block.proved:
            kind = kind_of(module, block)
            if kind not in late_checks:
                late_checks[kind] = _LateCheck(module, block, mesh)
            checks.append((module, late_checks[kind].add(module, block, dims)))
    for module, block in blocks:
        install_split_layers(module, block, mesh.tp.group)
        for name in block.summed:
            set_mark(module.get_parameter(name), "sum", mesh.tp.group)
    for module, check in checks:
        wrap_forward(module, check)
    for parameter, dim in dims.items():
        parameter.data = own_part(parameter, dim, mesh.tp.group)
    return dims


class _LateCheck:
    """Proves, on the first real batch, a kind of block that no probe could reach."""

    def __init__(self, module: nn.Module, block: Block, mesh: Mesh) -> None:
        self._whole = make_twin(module, lambda weight: weight.to("meta"))
        self._mesh = mesh
        self._members: list[tuple[Block, dict[str, Any]]] = []
        self._checked_without_gradients = False

    def add(self, module: nn.Module, block: Block, dims: dict[nn.Parameter, int]) -> Any:
        # Until the check finds which of these are sums, a mean keeps all ranks' collectives alike.
        marks = {}
        for name, parameter in module.named_parameters():
            if parameter not in dims:
                if not is_marked(parameter):
                    set_mark(parameter, "mean", self._mesh.tp.group)
                marks[name] = mark_of(parameter)
        self._members.append((block, marks))
        return partial(self._around, block)

    def _around(
        self, block: Block, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        # Only a call with gradients shows which inputs need one, so such a call has the last word.
        if not block.proved and (torch.is_grad_enabled() or not self._checked_without_gradients):
            self._check(block, Call(args, kwargs), final=torch.is_grad_enabled())
        return forward(*args, **kwargs)

    def _check(self, block: Block, call: Call, final: bool) -> None:
        try:
            with laboratory(self._mesh.device):
                summed = check_block(self._whole, block, call, self._mesh)
        except (Disproved, UnusableInput) as failure:
            reason = (
                f"on the first batch, {failure} (with an example_input_array on the "
                "LightningModule, this is found at start-up, where a guess can fall back)"
            )
            raise refusal_error(block, reason, self._mesh.layout.tp) from None
        self._checked_without_gradients = True
        for member, marks in self._members:
            member.summed, member.proved = summed, final
            for name in summed:
                marks[name].reduce = "sum"
