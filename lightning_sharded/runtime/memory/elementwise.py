"""Saved tensors that take no matrix product to compute again.

The results of RMSNorm, of the activation function and of the gate are almost half of a Llama's.
Autograd's graph says which operation made each, and has saved its operands anyway. So none of the
model's code runs again, and nothing is sent.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_sharded.runtime.memory.upstream import packed_operand, result_dtype, saved_argument


class Operation(NamedTuple):
    """A function, and the names under which autograd saves its arguments."""

    function: Callable[..., Tensor]
    operands: tuple[str, ...]
    arguments: tuple[str, ...] = ()


OPERATIONS = {
    "MulBackward0": Operation(torch.mul, ("self", "other")),
    "SiluBackward0": Operation(F.silu, ("self",)),
    "GeluBackward0": Operation(F.gelu, ("self",), ("approximate",)),
}
Recipe = Callable[[], Tensor]


def recipe_for(node: Any, reader_of: Callable[[Any], Recipe | None]) -> Recipe | None:
    """Return a function that computes the first result of an autograd node again, or None.

    Args:
        reader_of: For what a pack hook has returned, gives a function that reads the tensor, or
            None if it may not be there when it is needed.
    """
    if node is None:
        return None
    if node.name() == "ToCopyBackward0":
        operation, operands = Operation(_same, ()), [_recipe_for_input(node, 0, reader_of)]
    elif node.name() in OPERATIONS:
        operation, operands = OPERATIONS[node.name()], []
        for position, name in enumerate(operation.operands):
            if (packed := packed_operand(node, name)) is not None:
                operands.append(reader_of(packed))
            else:  # A product with a frozen weight saves only that weight.
                operands.append(_recipe_for_input(node, position, reader_of))
    else:
        return None
    readers = [operand for operand in operands if operand is not None]
    if len(readers) < len(operands):
        return None
    arguments = {name: saved_argument(node, name) for name in operation.arguments}
    dtype = result_dtype(node)
    return lambda: operation.function(*(read() for read in readers), **arguments).to(dtype)


def _recipe_for_input(
    node: Any, position: int, reader_of: Callable[[Any], Recipe | None]
) -> Recipe | None:
    source, number = node.next_functions[position]
    return recipe_for(source, reader_of) if number == 0 else None


def _same(tensor: Tensor) -> Tensor:
    return tensor
