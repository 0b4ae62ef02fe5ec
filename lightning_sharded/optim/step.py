"""The wrapper around `optimizer.step`, which chooses what the update sees."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from types import MethodType
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from lightning_sharded.comm.lockstep.labels import Label
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.comm.observe import Observed
from lightning_sharded.data.randomness import drawing_alike
from lightning_sharded.optim.local_step import can_step_on_shards, on_shards
from lightning_sharded.optim.muon import distributed_muon, is_torchs_muon
from lightning_sharded.optim.quantized_step import can_step_on_blocks, on_blocks
from lightning_sharded.optim.state import parameters_of, shard_whole_state, state_tensors
from lightning_sharded.optim.upstream import around_update
from lightning_sharded.sharding.manager import ParameterManager
from lightning_sharded.sharding.weights.working import current_parameter
from lightning_sharded.tensors.upstream import as_plain_tensors
from lightning_sharded.tensors.whole.proxies import values_of

Closure = Callable[[], Any]
Context = Callable[[Optimizer], contextlib.AbstractContextManager[None]]


class Loop(Protocol):
    """What an optimizer's step needs of the training loop."""

    def global_loss(self, loss: Tensor) -> Tensor:
        """Return the global batch's loss, if this is the one of the latest backward pass."""

    def updating(self) -> contextlib.AbstractContextManager[None]:
        """Surround a stretch of the optimizer's own code."""

    def end_window(self) -> None:
        """Note that an optimizer has stepped."""


def wrap_step(
    optimizer: Optimizer, manager: ParameterManager, loop: Loop, check: Callable[[], None]
) -> None:
    """Make the optimizer's `step` right for the engine's parameters. Call it once.

    Step hooks and closures see the real parameters. Outside its step, nothing changes.

    Args:
        check: Called before each update. It may raise.
    """
    own_step = optimizer.step

    @functools.wraps(own_step)  # A scheduler looks for its own mark on it.
    def step(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
        result = _Step(optimizer, manager, loop, check).run(own_step, args, kwargs)
        loop.end_window()
        return result

    optimizer.step = MethodType(step, optimizer)  # type: ignore[method-assign]


class _Step:
    def __init__(
        self, optimizer: Optimizer, manager: ParameterManager, loop: Loop, check: Callable[[], None]
    ) -> None:
        self._optimizer, self._manager, self._loop, self._check = optimizer, manager, loop, check
        self._update = contextlib.ExitStack()
        self._depth = 0  # A subclass that calls super().step() runs the hooks again.

    @torch.compiler.disable
    def run(self, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._update, around_update(self._optimizer, self._enter, self._exit) as has_hooks:
            if not has_hooks:  # as a wrapper that never calls Optimizer.__init__
                (_, *rest), kwargs = self._enter(self._optimizer, (self._optimizer, *args), kwargs)
                args = tuple(rest)
            return step(*args, **kwargs)

    def _enter(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any]:
        self._depth += 1
        if self._depth > 1:
            return args, kwargs
        is_positional = len(args) > 1 and callable(args[1])
        closure = args[1] if is_positional else kwargs.get("closure")
        local_step = _local_step(optimizer, self._manager.mesh)
        if closure is not None and local_step is not None:
            closure = _already_run(closure)
        elif closure is not None:
            closure = functools.partial(self._between_updates, closure)
        self._start_update(may_use_shards=local_step is not None)
        if is_positional:
            return (args[0], closure, *args[2:]), kwargs
        return args, kwargs if closure is None else kwargs | {"closure": closure}

    def _exit(self, *_: Any) -> None:
        self._depth -= 1
        if not self._depth:
            self._update.close()

    def _start_update(self, may_use_shards: bool) -> None:
        optimizer = self._optimizer
        self._update.enter_context(self._loop.updating())
        for group in optimizer.param_groups:  # A callback may add what it took before sharding.
            group["params"][:] = map(current_parameter, group["params"])
        self._check()
        self._manager.before_update(parameters_of(optimizer))
        swap = _local_step(optimizer, self._manager.mesh) if may_use_shards else None
        self._update.enter_context(_updating(self._manager, optimizer, is_local=swap is not None))
        if swap is None:  # The user's own may add noise, or project at random.
            self._update.enter_context(drawing_alike(self._manager.mesh))
        self._update.enter_context((swap or _on_whole_tensors)(optimizer))

    def _between_updates(self, closure: Closure, *args: Any, **kwargs: Any) -> Any:
        """The optimizer may move the weights first, and may ask for the loss many times."""
        self._update.close()
        loss = closure(*args, **kwargs)
        self._start_update(may_use_shards=False)
        return _global_loss(loss, self._manager.mesh, self._loop)


def _local_step(optimizer: Optimizer, mesh: Mesh) -> Context | None:
    """Return the context in which a known optimizer steps on this rank's shards, or None."""
    if can_step_on_shards(optimizer):
        return on_shards
    if can_step_on_blocks(optimizer):
        return on_blocks
    if is_torchs_muon(optimizer):
        return functools.partial(distributed_muon, mesh=mesh)
    return None


def _on_whole_tensors(optimizer: Optimizer) -> contextlib.AbstractContextManager[Any]:
    """The compiler cannot trace proxies."""
    has_proxies = any(values_of(parameter) is not None for parameter in parameters_of(optimizer))
    return torch.compiler.set_stance("force_eager") if has_proxies else contextlib.nullcontext()


def _already_run(closure: Closure) -> Closure:
    """The known optimizers call it first, and once."""
    with torch.enable_grad():
        loss = closure()
    return lambda: loss


@contextlib.contextmanager
def _updating(manager: ParameterManager, optimizer: Optimizer, is_local: bool) -> Iterator[None]:
    """Surround a stretch of the optimizer's own code."""

    def written() -> Iterator[object]:
        yield from state_tensors(optimizer)
        if not is_local:  # The optimizer may have assigned to `.data` or `.grad`.
            for parameter in parameters_of(optimizer):
                yield from (parameter, parameter.grad)

    observed = Observed("step", "the optimizer", manager.mesh.world.group, is_wait=False)
    with manager.updating(Label.OPTIMIZER_STEP, written), observed:
        yield
        if is_local:
            with as_plain_tensors():  # The known optimizers leave the others alone.
                stepped = [p for p in parameters_of(optimizer) if p.grad is not None]
            _note_writes(stepped)
        else:
            shard_whole_state(optimizer)


def _note_writes(parameters: Iterable[Tensor]) -> None:
    """A write to bare shards goes past the proxies, so tell the owner of each."""
    for parameter in parameters:
        values = values_of(parameter)
        if values is not None and values.owner is not None:
            values.owner.after_write()


def _global_loss(loss: Any, mesh: Mesh, loop: Loop) -> Any:
    """A line search must take the same steps on all ranks, and those of one device."""
    if not isinstance(loss, Tensor | float) or mesh.distinct_batches.size == 1:
        return loss
    total = torch.as_tensor(loss, dtype=torch.float64).detach().to(mesh.device, copy=True)
    total = loop.global_loss(total).clone()
    dist.all_reduce(total, group=mesh.distinct_batches.group)
    total /= mesh.distinct_batches.size
    return total.to(loss) if isinstance(loss, Tensor) else total.item()
