"""A checkpoint dict taken apart: this rank's pieces of the large tensors, and the rest."""

import io
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_sharded.checkpoint.file.stock import stock_archive
from lightning_sharded.checkpoint.tree import OWN_KEY, PLACEHOLDER, STATE_KEYS, Path, map_leaves
from lightning_sharded.tensors.sharding import Piece, Sharding
from lightning_sharded.tensors.shards import is_sharded, pieces_of, sharding_of
from lightning_sharded.tensors.upstream import as_plain_tensors

LEAST_BULK = 2**16  # bytes, of a tensor that is no weight and no optimizer state


@dataclass(frozen=True)
class Held:
    """A whole tensor's dtype and shape, and the pieces of it that this rank can write."""

    dtype: torch.dtype
    shape: torch.Size
    pieces: list[Piece]
    sharding: Sharding | None = None  # if we have sharded it


@dataclass(frozen=True)
class Snapshot:
    """What one rank brings to a save."""

    tensors: dict[str, Held]
    rest: bytes  # on the first rank alone
    summary: dict[str, Any]
    stock: bytes = b""  # for a single file, the `stock_archive` of the same, on that rank too

    def has_values_of(self, other: "Snapshot") -> bool:
        """Whether both hold the same tensors, with equal values."""
        return self.tensors.keys() == other.tensors.keys() and all(
            _same(held, other.tensors[key]) for key, held in self.tensors.items()
        )


def _same(a: Held, b: Held) -> bool:
    if (a.dtype, a.shape, a.sharding) != (b.dtype, b.shape, b.sharding):
        return False
    return len(a.pieces) == len(b.pieces) and all(
        p.offsets == q.offsets and torch.equal(p.values.cpu(), q.values.cpu())
        for p, q in zip(a.pieces, b.pieces, strict=True)
    )


def take_snapshot(
    checkpoint: dict[str, Any], is_first_rank: bool, for_file: bool = False
) -> Snapshot:
    """Take a checkpoint dict apart, without copying its tensors.

    Where ranks each hold a whole value, such as a buffer, the first rank's is saved.
    """
    tensors: dict[str, Held] = {}
    keys: dict[int, str] = {}  # Tied weights are one object under two names.

    def extract(path: Path, value: Any) -> Any:
        if not isinstance(value, Tensor) or not (is_sharded(value) or _is_bulk(path, value)):
            return value
        if id(value) not in keys:
            key = "/".join(map(str, path))
            while key in tensors:
                key += "'"
            keys[id(value)] = key
            offered = is_first_rank or is_sharded(value)
            pieces = pieces_of(value) if offered else []
            with as_plain_tensors():  # A proxy's own way to these two is much slower.
                tensors[key] = Held(value.dtype, value.shape, pieces, sharding_of(value))
        return {PLACEHOLDER: keys[id(value)]}

    rest, buffer = map_leaves(extract, checkpoint), io.BytesIO()
    if is_first_rank:
        torch.save(rest, buffer)
    counters = {key: checkpoint.get(key) for key in ("global_step", "epoch")}
    # Under Fabric these keys are the user's, and may hold what JSON cannot.
    summary: dict[str, Any] = {k: v if isinstance(v, int) else None for k, v in counters.items()}
    summary["layout"] = checkpoint.get(OWN_KEY, {}).get("layout")
    likes = {key: (held.dtype, held.shape) for key, held in tensors.items()}
    stock = stock_archive(rest, likes) if for_file and is_first_rank else b""
    return Snapshot(tensors, buffer.getvalue(), summary, stock)


def _is_bulk(path: Path, tensor: Tensor) -> bool:
    dense = tensor.layout == torch.strided and not tensor.is_quantized
    if type(tensor) is not Tensor or not dense or tensor.is_nested or tensor.is_meta:
        return False
    if path[0] in STATE_KEYS:
        return tensor.ndim > 0
    # A single file has the rest twice, so that should not hold a callback's copy of the weights.
    return tensor.nbytes >= LEAST_BULK and not (tensor.requires_grad or vars(tensor))
