"""The allow-list of what can be computed on the parts of a SplitTensor. All else gathers it.

A rule gets the function and its arguments. It returns None for a call that it cannot prove equal,
such as one that mixes values along the split dimension.
"""

from lightning_sharded.parallel.tensor.activations.rules import (
    along_dims,
    elementwise,
    loss,
    products,
    views,
)

__all__ = ["along_dims", "elementwise", "loss", "products", "views"]
