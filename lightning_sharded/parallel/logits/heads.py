"""Finding a model's output layers, and making them return a stand-in for their logits."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sharded.comm.messages import SlowPathWarning
from lightning_sharded.comm.observe import Observed
from lightning_sharded.parallel.context.tokens import Tokens
from lightning_sharded.parallel.logits.recipe import Call, Columns, HeadState, Recipe, Term
from lightning_sharded.parallel.logits.rules import register_rules
from lightning_sharded.parallel.logits.stand_in import may_stay_unbuilt, projected
from lightning_sharded.parallel.tensor.activations.split_tensor import make_split
from lightning_sharded.parallel.tensor.collectives import Peers, ScaleGradientOfView
from lightning_sharded.parallel.tensor.layers.region import copy_to_peers
from lightning_sharded.parallel.tensor.linears.layers import (
    PLAIN,
    dora_layers_of,
    linear_kind,
    products_of,
    why_not_plain,
)
from lightning_sharded.parallel.tensor.linears.plain import own
from lightning_sharded.parallel.tensor.plan import Plan, PlanError, Source, Style
from lightning_sharded.parallel.tensor.planning.sources import vocabulary_layers
from lightning_sharded.tensors.activation import LazyActivation
from lightning_sharded.tensors.cuts import Cut, gather_parts
from lightning_sharded.tensors.lazy import LazyTensor, materialized
from lightning_sharded.tensors.shards import is_sharded

LEAST_LOGITS = 2**20  # Fewer take less time to build than to stand for.
# A layer that widens so much gives logits, even where the model has no embedding of that size.
LEAST_CLASSES, LEAST_WIDENING = 4096, 16


def find_heads(
    model: nn.Module, plan: Plan, blocks: list[nn.Module], splits_logits: bool
) -> dict[nn.Module, bool]:
    """Return the layers that can leave their logits unbuilt, and whether the plan splits each.

    Call it before their forwards are wrapped.

    Args:
        blocks: The model's stacked layers, in which a wide layer gives no logits.

    Raises:
        PlanError: If `splits_logits`, and the plan splits no output layer by vocabulary.
    """
    styles = plan.styles if plan.tensor_parallel_size > 1 else {}
    by_vocabulary = {p for p, style in styles.items() if style == Style.COLWISE_GATHER_OUTPUT.value}
    paths = set(vocabulary_layers(model)[1])
    if splits_logits and plan.tensor_parallel_size > 1 and not paths & by_vocabulary:
        paths = by_vocabulary & {block.path for block in plan.blocks if block.source is Source.USER}
        if not paths:
            raise PlanError(
                "split_logits=True found no output layer that is split by vocabulary. Give that "
                'layer the style "colwise_gather_output" in tp_plan, or leave the option out.'
                f"\n{plan}"
            )
    inner = {module for block in blocks for module in block.modules()}
    heads: dict[nn.Module, bool] = {}
    seen: set[nn.Module] = set()
    for path, layer in model.named_modules():
        if layer in seen or not (path in paths or _widens_to_classes(layer)):
            continue
        seen.update(layer.modules())
        is_split = path in by_vocabulary
        if is_split or not (layer in inner or _is_split_otherwise(path, styles)):
            products = [] if dora_layers_of(layer) else products_of(layer, by_outputs=True)
            heads |= {product: is_split for product in products if _is_plain(product)}
    return heads


def _widens_to_classes(layer: nn.Module) -> bool:
    if not isinstance(layer, nn.Linear):
        return False
    return layer.out_features >= max(LEAST_CLASSES, LEAST_WIDENING * layer.in_features)


def _is_split_otherwise(path: str, styles: dict[str, str]) -> bool:
    """The plan may name the layer, or a module that holds it."""
    split = (name for name, style in styles.items() if Style(style).splits_weights)
    return any(f"{path}.".startswith(f"{name}.") for name in split)


def _is_plain(layer: nn.Module) -> bool:
    return linear_kind(layer) is PLAIN and why_not_plain(layer, nn.Linear) is None


class LazyHead:
    """Goes around an output layer's forward: outside a split one, and inside its gather.

    Args:
        peers: Those that split it by vocabulary. They decide alike whether to build the logits.
        tokens: Under context parallelism, each rank's part of the logits is a stand-in.
    """

    def __init__(
        self,
        layer: Any,
        peers: Peers | None,
        is_in_step: Callable[[], bool],
        tokens: Tokens | None = None,
    ) -> None:
        register_rules()
        self._tokens = tokens
        self._layer, self._is_in_step, self._state = layer, is_in_step, HeadState()
        are_split = peers is not None and peers.splits_logits
        self._split = None if peers is None else Columns(layer.out_features, peers, are_split)

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Return a stand-in for large logits in a step, and the layer's own result otherwise."""
        if torch.compiler.is_compiling() or len(args) != 1 or kwargs or not self._is_in_step():
            return forward(*args, **kwargs)
        (input,), weight = args, self._layer.weight
        if not _has_rows(input) or weight.ndim != 2 or weight.shape[1] != input.shape[-1]:
            return forward(input)
        columns = self._split or Columns(len(weight))
        by_token = not columns.are_split and self._tokens and self._tokens.are_split(input)
        sharers = input.peers.size if by_token else 1
        if not _is_worth_it(math.prod(input.shape[:-1]), sharers, weight.shape[1], columns):
            return forward(input)
        if may_stay_unbuilt() and (dtype := self._dtype(input, columns)) is not None:
            logits = self._stand_in(input.part if by_token else input, columns, dtype, sharers)
            return make_split(logits, input.cut, input.peers) if by_token else logits
        if columns.are_split and torch.is_grad_enabled():
            warnings.warn(
                "split_logits=True saves nothing here: the output layer is recomputed, or its "
                "weight was replaced, so the logits are gathered.",
                SlowPathWarning,
                stacklevel=2,
            )
        return forward(input)

    def _dtype(self, input: Tensor, columns: Columns) -> torch.dtype | None:
        """Return that of the layer's product, or None if it is not one that we can compute."""
        weights = [each for each in (self._layer.weight, self._layer.bias) if each is not None]
        lengths = columns.total, columns.own.stop - columns.own.start
        for weight in weights:
            if isinstance(weight, LazyTensor) or is_sharded(weight) or len(weight) not in lengths:
                return None
        dtypes, device = {each.dtype for each in (input, *weights)}, input.device.type
        if any(weight.device != input.device for weight in weights):
            return None
        if torch.is_autocast_enabled(device) and torch.float64 not in dtypes:
            return torch.get_autocast_dtype(device)
        return input.dtype if len(dtypes) == 1 else None

    def _stand_in(
        self, input: Tensor, columns: Columns, dtype: torch.dtype, sharers: int
    ) -> Tensor:
        """So many `sharers` each have other tokens, and the engine takes their mean gradient."""
        peers, weight, bias = columns.peers, self._layer.weight, self._layer.bias
        whole = materialized(input) if peers is None else copy_to_peers(input, peers)
        hidden = whole.flatten(0, -2).to(dtype, copy=True)
        terms = [_term(hidden, weight, columns, sharers)]
        if bias is not None:
            ones = hidden.new_ones(len(hidden), 1)
            terms.append(_term(ones, bias.clone()[:, None], columns, sharers))
        rows = torch.arange(len(hidden), device=hidden.device).view(whole.shape[:-1])
        recipe = Recipe(tuple(terms), columns, (Call(self._state, rows),), rows, rows.ndim)
        return projected(
            recipe, torch.empty(*rows.shape, columns.total, dtype=dtype, device="meta")
        )


