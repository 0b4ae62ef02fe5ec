"""Four ranks as 2 data-parallel x 2 tensor-parallel, and what each of them holds."""

from lightning.pytorch import Trainer

from lightning_sharded import Sharded2DStrategy
from lightning_sharded.demos.llama import SmallLlama
from lightning_sharded.demos.text import TextData

strategy = Sharded2DStrategy(data_parallel_size=2, tensor_parallel_size=2)
trainer = Trainer(strategy=strategy, accelerator="cpu", devices=4, max_steps=2)
model = SmallLlama()
trainer.fit(model, TextData())

held = sum(p.to_local().numel() for p in model.parameters())
total = sum(p.numel() for p in model.parameters())
trainer.print(f"This rank holds {held / total:.0%} of the weights.")
