"""`loss_weight`: weighting each backward pass by the number of items that the user counts.

After each pass the gradients are those of the window so far as one batch. So hooks, clipping and
the loss scaler see values of the usual size, and nothing needs to know where the window ends.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_sharded.comm.lockstep.labels import Label
from lightning_sharded.optim.upstream import foreach_scale
from lightning_sharded.sharding.manager import ParameterManager

Count = Callable[[Any], Any]
IGNORED_LABEL = -100


def labels_of(batch: Any, name: str = "labels") -> Tensor | None:
    """Return the batch's entry or attribute of that name, if it is a tensor."""
    labels = batch.get(name) if isinstance(batch, Mapping) else getattr(batch, name, None)
    return labels if isinstance(labels, Tensor) else None


def predicted_tokens(batch: Any) -> Tensor:
    """Return how many labels a causal language model's loss averages. No first token is one."""
    if (shifted := labels_of(batch, "shift_labels")) is not None:
        return (shifted != IGNORED_LABEL).sum()
    if (labels := labels_of(batch)) is None:
        raise ValueError(
            f'loss_weight="causal_lm" needs "labels", which this {type(batch).__name__} lacks. '
            "Give a function of the batch in its place. Under Fabric, the batch is what the model "
            "was called with, unless you call fabric.backward(loss, batch=batch)."
        )
    return (labels[..., 1:] != IGNORED_LABEL).sum()


def checked_count(setting: object) -> Count | Literal[False] | None:
    """Return what the `loss_weight` argument means, or raise a ValueError."""
    if setting is None or setting is False or callable(setting):
        return setting
    if str(setting).strip().lower().replace("-", "_") == "causal_lm":
        return predicted_tokens
    raise ValueError(
        f'loss_weight={setting!r} is unknown. Use None, False, "causal_lm", or a function of the '
        "batch that returns the number of items that its loss averages."
    )


def scale_all(shards: list[Tensor], factor: Tensor) -> None:
    """Multiply the tensors in place, whatever their devices and dtypes."""
    for device, dtype in {(shard.device, shard.dtype) for shard in shards}:
        alike = [shard for shard in shards if (shard.device, shard.dtype) == (device, dtype)]
        foreach_scale(alike, factor.to(device, torch.promote_types(dtype, torch.float32)))


class LossWeights:
    """Follows the accumulation windows of one run. All ranks must call each method."""

    def __init__(self, manager: ParameterManager, count: Count) -> None:
        self._manager, self._count_of = manager, count
        self.own: Tensor | None = None  # this rank's count in the current batch
        self._is_counted = False  # whether the window has that batch
        self._batches = 0
        self._items = self._per_item = torch.zeros((), dtype=torch.float64)

    def begin_batch(self, batch: Any, is_idle: bool) -> None:
        """Count the batch whose backward passes follow. It waits for no rank and no device."""
        count = 0 if is_idle else self._count_of(batch)
        is_number = isinstance(count, int | float) and count >= 0
        if not (is_number or getattr(count, "shape", None) in ((), (1,))):
            raise ValueError(f"loss_weight returned {count!r}. It must return a number from 0 up.")
        own = torch.as_tensor(count, dtype=torch.float64).detach().reshape(())
        self.own = own.to(self._manager.mesh.device, non_blocking=own.is_cpu)
        self._is_counted = False

    def weighted(self, loss: Tensor, parameters: Iterable[Tensor], window: int | None) -> Tensor:
        """Return what to call `backward` on, and rescale the gradients so far to match it.

        Args:
            window: By how much the loop has divided the loss. None is for a loop that does not
                say: there, the weights of a window's batches have the mean 1.
        """
        if self.own is None:
            raise RuntimeError(
                "loss_weight needs a batch. Call fabric.backward(loss, batch=batch)."
            )
        if not self._is_counted:
            with self._manager.writing(Label.LOSS_WEIGHTING), torch.no_grad():
                self._add_to_window(self.own, parameters, window)
        ranks = self._manager.mesh.distinct_batches.size  # The engine takes a mean over them.
        return loss * (self.own * self._per_item * ranks).to(loss.device, loss.dtype)

    def _add_to_window(self, own: Tensor, parameters: Iterable[Tensor], window: int | None) -> None:
        ranks, items = self._manager.mesh.distinct_batches, own.clone()
        if ranks.size > 1:
            dist.all_reduce(items, group=ranks.group)
        shards = self._manager.gradient_terms(dict.fromkeys(parameters))
        if not shards:  # The loop has dropped the gradients.
            self._batches = 0
        if self._batches:
            items += self._items
        per_item = torch.where(items > 0, (window or self._batches + 1) / items, 0.0)
        if self._batches:
            scale_all(shards, torch.where(self._per_item > 0, per_item / self._per_item, 1.0))
        self._items, self._per_item = items, per_item
        self._batches += 1
        self._is_counted = True

    def end_window(self) -> None:
        """Note that an optimizer has stepped."""
        self._batches, self._is_counted = 0, False
