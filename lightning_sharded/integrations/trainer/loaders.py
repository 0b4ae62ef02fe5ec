"""The loaders that the Trainer iterates, made from those that the user gave."""

import os
from functools import partial
from typing import Any

from lightning.fabric.utilities.seed import pl_worker_init_function
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch.utils.data import DataLoader

from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.data.loaders import with_shared_randomness, without_padding
from lightning_sharded.data.upstream import loader_with
from lightning_sharded.integrations.trainer.predictions import with_batches_in_turn
from lightning_sharded.integrations.trainer.resume.progress import Progress
from lightning_sharded.integrations.trainer.stopping.signals import with_detached_workers


def prepare_loader(
    loader: DataLoader[Any],
    trainer: Trainer,
    mesh: Mesh,
    progress: Progress | None,
    deals_batches: bool,
) -> DataLoader[Any]:
    """Return a copy of the loader that suits the mesh and the Trainer's current loop.

    Args:
        progress: That of the latest fit, which knows where a resumed epoch goes on.
        deals_batches: Whether `predict` is to divide the batches among the ranks.
    """
    evaluating = trainer.evaluating or trainer.sanity_checking
    in_fit = trainer.state.fn == TrainerFn.FITTING
    loader = with_shared_randomness(loader, mesh, interrupts_training=evaluating and in_fit)
    loader = with_detached_workers(with_workers_seeded_by_batch(loader, mesh))
    if evaluating:
        return without_padding(loader, mesh)
    if trainer.predicting:
        return with_batches_in_turn(loader, mesh) if deals_batches else loader
    return progress.prepare(loader) if progress else loader


def with_workers_seeded_by_batch(loader: DataLoader[Any], mesh: Mesh) -> DataLoader[Any]:
    """Return a loader whose workers augment alike on peers. Lightning seeds them by global rank."""
    by_default = loader.worker_init_fn is None and os.environ.get("PL_SEED_WORKERS") == "1"
    given = getattr(loader.worker_init_fn, "func", loader.worker_init_fn)
    if not (by_default or given is pl_worker_init_function):
        return loader
    return loader_with(
        loader, worker_init_fn=partial(pl_worker_init_function, rank=mesh.distinct_batches.rank)
    )
