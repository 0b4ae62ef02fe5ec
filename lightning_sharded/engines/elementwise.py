"""Whether an optimizer gives the same result on shards as on whole tensors."""

import copy
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim import Optimizer

from lightning_sharded.rng import isolated_rng
from lightning_sharded.upstream import tree_leaves

KNOWN_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad, optim.Adadelta, optim.Adamax),
    *(optim.ASGD, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop),
)
TRIAL_SHAPES = ((96, 128), (96,))
TRIAL_STEPS = 12


def require_elementwise(optimizer: Optimizer, device: torch.device) -> None:
    if type(optimizer) in KNOWN_ELEMENTWISE:
        return
    with isolated_rng(device, seed=0):
        reason = _obstacle(optimizer, device)
    if reason is not None:
        raise ValueError(
            f"{type(optimizer).__name__} cannot step on sharded parameters: {reason}. Each rank "
            "holds only a part of each matrix, so an optimizer must update each element by itself. "
            'Use one that does, such as AdamW or SGD, or train with strategy="ddp".'
        )


def _obstacle(optimizer: Optimizer, device: torch.device) -> str | None:
    for name, value in _extras(optimizer).items():
        if name != "defaults" and any(
            isinstance(v, Tensor | Optimizer) for v in tree_leaves(value)
        ):
            return f"it keeps tensors or another optimizer in .{name}, outside its state"
    for group in optimizer.param_groups:
        try:
            whole, parts = (_trial(optimizer, group, device, cut) for cut in (False, True))
        except Exception as error:
            return f"a trial step raises {type(error).__name__}: {error}"
        for expected, found in zip(whole, parts, strict=True):
            if not (found - expected).norm() <= 1e-3 * expected.norm():
                return "in a trial, its steps on parts of a tensor differ from those on the whole"
    return None


def _extras(optimizer: Optimizer) -> dict[str, Any]:
    return {k: v for k, v in vars(optimizer).items() if k not in ("param_groups", "state", "step")}


def copy_for_trial(
    optimizer: Optimizer, group: dict[str, Any], weights: list[nn.Parameter]
) -> Optimizer:
    """With no state and no hooks, and with one group's settings for other weights."""
    settings = {key: value for key, value in group.items() if key not in ("params", "param_names")}
    if "lr" in settings and not settings["lr"]:  # the start of a warm-up
        settings["lr"] = settings.get("initial_lr") or 1e-3
    own_groups = [{**copy.deepcopy(settings), "params": weights}]
    trial, extras = object.__new__(type(optimizer)), _extras(optimizer)
    vars(trial).update({k: type(v)() if k.endswith("_hooks") else v for k, v in extras.items()})
    vars(trial).update(copy.deepcopy(vars(trial)), state=defaultdict(dict), param_groups=own_groups)
    return trial


def _trial(
    optimizer: Optimizer,
    group: dict[str, Any],
    device: torch.device,
    cut: bool,
) -> list[Tensor]:
    """The distance that a copy of the optimizer moves some random weights."""
    seeds = torch.Generator().manual_seed(0)

    def parts_of(shape: tuple[int, ...], scale: float) -> list[Tensor]:
        # Rows of unlike size, so that a statistic of one part is far from that of the whole.
        rows = torch.logspace(-1, 1, shape[0]).view(-1, *[1] * (len(shape) - 1))
        whole = (torch.randn(shape, generator=seeds) * rows * scale).to(device)
        return [part.clone() for part in (whole.tensor_split([16]) if cut else [whole])]

    starts = [parts_of(shape, 1e-3) for shape in TRIAL_SHAPES]
    weights = [[nn.Parameter(part.clone()) for part in parts] for parts in starts]
    trial = copy_for_trial(optimizer, group, [w for parts in weights for w in parts])
    for step in range(TRIAL_STEPS):
        for shape, parts in zip(TRIAL_SHAPES, weights, strict=True):
            for weight, grad in zip(parts, parts_of(shape, 10.0 ** (step % 5 - 3)), strict=True):
                weight.grad = grad
        closure_calls: list[None] = []
        trial.step(lambda calls=closure_calls: calls.append(None))  # type: ignore[misc]
        if len(closure_calls) > 1:
            raise ValueError("it evaluates the loss more than once in a step")
    return [
        torch.cat([w.detach() for w in parts]) - torch.cat(start)
        for parts, start in zip(weights, starts, strict=True)
    ]
