"""Finding the batches of a loop that the user writes, from its loaders and its calls of a model."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_sharded.data.context import Seeds
from lightning_sharded.data.peers import arrays_in, count_samples
from lightning_sharded.data.randomness import BatchStreams, separate_streams
from lightning_sharded.runtime.metrics import all_metrics, ignoring_updates
from lightning_sharded.runtime.sharded_model import ShardedModel


class UsersLoop:
    """A batch begins when a loader hands it out, or else with the first call after a backward pass.

    Its torch calls are watched from then until an optimizer's step or the next fetch.
    """

    def __init__(self, sharded: ShardedModel) -> None:
        self.sharded = sharded
        self.seeds: Seeds | None = None  # once the ranks have agreed on them
        self.backward_passes = self.syncs = self.calls_without_gradients = 0
        self.loaders = weakref.WeakValueDictionary[int, Any]()  # ours, by the id of the user's
        self.streams = BatchStreams(sharded.mesh)
        # By the id of each pass over a loader, latest last: the samples of the batch in hand.
        self._in_hand: dict[int, int] = {}
        self._fresh: set[int] = set()  # those fetched since the last backward pass
        self._finalizers = weakref.WeakKeyDictionary[Any, Any]()
        self._awaits_backward = self._has_begun = False
        self._called_with: int | None = None  # the samples of the batch that a model has got
        self.inputs: list[Any] = []  # of the latest calls with gradients since a backward pass
        self._repeat: contextlib.ExitStack | None = None
        sharded.direct_backward = self.backward

    def on_batch(self, source: object, batch: Any, samples: int) -> None:
        """Note that a pass over a loader hands out a batch, which is a repeat if it has none."""
        if source not in self._finalizers:  # A loop may leave its pass by `break`.
            self._finalizers[source] = weakref.finalize(source, self._drop, id(source))
        self._in_hand[id(source)] = samples
        self._fresh.add(id(source))
        self.sharded.syncs.loader = 0
        self.sharded.batch.watch.samples_of.note(arrays_in(batch), samples)
        if self.sharded.seed_per_rank:
            self.streams.begin_batch()
        if not self._awaits_backward:  # A loop may fetch ahead, before its backward pass.
            self._has_begun, self._called_with = False, None
            self._begin_batch(batch, self._samples_in_hand() or 0)

    def before_fetch(self, source: object) -> None:
        """Note that the loop is done with the batch of this pass."""
        self._drop(id(source))
        if not self._awaits_backward:
            self.sharded.batch.watch.switch(False)

    def _drop(self, key: int) -> None:
        self._in_hand.pop(key, None)
        if not self._in_hand:
            self.sharded.syncs.loader = None
            self.streams.end_pass()
        if not self._awaits_backward:
            self._set_samples(self._samples_in_hand() or 1)

    def _samples_in_hand(self) -> int | None:
        """Where one of several loaders has a batch for this rank, the others' repeats count too."""
        fresh = [samples for key, samples in self._in_hand.items() if key in self._fresh]
        return max(fresh or list(self._in_hand.values())[-1:], default=None)

    def _samples_of_call(self, inputs: Any) -> int:
        """The batch in hand may be a later one, so the tensors themselves tell where they can."""
        batch = self.sharded.batch
        found = batch.watch.samples_of.find(arrays_in(inputs)) if torch.is_grad_enabled() else None
        if found is not None:
            earlier = self._called_with if self._awaits_backward else None
            self._called_with = max(found, earlier or 0)
            return self._called_with
        if (in_hand := self._samples_in_hand()) is not None:
            return in_hand if self._called_with is None else self._called_with
        return batch.samples if self._awaits_backward else count_samples(inputs)

    def _begin_batch(self, inputs: Any, samples: int) -> None:
        batch = self.sharded.batch
        if not self._has_begun:
            batch.begin_batch(samples, inputs)
        self._has_begun = True
        self._set_samples(samples)
        if batch.is_watched and (self._in_hand or torch.is_grad_enabled()):
            batch.watch.switch(True)

    def _set_samples(self, samples: int) -> None:
        batch = self.sharded.batch
        batch.samples = samples
        if samples and self._repeat is not None:
            self._repeat.close()
            self._repeat = None
        elif not samples and self._repeat is None:
            self._repeat = contextlib.ExitStack()
            self._repeat.enter_context(ignoring_updates(all_metrics()))

    def before_call(self, inputs: Any, may_be_the_batch: bool) -> None:
        """Note an outermost call of a model, or of a part of one."""
        self._begin_batch(inputs, self._samples_of_call(inputs))
        if self.sharded.seed_per_rank:
            separate_streams(self.sharded.mesh)
        self.calls_without_gradients += not torch.is_grad_enabled()
        if torch.is_grad_enabled():
            self._awaits_backward = True
            self.inputs = [*self.inputs[-1:], inputs] if may_be_the_batch else [None, None]

    def backward(self, backward: Callable[[Tensor], Any], loss: Tensor, batch: Any = None) -> None:
        """Weight the loss and call `backward` on it. All ranks must call this.

        Args:
            batch: What the user's `loss_weight` counts. By default, it is what the model was given.
        """
        sharded, inputs, self.inputs = self.sharded, self.inputs, []
        sharded.batch.watch.switch(False)
        if batch is None and len(inputs) > 1 and sharded.settings.loss_weight:
            raise ValueError(
                "loss_weight cannot tell this loss's batch from the calls of the model. Call "
                "fabric.backward(loss, batch=batch)."
            )
        if batch is not None or inputs:
            sharded.batch.count_items(inputs[-1] if batch is None else batch)
        sharded.run_backward(backward, loss)
        self.backward_passes += 1
        self._awaits_backward = self._has_begun = False
        self._fresh.clear()
        if self._in_hand and sharded.batch.is_watched:  # Another loss of the batch may follow.
            sharded.batch.watch.switch(True)

    def before_update(self) -> None:
        """Note that an optimizer is about to step."""
        self.sharded.batch.watch.switch(False)

    def after_update(self) -> None:
        """Note that an optimizer has stepped."""
        if not self._in_hand:  # The loop may have ended on a repeat that it fetched ahead.
            self._set_samples(self.sharded.batch.samples or 1)
