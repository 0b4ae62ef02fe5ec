"""A stock LightningCLI, and the models that it and our command start.

It imports only torch and Lightning, since imports are most of a command's start-up.
"""

import importlib.util
import json
import runpy
import time
from pathlib import Path

import torch
from lightning.pytorch.cli import LightningCLI

from benchmarks.taught import Taught

# An import of the demo would import our package as well, which the peer must not pay for.
PACKAGE = Path(importlib.util.find_spec("lightning_sharded").origin).parent
DEMO = runpy.run_path(str(PACKAGE / "demos" / "llama.py"))


class FirstStep(DEMO["NextToken"]):
    """Each rank writes its loss and the time at which its step ended to `folder`."""

    def __init__(self, sizes: dict[str, int], folder: str):
        super().__init__(1e-3, 0)
        torch.manual_seed(0)
        self.sizes, self.folder = sizes, Path(folder)
        self.net = DEMO["Llama"](
            *(sizes[key] for key in ("vocabulary", "width", "layers", "heads"))
        )

    def blocks(self):
        return self.net.layers

    def forward(self, tokens):
        return self.net(tokens)

    def train_dataloader(self):
        shape = (
            2 * self.trainer.strategy.device_mesh["data_parallel"].size(),
            self.sizes["tokens"] + 1,
        )
        seeds = torch.Generator().manual_seed(0)
        tokens = torch.randint(self.sizes["vocabulary"], shape, generator=seeds)
        return torch.utils.data.DataLoader(tokens, 2)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        result = {"losses": [outputs["loss"].item()], "ended": time.time()}
        (self.folder / f"rank{self.global_rank}.json").write_text(json.dumps(result))


class TaughtFirstStep(Taught, FirstStep):
    pass


if __name__ == "__main__":
    LightningCLI()
