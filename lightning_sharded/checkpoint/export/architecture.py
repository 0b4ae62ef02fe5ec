"""Building the Hugging Face model that a checkpoint describes, with none of the user's code."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch

from lightning_sharded.init.errors import CheckpointError


def is_of_diffusers(description: dict[str, Any]) -> bool:
    """Whether the model is one of diffusers, and not of transformers."""
    return description.get("library") == "diffusers"


def build_model(description: dict[str, Any], dtype: torch.dtype = torch.float32) -> Any:
    """Build it as `from_pretrained(dtype=...)` does. Call it where parameters get no memory."""
    if is_of_diffusers(description):
        import diffusers

        kind = _class_of(description, diffusers, diffusers.ModelMixin)
        return kind.from_config(json.loads(description["config"]))
    import transformers

    kind = _class_of(description, transformers, transformers.PreTrainedModel)
    config = _parse_config(kind, description["config"])
    _set_dtype(config, dtype)
    usual = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        return kind(config)
    finally:
        torch.set_default_dtype(usual)


def _class_of(description: dict[str, Any], library: Any, parent: type) -> Any:
    kind = getattr(library, description["library_class"] or "", None)
    if not (isinstance(kind, type) and issubclass(kind, parent)):
        raise CheckpointError(
            f"{library.__name__} {library.__version__} lacks the class of this model. Upgrade it, "
            "or load the model with load_from_checkpoint and call its save_pretrained."
        )
    return kind


def _parse_config(kind: Any, text: str) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(text, encoding="utf-8")
        return kind.config_class.from_json_file(Path(folder, "config.json"))


def _set_dtype(config: Any, dtype: torch.dtype) -> None:
    """A part such as a vision tower is built in the dtype of its own config."""
    config.dtype = dtype
    for name in config.sub_configs:
        if (part := getattr(config, name)) is not None:
            _set_dtype(part, dtype)
