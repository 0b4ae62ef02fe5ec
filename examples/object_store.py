"""Saves in the background to a folder, or to a URL such as s3://bucket/run."""

import sys

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_sharded import ShardedCheckpointIO, load_full_checkpoint
from lightning_sharded.demos.llama import SmallLlama
from lightning_sharded.demos.text import TextData

url = sys.argv[1] if len(sys.argv) > 1 else "store-checkpoints"
trainer = Trainer(
    strategy="sharded2d",
    accelerator="cpu",
    devices=2,
    plugins=ShardedCheckpointIO(async_save=True),
    callbacks=ModelCheckpoint(url, every_n_train_steps=2, save_last=True),
    max_steps=4,
)
trainer.fit(SmallLlama(width=32), TextData(), ckpt_path="last")

if trainer.is_global_zero:
    print("saved at step", load_full_checkpoint(f"{url}/last.ckpt")["global_step"])
