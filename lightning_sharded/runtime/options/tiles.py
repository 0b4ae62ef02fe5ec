"""Computing a feed-forward layer on a few of a long row's tokens at a time.

Its inner activations are the widest of a block. Each tile is recomputed alone in backward, so only
one tile's exist at a time.
"""

import dis
import inspect
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from typing_extensions import override

from lightning_sharded.modules.forwards import CodeWatch, wrap_forward
from lightning_sharded.modules.hooks import is_any_watched
from lightning_sharded.modules.upstream import BOOKKEEPING, child_slots
from lightning_sharded.parallel.padding.sites import Known
from lightning_sharded.parallel.padding.tokenwise import is_tokenwise
from lightning_sharded.parallel.tensor.activations.compiled import own_part
from lightning_sharded.parallel.tensor.activations.split_tensor import SplitTensor, make_split
from lightning_sharded.parallel.tensor.linears.layers import base_of, linear_kind, widths_of
from lightning_sharded.runtime.options.recompute import recompute_in_backward
from lightning_sharded.tensors.cuts import Cut
from lightning_sharded.tensors.lazy import materialized
from lightning_sharded.tensors.upstream import (
    called_name,
    is_transforming,
    tree_leaves,
    version_of,
    without_torch_functions,
)

TOKENS = -2
LEAST_TILE_TOKENS = 512  # A tile also has at least as many as it is wide, or weights outweigh it.
MOST_TILES = 8  # Each one more saves less, and rounds the weights' gradients once more.
_TRIAL_TOKENS = torch.Size([2, 3])


def feed_forward_layers(blocks: list[nn.Module], known: Mapping[nn.Module, Known]) -> list[Any]:
    """Return the modules in the blocks that may be feed-forward layers. Call it before wrapping.

    Those have several linear layers, and no other weight or buffer.
    """
    # Float8 scales a tensor by the largest of all its tokens.
    kinds = {m: linear_kind(base_of(m)) for m, what in known.items() if what is Known.LINEAR}
    linears = {m for m, kind in kinds.items() if kind.is_plain or not kind.stores_matrix}

    def has_only_linears(module: nn.Module) -> bool:
        state = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        is_plain = not state and "forward" not in vars(module) and _uses_no_state(type(module))
        return module in linears or (is_plain and all(map(has_only_linears, module.children())))

    return [
        module
        for module in dict.fromkeys(inner for block in blocks for inner in block.modules())
        if module not in blocks
        and module not in known
        and type(module).forward is not nn.Module.forward
        and len(linears.intersection(module.children())) > 1
        and has_only_linears(module)
    ]


def _uses_no_state(kind: type[nn.Module]) -> bool:
    """Whether its forward names nothing like a global list, or Python's random numbers."""
    if not inspect.isfunction(kind.forward):
        return False
    found = inspect.getclosurevars(kind.forward)
    # It may also take the name of an attribute for that of a global.
    names = {op.argval for op in dis.get_instructions(kind.forward) if op.opname == "LOAD_GLOBAL"}
    used = [value for name, value in found.globals.items() if name in names]
    return all(map(_is_stateless, [*used, *found.nonlocals.values()]))


def _is_stateless(value: Any) -> bool:
    if inspect.ismodule(value):
        return value.__name__.partition(".")[0] in ("torch", "math")
    if isinstance(value, partial):
        return all(map(_is_stateless, [value.func, *value.args, *value.keywords.values()]))
    is_constant = isinstance(value, int | float | str | torch.dtype | None)
    return is_constant or inspect.isfunction(value) or inspect.isbuiltin(value)


def compute_in_tiles(module: nn.Module, linears: Collection[Any], device: torch.device) -> None:
    """Make the module take long rows in tiles, in each call that is shown to allow it."""
    untiled = module.forward
    recompute_in_backward(module, device)
    wrap_forward(module, _Tiler(module, linears, untiled), is_traceable=True)


