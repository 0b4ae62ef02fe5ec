"""A small student learns from a frozen pretrained teacher, and generates in validation."""

import torch
import torch.nn.functional as F
from torch import Tensor
from typing_extensions import override

from lightning_sharded.demos.llama import Llama, NextToken
from lightning_sharded.demos.pretrained import load_causal_lm


class Distillation(NextToken):
    """Two models in one LightningModule.

    Args:
        name: The teacher, on the Hugging Face hub or in a local folder.
        longest_sample: How many tokens the student generates at most, in validation.
    """

    def __init__(
        self,
        name: str = "HuggingFaceTB/SmolLM2-135M",
        width: int = 64,
        layers: int = 2,
        heads: int = 4,
        longest_sample: int = 12,
        learning_rate: float = 1e-2,
        warmup_steps: int = 10,
    ) -> None:
        super().__init__(learning_rate, warmup_steps)
        self.save_hyperparameters()
        self.teacher = load_causal_lm(name).requires_grad_(False)
        self.student = Llama(self.teacher.config.vocab_size, width, layers, heads)
        self.longest_sample = longest_sample

    @override
    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.student(tokens)
        return logits

    @override
    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        with torch.no_grad():
            taught = self.teacher(batch[:, :-1], use_cache=False).logits.softmax(-1)
        loss = F.cross_entropy(self(batch[:, :-1]).flatten(0, 1), taught.flatten(0, 1))
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def generate(self, prompt: Tensor) -> Tensor:
        """Continue the prompt until a token repeats. So each rank makes its own number of calls."""
        sample = prompt
        for _ in range(self.longest_sample):
            sample = torch.cat([sample, self(sample[None])[0, -1:].argmax(-1)])
            if sample[-1] == sample[-2]:
                break
        return sample[len(prompt) :]

    @override
    def validation_step(self, batch: Tensor, batch_idx: int) -> None:
        super().validation_step(batch, batch_idx)
        lengths = [len(self.generate(row[:8])) for row in batch]
        self.log("val_generated", sum(lengths) / len(lengths), prog_bar=True)
