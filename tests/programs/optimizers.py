"""Optimizers as people write them."""

import schedulefree
import torch
from torch import optim

from tests.models import adamw, sgd


class ByParameter(optim.Optimizer):
    def __init__(self, params, lr=0.05):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure and closure()
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                self.update(p, self.state[p], group["lr"])
        return loss


class Centralized(optim.AdamW):
    def step(self, closure=None):
        loss = closure and closure()
        for p in (p for group in self.param_groups for p in group["params"]):
            if p.grad is not None and p.ndim > 1:
                p.grad.sub_(p.grad.mean(1, keepdim=True))
        super().step()
        return loss


class LARS(ByParameter):
    def update(self, p, state, lr):
        trust = (p.norm() + 1e-3) / (p.grad.norm() + 0.1)
        momentum = state.setdefault(
            "momentum", torch.zeros(p.shape, dtype=p.dtype, device=p.device)
        )
        p.data = p.data - 0.1 * lr * momentum.mul_(0.9).add_(p.grad * trust)


class SmoothLion(ByParameter):
    def update(self, p, state, lr):
        average = state.setdefault("average", torch.zeros_like(p))
        scale = getattr(p, "lr_mul", 1) * lr / 5
        if id(p) in self.decayed:
            p.mul_(0.95)
        p.add_((30 * (0.9 * average + 0.1 * p.grad)).tanh(), alpha=-scale)
        average.lerp_(p.grad, 0.01)


class Flat(ByParameter):
    def update(self, p, state, lr):
        direction = p.grad.view(-1).roll(1) * 0.1 + p.grad.view(-1)
        state["last"] = direction[:3].clone()
        p.view(-1).sub_(direction, alpha=lr)


class MovesFirst(optim.SGD):
    """Nesterov's method as it is written down: the gradient is that of a point ahead."""

    @torch.no_grad()
    def step(self, closure=None):
        moving = [p for group in self.param_groups for p in group["params"]]
        for p in moving:
            p.add_(self.state[p].setdefault("velocity", torch.zeros_like(p)), alpha=0.9)
        with torch.enable_grad():
            loss = closure and closure()
        for p in (p for p in moving if p.grad is not None):
            p.sub_(p.grad, alpha=0.05)
            self.state[p]["velocity"].mul_(0.9).sub_(p.grad, alpha=0.05)
        return loss


class Lookahead(optim.Optimizer):
    """It never calls Optimizer.__init__."""

    def __init__(self, inner):
        self.inner, self.defaults, self.slow = inner, inner.defaults, {}

    param_groups = property(lambda self: self.inner.param_groups)
    state = property(lambda self: self.inner.state)

    def zero_grad(self, set_to_none=True):
        self.inner.zero_grad(set_to_none)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)

    def step(self, closure=None):
        loss = self.inner.step(closure)
        for p in self.param_groups[0]["params"]:
            slow = self.slow.setdefault(p, p.data.clone())
            p.data.copy_(slow.add_(p.data - slow, alpha=0.5))
        return loss


def lion(model):
    optimizer = SmoothLion(model.parameters())
    optimizer.decayed = {id(p) for p in model.parameters() if p.ndim > 1}
    model.net.norm.weight.lr_mul = model.net.layers[0].mlp_norm.bias.lr_mul = 3
    return optimizer


def with_step_hooks(model):
    def scale_rows(optimizer, *_):
        for p in optimizer.param_groups[0]["params"]:
            if p.ndim > 1:
                p.data.div_(p.data.norm(dim=1, keepdim=True).clamp(min=0.5) * 2)

    optimizer = adamw(model)
    optimizer.register_step_pre_hook(lambda *_: model.see(model.net.embed.weight.std()))
    optimizer.register_step_post_hook(scale_rows)
    return optimizer


def schedule_free(model):
    optimizer = schedulefree.AdamWScheduleFree(model.parameters(), 1e-2, eps=1e-3)
    optimizer.train()
    return optimizer


OPTIMIZERS = {
    "sgd": sgd,
    "adamw": adamw,
    "adafactor": lambda m: optim.Adafactor(m.parameters(), eps=(1e-4, 1e-3)),
    "adafactor, foreach": lambda m: optim.Adafactor(m.parameters(), eps=(1e-4, 1e-3), foreach=True),
    "muon": lambda m: optim.Muon([p for p in m.parameters() if p.ndim == 2], lr=0.01),
    "lbfgs": lambda m: optim.LBFGS(m.parameters(), 0.3, 2, line_search_fn="strong_wolfe"),
    "centralized": lambda m: Centralized(m.parameters(), 1e-2, eps=1e-3),
    "centralized, fused": lambda m: Centralized(m.parameters(), 1e-2, eps=1e-3, fused=True),
    "lars": lambda m: LARS(m.parameters()),
    "lion": lion,
    "flat": lambda m: Flat(m.parameters()),
    "moves first": lambda m: MovesFirst(m.parameters()),
    "lookahead": lambda m: Lookahead(adamw(m)),
    "step hooks": with_step_hooks,
    "schedule-free": schedule_free,
}
