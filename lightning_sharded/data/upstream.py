"""The private names of `DataLoader` that we use. Each has a test."""

import copy
from typing import Any

from torch.utils.data import DataLoader


def loader_with(loader: DataLoader[Any], **attributes: Any) -> DataLoader[Any]:
    """Return a copy of the loader with these attributes changed.

    It skips the constructor, whose arguments a subclass may have changed.
    """
    changed = copy.copy(loader)
    vars(changed).update(attributes, _iterator=None)
    return changed


NO_ITERATOR = {"_iterator": None}
"""The attributes of a loader that has no persistent workers yet."""


def forget_iterator(loader: DataLoader[Any]) -> None:
    """Have a stateful loader start its next pass with the samplers that it has by then."""
    stateful: Any = loader
    if getattr(stateful, "_initial_iter_for_state_dict", False):  # torchdata's keeps that iterator
        stateful.load_state_dict(stateful.state_dict())
    vars(loader).update(NO_ITERATOR)
