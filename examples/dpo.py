"""Direct preference optimization: lightning-sharded fit --config dpo.yaml"""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from chats import Chats, Sample
from lightning.pytorch import LightningModule
from messages import Template, chat_of
from sft import scheduled
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer


class Preferences(Chats):
    """Each row has a "chosen" and a "rejected" answer to a prompt, or two whole chats.

    In a batch, each chosen chat is followed by its rejected one.
    """

    def samples_of(self, record: dict[str, Any], notes: set[str]) -> list[Sample]:
        """Return one sample of the two chats. They are trained from where they differ."""
        if not {"chosen", "rejected"} <= record.keys():
            raise ValueError(f'it needs "chosen" and "rejected", and has the keys {list(record)}')
        chats = chat_of(dict(record), ("chosen",)), chat_of(record, ("rejected",))
        del record["chosen"]
        if chats[0] == chats[1]:
            notes.add("the two answers are the same")
            return []
        for chosen, rejected in zip(*chats, strict=False):
            if chosen != rejected:
                break
            chosen["weight"] = rejected["weight"] = 0
        template = Template(self.tokenizer, record)
        texts = [template.answers(chat, notes) for chat in chats]
        if max(map(len, texts)) > 1:
            raise ValueError(
                "the chat template rewrites earlier answers, so only the last may differ"
            )
        sample = self.encode(texts[0] + texts[1], notes) if all(texts) else None
        return [sample] if sample else []


def log_probabilities(net: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    """Return how likely the model finds each row's answers."""
    logits = net(batch["input_ids"], batch["attention_mask"], use_cache=False).logits
    each = F.cross_entropy(logits[:, :-1].float().mT, batch["labels"][:, 1:], reduction="none")
    return -each.sum(dim=1)


class DPO(LightningModule):
    """Prefers the chosen answers more than the model did at the start.

    Args:
        name: A model on the Hugging Face hub, or a local folder. It needs a chat template.
        beta: A larger one keeps the model nearer to where it started.
        schedule: One of transformers' schedules, such as "cosine" or "linear".
        warmup: The share of the steps in which the learning rate rises.
    """

    def __init__(
        self,
        name: str,
        beta: float = 0.1,
        learning_rate: float = 5e-6,
        schedule: str = "constant_with_warmup",
        warmup: float = 0.0,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.net = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
        self.reference = copy.deepcopy(self.net).requires_grad_(False).eval()

    def margins(self, batch: dict[str, Tensor]) -> Tensor:
        """Return how much more than at the start the model prefers each chosen answer."""
        with torch.no_grad():
            at_start = log_probabilities(self.reference, batch)
        chosen, rejected = (log_probabilities(self.net, batch) - at_start).view(-1, 2).unbind(1)
        return self.hparams["beta"] * (chosen - rejected)

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        """Return the mean loss of this rank's pairs."""
        loss = -F.logsigmoid(self.margins(batch)).mean()
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: dict[str, Tensor], batch_idx: int) -> None:
        """Log the loss of the held-out pairs."""
        margins = self.margins(batch)
        self.log("val_loss", -F.logsigmoid(margins).mean(), prog_bar=True, batch_size=len(margins))

    def configure_optimizers(self) -> Any:
        """Return AdamW for the model, without its reference, and its schedule."""
        optimizer = torch.optim.AdamW(self.net.parameters(), self.hparams["learning_rate"])
        return scheduled(optimizer, self)
