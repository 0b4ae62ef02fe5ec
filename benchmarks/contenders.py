"""The sides of a comparison that run under a Lightning Trainer."""

import contextlib
import logging
import os
import warnings

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)

from benchmarks.launch import devices_for
from benchmarks.models import Model, batches
from benchmarks.taught import Taught
from lightning_sharded import Sharded2DStrategy


class AsTaught(Taught, Model):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        return loss if torch.is_tensor(batch) else loss * batch["share"]


class ByAnExpert(AsTaught):
    """With a fused optimizer, explicit prefetch, a split vocabulary, and no needless sync."""

    def split(self, tp):
        super().split(tp)
        embedding, _, output = self.parts()
        parallelize_module(embedding, tp, RowwiseParallel(input_layouts=Replicate()))
        parallelize_module(output, tp, ColwiseParallel(use_local_output=False))

    def shard(self, dp):
        super().shard(dp)
        blocks = list(self.blocks())
        for earlier, later in zip([self.net, *blocks], blocks, strict=False):
            earlier.set_modules_to_forward_prefetch([later])
        for later, earlier in zip(blocks[1:], blocks, strict=False):
            later.set_modules_to_backward_prefetch([earlier])

    def _split_loss(self):
        return (
            loss_parallel() if self.mesh["tensor_parallel"].size() > 1 else contextlib.nullcontext()
        )

    def loss(self, batch):
        with self._split_loss():
            loss = super().loss(batch)
        return loss.full_tensor() if hasattr(loss, "full_tensor") else loss

    def backward(self, loss):
        if hasattr(self.net, "set_requires_gradient_sync"):
            self.net.set_requires_gradient_sync(not self.trainer.fit_loop._should_accumulate())
        with self._split_loss():
            loss.backward()

    def configure_optimizers(self):
        by_mesh = {}  # One fused kernel takes tensors of one mesh.
        for parameter in self.parameters():
            by_mesh.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
        return torch.optim.AdamW([{"params": own} for own in by_mesh.values()], 1e-3, fused=True)


def sizes_of(layout):
    dp, tp = map(int, layout.split("x"))
    return dp, tp


def world_size(layout):
    dp, tp = sizes_of(layout)
    return dp * tp


def silence():
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)


def build(side, layout, accelerator, sizes, strategy_options=None, **options):
    """`side` is an engine of ours, "taught", "expert", or "plain" for stock Lightning alone."""
    silence()
    dp, tp = sizes_of(layout)
    model = {"taught": AsTaught, "expert": ByAnExpert}.get(side, Model)(**sizes)
    if side == "plain":
        strategy, options["devices"] = "auto", 1
    else:
        is_ours = side not in ("taught", "expert")
        own = {"engine": side, "skip_padding": "chats" in sizes} if is_ours else {}
        kind = Sharded2DStrategy if is_ours else ModelParallelStrategy
        strategy = kind(
            data_parallel_size=dp, tensor_parallel_size=tp, **own | (strategy_options or {})
        )
        strategy.parallel_devices = devices_for(accelerator, dp * tp)
    return quiet_trainer(strategy, accelerator, **options), model


def quiet_trainer(strategy, accelerator, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    options = {"enable_checkpointing": False, "num_sanity_val_steps": 0, **quiet, **options}
    return Trainer(
        strategy=strategy,
        accelerator=accelerator,
        use_distributed_sampler=False,
        inference_mode=False,
        **options,
    )


def own_batches(sizes, layout, count):
    dp, tp = sizes_of(layout)
    return batches(sizes, dp, int(os.environ["RANK"]) // tp, count)
