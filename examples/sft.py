"""Supervised tuning on chats, in full, by LoRA or QLoRA: lightning-sharded fit --config sft.yaml"""

import math
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, get_scheduler


def scheduled(optimizer: torch.optim.Optimizer, module: LightningModule) -> dict[str, Any]:
    """Return the optimizer with the module's schedule, which spans the steps of the run."""
    name, warmup = module.hparams["schedule"], module.hparams["warmup"]
    steps = module.trainer.estimated_stepping_batches
    scheduler = get_scheduler(name, optimizer, math.ceil(warmup * steps) if warmup else 0, steps)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class ChatModel(LightningModule):
    """Learns what the assistant says.

    Args:
        name: A model on the Hugging Face hub, or a local folder. It needs a chat template.
        lora_rank: 0 tunes all weights. Any other needs the peft package.
        four_bit: QLoRA: keep the frozen weights in 4 bits. It needs the bitsandbytes package.
        schedule: One of transformers' schedules, such as "cosine" or "linear".
        warmup: The share of the steps in which the learning rate rises.
    """

    def __init__(
        self,
        name: str,
        lora_rank: int = 8,
        four_bit: bool = False,
        learning_rate: float = 5e-4,
        schedule: str = "constant_with_warmup",
        warmup: float = 0.0,
    ) -> None:
        super().__init__()
        if four_bit and not lora_rank:
            raise ValueError("4-bit weights cannot train. Set lora_rank above 0.")
        self.save_hyperparameters()
        self.tokenizer = AutoTokenizer.from_pretrained(name)  # `export` writes it with the model.

    def configure_model(self) -> None:
        """Load the model here, and no rank holds all of it. Each Trainer call runs this."""
        if hasattr(self, "net"):
            return
        name, rank, options = self.hparams["name"], self.hparams["lora_rank"], {}
        if self.hparams["four_bit"]:
            options["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
            )
        net = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options).train()
        for layer in net.modules():
            # On some CPUs, validation would repack 4-bit weights for inference only.
            if hasattr(layer, "support_avx512bf16_for_cpu"):
                layer.support_avx512bf16_for_cpu = False
        if rank:
            from peft import LoraConfig, get_peft_model

            config = LoraConfig(task_type="CAUSAL_LM", r=rank, target_modules="all-linear")
            net = get_peft_model(net, config)
        self.net = net

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        """Return the mean loss of the answers' tokens."""
        loss: Tensor = self.net(**batch, use_cache=False).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: dict[str, Tensor], batch_idx: int) -> None:
        """Log the loss, in which each token of the held-out answers counts the same."""
        loss, tokens = self.net(**batch, use_cache=False).loss, (batch["labels"] >= 0).sum()
        self.log("val_loss", loss, prog_bar=True, batch_size=int(tokens))

    def configure_optimizers(self) -> Any:
        """Return AdamW for the weights that train, and its schedule."""
        weights = [p for p in self.parameters() if p.requires_grad]
        optimizer = torch.optim.AdamW(weights, self.hparams["learning_rate"], weight_decay=0.0)
        return scheduled(optimizer, self)
