"""One model and one Trainer set-up, under our strategy and under Lightning's own."""

import logging
import warnings
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from benchmarks.launch import devices_for
from lightning_sharded import Sharded2DStrategy
from lightning_sharded.demos.llama import SmallLlama

SEQUENCES_PER_RANK = 2
MODELS = {
    "small": {"width": 256, "vocabulary": 2048, "heads": 4, "tokens": 128},
    "large": {"width": 768, "vocabulary": 8192, "heads": 12, "tokens": 256},
}


class Model(SmallLlama):
    """With no logging, so that a step is the strategy's work alone."""

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3)


class HandParallelized(Model):
    """As Lightning's guide to 2D parallelism teaches: stock styles, then fully_shard."""

    def configure_model(self):
        tp, dp = self.device_mesh["tensor_parallel"], self.device_mesh["data_parallel"]
        for block in self.net.layers if tp.size() > 1 else ():
            widening = [f"attention.w{x}" for x in "qkv"] + ["feed_forward.w1", "feed_forward.w3"]
            plan = {name: ColwiseParallel() for name in widening}
            plan |= {name: RowwiseParallel() for name in ("attention.wo", "feed_forward.w2")}
            parallelize_module(block, tp, plan)
        if dp.size() > 1:
            for block in self.net.layers:
                fully_shard(block, mesh=dp, reshard_after_forward=block is not self.net.layers[-1])
            fully_shard(self.net, mesh=dp)


def build(
    ours: bool, layout: str, accelerator: str, sizes: dict[str, int], **options: Any
) -> tuple[Trainer, Model]:
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    dp, tp = map(int, layout.split("x"))
    kind = Sharded2DStrategy if ours else ModelParallelStrategy
    strategy = kind(data_parallel_size=dp, tensor_parallel_size=tp)
    strategy.parallel_devices = devices_for(accelerator, dp * tp)
    torch.manual_seed(0)
    model = (Model if ours else HandParallelized)(
        **{k: v for k, v in sizes.items() if k != "tokens"}
    )
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    options = {"enable_checkpointing": False, "num_sanity_val_steps": 0, **quiet, **options}
    return Trainer(strategy=strategy, accelerator=accelerator, **options), model


def batches(sizes: dict[str, int], layout: str, count: int) -> torch.utils.data.DataLoader:
    samples = count * SEQUENCES_PER_RANK * int(layout.partition("x")[0])
    seeds = torch.Generator().manual_seed(0)
    tokens = torch.randint(sizes["vocabulary"], (samples, sizes["tokens"] + 1), generator=seeds)
    return torch.utils.data.DataLoader(tokens, SEQUENCES_PER_RANK)


def world_size(layout: str) -> int:
    dp, tp = map(int, layout.split("x"))
    return dp * tp
