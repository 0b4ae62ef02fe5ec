"""Teaches SmolLM2-135M one sentence with LoRA. It needs transformers and peft."""

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_sharded import Sharded2DStrategy

NAME = "HuggingFaceTB/SmolLM2-135M"
PROMPT, ANSWER = "The lighthouse keeper's cat is called", " Admiral Biscuit."


class FineTune(LightningModule):
    """Trains LoRA adapters on a causal language model."""

    def __init__(self) -> None:
        super().__init__()
        self.tokenizer = AutoTokenizer.from_pretrained(NAME)  # An attribute, so export finds it.

    def configure_model(self) -> None:
        """Load the model here, so that each rank reads only its share of the weights."""
        if not hasattr(self, "net"):
            net = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).train()
            config = LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"])
            self.net = get_peft_model(net, config)

    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        """Return the model's own loss."""
        return self.net(batch, labels=batch, use_cache=False).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Return AdamW for the adapters."""
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=1e-2)


seed_everything(0)
model = FineTune()
tokenizer = model.tokenizer
samples = tokenizer([PROMPT + ANSWER] * 12, return_tensors="pt").input_ids
trainer = Trainer(
    strategy=Sharded2DStrategy(tensor_parallel_size=1),
    accelerator="cpu",
    devices=2,
    max_epochs=2,
    enable_checkpointing=False,
)
trainer.fit(model, DataLoader(samples, batch_size=1))
trainer.save_checkpoint("last.ckpt")

if trainer.is_global_zero:
    model.net.save_pretrained("my-adapter")  # PEFT's own method, on the sharded model

    plain = AutoPeftModelForCausalLM.from_pretrained("my-adapter", dtype=torch.float32)
    ids = plain.generate(**tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=5)
    print(tokenizer.decode(ids[0]))
