"""Direct preference optimization: lightning-sharded fit --config dpo.yaml"""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from chats import Chats, encode, messages_of, padded
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer


class Preferences(Chats):
    """Each line of the file has two chats, "chosen" and "rejected"."""

    def sample_of(self, record: dict[str, Any], tokenizer: Any) -> Any:
        """Return the two chats."""
        chats = (messages_of(record, key) for key in ("chosen", "rejected"))
        return [encode(tokenizer, chat, self.max_tokens) for chat in chats]

    @staticmethod
    def collate(samples: list[Any]) -> Any:
        """Return a batch in which each chosen chat is followed by its rejected one."""
        return padded([chat for pair in samples for chat in pair])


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
    """

    def __init__(self, name: str, beta: float = 0.1, learning_rate: float = 5e-6) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.net = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
        self.reference = copy.deepcopy(self.net).requires_grad_(False).eval()

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        """Return the mean loss of this rank's pairs."""
        with torch.no_grad():
            at_start = log_probabilities(self.reference, batch)
        chosen, rejected = (log_probabilities(self.net, batch) - at_start).view(-1, 2).unbind(1)
        loss = -F.logsigmoid(self.hparams["beta"] * (chosen - rejected)).mean()
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Return AdamW for the model, without its reference."""
        return torch.optim.AdamW(self.net.parameters(), self.hparams["learning_rate"])
