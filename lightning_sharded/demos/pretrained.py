"""Fine-tuning a pretrained causal language model from Hugging Face."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharded.demos.llama import NextToken
from lightning_sharded.init.deferred import values_are_wanted


def import_transformers() -> ModuleType:
    """Return the transformers package, or raise an error that says how to install it."""
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            'This needs transformers. In the checkout, run: pip install ".[transformers]"'
        ) from error
    module: ModuleType = transformers
    return module


def load_causal_lm(name: str) -> Any:
    """Return the model of this name or folder. For `plan`, it reads no weights."""
    transformers = import_transformers()
    loader = transformers.AutoModelForCausalLM
    if values_are_wanted():
        return loader.from_pretrained(name, dtype=torch.float32)
    return loader.from_config(transformers.AutoConfig.from_pretrained(name), dtype=torch.float32)


class PretrainedLM(NextToken):
    """Fine-tunes all weights of a causal language model.

    Args:
        name: A model on the Hugging Face hub, or a local folder.
    """

    def __init__(
        self,
        name: str = "HuggingFaceTB/SmolLM2-135M",
        learning_rate: float = 5e-5,
        warmup_steps: int = 10,
    ) -> None:
        super().__init__(learning_rate, warmup_steps)
        self.save_hyperparameters()
        self.net = load_causal_lm(name).train()

    @override
    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.net(tokens, use_cache=False).logits
        return logits
