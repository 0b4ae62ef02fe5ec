"""Giving every data-parallel rank the numbers behind the other ranks' scalars."""

import zlib
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_sharded.batch.formulas import Kind, Number, Term
from lightning_sharded.batch.sample_loops import LoopSigns
from lightning_sharded.comm.agreement import gather_objects
from lightning_sharded.comm.collectives import all_gather
from lightning_sharded.comm.mesh import Mesh

# The columns of a row. A value and a count for each leaf follow.
# For a loss, the batch size is the number of items in its main mean.
SAMPLES, BATCH_SIZE, VALUE, FIRST_LEAF = range(4)


class Description(NamedTuple):
    """What the host knows of a scalar. It is equal on ranks that ran the same code."""

    label: Hashable
    terms: tuple[Term, ...]
    loop_signs: LoopSigns = LoopSigns()
    uses_synced_count: bool = False
    follows_synced_count: bool = False

    @property
    def is_total(self) -> bool:
        """Whether it is a sum over the samples, and not a mean."""
        return any(term.template == 0 and term.kinds == (Kind.TOTAL,) for term in self.terms)

    @property
    def width(self) -> int:
        """The length of its row."""
        return FIRST_LEAF + 2 * sum(len(term.kinds) for term in self.terms)


class Scalar(NamedTuple):
    """One rank's part of a loss or a logged value."""

    description: Description
    row: list[Number]


class Parts(NamedTuple):
    """The parts of one scalar that have the same description."""

    description: Description
    rows: Tensor  # one for each part, in float64
    own: int | None  # the index of this rank's


def fingerprint(scalars: Sequence[Scalar], *others: object) -> int:
    """Return a checksum that is equal on ranks whose scalars have the same descriptions."""
    return zlib.crc32(repr(([scalar.description for scalar in scalars], others)).encode())


def exchange(scalars: Sequence[Scalar], mesh: Mesh, are_alike: bool) -> dict[Hashable, list[Parts]]:
    """Return the parts of each label that any rank has. The host does not wait for the device.

    All data-parallel ranks must call it, after a barrier.

    Args:
        are_alike: Whether all ranks are known to have the same `fingerprint`.
    """
    ranks, own = mesh.distinct_batches, [scalar.description for scalar in scalars]
    are_alike = are_alike and len({description.label for description in own}) == len(own)
    everyones = [own] if are_alike else gather_objects(own, ranks.control)
    width = max(sum(description.width for description in each) for each in everyones)
    if not width:
        return {}
    numbers = as_vector([number for scalar in scalars for number in scalar.row], mesh.device)
    numbers = numbers if are_alike else F.pad(numbers, (0, width - len(numbers)))
    group = ranks.control if numbers.is_cpu else ranks.group
    table = all_gather(numbers, group) if ranks.size > 1 else [numbers]
    if are_alike:
        columns = torch.stack(table).split([description.width for description in own], dim=1)
        return {d.label: [Parts(d, rows, ranks.rank)] for d, rows in zip(own, columns, strict=True)}
    by_description: dict[Description, list[tuple[int, Tensor]]] = {}
    for rank, descriptions in enumerate(everyones):
        start = 0
        for description in descriptions:
            row = table[rank][start : start + description.width]
            by_description.setdefault(description, []).append((rank, row))
            start += description.width
    found: dict[Hashable, list[Parts]] = {}
    for description, parts in by_description.items():
        owners, rows = zip(*parts, strict=True)
        index = owners.index(ranks.rank) if ranks.rank in owners else None
        found.setdefault(description.label, []).append(Parts(description, torch.stack(rows), index))
    return found


def as_vector(numbers: Sequence[Number], device: torch.device) -> Tensor:
    """Return the numbers in float64. Plain ones are filled in, since a copy would have to wait."""
    if device.type == "cpu":
        return torch.tensor([float(number) for number in numbers], dtype=torch.float64)
    plain = {0.0, *(number for number in numbers if not isinstance(number, Tensor))}
    filled = {value: torch.full((), value, dtype=torch.float64, device=device) for value in plain}
    tensors = [
        _on_device(number, device) if isinstance(number, Tensor) else filled[number]
        for number in numbers
    ]
    return torch.stack([*tensors, filled[0.0]])[:-1]  # The last one makes it float64.


def _on_device(number: Tensor, device: torch.device) -> Tensor:
    number = number.reshape(()) if number.ndim else number
    return (
        number
        if number.device.type == device.type
        else number.to(device, non_blocking=number.is_cpu)
    )
