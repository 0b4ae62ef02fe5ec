"""The user's own stateful loader or dataset, whose state would stand still while we read a copy.

For as long as we do, its `state_dict` and `load_state_dict` are ours.
"""

from collections.abc import Callable
from typing import Any

from lightning_sharded.data.stream import upstream
from lightning_sharded.data.stream.sources import has_state

STREAM_KEY = "sharded2d_stream"  # The only key of our state. It has a list of positions.
_METHODS = ("state_dict", "load_state_dict")


def is_ours(state: object) -> bool:
    """Whether this is our state of a stream, and not that of its own loader."""
    return isinstance(state, dict) and STREAM_KEY in state


def holders_of(loader: Any) -> list[Any]:
    """Return the objects from which a user may take this stream's state."""
    dataset = getattr(loader, "dataset", None)
    is_on_rank = (
        upstream.is_instance(dataset, "datasets", "IterableDataset") and not loader.num_workers
    )
    return [each for each in (loader, is_on_rank and dataset) if has_state(each)]


def redirect(holder: Any, *methods: Callable[..., Any]) -> None:
    """Give it these for `state_dict` and `load_state_dict`, or with none its own again."""
    for name in _METHODS:
        vars(holder).pop(name, None)
    vars(holder).update(zip(_METHODS, methods, strict=False))


def leave_for_later(loader: Any, state: dict[str, Any]) -> None:
    """Keep our state on a loader that is not set up yet."""
    if upstream.is_torchdatas(loader):  # It then fails if it is iterated without us.
        loader.load_state_dict(state)
    else:
        vars(loader)[STREAM_KEY] = state


def forget_loaded_state(loader: Any) -> None:
    """Have the loader and its dataset start from their beginning."""
    for holder in holders_of(loader):
        upstream.forget_loaded_state(holder)


def take_loaded_state(loader: Any) -> Any:
    """Return what the user has loaded before we got the loader. Its own kind of state stays."""
    state = getattr(loader, "__dict__", {}).pop(STREAM_KEY, None)
    for holder in holders_of(loader):
        state = upstream.loaded_state(holder) or state
        if is_ours(state):
            upstream.forget_loaded_state(holder)
    return state
