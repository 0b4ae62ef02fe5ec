"""Making a model compute on this rank's tokens."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.modules.forwards import wrap_forward
from lightning_sharded.modules.hooks import is_any_watched
from lightning_sharded.parallel.context.exchange import exchanging_pairing
from lightning_sharded.parallel.context.tokens import Tokens
from lightning_sharded.parallel.tensor.activations.rules.all import register_all_rules
from lightning_sharded.parallel.tensor.apply import AppliedPlan, install_blocks
from lightning_sharded.parallel.tensor.checking.conditions import CheckGroup
from lightning_sharded.parallel.tensor.collectives import Peers
from lightning_sharded.parallel.tensor.experts import library_experts
from lightning_sharded.parallel.tensor.library import is_library_code
from lightning_sharded.parallel.tensor.linears.layers import (
    PLAIN,
    dora_layers_of,
    is_adapted,
    linear_kind,
    products_of,
)
from lightning_sharded.parallel.tensor.plan import Block, Style
from lightning_sharded.tensors.activation import made_whole


class ContextParallel:
    """The stages of context parallelism for one model. Make it before its forwards are wrapped.

    Args:
        tensor_parallel: The peers that split the weights.
        is_averaged: Whether the engine averages a tensor's gradient, as it does a weight's.
    """

    def __init__(
        self,
        model: nn.Module,
        mesh: Mesh,
        tensor_parallel: Peers,
        is_averaged: Callable[[Tensor], bool],
    ) -> None:
        assert mesh.context_parallel is not None
        self._model, self._mesh, self._tensor_parallel = model, mesh, tensor_parallel
        self._experts = [model.get_submodule(path) for path in library_experts(model)]
        register_all_rules()
        group, barrier = mesh.context_parallel.group, tensor_parallel.barrier
        self.tokens = Tokens(Peers(group, barrier=barrier, is_averaged=is_averaged))

    def split_layers(self, applied: AppliedPlan) -> None:
        """Give the layers their forwards, after `apply_plan` and before the weights are sharded."""
        blocks = [block for block in applied.plan.blocks if block.refusal is None]
        self._install_exchanges(applied, [block for block in blocks if block.exchanges])
        planned: set[nn.Module] = set()
        for block in blocks:
            for name in block.styles:
                planned.update(self._model.get_submodule(block.full_path(name)).modules())
            if not (block.exchanges or block.adaptation.is_guarded):
                self._keep_tokens_split(block)
        bare = [b.path for b in blocks if b.exchanges and not b.adaptation.is_guarded]
        may_get_heads = {m for path in bare for m in self._model.get_submodule(path).modules()}
        for layer in self._model.modules():
            # nn.Linear needs nothing: F.linear has a rule.
            if linear_kind(layer) is not PLAIN and layer not in planned:
                around = self._around_eager if layer in may_get_heads else self.tokens.around_linear
                wrap_forward(layer, partial(around, layer))
        for experts in self._experts:
            wrap_forward(experts, partial(self._around_experts, list(experts.modules())[1:]))

    def split_entries(self, blocks: list[nn.Module]) -> None:
        """Split the tokens as they enter any of these blocks, before a recomputation saves them."""
        for block in blocks:
            wrap_forward(block, self.tokens.around_block)

    def _install_exchanges(self, applied: AppliedPlan, blocks: list[Block]) -> None:
        mesh, tokens = self._mesh, self.tokens
        cp, tp = mesh.layout.cp, mesh.layout.tp
        # A rank's heads lie within its tensor-parallel part of the weights.
        order = [context * tp + tensor for tensor in range(tp) for context in range(cp)]
        peers = Peers(mesh.same_batch.group, barrier=self._tensor_parallel.barrier, order=order)
        pairing = exchanging_pairing(tokens, self._tensor_parallel)
        check_group = CheckGroup(mesh.same_batch, mesh.device)
        # Under a guard, whole layers then give what it was checked with: whole tensors.
        known = [b for b in blocks if is_library_code(self._model.get_submodule(b.path))]
        install_blocks(self._model, applied, blocks, peers, pairing, check_group)
        for block in blocks:
            module = self._model.get_submodule(block.path)
            if block in known or not block.adaptation.is_guarded:
                wrap_forward(module, tokens.without_rules)
                for layer in filter(is_adapted, map(module.get_submodule, block.styles)):
                    wrap_forward(layer, tokens.with_rules)

    def _keep_tokens_split(self, block: Block) -> None:
        """For the linear layers of a block that only the tensor-parallel peers split."""
        for name, style in block.styles.items():
            layer = self._model.get_submodule(block.full_path(name))
            splits_logits = self._tensor_parallel.splits_logits and not style.needs_partner
            if style in (Style.EXPERTS, Style.HEADWISE, Style.EMBEDDING_ROWWISE) or splits_logits:
                continue
            if dora_layers_of(layer):
                wrap_forward(layer, _on_all_tokens)
                continue
            for product in products_of(layer, style.splits_outputs):
                wrap_forward(product, partial(self.tokens.around_linear, product))

    def _around_eager(self, layer: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Traced code cannot tell a rank's own heads from a whole tensor, which it would cut."""
        if torch.compiler.is_dynamo_compiling():
            return forward(*args, **kwargs)
        return self.tokens.around_linear(layer, forward, *args, **kwargs)

    def _around_experts(
        self, inner: list[nn.Module], forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if is_any_watched(inner):
            return _on_all_tokens(forward, *args, **kwargs)
        return self.tokens.around_experts(forward, *args, **kwargs)


def _on_all_tokens(forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    return forward(*made_whole(args), **made_whole(kwargs))
