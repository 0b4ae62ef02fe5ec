"""One rank's part of the global batch, from its forward pass to its backward pass."""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from numbers import Real
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_sharded.batch import combine
from lightning_sharded.batch.buffers import Buffers, Change
from lightning_sharded.batch.counts import count_of_main_mean
from lightning_sharded.batch.exchange import (
    FIRST_LEAF,
    SAMPLES,
    VALUE,
    Description,
    Parts,
    Scalar,
    exchange,
    fingerprint,
)
from lightning_sharded.batch.formulas import (
    Formula,
    Leaf,
    Number,
    detached,
    split_into_terms,
    walk,
)
from lightning_sharded.batch.loss_weights import Count, LossWeights, scale_all
from lightning_sharded.batch.sample_loops import LoopSigns
from lightning_sharded.batch.tracing import Tracer
from lightning_sharded.batch.watch import Watch
from lightning_sharded.batch.window import Window
from lightning_sharded.comm.agreement import gather_objects
from lightning_sharded.optim.state import parameters_of
from lightning_sharded.sharding.manager import ParameterManager
from lightning_sharded.tensors.lazy import materialized

_LOSS = "the loss"


class Logs(Protocol):
    """A front end's logged values, which are exchanged together with the loss."""

    def take_pending(self) -> list[Scalar]:
        """Return this rank's values since the last exchange."""

    def receive(self, values: dict[Hashable, list[Parts]]) -> None:
        """Take all ranks' values."""


class _Effects(NamedTuple):
    """What a rank's own batches may have changed since the last backward pass."""

    buffers: Sequence[Change]
    weights: Sequence[int]
    learning_rates: tuple[float, ...]


def _require_same_rates(everyones: list[tuple[float, ...]]) -> None:
    """An optimizer that is no longer used may be freed on one rank before the others."""
    first = everyones[0]
    for rank, other in enumerate(everyones):
        if len(other) == len(first) and other != first:
            own, others = next(
                pair for pair in zip(first, other, strict=True) if pair[0] != pair[1]
            )
            raise ValueError(
                f"The learning rate has become {own} on the first data-parallel rank and {others} "
                f"on number {rank}, which update shards of the same weights. Give a scheduler a "
                "value that is equal on all ranks: the loss from `fabric.all_reduce` or "
                "`trainer.strategy.reduce`, or a metric that is logged with sync_dist=True."
            )


class _Weighted(torch.autograd.Function):
    """The loss's value. Its gradient goes to the loss or to its leaves, each with its factor."""

    @staticmethod
    def forward(ctx: Any, factors: list[Any], loss: Tensor, *leaves: Tensor) -> Tensor:
        ctx.factors, ctx.likes = factors, [(x.shape, x.dtype, x.device) for x in (loss, *leaves)]
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.factors:  # This is `autograd.grad`, ahead of the backward pass.
            return None, grad, *[None] * (len(ctx.likes) - 1)
        return None, *(
            None if factor is None else (grad * factor).to(device, dtype).reshape(shape)
            for factor, (shape, dtype, device) in zip(ctx.factors, ctx.likes, strict=True)
        )