def _has_rows(input: Any) -> bool:
    if type(input) is not Tensor and not isinstance(input, LazyActivation):
        return False
    is_dense = input.layout == torch.strided and not input.is_nested
    return is_dense and input.ndim > 1 and input.is_floating_point()


def _is_worth_it(rows: int, sharers: int, width: int, columns: Columns) -> bool:
    """With fewer rows, the copy of the weight and its gradient would outweigh the logits."""
    if columns.are_split and columns.peers is not None:  # The copy is then only of a part.
        return rows * columns.peers.size >= width
    return rows // sharers >= width and rows * columns.total >= LEAST_LOGITS


def _term(hidden: Tensor, weight: Tensor, columns: Columns, sharers: int) -> Term:
    peers, cut = columns.peers, Cut(0, (columns.total,))
    own_weight = weight if peers is None else own(weight, 0, cut, peers)
    own_weight = own_weight.to(hidden.dtype, copy=True)
    if sharers > 1:
        own_weight = ScaleGradientOfView.apply(own_weight, sharers)
    if peers is None or columns.are_split:
        return Term(hidden, own_weight, own_weight.detach())
    with Observed("gather", "the output layer's weight", peers.group):
        return Term(hidden, own_weight, gather_parts(own_weight.detach(), cut, peers.group))
