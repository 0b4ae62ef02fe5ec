"""Gradient hooks, which get what they get on one device: the whole gradient of the global batch.

That exists only once a backward pass has ended. So autograd calls a hook's placeholder, and the
hook runs after the reductions.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_sharded.comm.lockstep.labels import Label
from lightning_sharded.sharding.units.unit import add_gradient
from lightning_sharded.sharding.weights.weight import runs_on_each_rank, weight_of
from lightning_sharded.tensors.lazy import materialized
from lightning_sharded.tensors.replicas import average_gradients
from lightning_sharded.tensors.rules import Rules
from lightning_sharded.tensors.shards import take_share
from lightning_sharded.tensors.upstream import (
    accumulation_hooks,
    as_plain_tensors,
    gradient_hooks,
    local_of,
)
from lightning_sharded.tensors.whole.access import ShardAccess
from lightning_sharded.tensors.whole.proxies import LogicalTensor, values_of

RULES = Rules()


@dataclass
class _Postponed:
    hook: Callable[[Tensor], Any]

    def __call__(self, _: Tensor) -> None:
        return None


@RULES.add("register_hook register_post_accumulate_grad_hook")
def _register(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if weight_of(args[0]) is None:
        return NotImplemented
    with as_plain_tensors():
        handle = func(*args, **kwargs)
        postpone_hooks(args[0])
    return handle


def postpone_hooks(parameter: Tensor) -> bool:
    """Hold the user's hooks on the parameter back from autograd. Return whether it has any."""
    found = False
    for hooks in (gradient_hooks(parameter), accumulation_hooks(parameter)):
        for handle, hook in hooks.items():
            if not runs_on_each_rank(hook):
                hooks[handle] = hook if isinstance(hook, _Postponed) else _Postponed(hook)
                found = True
    return found


def _users_hooks(hooks: dict[int, Any]) -> list[Callable[[Tensor], Any]]:
    return [hook.hook for hook in hooks.values() if isinstance(hook, _Postponed)]


def run_gradient_hooks(parameter: Tensor, grad: Tensor) -> Tensor:
    """Run the user's hooks on a whole gradient, and return what they make of it."""
    for hook in _users_hooks(gradient_hooks(parameter)):
        changed = hook(grad)
        if changed is not None and (changed.shape, changed.dtype) != (grad.shape, grad.dtype):
            raise RuntimeError(f"The hook {hook} has changed the shape or dtype of a gradient.")
        grad = grad if changed is None else changed
    return grad


class GradientPass:
    """One backward pass. It keeps the gradients that hooks await apart from earlier ones.

    So it does for `unowned` parameters: sharded ones in no unit, to which autograd gives a whole
    gradient of this rank's batch. All ranks must make one, with the same parameters.
    """

    def __init__(
        self, access: ShardAccess, hooked: Sequence[Tensor], unowned: Sequence[Tensor]
    ) -> None:
        self._access, self._hooked, self._unowned = access, hooked, unowned
        self.has_hooks = bool(hooked or unowned)  # or other work after the reductions
        with as_plain_tensors():
            self._earlier = {parameter: parameter.grad for parameter in (*hooked, *unowned)}
            for parameter in self._earlier:
                parameter.grad = None

    def abandon(self) -> None:
        """Put the earlier gradients back, in place of this pass's."""
        with as_plain_tensors():
            for parameter, earlier in self._earlier.items():
                parameter.grad = earlier

    @torch.no_grad()
    def average_unowned(self) -> None:
        """Average and shard the gradients of parameters in no unit, one at a time. A collective."""
        mesh = self._access.mesh
        with as_plain_tensors():
            for parameter in (p for p in self._unowned if p.requires_grad):
                holder = torch.empty(
                    parameter.shape, dtype=parameter.dtype, device=parameter.device
                )
                if (grad := parameter.grad) is not None:
                    holder.grad = materialized(grad).to(parameter.device)
                average_gradients(
                    [holder.requires_grad_()], mesh.gradient_average.group, mesh.device
                )
                if holder.grad is not None:
                    parameter.grad = take_share(parameter, holder.grad)

    def finish(self, parameters: Collection[Tensor]) -> None:
        """Run the hooks and accumulate, once all is reduced.

        `parameters` are all of the model's.
        """
        with as_plain_tensors():
            self._access.end_write([values_of(parameter.grad) for parameter in parameters])
            new = {p: p.grad for p in self._earlier if p.grad is not None}
        if not self._earlier:
            return
        self.abandon()
        # Last first, which is about the order of one device.
        hooked = [parameter for parameter in reversed(self._hooked) if parameter in new]
        with torch.no_grad():
            shares = {parameter: local_of(grad) for parameter, grad in new.items()}
            for parameter in hooked:
                if _users_hooks(gradient_hooks(parameter)):
                    whole = run_gradient_hooks(parameter, materialized(new[parameter]))
                    shares[parameter] = local_of(take_share(parameter, materialized(whole)))
            self._accumulate(shares, parameters)
            for parameter in hooked:
                for hook in _users_hooks(accumulation_hooks(parameter)):
                    hook(parameter)

    def _accumulate(self, shares: dict[Tensor, Tensor], parameters: Collection[Tensor]) -> None:
        self._access.barrier(Label.GRADIENT_HOOKS_END)
        with as_plain_tensors():
            for parameter, share in shares.items():
                add_gradient(parameter, share)
            self._earlier = {}
            self._access.end_write([values_of(parameter.grad) for parameter in parameters])


def is_in_no_unit(parameter: Tensor) -> bool:
    """Whether the parameter is sharded, but no working tensor collects its gradient."""
    weight = weight_of(parameter)
    return isinstance(parameter, LogicalTensor) and (weight is None or not weight.is_attached)
