"""The sides of a comparison that need no Trainer: DeepSpeed's own loop, and the floor."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from benchmarks.contenders import sizes_of
from benchmarks.launch import devices_for
from benchmarks.models import Model
from benchmarks.stock_deepspeed import initialize
from benchmarks.taught import COLWISE, ROWWISE


class Bare:
    def _start(self, layout, accelerator):
        self.dp, self.tp = sizes_of(layout)
        self.device = devices_for(accelerator, self.dp * self.tp)[int(os.environ["RANK"])]
        if accelerator == "cuda":
            torch.cuda.set_device(self.device)
        dist.init_process_group("nccl" if accelerator == "cuda" else "gloo")

    def validate(self, batch):
        logits = self.forward(batch[:, :-1])
        return F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten() % logits.shape[-1])

    def generate(self, batch):
        return self.model.predict_step(batch, 0, self.forward)


class DeepSpeedLoop(Bare):
    """ZeRO-3 at its defaults, with AutoTP where tp > 1."""

    def __init__(self, layout, accelerator, sizes):
        self._start(layout, accelerator)
        self.model = Model(**sizes)
        self.engine = initialize(self.model.net, self.tp, COLWISE, ROWWISE)

    def forward(self, tokens):
        output = self.engine(tokens)
        return getattr(output, "logits", output)

    def train(self, batch):
        loss = self.validate(batch)
        self.engine.backward(loss)
        self.engine.step()
        return loss


class Floor(Bare):
    """A rank's own arithmetic: its part of each layer, and a fused step on its share."""

    def __init__(self, layout, accelerator, sizes):
        self._start(layout, accelerator)
        self.model = Model(**sizes).to(self.device)
        embedding, _, output = self.model.parts()
        for name, layer in self.model.named_modules():
            kind = name.rpartition(".")[2]
            if kind in (*COLWISE, *ROWWISE) or layer in (embedding, output):
                own = layer.weight.chunk(self.tp, int(kind in ROWWISE))[0]
                layer.weight = nn.Parameter(own.detach().clone())
        self.shards = [p.detach().chunk(self.dp)[0] for p in self.model.parameters()]
        self.optimizer = torch.optim.AdamW(self.shards, 1e-3, fused=True)

    def forward(self, tokens):
        return self.model(tokens % len(self.model.parts()[0].weight))

    def train(self, batch):
        loss = self.validate(batch)
        grads = torch.autograd.grad(loss, list(self.model.parameters()))
        for shard, grad in zip(self.shards, grads, strict=True):
            shard.grad = grad[: len(shard)]
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss
