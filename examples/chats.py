"""Padded batches of chats. To see what trains, with no training: python chats.py MODEL FILE"""

import inspect
import math
import os
import zlib
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import datasets
import fsspec
import numpy as np
import torch
from datasets.fingerprint import Hasher
from jinja2 import TemplateError
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import rank_zero_only
from messages import ANSWERS, CHATS, Spans, Template, chat_of, take, text_of
from rows import files_of, record_of, rows_of
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

IGNORED = -100
Sample = dict[str, Any]
TEXT, TOKENS = datasets.Value("string"), datasets.List(datasets.List(datasets.Value("int32")))
COLUMNS = {
    "input_ids": TOKENS,  # One sequence, or two for DPO. A row that is left out has none.
    "labels": TOKENS,
    "answer": TEXT,  # for GRPO's reward
    "group": datasets.Value("int64"),  # Samples of one group are held out together.
    "place": TEXT,
    "notes": datasets.List(TEXT),  # for the report, with a row's first sample
}
LEFT_OUT = {"input_ids": [], "labels": [], "answer": "", "group": -1}


class Chats(LightningDataModule):
    """Chats, prompts with answers, or plain text. They are tokenized once, and cached.

    Args:
        path: JSONL, JSON, Parquet, CSV or text files, a pattern, a folder or a name on the Hub.
        batch_size: The samples that one rank takes at once. The strategy sets those of a step.
        max_tokens: A longer chat is cut there. Longer plain text is divided.
        validation: How many samples to hold out, or their share, or the path of other files.
        chat_template: A Jinja file that replaces the tokenizer's template.
        skip_bad_rows: Count the rows that cannot be used, and go on.
        show: How many samples to print, with their trained tokens marked.
    """

    def __init__(
        self,
        path: str | list[str],
        batch_size: int = 1,
        max_tokens: int = 512,
        validation: int | float | str = 0,
        chat_template: str | None = None,
        skip_bad_rows: bool = False,
        show: int = 1,
    ) -> None:
        super().__init__()
        self.path, self.batch_size, self.max_tokens = path, batch_size, max_tokens
        self.validation, self.chat_template = validation, chat_template
        self.skip_bad_rows, self.show = skip_bad_rows, show

    def samples_of(self, record: dict[str, Any], notes: set[str]) -> list[Sample]:
        """Return what one row gives. Remove the keys that were read, and add to the notes."""
        if "text" in record and not record.keys() & {*CHATS, *ANSWERS}:
            return self.pieces_of(text_of(record.pop("text")))
        if not self.tokenizer.chat_template and {"prompt", "completion"} <= record.keys():
            prompt = (self.tokenizer.bos_token or "") + text_of(take(record, "prompt"))
            text = prompt + text_of(take(record, "completion")) + self.tokenizer.eos_token
            texts = [(text, [(len(prompt), len(text))])]
        else:
            chat = chat_of(record)
            texts = Template(self.tokenizer, record).answers(chat, notes)
        samples = [self.encode([text], notes) for text in texts]
        return [sample for sample in samples if sample]

    def pieces_of(self, text: str) -> list[Sample]:
        """Return plain text in pieces. They overlap by one token, so each token is predicted."""
        ids = self.tokenizer(text, verbose=False).input_ids if text.strip() else []
        if ids[-1:] != [self.tokenizer.eos_token_id]:
            ids.append(self.tokenizer.eos_token_id)
        pieces = (ids[i : i + self.max_tokens] for i in range(0, len(ids) - 1, self.max_tokens - 1))
        return [{"input_ids": [p], "labels": [[IGNORED, *p[1:]]]} for p in pieces]

    def encode(self, texts: list[tuple[str, Spans]], notes: set[str]) -> Sample | None:
        """Return a sample of these texts, or None if one has no answer within `max_tokens`."""
        sample: Sample = {"input_ids": [], "labels": []}
        for text, spans in texts:
            # The template has written the special tokens, so the tokenizer must add no second BOS.
            tokens = self.tokenizer(
                text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
            )
            ids = tokens.input_ids[: self.max_tokens]
            labels = [IGNORED] + [
                token if any(start < end and begin < stop for start, stop in spans) else IGNORED
                for token, (begin, end) in zip(ids[1:], tokens.offset_mapping[1:], strict=False)
            ]
            if max(labels) == IGNORED:
                notes.add(f"no answer starts within max_tokens={self.max_tokens}")
                return None
            if len(tokens.input_ids) > len(ids):
                notes.add(f"cut at max_tokens={self.max_tokens}")
            sample["input_ids"].append(ids)
            sample["labels"].append(labels)
        return sample

    def convert(self, rows: list[tuple[str, Any]]) -> list[Sample]:
        """Return each row's samples, or an empty one that says why the row is left out."""
        done = []
        for place, row in rows:
            notes: set[str] = set()
            try:
                record = record_of(row)
                is_text = list(record) == ["text"]
                if record.get("weight") in (0, "0"):
                    samples, notes = [], {"the row has the weight 0"}
                else:
                    samples = self.samples_of(record, notes)
                    notes.update(f'the key "{k}" is not read' for k in record if record[k] != "")
            except (ValueError, TypeError, AttributeError, TemplateError) as error:
                if not self.skip_bad_rows:
                    fix = "To count such rows and go on, set --data.skip_bad_rows=true."
                    raise ValueError(f"{place}: {str(error).rstrip('.')}. {fix}") from error
                samples, notes = [], {str(error)}
            if not samples:
                reasons = "; ".join(sorted(notes)) or "it is empty"
                done.append(LEFT_OUT | {"place": place, "notes": [f"left out: {reasons}"]})
            for sample in samples:
                group = zlib.crc32(np.int32((sample if is_text else samples[0])["input_ids"][0]))
                done.append(
                    LEFT_OUT | sample | {"group": group, "place": place, "notes": sorted(notes)}
                )
                notes = set()
        return done

    def generate(self, files: list[str]) -> Iterator[Sample]:
        """Yield the samples of all rows in order. Many rows are tokenized on several cores."""
        rows: Any = [row for file in files for row in rows_of(file)]
        if not rows:
            raise ValueError(f"{', '.join(files)} has no rows.")
        workers = min(len(rows) // 2000, os.cpu_count() or 1, 16)
        for samples in DataLoader(
            rows,
            batch_size=200,
            collate_fn=self.convert,
            num_workers=workers,
            multiprocessing_context="fork" if workers else None,
            generator=torch.Generator(),  # Or else a run with no cache would draw other numbers.
        ):
            yield from samples

    def load(self, path: str | list[str]) -> datasets.Dataset:
        """Return the samples. One rank tokenizes under the cache's lock, and the rest read that."""
        paths = [path] if isinstance(path, str) else path
        files = [file for each in paths for file in files_of(each)]
        versions = [system.ukey(name) for system, name in map(fsspec.url_to_fs, files)]
        code = [inspect.getsource(inspect.getmodule(f)) for f in (type(self), Chats, take, rows_of)]
        # All that changes a sample must be in the fingerprint, or an old cache would be read.
        settings = [type(self).__name__, self.tokenizer, self.max_tokens, self.skip_bad_rows]
        try:
            data = datasets.Dataset.from_generator(
                lambda: self.generate(files),
                datasets.Features(COLUMNS),
                fingerprint=Hasher.hash([files, versions, code, settings]),
            )
        except datasets.exceptions.DatasetGenerationError as error:
            raise error.__cause__ or error from None
        columns = data.select_columns(["place", "notes", "group"]).to_dict()
        kept = data.select(np.flatnonzero(np.array(columns["group"]) >= 0), keep_in_memory=True)
        counts, first = Counter(), {}
        for place, notes in zip(columns["place"], columns["notes"], strict=True):
            counts.update(notes)
            first = dict.fromkeys(notes, place) | first
        report = f"{', '.join(paths)}: {len(set(columns['place']))} rows give {len(kept)} samples."
        for note, count in counts.most_common():
            report += f"\n  {count} of them, first {first[note]}: {note}"
        if not kept:
            raise ValueError(report)
        rank_zero_only(print)(report)
        return kept

    def prepare(self, tokenizer: Any) -> None:
        """Read the files, hold out the validation samples, and print what trains."""
        self.tokenizer = tokenizer
        if self.chat_template:  # The tokenizer keeps it, so an export has it too.
            tokenizer.chat_template = Path(self.chat_template).expanduser().read_text("utf-8-sig")
        data = self.load(self.path)
        if isinstance(self.validation, str):
            self.train, self.held_out = data, self.load(self.validation)
        else:
            # A checksum chooses, so no seed, layout or order of the rows changes the choice.
            groups = np.array(data["group"][:])
            count = math.ceil(self.validation * (len(data) if self.validation < 1 else 1))
            is_held = np.isin(groups, np.sort(groups)[:count])
            if is_held.all() or self.validation < 0:
                raise ValueError(f"Cannot hold out {count} of {len(data)}. Set --data.validation.")
            self.train, self.held_out = (
                data.select(np.flatnonzero(mask), keep_in_memory=True)
                for mask in (~is_held, is_held)
            )
        report = f"{len(self.train)} samples train, and {len(self.held_out)} validate."
        for sample in self.train.take(min(self.show, len(self.train))):
            report += f"\n{sample['place']}, with [[what trains]]:\n{self.view(sample)}"
        rank_zero_only(print)(report)

    def view(self, sample: Sample) -> str:
        """Return a sample's text, with its trained tokens in double brackets."""
        text = ""
        for ids, labels in zip(sample["input_ids"], sample["labels"], strict=True):
            for trains, run in groupby(zip(ids, labels, strict=True), lambda x: x[1] != IGNORED):
                part = self.tokenizer.decode([token for token, _ in run])
                text += f"[[{part}]]" if trains else part
            text += "\n"
        return text + sample["answer"]

    def setup(self, stage: str) -> None:
        """Prepare the data with the model's tokenizer."""
        self.prepare(self.trainer.lightning_module.tokenizer)

    @staticmethod
    def collate(samples: list[Sample]) -> Any:
        """Return one rank's batch, padded on the right. The mask hides the padding."""
        ids: list[Tensor] = [torch.tensor(row) for each in samples for row in each["input_ids"]]
        labels = [torch.tensor(row) for each in samples for row in each["labels"]]
        return {
            "input_ids": pad_sequence(ids, True, 0),
            "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], True, 0),
            "labels": pad_sequence(labels, True, IGNORED),
        }

    def train_dataloader(self) -> DataLoader[Any]:
        """Return the training samples, in another order each epoch."""
        return DataLoader(self.train, self.batch_size, shuffle=True, collate_fn=self.collate)

    def val_dataloader(self) -> DataLoader[Any] | list[Any]:
        """Return the validation samples, if there are any."""
        loader = DataLoader(self.held_out, self.batch_size, collate_fn=self.collate)
        return loader if self.held_out else []


if __name__ == "__main__":
    from jsonargparse import ArgumentParser
    from transformers import AutoTokenizer

    parser = ArgumentParser(description="Print what a file gives, and which tokens are trained.")
    parser.add_argument("model")
    parser.add_argument("path", nargs="+")
    parser.add_class_arguments(Chats, "data", skip={"path"})
    given = parser.parse_args()
    Chats(given.path, **given.data).prepare(AutoTokenizer.from_pretrained(given.model))
