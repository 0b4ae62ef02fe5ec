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
