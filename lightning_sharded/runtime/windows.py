"""The backward passes between two updates: weighted by `loss_weight`, or else watched."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_sharded.optim.loss_weights import Count, LossWeights
from lightning_sharded.optim.state import parameters_of
from lightning_sharded.runtime.checks.label_counts import LabelCountWatch
from lightning_sharded.sharding.engine import Engine


class Windows:
    """Follows one run. All ranks must call each method."""

    def __init__(
        self, engine: Engine, optimizers: Iterable[Optimizer], count: Count | None
    ) -> None:
        self._engine, self._optimizers = engine, optimizers
        self._weights = None if count is None else LossWeights(engine, count)
        self._watch = LabelCountWatch(engine.mesh)

    def begin_batch(self, batch: Any) -> None:
        """Name the batch whose backward passes follow."""
        (self._weights or self._watch).begin_batch(batch)

    def weighted(self, loss: Tensor, window: int | None = None) -> Tensor:
        """Return what to call `backward` on. `LossWeights.weighted` has the arguments."""
        if self._weights is None:
            return loss
        parameters: dict[int, Tensor] = {id(p): p for p in self._engine.model.parameters()}
        parameters |= {id(p): p for each in self._optimizers for p in parameters_of(each)}
        return self._weights.weighted(loss, parameters.values(), window)

    def begin_backward(self) -> None:
        """Call it once the ranks have met for a backward pass."""
        if self._weights is None:
            self._watch.compare()

    def end_window(self, optimizer: Optimizer | None = None) -> None:
        """Note that an optimizer has stepped, or with None that its step may have been skipped."""
        self._watch.end_window()
        if self._weights is not None:
            self._weights.end_window(parameters_of(optimizer) if optimizer else ())
