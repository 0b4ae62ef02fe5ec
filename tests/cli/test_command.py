"""The command and the configs, under Lightning's launcher and torchrun."""

import csv
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from lightning_sharded import load_full_checkpoint
from lightning_sharded.demos.text import TextData, read_text
from tests.families import tiny
from tests.harness import ROOT, assert_close, command, launch

CONFIGS = ROOT / "configs"
BIN = Path(sys.executable).parent
SMALL = ["--model.width=16", "--model.layers=1", "--model.heads=2", "--data.tokens=16"]


def run(*arguments):
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=900, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def losses(version):
    with open(f"lightning_logs/version_{version}/metrics.csv") as file:
        return [float(row["train_loss"]) for row in csv.DictReader(file) if row["train_loss"]]


def test_demo_leaves_its_last_step_and_resumes_under_torchrun():
    options = [*SMALL, "--trainer.val_check_interval=4", "--trainer.limit_val_batches=2"]
    output = run(BIN / "lightning-sharded", "fit", *options, "--trainer.max_steps=9")
    assert "layout 2x2" in output
    first, second = map(float, re.findall(r"val_loss ([\d.]+), [\d,]+ tokens/s", output))
    assert second < first
    path = "lightning_logs/version_0/checkpoints/last.ckpt"
    assert load_full_checkpoint(path)["global_step"] == 9

    torchrun = [BIN / "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    options += ["--trainer.devices=2", "--trainer.max_steps=11", f"--ckpt_path={path}"]
    assert "layout 2x1" in run(*torchrun, "-m", "lightning_sharded.cli", "fit", *options)
    assert load_full_checkpoint(path.replace("_0", "_1"))["global_step"] == 11


OWN_CLASSES = """
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.cli import LightningCLI

class Mine(LightningModule):
    def __init__(self, width: int = 3):
        super().__init__()
        self.layer = torch.nn.Linear(2, width)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(8, 2), 2)

if __name__ == "__main__":
    trainer = LightningCLI(Mine).trainer
    trainer.save_checkpoint("at exit.ckpt")
"""


@pytest.mark.extended
def test_users_own_class_and_own_lightning_cli():
    Path("mine.py").write_text(OWN_CLASSES)
    options = ["--trainer.accelerator=cpu", "--trainer.devices=2", "--optimizer=Adam"]
    ours = [BIN / "lightning-sharded", "fit", "--model=mine.Mine", "--trainer.max_epochs=1"]
    assert "layout 2x1" in run(*ours, *options)
    options += ["--trainer.strategy=lightning_sharded.Sharded2DStrategy", "--trainer.max_epochs=2"]
    options += ["--trainer.strategy.tensor_parallel_size=2", "--trainer.strategy.timeout=0:02:00"]
    options += ["--trainer.plugins=lightning_sharded.ShardedCheckpointIO"]
    options += ["--trainer.plugins.async_save=true"]
    saved = "lightning_logs/version_0/checkpoints/epoch=0-step=2.ckpt"
    assert "layout 1x2" in run(sys.executable, "mine.py", "fit", *options, f"--ckpt_path={saved}")
    assert Path("lightning_logs/version_1/checkpoints/epoch=1-step=6.ckpt").is_file()
    assert load_full_checkpoint("at exit.ckpt")["global_step"] == 6


def save_local_model_and_text():
    tiny("llama", tie_word_embeddings=True).net.save_pretrained("local model")
    words = Tokenizer(models.WordLevel({str(n): n for n in range(38)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("local model")
    Path("my text.txt").write_text(" ".join(str(n * n % 37) for n in range(3000)))


def fit(layout, *arguments):
    """With no layout, stock Lightning on one device."""
    ranks = math.prod(map(int, (layout or "1").split("x")))
    own = [f"--trainer.devices={ranks}", *["--trainer.strategy=auto"] * (layout is None)]
    launch(layout, lambda _: command("fit", *arguments, *own))


@pytest.mark.parametrize(
    "config",
    [
        pytest.param(path.stem, marks=[] if path.stem == "demo" else pytest.mark.extended)
        for path in sorted(CONFIGS.glob("*.yaml"))
    ],
)
def test_config_stops_and_resumes_by_name_on_the_other_engine(config, capsys):
    save_local_model_and_text()
    # As a Windows editor saves it.
    text = (CONFIGS / f"{config}.yaml").read_text().replace("engine: zero3", "engine: ZeRO3")
    Path("own.yaml").write_text(text + "\n\n", encoding="utf-8-sig", newline="\r\n")
    model = SMALL if config.startswith("demo") else ["--model.name=local model"]
    often = ["--trainer.val_check_interval=2", "--trainer.log_every_n_steps=1"]
    options = ["--config=own.yaml", *model, "--data.path=my text.txt", *often]
    options += ["--trainer.limit_val_batches=1", "--trainer.max_steps=4"]

    def printed(*arguments):
        with pytest.raises(SystemExit):
            command("fit", *arguments, "--print_config")
        return capsys.readouterr().out

    Path("printed.yaml").write_text(printed(*options))
    assert printed("--config=printed.yaml") == Path("printed.yaml").read_text()

    fit(None, *options)
    fit("2x2", "--config=printed.yaml", "--trainer.max_steps=2")
    other = "sharded2d" if config.endswith("zero3") else "sharded2d_zero3"
    saved = "--ckpt_path=lightning_logs/version_1/checkpoints/last.ckpt"
    fit("2x1", *options, f"--trainer.strategy={other}", saved)
    assert len(losses(0)) == 4
    assert_close(losses(1) + losses(2), losses(0))


@pytest.mark.slow
@pytest.mark.parametrize("config", ["demo", "smollm2"])
def test_full_size_run_on_zero3_resumes_on_fsdp2(config):
    options = ["--trainer.max_steps=10", "--trainer.log_every_n_steps=1"]
    fit = [BIN / "lightning-sharded", "fit", f"--config={CONFIGS / config}_zero3.yaml", *options]
    run(*fit, "--trainer.devices=1", "--trainer.strategy=auto")
    assert "2x2 (data x tensor parallel) on zero3" in run(*fit, "--trainer.max_steps=5")
    saved = "--ckpt_path=lightning_logs/version_1/checkpoints/last.ckpt"
    other = ["--trainer.devices=2", "--trainer.strategy.engine=fsdp2"]
    assert "2x1 (data x tensor parallel) on fsdp2" in run(*fit, *other, saved)
    print(max(abs(a - b) for a, b in zip(losses(1) + losses(2), losses(0), strict=True)))
    assert_close(losses(1) + losses(2), losses(0))


@pytest.mark.slow
def test_smollm2_matches_one_device():
    options = [f"--config={CONFIGS}/smollm2.yaml", "--trainer.max_steps=10"]
    fit = [BIN / "lightning-sharded", "fit", *options]
    run(*fit, "--trainer.devices=1", "--trainer.strategy=auto")
    output = run(*fit, "--trainer.devices=3", "--trainer.strategy.tensor_parallel_size=3")
    assert "self_attn (30): q_proj colwise" in output
    assert "self_attn (30): whole: it has 9 heads and 3 KV heads" in run(*fit)
    for version in (1, 2):
        print(max(abs(a - b) for a, b in zip(losses(version), losses(0), strict=True)))
        assert_close(losses(version), losses(0))
    assert len(losses(0)) == 10


def test_text_files_as_people_save_them():
    Path("a.txt").write_text("été\nline\n", encoding="utf-8-sig", newline="\r\n")
    assert read_text("a.txt") == "été\nline\n"
    with pytest.raises(ValueError, match=r"a.txt has 11 tokens"):
        TextData("a.txt").setup("fit")
    Path("a.txt").write_text("été", encoding="utf-16")
    with pytest.raises(ValueError, match="Save it as UTF-8"):
        TextData("a.txt")


def test_config_that_release_0_3_0_saved_still_runs():
    fit("2x1", f"--config={ROOT}/tests/cli/saved_by_0.3.0.yaml")
    assert len(losses(0)) == 2
