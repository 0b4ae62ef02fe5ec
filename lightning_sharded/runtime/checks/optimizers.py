"""Refusing optimizers whose settings differ between ranks, which hold shards of one weight."""

import zlib
from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_sharded.comm.agreement import gather_objects, values_agree
from lightning_sharded.comm.mesh import Mesh


def settings_of(optimizer: Optimizer) -> dict[str, Any]:
    """Return the optimizer's class, and the options and the size of each of its groups."""
    settings: dict[str, Any] = {"class": type(optimizer).__name__}
    for index, group in enumerate(optimizer.param_groups):
        settings[f"param_groups[{index}]"] = group | {"params": len(group["params"])}
    return settings


def require_same_settings(what: str, settings: Mapping[str, Any], mesh: Mesh) -> None:
    """Raise a ValueError on all ranks unless their plain values are equal. A collective."""
    own = dict(_plain_values("", settings))
    if values_agree(zlib.crc32(repr(sorted(own.items())).encode()), mesh.world.control):
        return
    first, *others = gather_objects(own, mesh.world.control)
    rank, other = next((rank, each) for rank, each in enumerate(others, start=1) if each != first)
    name = next(name for name in first | other if first.get(name) != other.get(name))
    raise ValueError(
        f"The ranks have different settings for {what}: {name} is {first.get(name)} on rank 0 and "
        f"{other.get(name)} on rank {rank}. Each rank updates a shard of the same weights, so all "
        "need the same. Seed whatever draws them, as a search does, alike on all ranks."
    )


def _plain_values(path: str, value: Any) -> Iterator[tuple[str, str]]:
    """Other objects, such as functions, print differently on each rank."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            if isinstance(key, str):  # Another key may be a parameter, or its id.
                yield from _plain_values(f"{path}.{key}".lstrip("."), item)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _plain_values(f"{path}[{index}]", item)
    elif type(value) is Tensor and value.numel() == 1:
        yield path, repr(value.item())
    elif isinstance(value, Number | str | None):
        yield path, repr(value)
