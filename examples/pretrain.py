"""Pre-train on Parquet or JSONL shards. Started again, at any size, it goes on where it was."""

import argparse
import itertools
import json
from pathlib import Path

import torch
import transformers
from datasets import Dataset, load_dataset
from lightning.pytorch import LightningModule, Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from lightning_sharded import Sharded2DStrategy
from lightning_sharded.demos.text import read_text


def parse(lines):
    """Return the texts of JSONL lines."""
    return {"text": [json.loads(line).get("text") for line in lines if line.strip()]}


def pack(texts, tokenizer, length):
    """Join documents and cut them into rows. The last row is padded, so that no token is lost."""
    if None in texts:
        raise ValueError('A row of the shards has no "text".')
    end = tokenizer.eos_token_id
    documents = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    tokens = list(itertools.chain.from_iterable([*each, end] for each in documents))
    labels = torch.tensor(tokens + [-100] * (-len(tokens) % length)).view(-1, length)
    return {"input_ids": labels.where(labels >= 0, end), "labels": labels}


def packed_stream(files, tokenizer, length):
    """The stream knows nothing of ranks: the strategy divides its files, and saves its position."""
    source = {"data_files": list(map(str, files)), "split": "train", "streaming": True}
    if files[0].suffix.lower() == ".parquet":
        stream = load_dataset("parquet", columns=["text"], **source)
    else:  # As lines, since the JSON reader wants the same other keys in all files.
        lines = load_dataset("text", encoding="utf-8-sig", **source)
        stream = lines.map(parse, batched=True, input_columns="text")
    documents = stream.shuffle(seed=0, buffer_size=10_000)
    return documents.map(
        pack,
        batched=True,
        input_columns="text",
        remove_columns="text",
        fn_kwargs={"tokenizer": tokenizer, "length": length},
    )


class Pretraining(LightningModule):
    """A causal language model from scratch."""

    def __init__(self, config):
        super().__init__()
        self.config, self.model = config, None

    def configure_model(self):
        """Build the model here, so that no rank holds all of it."""
        if self.model is None:
            self.model = transformers.AutoModelForCausalLM.from_config(self.config)

    def training_step(self, batch, batch_idx):
        """Return the mean loss of the next tokens."""
        loss = self.model(**batch, use_cache=False).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        """Warm up, and then decay until the last step."""
        optimizer = torch.optim.AdamW(self.parameters(), 1e-3, betas=(0.9, 0.95))
        steps = self.trainer.max_steps
        schedule = transformers.get_cosine_schedule_with_warmup(optimizer, steps // 20, steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def sample_shards():
    """Write Python's built-in help as shards, for a first try."""
    paragraphs = Dataset.from_dict({"text": read_text(None).split("\n\n")})
    files = [Path(f"sample-shards/{number}.parquet") for number in range(8)]
    for number, file in enumerate(files):
        if not file.exists():
            paragraphs.shard(len(files), number).to_parquet(file)
    return files


def main(callbacks=()):
    """Train, from the last checkpoint if there is one."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help='shards with a "text" column')
    parser.add_argument(
        "--model", help="a Hugging Face name or folder, for its shape and tokenizer"
    )
    parser.add_argument("--devices", type=int, default=2, help="on each node")
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--tensor-parallel", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=64, help="in a row")
    parser.add_argument("--steps", type=int, default=20, help="at most; it also ends with the data")
    args = parser.parse_args()

    seed_everything(0)
    if args.model:
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        config = transformers.AutoConfig.from_pretrained(args.model, dtype="float32")
    else:  # A tiny model of bytes, which needs no download.
        tokenizer = transformers.ByT5Tokenizer()
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
        config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=2, **sizes)
    saving = ModelCheckpoint("pretrain-checkpoints", every_n_train_steps=5, save_last=True)
    trainer = Trainer(
        strategy=Sharded2DStrategy(tensor_parallel_size=args.tensor_parallel, global_batch_size=24),
        accelerator="cpu",  # "cuda" on GPUs, with precision="bf16-mixed"
        devices=args.devices,
        num_nodes=args.nodes,
        max_epochs=1,
        max_steps=args.steps,
        gradient_clip_val=1.0,
        log_every_n_steps=5,
        callbacks=[saving, *callbacks],
    )
    stream = packed_stream(sorted(args.files) or sample_shards(), tokenizer, args.tokens)
    loader = DataLoader(stream, batch_size=2, num_workers=2)
    trainer.fit(Pretraining(config), loader, ckpt_path="last")
    trainer.print(f"Trained up to step {trainer.global_step}.")


if __name__ == "__main__":
    main()
