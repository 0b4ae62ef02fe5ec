"""An existing ZeRO-3 config, on the DeepSpeed engine. It needs the deepspeed extra."""

from lightning.pytorch import Trainer, seed_everything

from lightning_sharded import Sharded2DStrategy
from lightning_sharded.demos.llama import SmallLlama
from lightning_sharded.demos.text import TextData

config = {
    "zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}},
    "gradient_clipping": 1.0,
    "train_batch_size": "auto",
}
# Before: DeepSpeedStrategy(config=config)
strategy = Sharded2DStrategy(engine="zero3", tensor_parallel_size=1, deepspeed_config=config)

seed_everything(0)
trainer = Trainer(
    strategy=strategy, accelerator="cpu", devices=2, max_steps=4, gradient_clip_val=1.0
)
trainer.fit(SmallLlama(), TextData())
trainer.print(f"loss: {trainer.callback_metrics['train_loss']:.2f}")
