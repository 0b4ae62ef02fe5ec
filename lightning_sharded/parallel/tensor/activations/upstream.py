"""The private names of torch that split activations need. Each has a test."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def default_compiler(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Any:
    """Compile the graph with what `torch.compile` uses if it is given no backend."""
    return torch._dynamo.lookup_backend("inductor")(graph, inputs)


def why_untraceable(error: Exception) -> str | None:
    """Return the cause in a line, if the compiler raised this for code that it cannot take."""
    errors = torch._dynamo.exc
    if isinstance(error, errors.BackendCompilerFailed):
        cause = error.inner_exception
        return str(cause).partition("\n")[0] if isinstance(cause, NotImplementedError) else None
    is_of_the_code = isinstance(error, errors.Unsupported | errors.UserError)
    return str(error).partition("\n")[0] if is_of_the_code else None


def unchecked_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return the function's `apply`, less the Python part that only torch.func needs."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]
