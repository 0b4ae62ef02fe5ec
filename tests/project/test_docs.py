"""The docs' Python runs, their YAML parses, and their links lead somewhere."""

import copy
import os
import re
from datetime import timedelta
from pathlib import Path

import torch
import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoConfig, AutoModelForCausalLM

import lightning_sharded
from tests.families import tiny
from tests.harness import ROOT, command, launch
from tests.models import Language, tokens

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
IMPORTS = {
    "copy": copy,
    "os": os,
    "torch": torch,
    "lightning_sharded": lightning_sharded,
    **{name: getattr(lightning_sharded, name) for name in lightning_sharded.__all__},
    **{kind.__name__: kind for kind in (timedelta, Trainer, ModelCheckpoint, DataLoader)},
    **{kind.__name__: kind for kind in (DistributedSampler, AutoConfig, AutoModelForCausalLM)},
}


def blocks(language):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.MULTILINE | re.DOTALL)
    return [code for page in PAGES for code in pattern.findall(page.read_text())]


class Short(Language):
    def train_dataloader(self):
        return DataLoader(tokens(2), 1)

    def on_train_epoch_end(self):
        self.trainer.should_stop = True


def test_python():
    tiny("llama").net.save_pretrained("folder")

    def scenario(run):
        model, trainer, loader = Short(layers=1), run.trainer(), DataLoader(tokens(2), 1)
        trainer.fit(model)
        own = nn.ModuleDict({"router": nn.Linear(1, 1), "pooler": nn.Linear(1, 1)})
        own.trainer = trainer
        given = {
            "trainer": trainer,
            "loader": loader,
            "self": own,
            "dataset": tokens(),
            "folder": "folder",
        }
        for code in blocks("python"):
            names = IMPORTS | given | {"model": model if "predict" in code else Short(layers=1)}
            os.environ.update(LOCAL_WORLD_SIZE="4", WORLD_SIZE="4")  # A teardown drops the second.
            exec(code, names)
            if "on_train_batch_end" in names:  # methods for a LightningModule
                module = Short() if "__init__" in names else model
                names.get("__init__", id)(module)
                names["on_train_batch_end"](module)
        trainer.strategy.barrier()  # Rank 0 may still be reading.

    launch("2x2", scenario, accelerator="cpu")


def test_yaml(capsys):
    for text in blocks("yaml"):
        Path("own.yaml").write_text(text)
        command("plan", f"--config={ROOT}/configs/demo.yaml", "--config=own.yaml", "--world_size=1")
        assert yaml.safe_load(text) and "1x1" in capsys.readouterr().out


def test_links():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            file = page.parent / target if target else page
            assert file.is_file(), (page.name, target)
            if anchor:
                titles = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
                assert anchor in [
                    re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles
                ]
