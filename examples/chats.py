"""Reading chats from a JSONL file, and making padded batches of them."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler

IGNORED = -100
ROLES = ("system", "user", "assistant", "tool")
Messages = list[dict[str, str]]


def read_lines(path: str, convert: Callable[[dict[str, Any]], Any]) -> list[Any]:
    """Return `convert(record)` for each line. An error names the line's number."""
    samples = []
    for number, line in enumerate(Path(path).expanduser().read_bytes().splitlines(), start=1):
        try:
            text = line.decode("utf-8-sig").strip()
            if not text:
                continue
            record = json.loads(text)
            if not isinstance(record, dict):
                raise ValueError("it must be one JSON object")
            samples.append(convert(record))
        except UnicodeDecodeError:
            raise ValueError(f"{path}, line {number}: save the file as UTF-8.") from None
        except json.JSONDecodeError as error:
            cause = f"it is not JSON at column {error.colno} ({error.msg})"
            raise ValueError(f"{path}, line {number}: {cause}.") from None
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}.") from None
    return samples


def messages_of(record: dict[str, Any], key: str = "messages") -> Messages:
    """Return the record's chat, checked. It ends with the assistant's answer."""
    messages = record.get(key)
    if not isinstance(messages, list) or not all(isinstance(m, dict) for m in messages):
        raise ValueError(f'it needs "{key}", a list of objects with "role" and "content"')
    chat = [message | {"role": str(message.get("role")).strip().lower()} for message in messages]
    for message in chat:
        if message["role"] not in ROLES or not isinstance(message.get("content"), str):
            raise ValueError(f'each message needs "content" as text, and a "role" of {ROLES}')
    if len(chat) < 2 or chat[0]["role"] == "assistant" or chat[-1]["role"] != "assistant":
        raise ValueError("a chat must start with a prompt, and end with the assistant's answer")
    return chat


def tokens_of(tokenizer: Any, messages: Messages, opens_answer: bool = False) -> list[int]:
    """Return the chat in the model's own format."""
    text = tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=opens_answer
    )
    return list(tokenizer(text, add_special_tokens=False).input_ids)


def encode(tokenizer: Any, messages: Messages, max_tokens: int) -> dict[str, Tensor]:
    """Return the chat's first tokens, with labels for what the assistant says."""
    ids = tokens_of(tokenizer, messages)
    labels = [IGNORED] * len(ids)
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            start = len(tokens_of(tokenizer, messages[:index], opens_answer=True))
            so_far = tokens_of(tokenizer, messages[: index + 1])
            if so_far != ids[: len(so_far)]:
                raise ValueError(
                    "this model's chat template rewrites earlier turns; split the chat"
                )
            labels[start : len(so_far)] = so_far[start:]
    return {
        "input_ids": torch.tensor(ids[:max_tokens]),
        "labels": torch.tensor(labels[:max_tokens]),
    }


def padded(samples: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Return one batch, padded on the right. The mask hides the padding, so any token will do."""
    ids = [sample["input_ids"] for sample in samples]
    return {
        "input_ids": pad_sequence(ids, True, 0),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], True, 0),
        "labels": pad_sequence([sample["labels"] for sample in samples], True, IGNORED),
    }


class Chats(LightningDataModule):
    """Each line of the file is {"messages": [{"role": ..., "content": ...}, ...]}.

    Args:
        path: A JSONL file.
        global_batch_size: Lines in a batch over all ranks, so that no layout changes it.
        max_tokens: A longer chat is cut there.
    """

    def __init__(self, path: str, global_batch_size: int = 4, max_tokens: int = 512) -> None:
        super().__init__()
        self.path, self.global_batch_size, self.max_tokens = path, global_batch_size, max_tokens

    def sample_of(self, record: dict[str, Any], tokenizer: Any) -> Any:
        """Return what one line gives."""
        return encode(tokenizer, messages_of(record), self.max_tokens)

    @staticmethod
    def collate(samples: list[Any]) -> Any:
        """Return one rank's batch."""
        return padded(samples)

    def setup(self, stage: str) -> None:
        """Read the file with the model's tokenizer."""
        tokenizer = self.trainer.lightning_module.tokenizer
        self.samples = read_lines(self.path, lambda record: self.sample_of(record, tokenizer))
        if len(self.samples) < self.global_batch_size:
            raise ValueError(f"{self.path} has {len(self.samples)} chats, too few for one batch.")

    def train_dataloader(self) -> DataLoader[Any]:
        """Return this rank's share. One device draws the same global batches."""
        share = self.trainer.distributed_sampler_kwargs or {"num_replicas": 1, "rank": 0}
        size, left_over = divmod(self.global_batch_size, share["num_replicas"])
        if left_over or size < 1:
            raise ValueError(f"global_batch_size must be a multiple of {share['num_replicas']}.")
        sampler = DistributedSampler(self.samples, drop_last=True, **share)
        return DataLoader(
            self.samples, size, sampler=sampler, collate_fn=self.collate, drop_last=True
        )
