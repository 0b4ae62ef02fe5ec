"""One script for torchrun, for SLURM and for one machine. It resumes by itself."""

import os

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from lightning_sharded import Sharded2DStrategy
from lightning_sharded.demos.llama import SmallLlama
from lightning_sharded.demos.text import read_text

env = os.environ
if "TORCHELASTIC_RUN_ID" in env:  # torchrun
    devices = int(env["LOCAL_WORLD_SIZE"])
    nodes = int(env["WORLD_SIZE"]) // devices
elif "SLURM_NTASKS_PER_NODE" in env:
    devices, nodes = int(env["SLURM_NTASKS_PER_NODE"]), int(env["SLURM_NNODES"])
else:
    devices, nodes = 2, 1

trainer = Trainer(
    strategy=Sharded2DStrategy(global_batch_size=48, timeout="5min"),
    accelerator="cpu",  # "cuda" on GPUs
    devices=devices,
    num_nodes=nodes,
    callbacks=ModelCheckpoint("cluster-checkpoints", every_n_train_steps=2, save_last=True),
    max_steps=4,
    limit_val_batches=0,
)
rows = torch.tensor(list(read_text(None).encode())).unfold(0, 65, 64)
loader = DataLoader(rows, batch_size=4, shuffle=True)  # what fits on one device
trainer.fit(SmallLlama(width=32), loader, ckpt_path="last")
trainer.print(sorted(os.listdir("cluster-checkpoints")))
