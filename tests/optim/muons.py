"""Muon as people write it."""

import torch
from torch import optim


def orthogonalized(matrix):
    x = matrix.bfloat16()
    is_tall = x.size(-2) > x.size(-1)
    x = x.mT if is_tall else x
    x = x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x.mT if is_tall else x


def split_by_kind(model):
    matrices = [p for p in model.net.layers.parameters() if p.ndim > 1]
    return matrices, [p for p in model.parameters() if not any(p is m for m in matrices)]


class MuonWithAdamW(optim.Optimizer):
    def __init__(self, model):
        matrices, rest = split_by_kind(model)
        groups = [{"params": matrices, "use_muon": True}, {"params": rest, "use_muon": False}]
        super().__init__(groups, {"lr": 0.01})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure and closure()
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                (self.muon if group["use_muon"] else self.adamw)(p, self.state[p], group["lr"])
        return loss

    def direction(self, p, state):
        momentum = state.setdefault("momentum", torch.zeros_like(p))
        momentum.lerp_(p.grad, 0.05)
        return p.grad.lerp_(momentum, 0.95)

    def muon(self, p, state, lr):
        update = orthogonalized(self.direction(p, state))
        update *= max(1, p.size(-2) / p.size(-1)) ** 0.5
        p.data.add_(update.reshape(p.shape), alpha=-lr)
        update.zero_()  # The write above must not see this.
        p.mul_(1 - 0.1 * lr)

    def adamw(self, p, state, lr):
        state["step"] = step = state.get("step", 0) + 1
        mean = state.setdefault("mean", torch.zeros_like(p)).lerp_(p.grad, 0.1)
        square = state.setdefault("square", torch.zeros_like(p)).lerp_(p.grad.square(), 0.05)
        p.mul_(1 - 0.1 * lr)
        p.sub_(mean / (1 - 0.9**step) / ((square / (1 - 0.95**step)).sqrt() + 1e-3), alpha=lr)


class Both(optim.Optimizer):
    """It holds torch's two optimizers."""

    def __init__(self, model):
        matrices, rest = split_by_kind(model)
        self.inner = [optim.Muon(matrices, lr=0.01), optim.AdamW(rest, 0.01, eps=1e-3)]
        super().__init__([group for each in self.inner for group in each.param_groups], {})

    def step(self, closure=None):
        loss = closure and closure()
        for each in self.inner:
            each.step()
        return loss


class Compiled(MuonWithAdamW):
    def muon(self, p, state, lr):
        update = torch.compile(orthogonalized, backend="eager")(self.direction(p, state))
        p.sub_(lr * update)


class WithNoCast(MuonWithAdamW):
    def muon(self, p, state, lr):
        x = self.direction(p, state)
        x = x / x.norm()
        p.copy_(p - lr * (1.5 * x - 0.5 * (x @ x.T) @ x))


class ReadsTheWeight(MuonWithAdamW):
    def muon(self, p, state, lr):
        super().muon(p, state, lr)
        p.div_(p.norm().clamp(min=1))


class KeepsTheUpdate(MuonWithAdamW):
    def muon(self, p, state, lr):
        state["last"] = update = orthogonalized(self.direction(p, state)) + state.get("last", 0) / 2
        p.sub_(update, alpha=lr)


class LooksAtTheUpdate(MuonWithAdamW):
    def muon(self, p, state, lr):
        update = orthogonalized(self.direction(p, state))
        row = update[0]
        if update.float().sum().item() != 0:
            row.mul_(2)
        p.data = p.data - lr * update.to(p.dtype)


class DividesByRank(MuonWithAdamW):
    def muon(self, p, state, lr):
        self.seen = getattr(self, "seen", 0) + 1
        if self.seen % 2 == torch.distributed.get_rank():
            super().muon(p, state, lr)
