"""Running a model when there is no batch yet, and with none of its weights."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sharded.parallel.tensor.checking.copies import copy_module, copy_or_share
from lightning_sharded.parallel.tensor.experts import library_experts
from lightning_sharded.parallel.tensor.linears.layers import is_linear, widths_of
from lightning_sharded.parallel.tensor.plan import parent_of, relative_to
from lightning_sharded.tensors.upstream import tree_map, tree_map_only

BATCH, TOKENS = 2, 6


@dataclass
class Call:
    """The arguments of one call, cut off from the model and the graph that made them."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def copy(self) -> "Call":
        """Return a copy that shares no tensor and no graph with this one."""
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
    """Yield calls that the block at `path` gets when a module around it runs, likeliest first."""
    block = model.get_submodule(path)
    if is_linear(block) or isinstance(block, nn.Embedding):  # Any input will do.
        yield from made_inputs(block)
    ancestors = [path]
    while ancestors[0]:
        ancestors.insert(0, parent_of(ancestors[0]))
    for inputs_for in (given_inputs, made_inputs):
        for ancestor in ancestors:
            outer = model.get_submodule(ancestor)
            for call in inputs_for(outer):
                if (captured := _capture(outer, relative_to(path, ancestor), call)) is not None:
                    yield captured


def given_inputs(module: nn.Module) -> Iterator[Call]:
    """Yield the example inputs that the module declares."""
    given = (getattr(module, name, None) for name in ("example_input_array", "dummy_inputs"))
    for example in (_described_by_config(module), *given):
        if isinstance(example, Mapping):
            yield Call((), dict(example))
        elif example is not None:
            yield Call(tuple(example) if isinstance(example, list | tuple) else (example,), {})


def made_inputs(module: nn.Module) -> Iterator[Call]:
    """Yield random inputs that suit the module's first layer, or its first embedding."""
    if type(module).forward is nn.Module.forward:
        return
    seeds = torch.Generator().manual_seed(0)
    layers = [m for m in module.modules() if isinstance(m, nn.Embedding) or is_linear(m)]
    mains = []
    if layers and is_linear(layers[0]):
        shapes = ((BATCH, TOKENS), (TOKENS,))
        mains += [torch.randn(*shape, widths_of(layers[0])[0], generator=seeds) for shape in shapes]
    # A language model may define its output layer first.
    for table in [layer for layer in layers if isinstance(layer, nn.Embedding)][:1]:
        mains.append(torch.randint(table.num_embeddings, (BATCH, TOKENS), generator=seeds))
        mains[-1][0, :2] = torch.tensor([0, table.num_embeddings - 1])
    parameters = inspect.signature(module.forward).parameters.values()
    required = sum(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in parameters)
    for main in mains:
        # The others are mostly a second sequence, or a mask.
        for other in (main, None) if required > 1 else (main,):
            yield Call((main, *[other] * (required - 1)), {})


def _described_by_config(module: Any) -> dict[str, Tensor] | None:
    """For Hugging Face's models of images and sound, whose `dummy_inputs` are tokens."""
    main = getattr(module, "main_input_name", None)
    with contextlib.suppress(AttributeError, TypeError):
        config = module.config
        if main == "pixel_values":
            sides = config.image_size
            shape = (config.num_channels, *((sides, sides) if isinstance(sides, int) else sides))
        elif main == "input_features":
            shape = (config.num_mel_bins, 2 * config.max_source_positions)
        else:
            return None
        inputs = {main: torch.randn(1, *shape, generator=torch.Generator().manual_seed(0))}
        if "decoder_input_ids" in inspect.signature(module.forward).parameters:
            inputs["decoder_input_ids"] = torch.zeros(1, TOKENS, dtype=torch.long)
        return inputs
    return None


def constant_weight(weight: Tensor) -> Tensor:
    """One value for all elements: it takes no memory, and a write cannot reach the real weight."""
    value = 1 / max(weight.shape[1:].numel(), 1)
    return torch.full((), value, dtype=weight.dtype, device=weight.device).expand(weight.shape)


def weightless_copy(
    module: nn.Module, on_product: Callable[[str, Tensor, Tensor], None] = lambda *_: None
) -> nn.Module:
    """Return a copy whose linear layers give noise, so that it costs little however large it is.
    `on_product` gets the path, the input and that noise, which is a leaf of the graph.
    """
    copied, seeds = copy_module(module, constant_weight).eval(), torch.Generator().manual_seed(0)

    def product(path: str, layer: nn.Module, input: Tensor) -> Tensor:
        inputs, outputs = widths_of(layer)
        if input.shape[-1] != inputs or not input.is_floating_point():
            raise ValueError(f"{path} cannot take this input.")
        noise = torch.randn(*input.shape[:-1], outputs, generator=seeds).to(input).requires_grad_()
        on_product(path, input, noise)
        return noise.clone()

    for path, layer in copied.named_modules():
        if is_linear(layer) and not (isinstance(layer, nn.Linear) and _has_own_forward(layer)):
            layer.forward = partial(product, path, layer)
    for path in library_experts(copied):  # Their kernels take no constant weight.
        copied.get_submodule(path).forward = _tokens_as_given
    return copied


def _tokens_as_given(*args: Any, **kwargs: Any) -> Any:
    return (*args, *kwargs.values())[0].clone()


def _has_own_forward(layer: nn.Linear) -> bool:
    return type(layer).forward is not nn.Linear.forward


def run_copy(copied: nn.Module, call: Call) -> Any:
    """Call a `weightless_copy` on a copy of the arguments, and return its result."""
    first = next(copied.parameters())
    prepared: dict[Tensor, Tensor] = {}

    def prepare(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor.to(first.device)
        leaf = tensor.detach().to(first.device, first.dtype).requires_grad_(tensor.requires_grad)
        return prepared.setdefault(tensor, leaf.clone())

    call = call.copy()
    args, kwargs = tree_map_only(Tensor, prepare, (call.args, call.kwargs))
    # The graph only shows what depends on what, so it keeps no activations.
    with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: first):
        return copied(*args, **kwargs)


def _capture(outer: nn.Module, path: str, call: Call) -> Call | None:
    copied = weightless_copy(outer)
    captured: list[Call] = []

    def capture(*args: Any, **kwargs: Any) -> None:
        captured.append(Call(args, kwargs).copy())
        raise _Reached

    copied.get_submodule(path).forward = capture
    with contextlib.suppress(Exception, _Reached):
        run_copy(copied, call)
    return captured[0] if captured else None
