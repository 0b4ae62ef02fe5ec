"""`plan --batch --memory` counts activations as a real run has them, and its advice runs."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import nn

from benchmarks.estimate import CASES, FAMILIES, estimated_peak, measured_peak
from lightning_sharded.demos.llama import SmallLlama
from lightning_sharded.runtime.options.quantities import parse_bytes
from tests.harness import ROOT, CollectiveLog, command, in_tiers, launch

SIZES = {"vocabulary": 256, "width": 32, "layers": 6, "heads": 2}
DEMO = [f"--config={ROOT}/configs/demo.yaml", "--trainer.devices=2", "--data.tokens=64"]
DEMO += [f"--model.{key}={value}" for key, value in SIZES.items()]
ROW = re.compile(r"^\d+\. +(\d+)x.*? (\d+) x (\d+) +(\S+) ms .*?% +(\S+ \w+)", re.MULTILINE)


def printed(capsys, *arguments):
    command("plan", *arguments)
    return capsys.readouterr().out


def figure(text, before):
    return parse_bytes(before, re.search(rf"{before} (\S+ \w?B)", " ".join(text.split()))[1])


FIRST = [
    ("llama", "1x2, checkpointing, split_logits, bf16-mixed"),
    ("gpt2", "2x1"),
    ("mixtral", "1x1, context 2"),
    ("llama", "2x1, mostly weights"),
    ("llama", "2x1, mostly weights, resident"),
    ("gpt2", "1x2, sequence_parallel, split_logits"),
]
OTHERS = [(family, name) for family in FAMILIES for name in CASES if (family, name) not in FIRST]


@pytest.mark.parametrize("case", in_tiers([*FIRST, *OTHERS], 1, len(FIRST)), ids=" at ".join)
def test_peak_is_within_15_percent_of_a_real_runs(case):
    family, name = case
    measured = measured_peak(family, CASES[name])
    assert estimated_peak(family, CASES[name]) == pytest.approx(measured, rel=0.15)


@pytest.mark.extended
def test_traffic_is_that_of_a_real_run(capsys):
    text = printed(capsys, *DEMO, "--world_size=4", "--batch=6x65")

    def scenario(run):
        log, batches = CollectiveLog(), run.loader(torch.randint(256, (36, 65)))
        run.trainer(callbacks=log).fit(SmallLlama(**SIZES), batches)
        return sum(dtype.itemsize * size for _, _, dtype, size in log.training[-1])

    sent = launch("2x2", scenario, accelerator="cpu")[0]
    assert figure(text, "It sends") == pytest.approx(sent, rel=0.05)


def test_rows_fit_and_keep_the_global_batch_and_the_first_one_runs(capsys):
    job = [*DEMO, "--trainer.strategy.sequence_parallel=true"]
    text = printed(capsys, *job, "--batch", "6X65", "--memory", "2mb")
    assert "does not fit in 2 MB" in text and "not the config's batch" not in text
    rows = ROW.findall(text)
    times = [float(row[3]) for row in rows]
    assert len(rows) > 2 and times == sorted(times)
    for dp, samples, accumulation, _, headroom in rows:
        assert int(dp) * int(samples) * int(accumulation) == 12
        assert parse_bytes("headroom", headroom) >= 0.2e6

    pasted = shlex.split(" ".join(re.findall(r"^  (--\S+)", text, re.MULTILINE)))
    again = printed(capsys, *job, *pasted, f"--batch={rows[0][1]}x65")
    assert figure(again, "peak is") == pytest.approx(2e6 - parse_bytes("", rows[0][4]), abs=5e3)
    assert "global batch is 12 samples" in " ".join(again.split())
    assert "not the config's batch" not in again

    def scenario(_):
        short = "--trainer.max_steps=1", "--trainer.limit_val_batches=0", "--trainer.logger=false"
        command("fit", *job, *pasted, *short)

    launch("2x1", scenario, accelerator="cpu")


@pytest.mark.extended
def test_global_batch_size_sets_the_accumulation(capsys):
    job = [*DEMO, "--trainer.strategy.global_batch_size=24"]
    text = printed(capsys, *job, "--batch=6x65", "--memory=2MB")
    assert "global batch is 24 samples: 6 x 2" in " ".join(text.split())
    assert ", global_batch_size=24" in text and "--trainer.accumulate_grad_batches" not in text
    with pytest.raises(SystemExit, match="batch_size=1, 2, 3, 4, 6 or 12"):
        printed(capsys, *job, "--batch=5x65")


def test_nothing_fits_and_a_batch_that_is_not_the_configs(capsys):
    text = printed(capsys, *DEMO, "--trainer.devices=1", "--batch=1x65", "--memory=0.5MiB")
    assert "Nothing fits with a global batch of 1" in text and "--trainer." not in text
    assert "not the config's batch: it has data.global_batch_size=12" in text
    assert figure(text, "The least is") < figure(text, "peak is")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *((["--batch", bad], "not the shape of a batch") for bad in ("4", "0x8", "4x8x2", "4x-1")),
        (["--batch", "999999999x999999999"], "not the shape of a batch"),
        *((["--batch=4x8", "--memory", bad], "with a unit") for bad in ("80", "0GB", "lots")),
        (["--memory=80GB"], "needs --batch"),
    ],
)
def test_bad_batch_or_memory(arguments, message):
    with pytest.raises(SystemExit, match=message):
        command("plan", *arguments)


class Classifier(LightningModule):
    def __init__(self, has_example: bool = False):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 1000), nn.ReLU(), nn.Linear(1000, 2))
        self.example_input_array = torch.zeros(1, 8) if has_example else None

    def forward(self, features):
        return self.net(features)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch.features), batch.label)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def test_step_that_takes_no_tokens_needs_an_example(capsys):
    job = f"--model={__name__}.Classifier", "--world_size=1", "--batch=1000x1"
    with pytest.raises(SystemExit, match=r"(?s)cannot be traced.*'features'.*example_input_array"):
        command("plan", *job)
    text = printed(capsys, *job, "--model.has_example=true")
    assert "example_input_array" in text
    # The hidden layer's output, and its gradient on both sides of the ReLU.
    assert figure(text, "peak is") == pytest.approx(3 * 4e6, rel=0.02)


class ImageClassifier(Classifier):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 2, 30))
        self.example_input_array = torch.zeros(1, 3, 32, 32)


def test_layouts_that_split_no_work_lose_though_they_send_least(capsys):
    job = f"--model={__name__}.ImageClassifier", "--world_size=4", "--batch=8192x1", "--memory=80GB"
    text = printed(capsys, *job)
    assert "Sharded2DStrategy(data_parallel_size=4, tensor_parallel_size=1" in text
    text = printed(capsys, job[0], "--gpus=4xL4")
    assert text.startswith("Fastest by estimate: 4x1") and "samples/s" in text


@pytest.mark.extended
def test_70b_model_takes_little_memory():
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "vocab_size": 128256}
    sizes |= {"num_attention_heads": 64, "num_key_value_heads": 8, "num_hidden_layers": 80}
    Path("config.json").write_text(json.dumps({"model_type": "llama", **sizes}))
    job = [f"--config={ROOT}/configs/smollm2.yaml", f"--model.name={Path.cwd()}"]
    job += ["--world_size=32"]
    job += ["--trainer.precision=bf16-mixed", "--batch=1x8192", "--memory=80GiB"]
    code = "from lightning_sharded.cli.main import main; main(); "
    code += "from benchmarks.memory import status_bytes; print(status_bytes('VmHWM'))"
    arguments = [sys.executable, "-c", code, "plan", *job]
    text = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert "70,553,706,496 parameters" in text and "does not fit" in text
    assert "--trainer.strategy.activation_checkpointing=true" in text
    assert int(text.split()[-1]) < 1.5e9
