"""A run starts under DDP, and goes on from its checkpoint with sharded weights."""

from lightning.pytorch import Trainer, seed_everything

from lightning_sharded import Sharded2DStrategy
from lightning_sharded.demos.llama import SmallLlama
from lightning_sharded.demos.text import TextData

seed_everything(0)
before = Trainer(strategy="ddp", accelerator="cpu", devices=2, max_epochs=1, limit_train_batches=4)
before.fit(SmallLlama(), TextData())
before.save_checkpoint("ddp.ckpt")

strategy = Sharded2DStrategy(tensor_parallel_size=1)
trainer = Trainer(
    strategy=strategy, accelerator="cpu", devices=2, max_epochs=2, limit_train_batches=4
)
trainer.fit(SmallLlama(), TextData(), ckpt_path="ddp.ckpt")
trainer.print(f"step {trainer.global_step}, loss {trainer.callback_metrics['train_loss']:.2f}")
