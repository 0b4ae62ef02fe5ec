"""Saving to a folder: each rank writes its pieces to one file, and the first commits."""

import time
import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import IO, NamedTuple

import torch.distributed as dist

from lightning_sharded.checkpoint.format.chunks import Chunk, Extent, Lookup, covers_once
from lightning_sharded.checkpoint.format.index import index_bytes
from lightning_sharded.checkpoint.format.manifest import Manifest, TensorEntry
from lightning_sharded.checkpoint.progress import with_progress
from lightning_sharded.checkpoint.saving import Save, host_bytes, is_visible, not_whole
from lightning_sharded.checkpoint.snapshot import Snapshot
from lightning_sharded.checkpoint.storage.commit import Transaction, write_file
from lightning_sharded.checkpoint.storage.location import Location
from lightning_sharded.checkpoint.writers import (
    Offer,
    choose_writers,
    entries_on_grids,
    keys_sharded_alike,
)
from lightning_sharded.comm.agreement import gather_to_first, scatter_from_first
from lightning_sharded.init.errors import CheckpointError
from lightning_sharded.tensors.sharding import Piece


class Task(NamedTuple):
    """A piece that this rank writes."""

    key: str
    piece: Piece
    lookup: Lookup | None  # None if the manifest is to list it


class Written(NamedTuple):
    """What the first rank needs to know of a rank's file. Chunks of grids add nothing to it."""

    file: str
    size: int
    index_extent: Extent | None
    listed: list[tuple[str, Chunk]]


def write_to_folder(snapshot: Snapshot, target: Location, group: dist.ProcessGroup | None) -> None:
    """Write each rank's snapshot to `target`, and commit. An error is raised on all ranks.

    A collective over `group`, or the work of this process alone if that is None.
    """
    save = Save(target, group)
    rank, on_all = save.rank, save.on_all
    on_grids = entries_on_grids(snapshot, keys_sharded_alike(snapshot, group))
    own_offers = offers_of(snapshot, on_grids)
    transaction = on_all(lambda: Transaction(target) if rank == 0 else None)
    try:
        offers = gather_to_first(own_offers, group)
        orders = on_all(lambda: _orders(transaction, offers) if transaction else None)
        folder, save_id, chosen = scatter_from_first(orders, group)
        file = Location(target.fs, folder) / f"{save_id}.rank{rank}.bin"
        dealt = {own_offers[position] for position in chosen}
        own = on_all(lambda: write_pieces(file, tasks_of(rank, snapshot, on_grids, dealt), save))
        written = gather_to_first(own, group)
        on_all(lambda: _commit(snapshot, on_grids, transaction, written) if transaction else None)
    finally:
        if transaction is not None:
            transaction.close()


def offers_of(snapshot: Snapshot, on_grids: Collection[str]) -> list[Offer]:
    """Return this rank's pieces of the tensors that have no grid."""
    return [
        _offer(key, piece)
        for key, held in snapshot.tensors.items()
        if key not in on_grids
        for piece in held.pieces
    ]


def _offer(key: str, piece: Piece) -> Offer:
    return key, piece.offsets, piece.values.nbytes


def _orders(
    transaction: Transaction, offers: list[list[Offer]]
) -> list[tuple[str, str, list[int]]]:
    return [(transaction.folder.path, transaction.save_id, own) for own in choose_writers(offers)]


def tasks_of(
    rank: int, snapshot: Snapshot, on_grids: Mapping[str, TensorEntry], dealt: Collection[Offer]
) -> list[Task]:
    """Return what a rank writes: the cells that the grids give it, and what it was `dealt`."""
    tasks = []
    for key, held in snapshot.tensors.items():
        for piece in held.pieces:
            if key not in on_grids:
                if _offer(key, piece) in dealt:
                    tasks.append(Task(key, piece, None))
            elif piece.values.numel():
                lookup = _lookup_of(key, piece, on_grids[key])
                if lookup.rank == rank:
                    tasks.append(Task(key, piece, lookup))
    return tasks


