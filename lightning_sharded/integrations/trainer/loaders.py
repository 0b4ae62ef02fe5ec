"""The loaders that the Trainer iterates, made from those that the user gave."""

import os
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.fabric.utilities.seed import pl_worker_init_function
from lightning.pytorch import Trainer
from lightning.pytorch.core.hooks import DataHooks
from lightning.pytorch.trainer.states import TrainerFn
from torch.utils.data import DataLoader
from typing_extensions import override

from lightning_sharded.comm.lockstep.protocol import Lockstep
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.data.context import LoaderContext, Purpose, Seeds
from lightning_sharded.data.loaders import RankLoader
from lightning_sharded.data.stream.loader import for_this_rank
from lightning_sharded.integrations.trainer import upstream
from lightning_sharded.integrations.trainer.predictions import with_batches_in_turn
from lightning_sharded.integrations.trainer.signals import detaching_workers
from lightning_sharded.tensors.upstream import tree_leaves


class Loaders:
    """For one Trainer call. It divides the data in place of Lightning, which would pad it.

    Args:
        lockstep: Returns the current one, which changes as the model is sharded.
    """

    def __init__(
        self, trainer: Trainer, mesh: Mesh, seed_per_rank: bool, lockstep: Callable[[], Lockstep]
    ) -> None:
        self.trainer, self.mesh, self.lockstep = trainer, mesh, lockstep
        self._seed_per_rank = seed_per_rank
        self._divides = upstream.set_sampler_injection(trainer, False)
        self.prepared = Counter[Purpose]()  # since a loader was last iterated
        self._stateful: list[RankLoader] = []
        self._samples_before_fetch: int | None = None
        self.noise: int | None = None  # the seed of what datasets draw, in the whole call
        self.on_fetch_in_step: Callable[[int], None] | None = None

    def teardown(self) -> None:
        """Leave the Trainer and the user's loaders as they were."""
        upstream.set_sampler_injection(self.trainer, self._divides)
        for loader in self._stateful:
            loader.restore()

    def prepare(self, given: Any) -> RankLoader:
        """Return what the current loop iterates in place of this loader. A collective."""
        trainer, purpose = self.trainer, Purpose.TRAIN
        if trainer.evaluating or trainer.sanity_checking:
            purpose = Purpose.EVALUATE
        elif trainer.predicting:
            purpose = Purpose.PREDICT
            if self._divides and isinstance(given, DataLoader):
                given = with_batches_in_turn(given, self.mesh)
        context = _Context(self, purpose, self._divides, self._seed_per_rank)
        self.prepared[purpose] += 1
        loader = for_this_rank(given, context)
        if hasattr(loader, "state_dict") or loader.tracker is not None:
            self._stateful.append(loader)
        if purpose is Purpose.EVALUATE and loader.batches is not None and loader.batches.is_sized:
            limit = trainer.limit_test_batches if trainer.testing else trainer.limit_val_batches
            context.batch_limit = limit if isinstance(limit, int) else int(limit * len(loader))
        if purpose is not Purpose.TRAIN:  # Ranks reach a later one at different times.
            loader.look_ahead()
        loader.compare_with_other_ranks()
        return loader

    def before_fetch(self) -> None:
        """Note the batch that the Trainer holds, if it reads its loaders one batch ahead."""
        self._samples_before_fetch = self._samples_fetched_last()

    def _samples_fetched_last(self) -> int | None:
        """Where one of several loaders has a batch for this rank, the others' repeats count too."""
        passes = upstream.training_iterators(self.trainer)
        return max((each.samples for each in passes if hasattr(each, "samples")), default=None)

    def samples_in_training(self) -> int | None:
        """Return those of the current training batch, which are 0 for a repeat."""
        if upstream.steps_fetch_for_themselves(self.trainer):
            return None
        is_ahead = upstream.fetches_ahead(self.trainer)
        return self._samples_before_fetch if is_ahead else self._samples_fetched_last()


def rank_loaders(collection: Any) -> list[RankLoader]:
    """Return the loaders in what the Trainer shows as its `train_dataloader`, or the like."""
    return [loader for loader in tree_leaves(collection) if isinstance(loader, RankLoader)]


class _Context(LoaderContext):
    def __init__(
        self, loaders: Loaders, purpose: Purpose, divides: bool, seed_per_rank: bool
    ) -> None:
        mesh, trainer = loaders.mesh, loaders.trainer
        super().__init__(mesh, purpose, loaders.prepared[purpose], divides, seed_per_rank)
        self._loaders, self._trainer, self._seeds = loaders, trainer, Seeds.of_first_rank(mesh)
        loaders.noise = self._seeds.noise if loaders.noise is None else loaders.noise
        is_fitting = trainer.state.fn == TrainerFn.FITTING
        self.interrupts_training = is_fitting and purpose is Purpose.EVALUATE

    @property
    @override
    def lockstep(self) -> Lockstep:
        return self._loaders.lockstep()

    @override
    def seeds(self) -> Seeds:
        return self._seeds._replace(noise=self._loaders.noise or 0)

    @override
    def epoch(self) -> int:
        return self._trainer.current_epoch

    @override
    def batches_before(self) -> int:
        counts: Any = self._trainer.fit_loop.epoch_loop.batch_progress.total
        trained: int = counts.processed
        return trained if self.purpose is Purpose.TRAIN else trained << 32

    @override
    def worker_init(self, given: Any, rank: int) -> Any:
        return detaching_workers(seeding_workers_by(rank, given))

    @override
    def begin_pass(self) -> None:
        self._loaders.prepared.clear()

    @override
    def on_batch(self, source: object, batch: Any, samples: int) -> None:
        if self.purpose is Purpose.TRAIN and self._loaders.on_fetch_in_step is not None:
            self._loaders.on_fetch_in_step(samples)


def seeding_workers_by(rank: int, given: Any) -> Any:
    """Return a `worker_init_fn` with which peers augment alike. Lightning seeds by global rank."""
    by_default = given is None and os.environ.get("PL_SEED_WORKERS") == "1"
    is_lightnings = by_default or getattr(given, "func", given) is pl_worker_init_function
    return partial(pl_worker_init_function, rank=rank) if is_lightnings else given


def augments_on_device(trainer: Trainer) -> bool:
    """Whether the module or the datamodule has its own code for a batch's way to the device."""
    owners = trainer.lightning_module, trainer.datamodule  # type: ignore[attr-defined]
    return any(
        getattr(getattr(owner, hook), "__func__", None) is not getattr(DataHooks, hook)
        for owner in owners
        if owner is not None
        for hook in ("transfer_batch_to_device", "on_after_batch_transfer")
    )
