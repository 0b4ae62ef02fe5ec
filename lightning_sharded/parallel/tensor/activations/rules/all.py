"""The one list of the modules that have rules."""

import functools

from lightning_sharded.parallel.tensor.activations.rules import (
    along_dims,
    elementwise,
    loss,
    products,
    views,
)
from lightning_sharded.parallel.tensor.activations.split_tensor import register_rules


@functools.cache
def register_all_rules() -> None:
    """Call it before the first SplitTensor is made. With no rules, each operation gathers."""
    for module in (along_dims, elementwise, loss, products, views):
        register_rules(module.RULES)
