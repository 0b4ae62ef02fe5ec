"""Small modules that know nothing of sharding."""

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import nn

VOCABULARY, WIDTH, TOKENS = 37, 24, 7


def tokens(samples=48, seed=1, vocabulary=VOCABULARY):
    seeds = torch.Generator().manual_seed(seed)
    return torch.randint(vocabulary, (samples, TOKENS + 1), generator=seeds)


def vectors(samples=48, seed=1):
    return torch.randn(samples, WIDTH, generator=torch.Generator().manual_seed(seed))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def adamw(model, **options):
    # A large eps keeps rounding in near-zero gradients from growing into whole steps.
    return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3, **options)


class Attention(nn.Module):
    """With biases, a stored head count, fewer KV heads, and a norm that all heads share."""

    def __init__(self, heads=4, kv_heads=2, dropout=0.0):
        super().__init__()
        self.n_heads, self.n_kv_heads, self.head_dim, self.dropout = heads, kv_heads, 6, dropout
        self.q_proj = nn.Linear(WIDTH, heads * 6)
        self.k_proj = nn.Linear(WIDTH, kv_heads * 6)
        self.v_proj = nn.Linear(WIDTH, kv_heads * 6)
        self.o_proj = nn.Linear(heads * 6, WIDTH)
        self.q_norm = nn.LayerNorm(6)

    def forward(self, x):
        q = self.q_norm(self.q_proj(x).unflatten(-1, (self.n_heads, -1))).transpose(1, 2)
        k = self.k_proj(x).unflatten(-1, (self.n_kv_heads, -1)).transpose(1, 2)
        v = self.v_proj(x).unflatten(-1, (self.n_kv_heads, -1)).transpose(1, 2)
        p = self.dropout if self.training else 0.0
        y = F.scaled_dot_product_attention(q, k, v, dropout_p=p, is_causal=True, enable_gqa=True)
        return self.o_proj(y.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, hidden=42, between=None):
        super().__init__()
        self.gate_proj = nn.Linear(WIDTH, hidden)  # Half of 42 rows is odd, so dp=2 cuts unevenly.
        self.up_proj = nn.Linear(WIDTH, hidden, bias=False)
        self.down_proj = nn.Linear(hidden, WIDTH)
        self.between = between or nn.Identity()

    def forward(self, x):
        return self.down_proj(self.between(F.silu(self.gate_proj(x)) * self.up_proj(x)))


class Layer(nn.Module):
    def __init__(self, attn=Attention, mlp=MLP, dropout=0.0):
        super().__init__()
        self.attn_norm, self.attn = nn.LayerNorm(WIDTH), attn()
        self.mlp_norm, self.mlp = nn.LayerNorm(WIDTH), mlp()
        self.drop = nn.Dropout(dropout)

    def forward(self, x):
        x = x + self.drop(self.attn(self.attn_norm(x)))
        return x + self.drop(self.mlp(self.mlp_norm(x)))


class Net(nn.Module):
    """Tied embeddings, a vocabulary that no dp divides, and a random buffer."""

    def __init__(self, layers=2, tied=True, **layer_options):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        nn.init.normal_(self.embed.weight, std=0.3)
        self.register_buffer("positions", torch.randn(64, WIDTH) * 0.1)
        self.layers = nn.ModuleList(Layer(**layer_options) for _ in range(layers))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, ids, route=None):
        x = self.embed(ids) + self.positions[: ids.shape[1]]
        for index in range(len(self.layers)) if route is None else route:
            x = self.layers[index](x)
        return self.head(self.norm(x))

    def generate(self, ids, steps):
        for _ in range(steps):
            ids = torch.cat([ids, self(ids)[:, -1:].argmax(-1)], dim=1)
        return ids


def cross_entropy(logits, batch):
    return F.cross_entropy(logits.flatten(0, 1).float(), batch[:, 1:].flatten())


class Language(LightningModule):
    """With a scalar parameter of its own."""

    def __init__(self, optimizer=sgd, net=None, **net_options):
        super().__init__()
        self.net = net or Net(**net_options)
        self.temperature = nn.Parameter(torch.tensor(1.1))
        self.make_optimizer = optimizer

    def forward(self, ids, **options):
        return self.net(ids, **options) / self.temperature

    def loss(self, batch, **options):
        return cross_entropy(self(batch[:, :-1], **options), batch)

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch), sync_dist=True)

    def predict_step(self, batch, batch_idx):
        return self(batch[:, :-1])

    def configure_optimizers(self):
        return self.make_optimizer(self)


class Regression(LightningModule):
    """Any `net` from WIDTH to WIDTH."""

    def __init__(self, net, optimizer=sgd):
        super().__init__()
        self.net, self.make_optimizer = net, optimizer

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self(batch), batch.flip(-1))

    def configure_optimizers(self):
        return self.make_optimizer(self)


def numbered(samples):
    """The first token of each sample is its number."""
    data = tokens(samples)
    data[:, 0] = torch.arange(samples)
    return data


def grouped_with_schedule(model):
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0, "lr": 3e-3},
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-2, eps=1e-3)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)
    return [optimizer], [{"scheduler": schedule, "interval": "step"}]
