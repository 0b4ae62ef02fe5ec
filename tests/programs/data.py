"""A program's data: how many rows, which of their labels count, and what loads them."""

import random
from dataclasses import dataclass

import torch
from torch.utils.data import DataLoader

from tests.batch.ragged import LOSSES
from tests.data.test_each_sample_once import SizedStream, Stream
from tests.harness import GLOBAL_BATCH
from tests.models import TOKENS, tokens

SOURCES = (
    *("shuffled", "shuffled", "in order", "batch sampler"),
    *("stream", "sized stream", "divided stream", "uneven streams"),
)
LOSS_NAMES = (
    *("cross-entropy", "cross-entropy", "smoothed", "scaled", "two heads and a z-loss"),
    *("masked sum", "clamped count", "divided first", "selected", "root", "fused"),
)


@dataclass
class Data:
    """By default, full batches of rows whose labels all count."""

    rows: int = 4 * GLOBAL_BATCH
    validation_rows: int = GLOBAL_BATCH
    source: str = "shuffled"
    is_ragged: bool = False
    loss: str = "cross-entropy"

    @classmethod
    def drawn(cls, seed):
        draw = random.Random(f"data {seed}")
        rows = draw.choice([48, 37, 38, 39, draw.randint(40, 47)])
        validation_rows = draw.choice([12, 10, 16])  # All ranks have as many batches of these.
        source, loss = draw.choice(SOURCES), draw.choice(LOSS_NAMES)
        return cls(rows, validation_rows, source, draw.random() < 0.8, loss)

    def loss_of(self, logits, batch):
        labels = batch[:, 1:]
        if self.is_ragged:  # Some rows keep no label.
            positions = torch.arange(TOKENS, device=batch.device)
            labels = labels.masked_fill(positions < batch[:, :1] % (TOKENS + 1), -100)
        return LOSSES[self.loss](logits, labels)

    def loader(self, run, seed, ranks):
        """`ranks` is the data-parallel size of the run that the reference stands for."""
        data, size = tokens(self.rows, seed=seed), GLOBAL_BATCH // run.dp
        if self.source in ("shuffled", "in order"):
            return run.loader(data, shuffle=self.source == "shuffled")
        if self.source == "batch sampler":
            return DataLoader(
                data, batch_sampler=[b.tolist() for b in torch.arange(self.rows).split(size)]
            )
        if self.source == "uneven streams":
            return DataLoader(Stream(_uneven_batches(data, run, ranks)), batch_size=None)
        own = data[run.dp_rank :: run.dp] if self.source == "divided stream" else data
        return DataLoader(SizedStream(own) if self.source == "sized stream" else Stream(own), size)


def _uneven_batches(data, run, ranks):
    """Rank 0 has four batches, and each later rank two fewer than the one before, or else one."""
    size = GLOBAL_BATCH // ranks
    shares = [data[rank::ranks].split(size)[: max(4 - 2 * rank, 1)] for rank in range(ranks)]
    if run.layout:
        return shares[run.dp_rank]
    return [torch.cat([s[step] for s in shares if step < len(s)]) for step in range(len(shares[0]))]
