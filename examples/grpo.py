"""Group relative policy optimization: lightning-sharded fit --config grpo.yaml"""

from difflib import SequenceMatcher
from typing import Any

import torch
import torch.nn.functional as F
from chats import Chats, messages_of, tokens_of
from lightning.pytorch import LightningModule
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer


class Prompts(Chats):
    """The last message of each chat is the answer that is wanted, and the rest is the prompt."""

    def sample_of(self, record: dict[str, Any], tokenizer: Any) -> Any:
        """Return the prompt's last tokens, and the answer."""
        *prompt, answer = messages_of(record)
        ids = tokens_of(tokenizer, prompt, opens_answer=True)
        return torch.tensor(ids[-self.max_tokens :]), answer["content"]

    @staticmethod
    def collate(samples: list[Any]) -> Any:
        """Return the pairs as they are, since each prompt is sampled by itself."""
        return samples


def reward(text: str, wanted: str) -> float:
    """Return how good an answer is, from 0 to 1. Put your own measure here."""
    return SequenceMatcher(None, text, wanted).ratio()


class GRPO(LightningModule):
    """Samples a group of answers for each prompt, and moves towards the better ones.

    Each group is used for one update, so the loss needs no clipping. It has no KL term.

    Args:
        name: A model on the Hugging Face hub, or a local folder. It needs a chat template.
    """

    def __init__(
        self, name: str, group_size: int = 4, max_new_tokens: int = 12, learning_rate: float = 5e-6
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.net = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()

    def sample(self, prompt: Tensor) -> Tensor:
        """Return the prompt with each of a group of answers, drawn from the plain softmax."""
        prompts = prompt.expand(self.hparams["group_size"], -1)
        end = self.tokenizer.eos_token_id
        sequences: Tensor = self.net.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=self.hparams["max_new_tokens"],
            eos_token_id=end,
            pad_token_id=end,
            do_sample=True,
            temperature=1.0,
            top_k=0,
            top_p=1.0,
        )
        return sequences

    def group_loss(self, prompt: Tensor, wanted: str) -> tuple[Tensor, Tensor]:
        """Return the loss and the mean reward of one prompt's group."""
        sequences = self.sample(prompt)
        answers = sequences[:, len(prompt) :]
        texts = self.tokenizer.batch_decode(answers, skip_special_tokens=True)
        rewards = torch.tensor([reward(text, wanted) for text in texts], device=self.device)
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
        is_end = answers == self.tokenizer.eos_token_id
        counts = is_end.cumsum(dim=1) <= is_end  # up to the first end, and that too
        logits = self.net(sequences, use_cache=False).logits[:, len(prompt) - 1 : -1]
        each = F.cross_entropy(logits.float().mT, answers, reduction="none")
        by_answer = (each * counts).sum(dim=1) / counts.sum(dim=1)
        return (advantages * by_answer).mean(), rewards.mean()

    def training_step(self, batch: list[tuple[Tensor, str]], batch_idx: int) -> Tensor:
        """Return the mean loss of this rank's prompts."""
        losses, rewards = zip(*(self.group_loss(*pair) for pair in batch), strict=True)
        self.log("reward", torch.stack(rewards).mean(), prog_bar=True)
        return torch.stack(losses).mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Return AdamW."""
        return torch.optim.AdamW(self.parameters(), self.hparams["learning_rate"])
