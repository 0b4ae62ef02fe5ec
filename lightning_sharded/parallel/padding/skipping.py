"""Putting the sites on a model, finding each call's mask, and joining the ranks' findings."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sharded.comm.agreement import gather_objects
from lightning_sharded.comm.lockstep.labels import Label
from lightning_sharded.comm.lockstep.protocol import Lockstep
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.comm.messages import SlowPathWarning, warn_on_first_rank
from lightning_sharded.modules.forwards import wrap_forward
from lightning_sharded.parallel.padding.sites import (
    Batch,
    Calls,
    Compile,
    Known,
    Site,
    Verdict,
    find_batch,
    first_tensor,
)
from lightning_sharded.parallel.padding.tokens import Tokens, mask_in
from lightning_sharded.parallel.tensor.experts import library_experts
from lightning_sharded.parallel.tensor.linears.layers import (
    PLAIN,
    base_of,
    is_linear,
    linear_kind,
    why_not_plain,
)
from lightning_sharded.parallel.tensor.plan import Plan, join, parent_of, without_numbers
from lightning_sharded.tensors.nested import entry_of
from lightning_sharded.tensors.upstream import current_backward, is_transforming, saved_tensor_hooks

MOST_NAMED = 3


def known_layers(model: nn.Module) -> dict[nn.Module, Known]:
    """Return the modules that need no list of their operations. Call it before any is wrapped."""
    known = {model.get_submodule(path): Known.EXPERTS for path in library_experts(model)}
    for module in filter(is_linear, model.modules()):
        base = base_of(module)
        if linear_kind(base) is not PLAIN or why_not_plain(base, nn.Linear) is None:
            known[module] = Known.LINEAR
    return known


class PaddingSkipper:
    """Skips the padding in the blocks of the models that it has taken up."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self.calls = mesh, Calls()
        self._names: list[str] = []  # of the sites, by their number
        self._verdicts: dict[bool, dict[int, Verdict]] = {False: {}, True: {}}  # by `is_trailing`
        self._is_in_step = False
        self._batch: Any = None
        self._mask: Tensor | None = None  # of the innermost call that has one
        self._latest: tuple[Tensor, Batch | None] | None = None

    def take_up(
        self, model: nn.Module, blocks: list[nn.Module], known: dict[nn.Module, Known], plan: Plan
    ) -> None:
        """Wrap a model's blocks, outside their split and gathering forwards.

        Args:
            known: What `known_layers` has found.

        Raises:
            ValueError: If there are no blocks.
        """
        if not blocks:
            raise ValueError(
                "skip_padding=True found no blocks. It works on the members of a ModuleList or a "
                "Sequential that are made of layers. Leave the option out."
            )
        paths = {module: path for path, module in model.named_modules()}
        last_of_stack = {parent_of(paths[block]): block for block in blocks}.values()
        # A graph gives whole results, so it cannot end between a block's split layers.
        split = [model.get_submodule(block.path) for block in plan.blocks if block.refusal is None]
        in_split = {inner for each in split for inner in each.modules() if inner is not each}
        wrapped: set[nn.Module] = set()
        for block in blocks:
            first = len(self._names)
            for path, module in _outside_known(block, paths[block], known):
                if module not in wrapped:
                    wrapped.add(module)
                    site = Site(
                        len(self._names), module, block, self.calls, known, module not in in_split
                    )
                    self._names.append(path)
                    wrap_forward(module, site, is_traceable=True)
            sites = range(first, len(self._names)) if block in last_of_stack else range(0)
            wrap_forward(block, partial(self._around_block, sites), is_traceable=True)
        for module in model.modules():
            holds_a_block = module not in wrapped and not set(blocks).isdisjoint(module.modules())
            if holds_a_block and _is_callable(module):
                names = list(inspect.signature(module.forward).parameters)
                wrap_forward(module, partial(self._around_model, names), is_traceable=True)

    def compiled(self, compile: Compile, forward: Callable[..., Any]) -> Callable[..., Any]:
        """Return a block's compiled forward. On a padded batch, only the parts that skip are."""
        calls, whole = self.calls, compile(forward)

        @wraps(forward)
        def run(*args: Any, **kwargs: Any) -> Any:
            if calls.batch is None or calls.is_packed:
                return whole(*args, **kwargs)
            state = saved_tensor_hooks(), torch.is_grad_enabled()
            with calls.having(compile=compile, state_of_block=state):
                return forward(*args, **kwargs)

        return run

    @contextlib.contextmanager
    def step(self, batch: Any) -> Iterator[None]:
        """Surround the forward calls of one batch."""
        # A NaN of an earlier batch whose update was skipped must not count.
        self.calls.dependence = {k: size.nan_to_num() for k, size in self.calls.dependence.items()}
        self._is_in_step, self._batch = True, batch
        try:
            yield
        finally:
            self._is_in_step, self._batch, self._latest = False, None, None

    def _around_model(
        self, names: list[str], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if torch.compiler.is_compiling():
            return forward(*args, **kwargs)
        outer = self._mask
        self._mask = self._mask_of_call(names, args, kwargs)
        try:
            return forward(*args, **kwargs)
        finally:
            self._mask, self._latest = outer, None

    def _mask_of_call(self, names: list[str], args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        given = dict(zip(names, args, strict=False)) | kwargs
        if (own := mask_in(given)) is not None:
            return own
        if "attention_mask" in names:  # A decoder may have none. Any other is made from the outer.
            return None if given.get("attention_mask") is None else self._mask
        # The batch's mask says nothing of other text, which a step may also pass to the model.
        ids, mask = entry_of(self._batch, "input_ids"), mask_in(self._batch)
        values = (value for value in (*args, *kwargs.values()) if value is not None)
        is_of_batch = any(value is ids or value is mask or value is self._batch for value in values)
        return mask if is_of_batch else self._mask

    def _around_block(
        self, sites: range, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """`sites` are those of a stack's last block, whose output gets zeros where they skip."""
        calls = self.calls
        if torch.compiler.is_compiling() or is_transforming() or calls.is_in_block:
            return forward(*args, **kwargs)
        hidden = first_tensor(args, kwargs)
        if current_backward() != -1:
            batch = find_batch(calls, hidden)
        else:
            batch = calls.latest = self._batch_for(hidden)
        with calls.having(batch=batch, is_in_block=True):
            output = forward(*args, **kwargs)
        if batch is None or not sites:
            return output
        verdicts = {batch.verdicts.get(site) for site in sites}
        if Verdict.PACKS not in verdicts or Verdict.IS_NEEDED in verdicts:
            return output
        first = output[0] if type(output) is tuple else output
        if not batch.tokens.fit(first):
            return output
        cleared = batch.tokens.padded(
            batch.tokens.packed(first), partial(calls.report, sites[0]), first
        )
        batch.tokens.forget_input()
        return (cleared, *output[1:]) if type(output) is tuple else cleared

    def _batch_for(self, hidden: Tensor | None) -> Batch | None:
        mask = self._mask
        if (
            not self._is_in_step
            or mask is None
            or hidden is None
            or hidden.shape[:-1] != mask.shape
        ):
            return None
        if self._latest is None or self._latest[0] is not mask:
            tokens = Tokens(mask, hidden.device)
            batch = Batch(tokens, self._verdicts[tokens.is_trailing])
            self._latest = mask, batch if tokens.has_both else None
        return self._latest[1]

    def before_update(self, lockstep: Lockstep) -> None:
        """Join the findings since the last update. All ranks must call it.

        Raises:
            RuntimeError: On all ranks, if a loss has depended on a position that was skipped.
        """
        if not self._names:
            return
        findings, wrong = self._findings(), self._wrongly_skipped()
        if not lockstep.any_rank(Label.PADDING, bool(findings or wrong)):
            return
        everyones = gather_objects((findings, wrong), self._mesh.world.control)
        if wrong := sorted({site for _, sites in everyones for site in sites}):
            raise RuntimeError(
                "skip_padding=True has left out positions that the loss depends on, in "
                f"{self._named(wrong)}, or their gradient is NaN. No weight has been updated with "
                "this batch. Give padded positions the label -100, leave them out of any pooling, "
                "and do not divide by their outputs, which are zero. Or set skip_padding=False."
            )
        # New dicts, since a graph that is still to be recomputed holds the earlier ones.
        verdicts = self._verdicts = {kind: dict(own) for kind, own in self._verdicts.items()}
        needed = set()
        for (kind, site), verdict in (finding for own, _ in everyones for finding in own):
            verdicts[kind][site] = max(verdict, verdicts[kind].get(site, verdict))
            if verdict is Verdict.IS_NEEDED:
                needed.add(site)
        if needed:
            warn_on_first_rank(
                f"skip_padding=True leaves the padding in for {self._named(sorted(needed))}, since "
                "the loss depends on their outputs there. Padded positions may have labels, or a "
                "layer may mix them into real tokens.",
                SlowPathWarning,
            )

    def _findings(self) -> list[tuple[tuple[bool, int], Verdict]]:
        probes, self.calls.probes = self.calls.probes, {}
        findings = []
        for probe in probes.values():
            at_hidden, at_kept = torch.stack(probe.sizes).sum(0).tolist() if probe.sizes else (0, 1)
            if at_hidden > 0:
                findings.append((probe.key, Verdict.IS_NEEDED))
            elif (
                at_hidden == 0 and at_kept > 0
            ):  # A gradient of zeros, or an overflow, shows nothing.
                findings.append((probe.key, probe.verdict))
        return findings

    def _wrongly_skipped(self) -> list[int]:
        dependence, self.calls.dependence = self.calls.dependence, {}
        sizes = torch.stack(list(dependence.values())).tolist() if dependence else []
        return [site for site, size in zip(dependence, sizes, strict=True) if size != 0]

    def _named(self, sites: list[int]) -> str:
        names = list(dict.fromkeys(without_numbers(self._names[site]) for site in sites))
        more = f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else ""
        return ", ".join(names[:MOST_NAMED]) + more


def _is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _outside_known(
    module: nn.Module, path: str, known: dict[nn.Module, Known]
) -> Iterator[tuple[str, nn.Module]]:
    """Yield the module and those inside it that are worth a site, down to the known ones."""
    has_work = next(module.parameters(), None) is not None
    if has_work and _is_callable(module):
        yield path, module
    if module not in known:
        for name, child in module.named_children():
            yield from _outside_known(child, join(path, name), known)
