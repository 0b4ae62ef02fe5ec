"""Making loaders feed tensor-parallel peers alike, and noticing when they do not."""

import os
import zlib
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities.seed import pl_worker_init_function
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler

from lightning_sharded.comm.agreement import gather_objects, values_agree
from lightning_sharded.comm.lockstep.protocol import Lockstep
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.comm.rng import rng_fingerprint, rng_state, set_rng_state
from lightning_sharded.data.samplers import EvaluationBatches, SeededBatches, strided_batch_sampler
from lightning_sharded.data.upstream import loader_with
from lightning_sharded.parallel.tensor.peer_hooks import PeerHooks


def with_shared_randomness(
    loader: DataLoader[Any], mesh: Mesh, interrupts_training: bool
) -> DataLoader[Any]:
    """Workers are seeded by data-parallel rank, from a generator that nothing else draws from.

    A validation loader gets one too: each pass over it draws a seed, and a resume may skip a pass.
    """
    changes: dict[str, Any] = {}
    if loader.generator is None and (loader.num_workers or interrupts_training):
        changes["generator"] = OwnGenerator()
        changes["generator"].start_epoch(0)
    by_default = loader.worker_init_fn is None and os.environ.get("PL_SEED_WORKERS") == "1"
    given = getattr(loader.worker_init_fn, "func", loader.worker_init_fn)
    if by_default or given is pl_worker_init_function:
        changes["worker_init_fn"] = partial(pl_worker_init_function, rank=mesh.dp.rank)
    batches = strided_batch_sampler(loader, mesh.dp.size)
    if batches is not None and type(batches.sampler) is not DistributedSampler:
        changes["batch_sampler"] = SeededBatches(
            batches.sampler, batches.batch_size, batches.drop_last
        )
    return loader_with(loader, **changes)


class OwnGenerator(torch.Generator):
    def start_epoch(self, epoch: int) -> None:
        self.manual_seed(zlib.crc32(f"{torch.initial_seed()} {epoch}".encode()))


def without_padding(loader: DataLoader[Any], mesh: Mesh) -> DataLoader[Any]:
    batches = strided_batch_sampler(loader, mesh.dp.size)
    if batches is None or batches.drop_last or batches.sampler.drop_last:
        return loader
    return loader_with(loader, batch_sampler=EvaluationBatches(batches))


def runs_on_every_rank(loaders: list[Any]) -> bool:
    """Whether each rank sees all of the data, and so has nothing to sync."""
    batches = [getattr(loader, "batch_sampler", None) for loader in loaders]
    tiny = [isinstance(own, EvaluationBatches) and own.on_every_rank for own in batches]
    if any(tiny) and not all(tiny):
        rank_zero_warn(
            "An evaluation loader has fewer samples than there are data-parallel ranks, so each "
            "rank runs all of them. Means are right, but sums count each once for each rank."
        )
    return bool(tiny) and all(tiny)


def share_rng(mesh: Mesh) -> None:
    """Give all tensor-parallel peers the random state of the first."""
    if mesh.tp.size > 1:
        set_rng_state(gather_objects(rng_state(mesh.device), mesh.tp.control)[0], mesh.device)


class PeerWatch:
    """Peers compute parts of one result, so they need one batch and one random state."""

    def __init__(self, mesh: Mesh, lockstep: Lockstep, hooks: PeerHooks) -> None:
        self._mesh, self._lockstep, self._hooks = mesh, lockstep, hooks
        self._checked: set[object] = set()

    def check_next_batches(self) -> None:
        self._checked.clear()

    def before_step(self, batch: Any, source: object) -> None:
        mesh = self._mesh
        if mesh.tp.size == 1:
            return
        # Code that runs on rank 0 alone, such as a callback that samples, sets it apart.
        fingerprint = self._hooks.fingerprint(rng_fingerprint(mesh.device))
        drifted = not self._lockstep.peers_agree("the start of a step", fingerprint)
        if drifted:
            share_rng(mesh)
            self._hooks.equalize()
        if drifted or source not in self._checked:
            self._checked.add(source)
            if not values_agree(_fingerprint(batch), mesh.tp.control):
                raise RuntimeError(
                    f"Ranks {mesh.tp.global_ranks} are tensor-parallel peers and got different "
                    "batches. A sampler or an iterable dataset must divide the data by "
                    "data-parallel rank, not global rank: take `rank` and `num_replicas` from "
                    "`trainer.distributed_sampler_kwargs`. Augmentation must draw from the global "
                    "generators of torch, NumPy or Python, and code that runs on rank 0 alone "
                    "from a generator of its own."
                )


def _fingerprint(value: Any, checksum: int = 0, depth: int = 6) -> int:
    if isinstance(value, Tensor):
        dense = value.to_padded_tensor(0) if value.is_nested else value.to_dense()
        value = dense.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    if isinstance(value, np.ndarray) and value.dtype != object:
        return zlib.crc32(value.tobytes(), checksum)
    if isinstance(value, str | bytes | int | float):
        return zlib.crc32(repr(value).encode(), checksum)
    if depth == 0 or isinstance(value, Iterator):
        return checksum
    fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    for child in value if isinstance(value, list | tuple) else fields.values():
        checksum = _fingerprint(child, checksum, depth - 1)
    return checksum
