"""The names under which parameters are saved: those of the model with no wrapper around it."""

import copy
import functools
from collections.abc import Collection, Mapping
from typing import Any

from lightning_sharded.modules.upstream import WRAPPERS


@functools.lru_cache(maxsize=2**14)  # Each save asks for every name several times.
def canonical(name: str) -> str:
    """Return the name without the parts that wrappers have added."""
    return ".".join(part for part in name.split(".") if part not in WRAPPERS)


def find_name(saved: str, known: Collection[str]) -> str:
    """Return the known name that a saved one means. DDP's `module` may also be a real name."""
    name = canonical(saved)
    unwrapped = ".".join(part for part in name.split(".") if part != "module")
    return unwrapped if name not in known and unwrapped in known else name


def rekeyed(state: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, Any]:
    """Return a copy of a `state_dict`, with each key replaced as `keys` says."""
    renamed: Any = copy.copy(state)  # keeps its _metadata
    renamed.clear()
    renamed.update({keys[key]: value for key, value in state.items()})
    return renamed


def under_key(weights: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Return the weights of one of several modules that Fabric has saved, named without its key."""
    prefix = f"{key}."
    return {n.removeprefix(prefix): w for n, w in weights.items() if n.startswith(prefix)}
