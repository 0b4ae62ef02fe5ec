"""Finding an input for a block when there is no batch yet."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sharded.forwards import tensors_in
from lightning_sharded.tensor_parallel.plan import parent_of, relative_to
from lightning_sharded.tensor_parallel.twin import copy_or_share, make_twin
from lightning_sharded.upstream import tree_map, tree_map_only

BATCH, TOKENS = 2, 6


@dataclass
class Call:
    """The arguments of one call, cut off from the model and the graph that made them."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def features(self) -> frozenset[object]:
        """What a proof must cover: side inputs that need a gradient, and flags that are on."""
        found: set[object] = set()
        main = next((v for v in (*self.args, *self.kwargs.values()) if isinstance(v, Tensor)), None)
        for key, value in (*enumerate(self.args), *self.kwargs.items()):
            if value is True:
                found.add((key, True))
            elif value is not main:
                tensors = enumerate(tensors_in(value, objects=False))
                found.update((key, f"tensor {i}") for i, t in tensors if t.requires_grad)
        return frozenset(found)

    def copy(self) -> "Call":
        memo: dict[int, Any] = {}

        def copy_leaf(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return copy_or_share(value, memo)
            if id(value) not in memo:  # Self-attention may test `query is key`.
                memo[id(value)] = value.detach().clone().requires_grad_(value.requires_grad)
            return memo[id(value)]

        return Call(*tree_map(copy_leaf, (self.args, self.kwargs)))


class _Reached(BaseException):
    """Ends a probe at its block. Not an Exception, so that the model cannot swallow it."""


def probe_calls(model: nn.Module, path: str) -> Iterator[Call]:
    """Calls that the block at `path` gets when a module around it runs, likeliest first."""
    ancestors = [path]
    while ancestors[0]:
        ancestors.insert(0, parent_of(ancestors[0]))
    for inputs_for in (_given_inputs, _made_inputs):
        for ancestor in ancestors:
            outer = model.get_submodule(ancestor)
            for call in inputs_for(outer):
                if (captured := _capture(outer, relative_to(path, ancestor), call)) is not None:
                    yield captured


def _given_inputs(module: nn.Module) -> Iterator[Call]:
    for name in ("example_input_array", "dummy_inputs"):
        example = getattr(module, name, None)
        if isinstance(example, Mapping):
            yield Call((), dict(example))
        elif example is not None:
            yield Call(tuple(example) if isinstance(example, list | tuple) else (example,), {})


def _made_inputs(module: nn.Module) -> Iterator[Call]:
    first = next((m for m in module.modules() if isinstance(m, nn.Embedding | nn.Linear)), None)
    if isinstance(first, nn.Embedding):
        yield Call((torch.randint(first.num_embeddings, (BATCH, TOKENS)),), {})
    elif first is not None:
        yield Call((torch.randn(BATCH, TOKENS, first.in_features),), {})
        yield Call((torch.randn(TOKENS, first.in_features),), {})


def _stand_in(weight: Tensor) -> Tensor:
    """One value for all elements: it takes no memory, and a write cannot reach the real weight."""
    value = 1 / max(weight.shape[1:].numel(), 1)
    return weight.new_full((), value).expand(weight.shape)


def _capture(outer: nn.Module, path: str, call: Call) -> Call | None:
    twin = make_twin(outer, _stand_in).eval()
    first = next(twin.parameters())
    captured: list[Call] = []

    def capture(*args: Any, **kwargs: Any) -> None:
        captured.append(Call(args, kwargs).copy())
        raise _Reached

    def prepare(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor.to(first.device)
        return tensor.detach().to(first.device, first.dtype)

    twin.get_submodule(path).forward = capture
    # The graph only shows which inputs need a gradient, so it keeps no activations.
    no_activations = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: first)
    with contextlib.suppress(Exception, _Reached), no_activations:
        call = call.copy()
        args, kwargs = tree_map_only(Tensor, prepare, (call.args, call.kwargs))
        twin(*args, **kwargs)
    return captured[0] if captured else None
