"""Rows with unequal numbers of labels, and the ways that people write a loss for them."""

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import nn
from torch.utils.data import DataLoader

from tests.models import VOCABULARY, WIDTH, sgd, tokens

GLOBAL_BATCH = 6


def ragged(samples=19, empty=(1, 3, 5, 7, 10)):
    """At 2x1 the second rank has no label in the first batch, and no sample in the last.

    At 3x1 it has none in the second batch.
    """
    ids = tokens(samples)
    draws = torch.Generator().manual_seed(2)
    prompts = torch.randint(ids.size(1) - 1, (len(ids), 1), generator=draws)
    labels = ids.roll(1, 0).masked_fill(torch.arange(ids.size(1)) < prompts, -100)
    labels[[row for row in empty if row < samples]] = -100
    return list(zip(ids, labels, strict=True))


def batches(run, data):
    return DataLoader(data, GLOBAL_BATCH // run.dp)


def small_net():
    layers = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Tanh()
    return nn.Sequential(*layers, nn.Linear(WIDTH, VOCABULARY))


def mean(logits, y, **options):
    return F.cross_entropy(logits.flatten(0, 1), y.flatten(), **options)


def each(logits, y):
    """Not yet masked."""
    return F.cross_entropy(logits.transpose(1, 2), y.clamp(min=0), reduction="none")


def masked(logits, y):
    return each(logits, y) * (y >= 0)


def odd(y):
    return y.masked_fill(y % 2 == 0, -100)


def in_place(logits, y):
    loss = torch.zeros(1, device=y.device)
    loss += mean(logits, y)
    loss += logits.square().mean()
    loss /= 4
    return loss


def in_chunks(logits, y):
    rows, labels = logits[y >= 0], y[y >= 0]
    pairs = zip(rows.split(5), labels.split(5), strict=True)
    return sum(F.cross_entropy(*pair, reduction="sum") for pair in pairs) / max(len(labels), 1)


def with_optional_term(logits, y):
    loss, is_rare = logits.square().mean(), y % 9 == 0
    return loss + 0.5 * F.cross_entropy(logits[is_rare], y[is_rare]) if is_rare.any() else loss


def with_hook(logits, y):
    loss = mean(logits, y)
    loss.register_hook(lambda grad: 2 * grad)
    return loss + logits.square().mean()


def in_slots(logits, y):
    losses = torch.zeros(3, device=y.device)
    losses[0], losses[2] = mean(logits, y), logits.square().mean()
    losses[0] *= 0.5
    return losses.sum()


def with_optional_first_term(logits, y):
    loss, is_rare = 0, y % 9 == 0
    if is_rare.any():
        loss += F.cross_entropy(logits[is_rare].flip(-1), y[is_rare])
    return loss + mean(logits, y)


def by_mask_of_rows(logits, y):
    """As for the graphs of a batch."""
    rows = torch.arange(y.numel(), device=y.device) // y.size(1)
    losses, is_kept = each(logits, y).flatten(), (y.flatten() != -100) | (rows != rows.roll(1))
    return sum(losses[is_kept & (rows == row)].mean() for row in range(len(y))) / len(y)


def guarded(loss):
    return torch.where(~loss.isfinite(), torch.zeros_like(loss), loss)


class Fused(torch.autograd.Function):
    """It finds the gradient in its forward, and divides that by the count itself."""

    @staticmethod
    def forward(ctx, logits, y):
        count, wanted = (y >= 0).sum(), F.one_hot(y.clamp(min=0), logits.size(-1))
        ctx.grad = (logits.softmax(-1) - wanted) * (y >= 0)[..., None] / count
        return masked(logits, y).sum() / count

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.grad, None


def class_weights(y):
    return torch.linspace(0.1, 2, VOCABULARY, device=y.device)


LOSSES = {
    "cross-entropy": mean,
    "by module": lambda z, y: nn.CrossEntropyLoss()(z.transpose(1, 2), y),
    "smoothed": lambda z, y: mean(z, y, label_smoothing=0.1),
    "class weights": lambda z, y: mean(z, y, weight=class_weights(y)),
    "nll": lambda z, y: F.nll_loss(z.log_softmax(-1).flatten(0, 1), y.flatten()),
    "scaled": lambda z, y: mean(z, y) / 3,
    "nan_to_num": lambda z, y: mean(z, y).nan_to_num(),
    "two heads and a z-loss": lambda z, y: (
        mean(z, y) + 0.3 * mean(z.flip(-1), y.flip(1)) + 1e-2 * z.logsumexp(-1).square().mean()
    ),
    "stack": lambda z, y: torch.stack([mean(z, y), *(mean(z * n, y) for n in range(4))]).mean(),
    "mean of two": lambda z, y: (mean(z, y) + mean(z.flip(-1), y)) / 2,
    "mean of three": lambda z, y: (mean(z, y) + mean(z.flip(-1), y) + z.square().mean()) / 3,
    "in place": in_place,
    "masked sum": lambda z, y: masked(z, y).sum() / (y >= 0).sum(),
    "clamped count": lambda z, y: masked(z, y).sum() / (y >= 0).sum().clamp(min=1),
    "count and epsilon": lambda z, y: -(-masked(z, y)).sum() / ((y >= 0).float().sum() + 1e-3),
    "reciprocal": lambda z, y: (
        masked(z, y).sum() / (y >= 0).sum().item() if (y >= 0).any() else z.sum() * 0
    ),
    "guarded": lambda z, y: torch.where((y >= 0).any(), masked(z, y).sum() / (y >= 0).sum(), 0),
    "divided first": lambda z, y: (masked(z, y) / (y >= 0).sum()).sum(),
    "divided first, nan_to_num": lambda z, y: (masked(z, y) / (y >= 0).sum()).nan_to_num().sum(),
    "normalized mask": lambda z, y: (each(z, y) * ((y >= 0) / (y >= 0).sum())).sum() + z.mean(),
    "selected": lambda z, y: each(z, y)[y >= 0].mean(),
    "selected squares": lambda z, y: F.mse_loss(z[y >= 0], z[y >= 0].detach().roll(1, -1)),
    "root": lambda z, y: (masked(z, y).sum() / (y >= 0).sum()).sqrt(),
    "dice": lambda z, y: (
        1 - (2 * masked(z, y).sum() + 1) / (z.sigmoid().sum() + (y >= 0).sum() + 1)
    ),
    "chunks": in_chunks,
    "loop over three heads": lambda z, y: sum(mean(z * n, y) for n in range(1, 4)) / 3,
    "loop over two heads": lambda z, y: sum(mean(z * n, y) for n in range(1, 3)) * 0.5,
    "guard against NaN": lambda z, y: guarded(mean(z, y) + z.square().mean()),
    "guard against spikes": lambda z, y: torch.where((loss := mean(z, y)) < 50, loss, 0.0),
    "nan_to_num with limits": lambda z, y: torch.nan_to_num(mean(z, y), 0.0, posinf=1e4),
    "clamped": lambda z, y: mean(z, y).clamp(0, 100),
    "weighted stack": lambda z, y: (
        torch.stack([mean(z, y), z.square().mean()]) * class_weights(y)[-2:]
    ).sum(),
    "joined": lambda z, y: torch.cat([mean(z, y)[None], z.square().mean()[None]]).sum(),
    "slots": in_slots,
    "very many terms": lambda z, y: sum(mean(z * n / 99, y) for n in range(110)) / 110,
    "nanmean": lambda z, y: each(z, y).masked_fill(y < 0, torch.nan).nanmean(),
    "cosine": lambda z, y: F.cosine_embedding_loss(
        z[y >= 0], z[y >= 0].detach().flip(-1), torch.ones_like(y[y >= 0])
    ),
    "mask over its mean": lambda z, y: (each(z, y) * ((m := (y >= 0).float()) / m.mean())).mean(),
    "optional first term": with_optional_first_term,
    "optional term": with_optional_term,
    "hook": with_hook,
    "fused": Fused.apply,
    "tensor factor": lambda z, y: mean(z, y) * torch.tensor(0.7, device=y.device) + z.mean(),
    "each row's own mean": lambda z, y: (masked(z, y).sum(1) / ((y >= 0).sum(1) + 1)).mean(),
    "loop over rows": lambda z, y: torch.stack(
        [
            each(a[None], b[None])[0, : 1 + int((b > 0).sum())].mean()
            for a, b in zip(z, y, strict=True)
        ]
    ).mean(),
    "loop over masks of rows": by_mask_of_rows,
    "by class first": lambda z, y: (z.square().mean(0) * class_weights(y)).mean(),
    "unknown": lambda z, y: (
        z.norm(dim=-1).mean(1) @ torch.full((len(y),), 1 / len(y), device=y.device)
    ),
    "sum": lambda z, y: mean(z / 9, y, reduction="sum"),
    "sum by hand": lambda z, y: masked(z / 9, y).sum(1).sum(),
    "sum and mean": lambda z, y: mean(z / 9, y, reduction="sum") + z.square().mean(),
    "connectionist": lambda z, y: F.ctc_loss(
        (z / 9).log_softmax(-1).transpose(0, 1),
        y[:, -2:].clamp(min=1),
        [y.size(1)] * len(y),
        [2] * len(y),
        reduction="sum",
    ),
    "sums": lambda z, y: mean(z / 9, y, reduction="sum") + (z / 30).square().sum(),
}


class Tagger(LightningModule):
    def __init__(self, loss=mean, backward=None):
        super().__init__()
        self.net, self.loss_of, self.run_backward = small_net(), loss, backward
        self.automatic_optimization = backward is None

    def loss(self, batch):
        x, y = batch
        return self.loss_of(self.net(x), y)

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        if self.run_backward is not None:
            self.optimizers().zero_grad()
            self.run_backward(self, loss)
            self.optimizers().step()
        return loss

    def configure_optimizers(self):
        return sgd(self)
