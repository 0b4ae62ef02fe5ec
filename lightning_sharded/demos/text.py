"""A text, cut into windows of tokens."""

from pathlib import Path
from pydoc_data.topics import topics

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler
from typing_extensions import override

from lightning_sharded.demos.pretrained import import_transformers

HELD_OUT_EVERY = 20


def read_text(path: str | None) -> str:
    """Return the text of the file, or with no path that of Python's built-in help."""
    if path is None:
        return "\n\n".join(dict.fromkeys(topics.values()))
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not UTF-8 text (at byte {error.start}). Save it as UTF-8."
        ) from None


class TextData(LightningDataModule):
    """Every twentieth window is held out for validation.

    Args:
        path: A UTF-8 text file. By default, the language reference that comes with Python.
        tokenizer: A Hugging Face hub name or folder, or "model" for that of a PretrainedLM.
            By default, each byte is a token.
        tokens: The length of a sample.
        global_batch_size: Samples in a batch over all ranks, so that no layout changes it.
    """

    def __init__(
        self,
        path: str | None = None,
        tokenizer: str | None = None,
        tokens: int = 128,
        global_batch_size: int = 16,
    ) -> None:
        super().__init__()
        if min(tokens, global_batch_size) < 1:
            raise ValueError("tokens and global_batch_size must be at least 1.")
        self.path, self.tokenizer = path, tokenizer
        self.tokens, self.global_batch_size = tokens, global_batch_size
        self.text = read_text(path)

    def _encode(self) -> list[int]:
        if self.tokenizer is None:
            return list(self.text.encode())
        assert self.trainer is not None
        own = self.tokenizer == "model"
        name = self.trainer.lightning_module.hparams["name"] if own else self.tokenizer
        tokenizer = import_transformers().AutoTokenizer.from_pretrained(name)
        return list(tokenizer(self.text, verbose=False).input_ids)

    @override
    def setup(self, stage: str) -> None:
        ids, tokens, global_batch_size = self._encode(), self.tokens, self.global_batch_size
        if len(ids) < (needed := 2 * global_batch_size * tokens + 1):
            raise ValueError(
                f"{self.path or 'The text'} has {len(ids)} tokens, and two batches take "
                f"{needed}. Use a longer text, or lower tokens or global_batch_size."
            )
        windows = torch.tensor(ids).unfold(0, tokens + 1, tokens)
        spacing = min(HELD_OUT_EVERY, len(windows) // global_batch_size)
        held_out = torch.arange(len(windows)) % spacing == spacing - 1
        self.training_windows, self.held_out_windows = windows[~held_out], windows[held_out]

    def _loader(self, windows: Tensor, training: bool) -> DataLoader[Tensor]:
        assert self.trainer is not None
        share = self.trainer.distributed_sampler_kwargs or {"num_replicas": 1, "rank": 0}
        size, left_over = divmod(self.global_batch_size, share["num_replicas"])
        if left_over:
            raise ValueError(
                f"global_batch_size={self.global_batch_size} must be a multiple of the "
                f"{share['num_replicas']} data-parallel ranks."
            )
        if not training:
            return DataLoader(windows, size)  # type: ignore[arg-type]
        # Also on one device, so that it draws the batches that any layout does.
        sampler = DistributedSampler[int](windows, drop_last=True, **share)  # type: ignore[arg-type]
        return DataLoader(windows, size, sampler=sampler, drop_last=True)  # type: ignore[arg-type]

    @override
    def train_dataloader(self) -> DataLoader[Tensor]:
        return self._loader(self.training_windows, training=True)

    @override
    def val_dataloader(self) -> DataLoader[Tensor]:
        return self._loader(self.held_out_windows, training=False)

    test_dataloader = predict_dataloader = val_dataloader
