"""A small Llama whose 2,048 tokens two CPU processes split: python long_sequences.py"""

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

from lightning_sharded import Sharded2DStrategy
from lightning_sharded.demos.text import TextData


class LongReader(LightningModule):
    """Predicts each next byte. It gets whole sequences, and knows nothing of the split."""

    def __init__(self) -> None:
        super().__init__()
        config = LlamaConfig(
            vocab_size=256,
            hidden_size=64,
            intermediate_size=128,
            num_hidden_layers=2,
            num_attention_heads=4,
        )
        self.net = LlamaForCausalLM(config)

    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        """Return the mean loss of all the batch's tokens."""
        loss: Tensor = self.net(batch, labels=batch, use_cache=False).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Return AdamW."""
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


if __name__ == "__main__":
    seed_everything(0)
    trainer = Trainer(
        strategy=Sharded2DStrategy(context_parallel_size=2),
        accelerator="cpu",
        devices=2,
        max_steps=10,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(LongReader(), TextData(tokens=2048, global_batch_size=2))
    trainer.print(f"loss: {trainer.callback_metrics['loss']:.2f}")
