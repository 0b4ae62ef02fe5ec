"""Saving: the first rank deals the pieces out, each rank writes one file, and the first commits."""

import zlib
from collections.abc import Callable, Sequence
from typing import IO, TypeVar

import torch
import torch.distributed as dist

from lightning_sharded.checkpoint.manifest import Chunk, Extent, Manifest, TensorEntry, covers_once
from lightning_sharded.checkpoint.snapshot import Snapshot
from lightning_sharded.checkpoint.storage.commit import Transaction, write_file
from lightning_sharded.checkpoint.storage.location import Location
from lightning_sharded.comm.agreement import gather_to_first, scatter_from_first, share_errors
from lightning_sharded.init.errors import CheckpointError
from lightning_sharded.tensors.sharding import Piece

T = TypeVar("T")
Offer = tuple[str, tuple[int, ...], int]  # a piece's tensor, its offsets and its bytes


def write_checkpoint(snapshot: Snapshot, target: Location, group: dist.ProcessGroup | None) -> None:
    """Write each rank's snapshot to `target`, and commit. An error is raised on all ranks.

    A collective over `group`, or the work of this process alone if that is None.
    """
    rank = 0 if group is None else group.rank()

    def on_all(work: Callable[[], T]) -> T:
        def noting_the_rank() -> T:
            try:
                return work()
            except Exception as error:
                error.add_note(f"Rank {rank} could not save {target}.")
                raise

        return share_errors(noting_the_rank, group)

    pieces = [(key, piece) for key, held in snapshot.tensors.items() for piece in held.pieces]
    transaction = on_all(lambda: Transaction(target) if rank == 0 else None)
    try:
        offers = gather_to_first([(key, p.offsets, p.values.nbytes) for key, p in pieces], group)
        orders = on_all(lambda: _orders(transaction, offers) if transaction else None)
        folder, save_id, own = scatter_from_first(orders, group)
        file = Location(target.fs, folder) / f"{save_id}.rank{rank}.bin"
        written = gather_to_first(on_all(lambda: _write(file, [pieces[i] for i in own])), group)
        on_all(lambda: _commit(snapshot, transaction, written) if transaction else None)
    finally:
        if transaction is not None:
            transaction.close()


def _orders(
    transaction: Transaction, offers: list[list[Offer]]
) -> list[tuple[str, str, list[int]]]:
    return [(transaction.folder.path, transaction.save_id, own) for own in choose_writers(offers)]


def choose_writers(offers: Sequence[Sequence[Offer]]) -> list[list[int]]:
    """For each rank, which of its offers it writes. Of a piece's holders, the least busy does.

    DCP's planner does the same, but in a time that grows with the square of the world.
    """
    holders: dict[Offer, list[tuple[int, int]]] = {}
    for rank, own in enumerate(offers):
        for position, offer in enumerate(own):
            holders.setdefault(offer, []).append((rank, position))
    loads = [0] * len(offers)
    chosen: list[list[int]] = [[] for _ in offers]
    for (_, _, size), candidates in holders.items():
        rank, position = min(candidates, key=lambda candidate: loads[candidate[0]])
        loads[rank] += size
        chosen[rank].append(position)
    return chosen


def _write(location: Location, pieces: list[tuple[str, Piece]]) -> list[tuple[str, Chunk]]:
    """As raw little-endian values."""
    chunks = []

    def write(file: IO[bytes]) -> None:
        start = 0
        for key, (offsets, values) in pieces:
            raw = values.cpu().resolve_conj().contiguous().view(-1).view(torch.uint8).numpy().data
            file.write(raw)
            extent = Extent(location.name, start, len(raw), zlib.crc32(raw))
            chunks.append((key, Chunk(offsets, tuple(values.shape), extent)))
            start += len(raw)

    if location.is_local and not location.parent.is_dir():
        raise _not_shared(location.parent)
    if pieces:
        write_file(location, write)
    return chunks


def _commit(
    snapshot: Snapshot, transaction: Transaction, written: list[list[tuple[str, Chunk]]]
) -> None:
    folder, rest = transaction.folder, f"{transaction.save_id}.rest.pt"
    manifest = manifest_of(snapshot, rest, written)
    write_file(folder / rest, lambda file: file.write(snapshot.rest))
    if unseen := manifest.files.keys() - set(folder.names()):
        raise _not_shared(folder / min(unseen))
    transaction.commit(manifest.to_bytes(), manifest.files)


def manifest_of(snapshot: Snapshot, rest: str, written: list[list[tuple[str, Chunk]]]) -> Manifest:
    """Return the manifest for the chunks that each rank wrote.

    `rest` names the file of `snapshot.rest`.
    """
    files = {rest: len(snapshot.rest)}
    chunks: dict[str, list[Chunk]] = {}
    for key, chunk in (pair for own in written for pair in own):
        chunks.setdefault(key, []).append(chunk)
        files[chunk.extent.file] = files.get(chunk.extent.file, 0) + chunk.extent.length
    tensors = {
        key: TensorEntry(held.dtype, tuple(held.shape), tuple(chunks.get(key, ())))
        for key, held in snapshot.tensors.items()
    }
    for key, entry in tensors.items():
        if not covers_once(entry.chunks, entry.shape):
            raise CheckpointError(
                f"The ranks' pieces of {key} do not make one whole tensor. Every rank must put the "
                "same sharded tensors in a checkpoint, also in on_save_checkpoint."
            )
    extent = Extent(rest, 0, len(snapshot.rest), zlib.crc32(snapshot.rest))
    return Manifest(extent, tensors, files, snapshot.summary)


def _not_shared(location: Location) -> CheckpointError:
    return CheckpointError(
        f"{location} was made by one rank, and another cannot see it. Save to a folder that all "
        "nodes share, or to a URL such as s3://."
    )
