"""The LightningModule that `plan` builds for a Hugging Face name or folder, from its config."""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from typing_extensions import override

from lightning_sharded.demos.pretrained import import_transformers

# The kinds of model that train on token ids alone. The first that takes a config builds it.
KINDS = {
    "SEQ_TO_SEQ_CAUSAL_LM": "AutoModelForSeq2SeqLM",
    "MASKED_LM": "AutoModelForMaskedLM",
    "IMAGE_TEXT_TO_TEXT": "AutoModelForImageTextToText",
    "CAUSAL_LM": "AutoModelForCausalLM",
}


class HubModel(LightningModule):
    """Trains all weights of a language model with AdamW. Only its `config.json` is read."""

    def __init__(self, name: str) -> None:
        super().__init__()
        config, loader = config_and_loader(name)
        self.net = loader.from_config(config, dtype=torch.float32).train()
        text = config.get_text_config()
        config.use_cache = text.use_cache = False
        self.longest: int | None = getattr(text, "max_position_embeddings", None)

    @override
    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        loss: Tensor = self.net(input_ids=batch["input_ids"], labels=batch["labels"]).loss
        return loss

    @override
    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def config_and_loader(name: str) -> tuple[Any, Any]:
    """Return the model's config and the auto class that builds it, or raise a ValueError."""
    config = _config_of(name)
    return config, _loader_for(name, config)


def _config_of(name: str) -> Any:
    path = Path(name).expanduser()
    if path.is_dir() and not (path / "config.json").is_file():
        raise ValueError(
            f"The folder {name} has no config.json. Name the model's own folder, or its name on "
            "the Hugging Face hub."
        )
    if not path.exists() and (path.is_absolute() or name.startswith(".") or name.count("/") > 1):
        raise ValueError(f"The model's folder {name} does not exist.")
    source = str(path) if path.exists() else name
    try:
        return import_transformers().AutoConfig.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # transformers and the hub's client raise many kinds.
        cause = str(error).strip().partition("\n")[0]
        if isinstance(error, OSError) and not path.exists():
            raise ValueError(
                f"{name} is not a folder here, and the Hugging Face hub did not give its "
                "config.json. Check the spelling and the connection. If the model is gated or "
                "private, ask for access on its page and run `hf auth login`, or name a folder "
                f"that holds its config.json.\n  transformers said: {cause}"
            ) from None
        raise ValueError(
            f"transformers cannot use the config of {name}: {cause}\nFor a model with code of its "
            "own, name your LightningModule with --model or --config."
        ) from None


def _loader_for(name: str, config: Any) -> Any:
    transformers, loaders = import_transformers(), {}
    for kind, loader in KINDS.items():
        if type(config) in (mapping := getattr(transformers, f"MODEL_FOR_{kind}_MAPPING")):
            loaders[mapping[type(config)].__name__] = getattr(transformers, loader)
    if not loaders:
        raise ValueError(
            f"{name} is a {config.model_type} model, and only a language model can be planned by "
            "its name. Name your LightningModule with --model or --config."
        )
    return next(
        loaders[each] for each in (*(config.architectures or ()), *loaders) if each in loaders
    )
