"""A tensor that is still on disk."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharded.checkpoint.format.chunks import Chunk, Extent, Lookup
from lightning_sharded.checkpoint.format.manifest import TensorEntry
from lightning_sharded.checkpoint.storage.files import SaveFiles
from lightning_sharded.checkpoint.tree import map_leaves
from lightning_sharded.init.errors import CheckpointError
from lightning_sharded.tensors.lazy import LazyTensor
from lightning_sharded.tensors.shards import pieces_of, placed_like, take_share
from lightning_sharded.tensors.upstream import (
    local_of,
    tensor_without_storage,
)


class StoredChunk(NamedTuple):
    """A box of a tensor in another library's checkpoint, and the function that reads it."""

    offsets: Sequence[int]
    sizes: Sequence[int]
    read: Callable[[], Tensor]


class StoredTensor(LazyTensor):
    """`read_into` reads only one box. Any tensor operation reads it all, and may edit that copy."""

    chunks: Sequence[StoredChunk]
    source: tuple[SaveFiles, TensorEntry] | None  # in our own checkpoints, in place of `chunks`
    loaded: Tensor | None

    @staticmethod
    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, chunks: Sequence[StoredChunk]):  # type: ignore[no-untyped-def]
        """Make a tensor whose values are the chunks, none of which is read yet."""
        tensor = tensor_without_storage(cls, shape, dtype)
        tensor.chunks, tensor.source, tensor.loaded = chunks, None, None
        return tensor

    @staticmethod
    def of_entry(files: SaveFiles, entry: TensorEntry) -> "StoredTensor":
        """Return a tensor of one of our own checkpoints."""
        tensor = StoredTensor(entry.shape, entry.dtype, ())
        tensor.source = files, entry
        return tensor

    def read_into(self, target: Tensor, offsets: Sequence[int]) -> None:
        """Fill `target` with the box that starts at `offsets`, reading no other chunks."""
        with ReadBatch() as batch:
            batch.read_into(self, target, offsets)

    @override
    def materialize(self) -> Tensor:
        if self.loaded is None:
            load_all([self])
        assert self.loaded is not None
        return self.loaded

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return cls.compute(func, args, kwargs or {})


class _Copy(NamedTuple):
    sizes: tuple[int, ...]  # of the chunk
    dtype: torch.dtype
    box: tuple[slice, ...]  # of the chunk
    target: Tensor
    is_direct: bool  # The chunk's bytes can go straight to the target.


class ReadBatch:
    """A context that collects reads, and makes them all as it ends. No target is valid before."""

    def __init__(self) -> None:
        self._copies: dict[SaveFiles, dict[Extent | Lookup, list[_Copy]]] = {}

    def __enter__(self) -> "ReadBatch":
        return self

    def __exit__(self, error_type: Any, *_: Any) -> None:
        for files, by_place in self._copies.items() if error_type is None else ():
            by_extent: dict[Extent, list[_Copy]] = {}
            for extent, copies in zip(files.extents_of(by_place), by_place.values(), strict=True):
                by_extent.setdefault(extent, []).extend(copies)
            _make_copies(files, by_extent)

    def read_into(
        self, stored: StoredTensor, target: Tensor, offsets: Sequence[int], is_new: bool = False
    ) -> None:
        """As `stored.read_into`.

        A target that `is_new` is dropped after an error, so it may get bytes before their check.
        """
        ends = [offset + size for offset, size in zip(offsets, target.shape, strict=True)]
        if stored.loaded is not None:
            target.copy_(stored.loaded[tuple(map(slice, offsets, ends))])
            return
        chunks: Iterable[Chunk | StoredChunk] = stored.chunks
        if stored.source is not None:
            chunks = stored.source[1].chunks_near(offsets, ends)
        filled = 0
        for chunk in chunks:
            low = [max(a, b) for a, b in zip(offsets, chunk.offsets, strict=True)]
            high = [min(e, o + n) for e, o, n in zip(ends, chunk.offsets, chunk.sizes, strict=True)]
            if not all(a < b for a, b in zip(low, high, strict=True)):
                continue
            part, box = target[_box(low, high, offsets)], _box(low, high, chunk.offsets)
            filled += part.numel()
            if isinstance(chunk, StoredChunk):
                part.copy_(chunk.read()[box])
                continue
            assert stored.source is not None
            files, entry = stored.source
            is_direct = is_new and part.shape == chunk.sizes and _is_host_memory(part)
            copies = self._copies.setdefault(files, {}).setdefault(chunk.place, [])
            copies.append(_Copy(chunk.sizes, entry.dtype, box, part, is_direct))
        if filled != target.numel():
            raise CheckpointError("The chunks of a stored tensor do not cover it exactly once.")

    def share(self, reference: Tensor, value: Tensor) -> Tensor:
        """Return a new tensor, placed like `reference`, for this rank's share of `value`."""
        if not isinstance(value, StoredTensor):
            return take_share(reference, value)
        share = placed_like(reference, torch.empty_like(local_of(reference), dtype=value.dtype))
        for piece in pieces_of(share):
            self.read_into(value, piece.values, piece.offsets, is_new=True)
        return share

    def whole(self, value: Any) -> Any:
        """Return a new plain tensor for a stored one, and any other value as it is."""
        if not isinstance(value, StoredTensor):
            return value
        whole = torch.empty(value.shape, dtype=value.dtype, device="cpu")
        self.read_into(value, whole, [0] * whole.ndim, is_new=True)
        return whole


def _is_host_memory(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.is_cpu and tensor.is_contiguous()


def _make_copies(files: SaveFiles, by_extent: dict[Extent, list[_Copy]]) -> None:
    buffers = {}
    for extent, copies in by_extent.items():
        if copies[0].is_direct:
            target = copies.pop(0).target
            flat = target.as_strided((target.numel(),), (1,))  # One element may have any stride.
            buffers[extent] = flat.view(torch.uint8)
    for extent, raw in files.read_all(by_extent, buffers):
        for sizes, dtype, box, target, _ in by_extent[extent]:
            target.copy_(raw.view(dtype).view(sizes)[box])


def load_all(values: Iterable[Any]) -> None:
    """Read those of the values that are stored tensors together, so that `loaded` reads no more."""
    stored = {value: None for value in values if isinstance(value, StoredTensor)}
    with ReadBatch() as batch:
        wholes = [batch.whole(value) if value.loaded is None else value.loaded for value in stored]
    for value, whole in zip(stored, wholes, strict=True):
        value.loaded = whole


def _box(low: Sequence[int], high: Sequence[int], origin: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(a - o, b - o) for a, b, o in zip(low, high, origin, strict=True))


def loaded(value: Any) -> Any:
    """Return a stored tensor as a plain one, and any other value as it is."""
    return value.materialize() if isinstance(value, StoredTensor) else value


def with_all_loaded(tree: Any) -> Any:
    """Return a copy of a nested structure, with plain tensors for the stored ones."""
    leaves: list[Any] = []
    map_leaves(lambda _, leaf: leaves.append(leaf), tree)
    load_all(leaves)
    return map_leaves(lambda _, leaf: loaded(leaf), tree)
