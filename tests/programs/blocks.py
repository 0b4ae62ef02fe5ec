"""Blocks with the usual names, whose code has branches that no check at start-up takes."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.models import WIDTH

AUXILIARY = []  # Blocks append losses here, and the step takes them out.


class Switchable(nn.Module):
    """Each of `modes` names what happens to the split activation, and in which layer if not all."""

    modes, layer_idx = (), None

    def changed(self, x, dim):
        for mode, only_in in self.modes:
            x = MODES[mode](x, dim) if only_in in (None, self.layer_idx) else x
        return x


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return -0.5 * grad * ctx.saved_tensors[0].cos()


def auxiliary(x, dim):
    AUXILIARY.append(x.square().mean(dim).sqrt().mean())
    return x


def hooked(x, dim):
    if x.requires_grad:
        x.register_hook(lambda grad: grad.roll(1, dim))
    return x


def written_in_place(x, dim):
    x = x * 1
    x.narrow(dim, 0, 1).mul_(0.5)
    x += 0.1
    return Reverse.apply(x)


def written_elementwise(x, dim):
    x = x * 1
    alias = x.transpose(0, 1)
    alias.mul_(0.7).add_(0.1)
    return Reverse.apply(x)


def written_after_a_function(x, dim):
    x = Reverse.apply(x).mul_(0.5)
    x.narrow(dim, 0, 1).zero_()
    return x


def hooked_view(x, dim):
    """The gradient comes through the part and through the gathered tensor."""
    view = x.transpose(0, 1).transpose(0, 1)
    if view.requires_grad:
        view.register_hook(lambda grad: grad.roll(1, dim))
        view.register_hook(torch.zeros_like).remove()
    return view * view.softmax(dim)


def written_through_a_reshape(x, dim):
    with torch.inference_mode(not torch.is_grad_enabled()):
        x = x * 1
        x.unsqueeze(0).mul_(0.8)
    return x.clone()


def with_its_own_slope(x, dim):
    leaf = x.detach().requires_grad_()
    with torch.enable_grad():
        (slope,) = torch.autograd.grad(Reverse.apply(leaf).sum(), leaf)
    return x * slope


def recomputed(x, dim):
    return checkpoint(torch.tanh, x, use_reentrant=True) if x.requires_grad else x.tanh()


MODES = {
    "norm": lambda x, dim: F.normalize(x, dim=dim),
    "softmax": lambda x, dim: x.softmax(dim),
    "size": lambda x, dim: x * x.shape[dim] ** -0.5,
    "position": lambda x, dim: x * torch.ones_like(x).cumsum(dim).rsqrt(),
    "shift": lambda x, dim: x + 0.5 * x.roll(1, dim),
    "top": lambda x, dim: x * (x >= x.topk(2, dim).values.amin(dim, keepdim=True)),
    "function": lambda x, dim: Reverse.apply(x),
    "auxiliary": auxiliary,
    "hook": hooked,
    "in place": written_in_place,
    "elementwise in place": written_elementwise,
    "in place after a function": written_after_a_function,
    "hook after a function": lambda x, dim: hooked(Reverse.apply(x), dim),
    "hook on a view": hooked_view,
    "in place under inference mode": written_through_a_reshape,
    "new leaf": with_its_own_slope,
    "reentrant checkpoint": recomputed,
}


class FeedForward(Switchable):
    def __init__(self, hidden=36):
        super().__init__()
        self.w1, self.w3 = nn.Linear(WIDTH, hidden), nn.Linear(WIDTH, hidden, bias=False)
        self.w2 = nn.Linear(hidden, WIDTH)

    def forward(self, x):
        return self.w2(self.changed(F.silu(self.w1(x)) * self.w3(x), -1))


class Attention(Switchable):
    def __init__(self, kv_heads=4):
        super().__init__()
        self.n_heads, self.n_kv_heads, self.head_dim = 4, kv_heads, 6
        self.wq, self.wo = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.wk, self.wv = nn.Linear(WIDTH, kv_heads * 6), nn.Linear(WIDTH, kv_heads * 6)

    def forward(self, x, need_weights=False):
        batch, length, _ = x.shape
        q = self.wq(x).view(batch, length, self.n_heads, self.head_dim).transpose(1, 2)
        k, v = (
            layer(x)
            .view(batch, length, self.n_kv_heads, -1)
            .repeat_interleave(self.n_heads // self.n_kv_heads, 2)
            .transpose(1, 2)
            for layer in (self.wk, self.wv)
        )
        future = torch.ones(length, length, dtype=torch.bool, device=x.device).triu(1)
        weights = (q @ k.mT / self.head_dim**0.5).masked_fill(future, -torch.inf).softmax(-1)
        output = self.wo(self.changed(weights @ v, 1).transpose(1, 2).reshape(batch, length, -1))
        return (output, weights) if need_weights else output
