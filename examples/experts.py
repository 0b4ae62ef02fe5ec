"""A small Mixtral with its experts over two peers, on four CPU processes: python experts.py"""

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from torch import Tensor
from transformers import MixtralConfig, MixtralForCausalLM

from lightning_sharded import Sharded2DStrategy, global_load_balancing_loss
from lightning_sharded.demos.text import TextData


class Mixture(LightningModule):
    """Predicts each next byte, with two of eight experts in each layer."""

    def __init__(self) -> None:
        super().__init__()
        config = MixtralConfig(
            vocab_size=256,
            hidden_size=64,
            intermediate_size=128,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            num_local_experts=8,
            num_experts_per_tok=2,
            router_aux_loss_coef=0.0,  # The model's own term would be that of each rank's batch.
        )
        self.net = MixtralForCausalLM(config)

    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        """Return the language model's loss, plus the load-balancing loss of the global batch."""
        output = self.net(batch, labels=batch, output_router_logits=True, use_cache=False)
        balance = global_load_balancing_loss(self, output.router_logits, top_k=2)
        loss: Tensor = output.loss + 0.01 * balance
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Return AdamW."""
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


if __name__ == "__main__":
    seed_everything(0)
    trainer = Trainer(
        strategy=Sharded2DStrategy(tensor_parallel_size=2),
        accelerator="cpu",
        devices=4,
        max_steps=10,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(Mixture(), TextData())
    trainer.print(f"loss: {trainer.callback_metrics['loss']:.2f}")
