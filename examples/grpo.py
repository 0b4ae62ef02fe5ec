"""Group relative policy optimization: lightning-sharded fit --config grpo.yaml"""

from difflib import SequenceMatcher
from typing import Any

import torch
import torch.nn.functional as F
from chats import IGNORED, Chats, Sample
from lightning.pytorch import LightningModule
from messages import Template, chat_of
from sft import scheduled
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer


class Prompts(Chats):
    """Each row has a prompt and the answer that is wanted, which may be a chat's last message."""

    def samples_of(self, record: dict[str, Any], notes: set[str]) -> list[Sample]:
        """Return the prompt's last tokens, and the answer."""
        chat = chat_of(record)
        answer = chat.pop()["content"] if chat[-1]["role"] == "assistant" else ""
        if not answer:
            notes.add("there is no answer, so `reward` must do without one")
        text = Template(self.tokenizer, record).checked(chat, add_generation_prompt=True)
        ids = self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        if len(ids) > self.max_tokens:
            notes.add(f"only the last max_tokens={self.max_tokens} of the prompt are kept")
            ids = ids[-self.max_tokens :]
        return [{"input_ids": [ids], "labels": [[IGNORED] * len(ids)], "answer": answer}]

    @staticmethod
    def collate(samples: list[Sample]) -> Any:
        """Return pairs of a prompt and its answer, since each prompt is sampled by itself."""
        return [(torch.tensor(sample["input_ids"][0]), sample["answer"]) for sample in samples]


def reward(text: str, wanted: str) -> float:
    """Return how good an answer is, from 0 to 1. Put your own measure here."""
    return SequenceMatcher(None, text, wanted).ratio()


class GRPO(LightningModule):
    """Samples a group of answers for each prompt, and moves towards the better ones.

    Each group is used for one update, so the loss needs no clipping. It has no KL term.

    Args:
        name: A model on the Hugging Face hub, or a local folder. It needs a chat template.
        schedule: One of transformers' schedules, such as "cosine" or "linear".
        warmup: The share of the steps in which the learning rate rises.
    """

    def __init__(
        self,
        name: str,
        group_size: int = 4,
        max_new_tokens: int = 12,
        learning_rate: float = 5e-6,
        schedule: str = "constant_with_warmup",
        warmup: float = 0.0,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.net = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()

    def generate(self, prompts: Tensor, **options: Any) -> Tensor:
        """Return each prompt with an answer."""
        end = self.tokenizer.eos_token_id
        sequences: Tensor = self.net.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=self.hparams["max_new_tokens"],
            eos_token_id=end,
            pad_token_id=end,
            **options,
        )
        return sequences

    def group_loss(self, prompt: Tensor, wanted: str) -> tuple[Tensor, Tensor]:
        """Return the loss and the mean reward of one prompt's group."""
        prompts = prompt.expand(self.hparams["group_size"], -1)
        # The loss is right only for answers that are drawn from the plain softmax.
        sequences = self.generate(prompts, do_sample=True, temperature=1.0, top_k=0, top_p=1.0)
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

    def validation_step(self, batch: list[tuple[Tensor, str]], batch_idx: int) -> None:
        """Log the reward of the most likely answers to the held-out prompts."""
        rewards = []
        for prompt, wanted in batch:
            answer = self.generate(prompt[None], do_sample=False)[0, len(prompt) :]
            rewards.append(reward(self.tokenizer.decode(answer, skip_special_tokens=True), wanted))
        self.log("val_reward", sum(rewards) / len(batch), prog_bar=True, batch_size=len(batch))

    def configure_optimizers(self) -> Any:
        """Return AdamW, and its schedule."""
        return scheduled(torch.optim.AdamW(self.parameters(), self.hparams["learning_rate"]), self)
