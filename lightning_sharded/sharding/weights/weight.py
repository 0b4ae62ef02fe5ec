"""The link between the parameter that the user holds and the tensor that its layer uses."""

import functools
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_sharded.comm.lockstep.labels import Label
from lightning_sharded.comm.lockstep.protocol import Request
from lightning_sharded.sharding.gradients.backward import Backward
from lightning_sharded.sharding.scheduler import GatherScheduler
from lightning_sharded.sharding.units.unit import State, Unit, add_gradient
from lightning_sharded.sharding.weights.working import CURRENT, WorkingParameter
from lightning_sharded.tensors.cuts import Cut
from lightning_sharded.tensors.replicas import broadcast_from_first
from lightning_sharded.tensors.rules import Rules
from lightning_sharded.tensors.upstream import as_plain_tensors, gradient_hooks
from lightning_sharded.tensors.whole.access import ShardAccess, Values
from lightning_sharded.tensors.whole.functions import WEIGHT
from lightning_sharded.tensors.whole.proxies import LogicalTensor
from lightning_sharded.tensors.whole.upstream import plain_data, storage_users

RULES = Rules()


class Weights:
    """All of one model's weights, and the parts of the engine that they call."""

    def __init__(self, access: ShardAccess, scheduler: GatherScheduler, backward: Backward) -> None:
        self.access, self.scheduler, self.backward = access, scheduler, backward
        self.all: list[Weight] = []
        self.detached: dict[Weight, None] = {}
        self.resized: dict[Weight, None] = {}  # since `share_resized`
        self.written: set[Weight] = set()  # in no unit, by their layers, since `take_written`
        self.around_compiled: Callable[[], AbstractContextManager[None]] = nullcontext

    def take_written(self) -> tuple[int, ...]:
        """Return the indices of the weights that may now differ between ranks, as after ActNorm."""
        written, self.written = self.written, set()
        return tuple(i for i, weight in enumerate(self.all) if weight in written) if written else ()

    def share_written(self, everyones: Sequence[Sequence[int]]) -> None:
        """Give each the values of the first data-parallel rank that has it here. A collective."""
        mesh = self.access.mesh
        for index in sorted(set().union(*everyones)):
            source = next(rank for rank, own in enumerate(everyones) if index in own)
            shard = self.all[index].shard.data
            shared = shard.to(mesh.device, copy=True).contiguous()
            dist.broadcast(
                shared.view(-1).view(torch.uint8),
                group=mesh.distinct_batches.group,
                group_src=source,
            )
            shard.copy_(shared)

    def deliver_local_gradients(self) -> None:
        """At the end of a backward pass, give the weights in no unit their gradients."""
        with as_plain_tensors(), torch.no_grad():
            for weight in self.all:
                if weight.unit is None and (grad := weight.unsharded_param.grad) is not None:
                    weight.unsharded_param.grad = None
                    add_gradient(weight.sharded_param, grad.to_dense().contiguous())

    def share_resized(self) -> None:
        """Give rank 0's values to the weights whose `.data` got another shape. A collective.

        Each rank holds those whole, and may have drawn their new rows from its own generator.
        """
        resized, self.resized = (
            [weight.sharded_param._sharded_values for weight in self.resized],
            {},
        )
        if not resized:
            return
        mesh = self.access.mesh
        self.access.barrier(Label.RESIZED_PARAMETERS)
        with mesh.own_world_collectives():
            wholes = (values.local for values in resized if values.is_whole)
            broadcast_from_first(wholes, mesh.world.group, mesh.device)
        self.access.end_write()

    def reattach(self) -> None:
        """Move values that were assigned to `.data` into the shards, where they fit.

        All ranks must call it. In a swap of two weights, one move makes room for the other.
        """
        while weight := next((w for w in self.detached if w.can_reattach()), None):
            weight.reattach()


