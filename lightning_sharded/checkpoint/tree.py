"""Walking a checkpoint dict, and other nested containers."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lightning_sharded.tensors.quantized_state import PARTS, is_quantized_state, with_parts

Path = tuple[Any, ...]
PLACEHOLDER = "__lightning_sharded_tensor__"
OWN_KEY = "sharded2d"  # the layout, and where the run stands in its data
STATE_KEYS = ("state_dict", "optimizer_states")
# Lightning's WeightAveraging moves the model's weights here, and puts its average in "state_dict".
CURRENT_WEIGHTS = "current_model_state"


def map_leaves(function: Callable[[Path, Any], Any], value: Any, path: Path = ()) -> Any:
    """Return a copy with `function(path, leaf)` for each leaf. A tensor's placeholder is a leaf."""
    if isinstance(value, dict) and PLACEHOLDER not in value:
        mapped = copy.copy(value)  # keeps the class, and a state_dict's _metadata
        for key, item in value.items():
            mapped[key] = map_leaves(function, item, (*path, key))
        return mapped
    if type(value) in (list, tuple):
        return type(value)(map_leaves(function, v, (*path, i)) for i, v in enumerate(value))
    if is_quantized_state(value):  # Its codes may be sharded.
        parts = {name: map_leaves(function, getattr(value, name), (*path, name)) for name in PARTS}
        return with_parts(value, **parts)
    return function(path, value)


def with_builtin_containers(value: Any) -> Any:
    """Return an argument with dicts and lists in place of other containers, such as OmegaConf's."""
    if isinstance(value, Mapping):
        return {key: with_builtin_containers(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | tuple):
        return [with_builtin_containers(item) for item in value]
    return value
