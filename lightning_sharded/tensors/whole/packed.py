"""The proxy for a 4-bit weight of bitsandbytes."""

import copy
from typing import Any

from torch import Tensor

from lightning_sharded.tensors.whole.proxies import LogicalTensor


class Params4bit(LogicalTensor):
    """It has the name of the class that it replaces, by which PEFT knows to unpack it."""

    __slots__ = ()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        duplicate = super().__deepcopy__(memo)
        duplicate.__class__ = Params4bit
        own = {k: v for k, v in vars(self).items() if not k.startswith("_") and k != "hashes_as"}
        vars(duplicate).update(copy.deepcopy(own, memo))
        return duplicate