def _lookup_of(key: str, piece: Piece, entry: TensorEntry) -> Lookup:
    cell, *_ = entry.chunks_near(piece.offsets, [side.stop for side in piece.box])
    if (cell.offsets, cell.sizes) != (piece.offsets, piece.values.shape):
        raise not_whole(key)
    assert isinstance(cell.place, Lookup)
    return cell.place


def write_pieces(location: Location, tasks: Sequence[Task], save: Save) -> Written:
    """Write the pieces as raw little-endian values, and then their index."""
    listed: list[tuple[str, Chunk]] = []
    indexed: dict[Lookup, Extent] = {}
    size, index = 0, None

    def append(file: IO[bytes], raw: bytes | memoryview) -> Extent:
        nonlocal size
        file.write(raw)
        start, size = size, size + len(raw)
        return Extent(location.name, start, len(raw), zlib.crc32(raw))

    def write(file: IO[bytes]) -> None:
        nonlocal index
        bar = save.bar(sum(task.piece.values.nbytes for task in tasks))
        for key, (offsets, values), lookup in with_progress(
            tasks, bar, lambda t: t.piece.values.nbytes
        ):
            extent = append(file, host_bytes(values).numpy().data)
            if lookup is None:
                listed.append((key, Chunk(offsets, tuple(values.shape), extent)))
            else:
                indexed[lookup] = extent
        if indexed:
            index = append(file, index_bytes(indexed))

    if location.is_local and not is_visible(location.parent, location.parent.is_dir):
        raise _not_shared(location.parent)
    if tasks:
        write_file(location, write)
    return Written(location.name, size, index, listed)


def _commit(
    snapshot: Snapshot,
    on_grids: Mapping[str, TensorEntry],
    transaction: Transaction,
    written: Sequence[Written],
) -> None:
    folder, rest = transaction.folder, f"{transaction.save_id}.rest.pt"
    manifest = manifest_of(snapshot, on_grids, rest, written)
    write_file(folder / rest, lambda file: file.write(snapshot.rest))
    if not is_visible(folder, lambda: manifest.files.keys() <= set(folder.names())):
        unseen = manifest.files.keys() - set(folder.names())
        raise _not_shared(folder / min(unseen, default=""))
    transaction.commit(manifest.to_bytes(), manifest.files)


def manifest_of(
    snapshot: Snapshot, on_grids: Mapping[str, TensorEntry], rest: str, written: Sequence[Written]
) -> Manifest:
    """Return the manifest for what each rank wrote. `rest` names the file of `snapshot.rest`."""
    files = {rest: len(snapshot.rest)}
    chunks: dict[str, list[Chunk]] = {}
    bytes_on_grids = 0
    for own in written:
        if own.listed or own.index_extent is not None:
            files[own.file] = own.size
        for key, chunk in own.listed:
            chunks.setdefault(key, []).append(chunk)
        if own.index_extent is not None:
            listed_bytes = sum(chunk.place.length for _, chunk in own.listed)
            bytes_on_grids += own.index_extent.start - listed_bytes
    # A cell has one writer, so the right total means that none is missing.
    if bytes_on_grids != sum(entry.nbytes for entry in on_grids.values()):
        raise not_whole("a sharded tensor")
    tensors = {}
    for key, held in snapshot.tensors.items():
        if key in on_grids:
            tensors[key] = on_grids[key]
            continue
        tensors[key] = TensorEntry(held.dtype, tuple(held.shape), tuple(chunks.get(key, ())))
        if not covers_once(tensors[key].listed, tensors[key].shape):
            raise not_whole(key)
    extent = Extent(rest, 0, len(snapshot.rest), zlib.crc32(snapshot.rest))
    indexes = [own.index_extent for own in written]
    return Manifest(extent, tensors, files, indexes, snapshot.summary | {"saved_at": time.time()})


def _not_shared(location: Location) -> CheckpointError:
    return CheckpointError(
        f"{location} was made by one rank, and another cannot see it. Save to a folder that all "
        "nodes share, or to a URL such as s3://."
    )