class Weight:
    """One parameter: the DTensor that rests on the module, and the plain tensor that computes.

    After `.data = x` of another shape, dtype or device, the parameter is *detached* from its
    shard. Its layer then computes with the DTensor itself, which is right but slow.
    """

    def __init__(
        self,
        name: str,
        sharded_param: LogicalTensor,
        unsharded_param: Tensor | None,
        unit: Unit | None,
        weights: Weights,
    ) -> None:
        values = sharded_param._sharded_values
        self.name, self.sharded_param, self.unit = name, sharded_param, unit
        self.shard, self.sharding = values.local, values.sharding
        self.mesh, self.device = weights.access.mesh, values.device
        self.cut: Cut | None = values.sharding.cut
        # This tensor-parallel rank's part, whole over the data-parallel group.
        self.unsharded_param = (
            self._local_working_copy() if unsharded_param is None else unsharded_param
        )
        self._weights = weights
        self.gradient_key = -1 - len(weights.all)  # Those of published tensors are not negative.
        self.values: Values | None = values  # those that are stored in `shard`
        values.owner = vars(sharded_param)[WEIGHT] = self
        vars(self.unsharded_param)[CURRENT] = sharded_param
        if sharded_param.is_floating_point() or sharded_param.is_complex():
            self._watch_gradients()
        self.sync_requires_grad()
        self._own_storage_users = self._storage_users()

    @property
    def is_attached(self) -> bool:
        """Whether the parameter's values are those in the shard."""
        return self.sharded_param._sharded_values is self.values

    @property
    def is_exact(self) -> bool:
        """Whether the working tensor is the whole weight, unrounded."""
        return self.cut is None and not (self.unit and self.unit.lowers_precision)

    @functools.cached_property
    def position(self) -> int:
        """Its index in its unit."""
        assert self.unit is not None
        return next(
            i for i, p in enumerate(self.unit.unsharded_params) if p is self.unsharded_param
        )

    def working_tensor(self) -> Tensor:
        """Return what the weight's own layer computes with."""
        is_rounded = self.unit is not None and self.unit.lowers_precision
        if is_rounded and not torch.is_autocast_enabled(self.mesh.device.type):
            return self.own_part(self.sharded_param.materialize().to(self.mesh.device))
        return self.unsharded_param

    def own_part(self, whole: Tensor) -> Tensor:
        """Return this tensor-parallel rank's part of a tensor of the weight's shape."""
        tp = self.mesh.tensor_parallel
        return whole if self.cut is None else self.cut.part(whole, tp.rank, tp.size)

    def sync_requires_grad(self) -> None:
        """Copy the parameter's `requires_grad` to the working tensor."""
        with as_plain_tensors():
            if self.unsharded_param.is_floating_point() or self.unsharded_param.is_complex():
                self.unsharded_param.requires_grad_(self.sharded_param.requires_grad)

    # Gradients.

    @property
    def unreduced(self) -> Tensor | None:
        """This rank's sum over earlier passes of the window, if its unit keeps that."""
        return None if self.unit is None else self.unit.unreduced.get(self.position)

    def take_unreduced(self) -> Tensor | None:
        """Return `unreduced`, which the unit then forgets."""
        return None if self.unit is None else self.unit.unreduced.pop(self.position, None)

    def complete_gradient(self) -> None:
        """Finish a reduction that waits for the end of the window. Any rank may call it alone."""
        self._weights.access.finish(self.gradient_key)

    def _local_working_copy(self) -> Tensor:
        """For a weight that needs no gather: an alias, which collects the gradient of one pass."""
        unsharded_param = WorkingParameter(self.shard.detach(), requires_grad=False)
        if unsharded_param.is_floating_point() or unsharded_param.is_complex():
            Tensor.register_post_accumulate_grad_hook(
                unsharded_param.requires_grad_(), _weakly(self._announce_gradient)
            )
        return unsharded_param

    def _announce_gradient(self, _: Tensor) -> None:
        self._weights.backward.notice()

    def _watch_gradients(self) -> None:
        with as_plain_tensors():
            is_trainable = (
                self.sharded_param.requires_grad
            )  # A frozen one takes no hook, but may thaw.
            for hook in filter(
                runs_on_each_rank, list(gradient_hooks(self.sharded_param).values())
            ):
                Tensor.register_hook(
                    self.unsharded_param.requires_grad_(), _while_held(hook, self.sharded_param)
                )
            self.sharded_param.requires_grad_().register_hook(self._before_accumulation)
            self.sharded_param.requires_grad_(is_trainable)

    def _before_accumulation(self, _: Tensor) -> None:
        """A use outside the layer gives the parameter itself a gradient of this rank's batch."""
        self._weights.backward.notice()
        if (
            not self.sharded_param.requires_grad
        ):  # It was frozen since, and autograd drops the gradient.
            return
        # The node lives only as long as a graph does. Held for good, it would leak the model.
        node: Any = torch.autograd.graph.get_gradient_edge(self.sharded_param).node
        if WEIGHT not in node.metadata:
            node.metadata[WEIGHT] = node.register_prehook(_weakly(self._divert))

    _before_accumulation.runs_on_each_rank = True  # type: ignore[attr-defined]

    def _divert(self, grads: tuple[Tensor | None]) -> tuple[None] | None:
        """Add it to that of the working tensor, with which it is reduced."""
        (grad,) = grads
        if grad is None or not self.is_attached or not self.sharded_param.requires_grad:
            return None
        with as_plain_tensors(), torch.no_grad():
            own = self.own_part(grad.to_dense()).to(
                self.unsharded_param.device, self.unsharded_param.dtype
            )
            if self.unsharded_param.grad is None:
                self.unsharded_param.grad = own.clone(memory_format=torch.contiguous_format)
            else:
                self.unsharded_param.grad += own
        return (None,)

    # What the proxies ask of the owner of their values.

    def gathered(self) -> Tensor | None:
        """Return the whole weight, if it is gathered, exact and up to date."""
        unit = self.unit
        if unit is None or not self.is_exact or unit.state is not State.GATHERED:
            return None
        with as_plain_tensors():
            return None if unit.is_outdated() else Tensor.detach(self.unsharded_param)

    def in_use(self) -> Tensor | None:
        """As `gathered`, but only while its layer runs."""
        return self.gathered() if self.unit is not None and self.unit.callers else None

    def before_write(self) -> None:
        """Get ready for a write to the shard: release what is gathered."""
        if self.unit is not None:
            self.unit.keep_writes()
            self._weights.scheduler.drain()

    def after_write(self) -> None:
        """Note that all ranks have written to their shards."""
        if self.unit is not None:
            self.unit.mark_outdated(on_all_ranks=True)

    def expose(self) -> None:
        """Note that this rank's shard may change without a trace."""
        if self.unit is not None:
            self.unit.mark_outdated()

    # Assignments to `.data`.

    def _storage_users(self) -> int:
        with as_plain_tensors():
            return storage_users(self.unsharded_param)

    def leave_storage_to_aliases(self) -> None:
        """Move the working tensor to new storage, as `.data = x` does.

        Views that autograd has saved so keep the values of their forward.
        """
        if self._storage_users() <= self._own_storage_users:
            return
        buffer = self.shard
        if self.unit is not None:
            if not self.unit.callers:
                self._weights.scheduler.fetch(self.unit, Request.GATHER)
            buffer = self.unit.gather_buffer(self.position)
        with as_plain_tensors(), torch.inference_mode(False), torch.no_grad():
            buffer.data = buffer.clone()
            moved = buffer.as_strided(self.unsharded_param.shape, self.unsharded_param.stride())
            plain_data.__set__(self.unsharded_param, moved)

    def on_new_values(self) -> None:
        """Follow an assignment to the parameter's `.data`. All ranks must call it."""
        if self.is_attached:
            self._weights.detached.pop(self, None)
        else:
            self._weights.detached[self] = None
        if self.sharded_param.shape != self.sharding.shape:
            self._weights.resized[self] = None
        self._weights.reattach()

    def can_reattach(self) -> bool:
        """Whether the assigned values fit the shard, and no other weight has them."""
        new = self.sharded_param._sharded_values
        kind = new.sharding, new.local.dtype, new.device
        is_taken = isinstance(new.owner, Weight) and new.owner.is_attached
        return kind == (self.sharding, self.shard.dtype, self.device) and not is_taken

    def reattach(self) -> None:
        """Move the assigned values into the shard. All ranks must call it."""
        old, new, access = self.values, self.sharded_param._sharded_values, self._weights.access
        can_share_storage = self.unit is None and new.is_at_hand
        if not can_share_storage:
            self.leave_storage_to_aliases()
        with access.writing([new] if old is None else [new, old]), torch.no_grad():
            if new.sharding != self.sharding:  # The barrier found that only some ranks hold it.
                raise RuntimeError(f"Only some ranks assigned to {self.name}.data. All must.")
            self.before_write()
            if old is not None:
                old.owner = None
            if isinstance(new.owner, Weight):
                new.owner.values = None
            if can_share_storage:
                self.shard = new.local
                with as_plain_tensors():
                    plain_data.__set__(self.unsharded_param, new.local)
                self._own_storage_users = 0  # It may be a part of a larger one.
            else:
                if old is not None:  # Its aliases keep what they had.
                    access.relocate(old, old.local.clone())
                self.shard.data.copy_(new.local)  # Autograd does not count it as a write.
                # The caller may still write to what it has assigned, unless that is a shard.
                if new.is_at_hand and new.owner is None:
                    access.mirrors.attach(new, new.local)
                access.relocate(new, self.shard)
            self.values, new.owner = new, self
            del self._weights.detached[self]
            self.after_write()


def runs_on_each_rank(hook: Any) -> bool:
    """Whether a gradient hook is one of ours, which takes each rank's own gradient."""
    return getattr(hook, "runs_on_each_rank", False)


def _weakly(method: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The garbage collector cannot see through these hooks, so a cycle would leak the model."""
    reference = weakref.WeakMethod(method)
    return lambda argument: (live := reference()) and live(argument)


def _while_held(hook: Any, parameter: Tensor) -> Callable[[Tensor], Any]:
    hooks = gradient_hooks(parameter)
    return lambda grad: hook(grad) if hook in hooks.values() else None


def weight_of(tensor: object) -> Weight | None:
    """Return the record of a parameter that we have sharded, or None."""
    return vars(tensor).get(WEIGHT) if isinstance(tensor, nn.Parameter) else None


@RULES.add("requires_grad requires_grad_")
def _set_requires_grad(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Autograd reads the flag again in backward, so the working tensor's follows at once."""
    if func.__name__ == "__get__" or (weight := weight_of(args[0])) is None:
        return NotImplemented
    with as_plain_tensors():
        result = func(*args, **kwargs)
    weight.sync_requires_grad()
    return result