class _Tiler:
    def __init__(self, module: nn.Module, linears: Collection[Any], untiled: Any) -> None:
        self._module, self._untiled, self._inner = module, untiled, list(module.modules())[1:]
        self._widths = {layer: widths_of(layer)[1] for layer in self._inner if layer in linears}
        self._code = CodeWatch(module)

    def __call__(self, recomputed: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or len(args) != 1 or kwargs:
            return self._untiled(*args, **kwargs)
        (input,) = args
        with without_torch_functions():  # skip_padding's probe would take these for mixing tokens.
            count = _number_of_tiles(input)
            width = input.shape[-1] if count > 1 else 0
        if count < 2 or not self._allows_tiles(width):
            return self._untiled(input)
        with without_torch_functions():
            tiles = _tiles_of(input, count)
        outputs = [recomputed(tile) for tile in tiles]
        if isinstance(input, SplitTensor):
            pairs = zip(outputs, tiles, strict=True)
            parts = [own_part(output, tile.cut, input.peers) for output, tile in pairs]
        else:
            parts = [materialized(output) for output in outputs]
        with without_torch_functions():
            joined = torch.cat(parts, TOKENS)
        is_split = isinstance(input, SplitTensor)
        return make_split(joined, input.cut, input.peers) if is_split else joined

    def _allows_tiles(self, width: int) -> bool:
        """Tiles would draw other dropout masks, and a hook would see each tile."""
        drops = any(isinstance(m, nn.Dropout) and m.training and m.p > 0 for m in self._inner)
        if drops or is_any_watched(self._inner) or self._code.has_changed():
            return False
        return _is_tokenwise(self._module, self._widths, width)


def _number_of_tiles(input: Any) -> int:
    if not torch.is_grad_enabled() or is_transforming():
        return 1
    if type(input) is SplitTensor:
        is_by_token = input.cut == Cut(TOKENS, (input.shape[TOKENS],))
        is_usual, sharers = is_by_token and input.has_current_part(), input.peers.size
        is_usual = is_usual and not input.has_gaps
    else:
        is_usual = type(input) is Tensor and input.layout == torch.strided and not input.is_nested
        sharers = 1
    if not is_usual or input.ndim != 3:
        return 1
    tokens, width = input.shape[TOKENS:]
    return int(min(MOST_TILES, tokens // sharers // max(LEAST_TILE_TOKENS, width)))


def _tiles_of(input: Any, count: int) -> list[Any]:
    """Of a split input, a tile has some of each rank's tokens. The last has those left over."""
    is_split = isinstance(input, SplitTensor)
    own, sharers = (input.part, input.peers.size) if is_split else (input, 1)
    lengths = [input.shape[TOKENS] // sharers // count] * (count - 1)
    parts = own.split([*lengths, own.shape[TOKENS] - sum(lengths)], TOKENS)
    parts = [part.contiguous() for part in parts]  # GPT-2's layers take a view of their input.
    if not is_split:
        return parts
    totals = [sharers * length for length in lengths]
    totals.append(input.shape[TOKENS] - sum(totals))
    pairs = zip(parts, totals, strict=True)
    return [make_split(part, Cut(TOKENS, (total,)), input.peers) for part, total in pairs]


def _is_tokenwise(module: nn.Module, widths: Mapping[nn.Module, int], width: int) -> bool:
    """Try a copy of the module on a few tokens. It must treat each alone, and store nothing."""
    trial, copies = _Trial(), list[nn.Module]()
    stand_in = _without_weights(module, widths, trial, copies)
    before = _attributes_of(copies)
    input = torch.zeros(*_TRIAL_TOKENS, width, device="cpu")
    try:
        with trial:
            output = stand_in.forward(input)
    except Exception:  # The real call will raise it too, if it is the module's own fault.
        return False
    has_tokens = type(output) is Tensor and output.shape[:-1] == _TRIAL_TOKENS
    is_pure = version_of(input) == 0 and _attributes_of(copies) == before
    return has_tokens and is_pure and trial.is_tokenwise


def _without_weights(
    module: nn.Module, widths: Mapping[nn.Module, int], trial: "_Trial", copies: list[nn.Module]
) -> nn.Module:
    """Return a copy with its class's forward, whose linear layers only give zeros."""
    copy = object.__new__(type(module))
    copies.append(copy)
    for name, value in vars(module).items():
        if name in BOOKKEEPING and isinstance(value, dict | set):
            vars(copy)[name] = value.copy()
        elif _is_stateless(value):  # Code that needs any other fails the trial.
            vars(copy)[name] = value
    if module in widths:
        vars(copy)["forward"] = partial(trial.linear, widths[module])
        return copy
    children = child_slots(copy)
    for name, child in child_slots(module).items():
        children[name] = None if child is None else _without_weights(child, widths, trial, copies)
    return copy


def _attributes_of(modules: list[nn.Module]) -> list[int]:
    return [id(leaf) for leaf in tree_leaves([vars(module) for module in modules])]


class _Trial(TorchFunctionMode):
    """Stops at the first operation that is not known to treat each token alone."""

    is_tokenwise = True

    def linear(self, width: int, input: Tensor) -> Tensor:
        with without_torch_functions():
            self._require(input.shape[:-1] == _TRIAL_TOKENS)
            return input.new_zeros(*_TRIAL_TOKENS, width)

    def _require(self, condition: bool) -> None:
        if not condition:
            self.is_tokenwise = False  # The module's code may catch the error.
            raise NotImplementedError

    @override
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        # An operation on no tokens may draw a random number, or change some state.
        self._require(bool(tensors) and all(x.shape[:-1] == _TRIAL_TOKENS for x in tensors))
        self._require(is_tokenwise(_TRIAL_TOKENS, func, args, kwargs))
        if called_name(func) == "dropout":
            self._require(kwargs.get("p") == 0 or kwargs.get("training") is False)
        return func(*args, **kwargs)