class GlobalBatch:
    """Makes a model's losses, logged values and buffers those of the global batch.

    Args:
        backward: What `Watch` calls for a direct `loss.backward()`.
        optimizers: The model's, as they come and go.
    """

    def __init__(
        self,
        manager: ParameterManager,
        backward: Callable[[Callable[..., Any], Tensor], bool],
        optimizers: Iterable[Optimizer],
    ) -> None:
        self._optimizers = optimizers
        self.rounds_at_backward = 0  # of the lockstep protocol
        self._manager, self._mesh = manager, manager.mesh
        self.window = Window()
        self.tracer, self.buffers = Tracer(), Buffers(manager.mesh)
        self.watch = Watch(self.tracer, self.buffers, backward, self._note_sampling)
        # A recomputation is not watched, and must run the same graph as the forward pass did.
        manager.run_compiled_blocks_in(partial(self.watch.switched, False))
        self._samples = 1
        self.logs: Logs | None = None
        self.latest_loss: tuple[Tensor | None, Tensor] | None = None  # this rank's, and the global
        self.shares_gradients = False  # whether other ranks' losses depend on this rank's batch
        self._setting: Count | Literal[False] | None = None
        self._weights: LossWeights | None = None
        self._loss: tuple[Scalar, list[int], list[Any]] | None = None
        self._is_safe_if_empty = False
        self._earlier_gradients: list[Tensor] = []  # of the window, until they are scaled

    def begin_run(
        self,
        model: nn.Module,
        loss_weight: Count | Literal[False] | None,
        local_batchnorm: bool,
        has_windows: bool,
    ) -> None:
        """Get ready for a fit or an evaluation. With `has_windows`, the loop opens `window`."""
        self.window = Window()
        self._setting, self._loss, self.logs = loss_weight, None, None
        self._weights = LossWeights(self._manager, loss_weight) if loss_weight else None
        self.buffers.take_up(model, local_batchnorm)
        if self.is_watched or has_windows:
            self.watch.take_up(model)

    @property
    def samples(self) -> int:
        """Those of this rank's batch, which are 0 while the rank is idle."""
        return self._samples

    @samples.setter
    def samples(self, samples: int) -> None:
        self._samples = self.tracer.loops.samples = samples
        self._manager.note_samples(samples)

    @property
    def _is_divided(self) -> bool:
        return self._mesh.distinct_batches.size > 1 or self.window.size > 1

    @property
    def is_watched(self) -> bool:
        """Whether there is anything to weight."""
        return self._is_divided or self._weights is not None

    def begin_batch(self, samples: int, batch: Any) -> None:
        """Note that this rank's next batch has so many samples, or 0 if it is a repeat."""
        self.samples, self.shares_gradients = samples, False
        self.tracer.begin_batch(samples, batch)
        self.buffers.has_sampled = False
        self._manager.note_sampling(False)

    def _note_sampling(self) -> None:
        self.buffers.has_sampled = True
        self._manager.note_sampling(True)

    def count_items(self, batch: Any) -> None:
        """Name the batch whose backward passes follow, for a `loss_weight` that counts it."""
        if self._weights is not None:
            self._weights.begin_batch(batch, is_idle=not self.samples)
            self.tracer.items = self._weights.own

    def scalar(
        self, label: Hashable, value: Tensor, formula: Formula | None, batch_size: int = 0
    ) -> Scalar:
        """Return this rank's part of a value that has no gradient, for `exchange`."""
        return self._scalar(label, value.detach(), detached(formula), batch_size)[0]

    def _scalar(
        self, label: Hashable, value: Tensor, formula: Formula | None, batch_size: Number
    ) -> tuple[Scalar, list[Leaf]]:
        terms, leaves = ((), []) if formula is None else split_into_terms(formula)
        description = Description(
            label,
            terms,
            LoopSigns() if formula is None else self.tracer.loops.signs_in(formula),
            self.tracer.uses_synced_count(value),
            self.tracer.has_synced_a_count,
        )
        row: list[Number] = [self.samples, batch_size, materialized(value.detach())]
        for leaf in leaves:
            row += (detached(leaf).value, leaf.count)
        return Scalar(description, row), leaves

    def exchange_logs(self, barrier: Callable[[], bool]) -> bool:
        """Hold a barrier, exchange the values that were logged, and return what `barrier` did."""
        if self.logs is None:
            return barrier()
        lockstep, scalars = self._manager.lockstep, self.logs.take_pending()
        lockstep.attachment = fingerprint(scalars)
        agreed = barrier()
        with self.watch.switched(False):
            self.logs.receive(exchange(scalars, self._mesh, lockstep.has_shared_attachment))
        return agreed

    # The backward pass.

    def prepare(self, loss: Tensor) -> Tensor:
        """Return what stands for the loss from here on. It involves no other rank."""
        if not (self.is_watched and loss.requires_grad):
            return loss
        with self.watch.switched(False):
            formula = self.tracer.formula_of(loss)
            parts = [part for part in walk(formula or 0.0) if isinstance(part, Leaf)]
            self._is_safe_if_empty = len(parts) == 1 and parts[0].is_torchs_loss
            if not self._is_divided:
                return loss
            value = loss if loss.numel() == 1 else loss.mean()
            items = count_of_main_mean(formula) if formula and self.window.size > 1 else None
            items = self.samples if items is None else items
            scalar, leaves = self._scalar(_LOSS, value, formula, items)
            columns = {
                FIRST_LEAF + 2 * index: leaf.value
                for index, leaf in enumerate(leaves)
                if isinstance(leaf.value, Tensor) and leaf.value.requires_grad
            }
            factors: list[Any] = []
            self._loss = scalar, [VALUE, *columns], factors
            if self._weights is not None:
                return loss
            weighted: Tensor = _Weighted.apply(factors, loss, *columns.values())
            return weighted

    def _parameters(self) -> Iterator[Tensor]:
        return chain(self._manager.model.parameters(), *map(parameters_of, self._optimizers))

    def scaled(self, loss: Tensor, window: int | None) -> Tensor:
        """Apply the user's `loss_weight`, as `LossWeights.weighted` does. A collective."""
        if self._weights is None:
            return loss
        with self.watch.switched(False):
            return self._weights.weighted(loss, self._parameters(), window)

    @contextlib.contextmanager
    def backward(
        self, managers_pass: Callable[[], contextlib.AbstractContextManager[None]]
    ) -> Iterator[None]:
        """Surround a backward pass. `managers_pass()` is a context that starts with a barrier."""
        lockstep, effects = self._manager.lockstep, list[_Effects]()
        with contextlib.ExitStack() as stack:
            if self._is_divided:
                scalars = [] if self.logs is None else self.logs.take_pending()
                scalars += [self._loss[0]] if self._loss and self.samples else []
                own = self._take_effects()
                lockstep.attachment = fingerprint(scalars, own)
            if self._weights is None and not self.window.is_empty:
                # Once the pass has begun, the manager no longer lists those that are unreduced.
                parameters = dict.fromkeys(self._parameters())
                self._earlier_gradients = self._manager.gradient_terms(parameters)
            stack.enter_context(managers_pass())
            self.rounds_at_backward = lockstep.rounds
            if self._is_divided:
                effects = self._exchange(scalars, own, lockstep.has_shared_attachment)
            if (has_items := self._has_items()) is not None:
                stack.enter_context(self._manager.gradients_dropped_unless(has_items))
            yield
        self.buffers.share([each.buffers for each in effects], self.samples)
        self._manager.share_written_weights([each.weights for each in effects])

    def _take_effects(self) -> _Effects:
        changes, weights = self.buffers.take_changes(), self._manager.take_written_weights()
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        rates = sorted(float(lr) for group in groups if isinstance(lr := group.get("lr"), Real))
        return _Effects(changes if self.samples else (), weights, tuple(rates))

    def _exchange(self, scalars: list[Scalar], own: _Effects, are_alike: bool) -> list[_Effects]:
        values, ranks = exchange(scalars, self._mesh, are_alike), self._mesh.distinct_batches
        if (groups := values.pop(_LOSS, None)) is not None:
            self._weigh(groups)
        self._loss = None
        if self.logs is not None:
            self.logs.receive(values)
        if are_alike:
            return [own] * ranks.size if own.buffers or own.weights else []
        everyones = gather_objects(own, ranks.control)
        _require_same_rates([each.learning_rates for each in everyones])
        return everyones

    def _weigh(self, groups: list[Parts]) -> None:
        """The engine takes the mean of the ranks' gradients, so each factor has their number."""
        own = next((parts for parts in groups if parts.own is not None), None)
        is_weighted = self._setting is None and not combine.is_weighted_by_user(groups)
        _, columns, factors = self._loss or (None, [VALUE], [])
        if own is not None and is_weighted:
            loss, derivatives = _value_and_derivatives(groups, own, columns)
            ranks = self._mesh.distinct_batches.size
            factors += [None if each is None else each * ranks for each in derivatives]
        else:
            loss = combine.global_value(groups, combine.column(groups, SAMPLES))
            factors += [float(own is not None), *[None] * (len(columns) - 1)]
        self.latest_loss = None if own is None else own.rows.detach()[own.own, VALUE], loss
        if self.window.size > 1:
            factors[:] = self._add_to_window(groups, loss, is_weighted, factors)

    @torch.no_grad()
    def _add_to_window(
        self, groups: list[Parts], loss: Tensor, is_weighted: bool, factors: list[Any]
    ) -> list[Any]:
        """Scale the earlier gradients, and return the factors for this micro-batch's."""
        self.window.add(groups)
        if self._weights is not None:  # It spans the window by the user's count.
            return factors
        earlier, own = self.window.weigh(groups, loss, is_weighted)
        scale_all(self._earlier_gradients, earlier)
        self._earlier_gradients = []
        return [None if each is None else torch.where(own > 0, each * own, 0) for each in factors]

    def _has_items(self) -> Tensor | None:
        """Whether this rank's gradients count, or None if they do, or are zero by themselves."""
        if not self.samples:
            return torch.tensor(False)
        if self._weights is None or self._is_safe_if_empty or self.shares_gradients:
            return None
        has_items = None if self._weights.own is None else self._weights.own > 0
        return None if has_items is None or (has_items.is_cpu and has_items) else has_items

    def updating(self) -> contextlib.AbstractContextManager[None]:
        """Surround an optimizer's own code, which has nothing for us to see."""
        return self.watch.switched(False)

    def end_window(self) -> None:
        """Note that an optimizer has stepped, or has skipped its step."""
        self.tracer.has_synced_a_count = False
        self._manager.note_sampling(True)  # We may not see what follows.
        if self._weights is not None:
            self._weights.end_window()

    def global_loss(self, loss: Tensor) -> Tensor:
        """Return the global batch's loss, if this is the one of the latest backward pass."""
        if self.latest_loss is None:
            return loss
        own, whole = self.latest_loss
        return whole if own is None else torch.where((loss == own) | own.isnan(), whole, loss)


def _value_and_derivatives(
    groups: list[Parts], own: Parts, columns: list[int]
) -> tuple[Tensor, list[Tensor | None]]:
    """Return the global loss, and its derivatives by these columns of this rank's row."""
    assert own.own is not None
    weights = combine.column(groups, SAMPLES)
    if (mean := combine.single_mean(groups, weights)) is not None:
        return mean.value, [None if c == VALUE else mean.derivative(own.own) for c in columns]
    with torch.enable_grad():
        own.rows.requires_grad_()
        loss = combine.global_value(groups, weights.detach())
    derivatives = torch.autograd.grad(loss, own.rows)[0][own.own]
    uses_leaves = combine.goes_by_terms(groups) and bool(own.description.terms)
    return loss.detach(), [derivatives[c] if (c != VALUE) == uses_leaves else None for c in columns]
