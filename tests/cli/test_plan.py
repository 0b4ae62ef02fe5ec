"""`lightning-sharded plan` says what a real run does."""

import re
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch import Callback

from lightning_sharded import Sharded2DStrategy
from lightning_sharded.demos.llama import SmallLlama
from tests.families import tiny_config
from tests.harness import ROOT, CollectiveLog, command, launch
from tests.models import tokens

CONFIGS = ROOT / "configs"
SIZES = {"vocabulary": 101, "width": 32, "layers": 12, "heads": 2}
UNITS = {"B": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9, "TB": 1e12}


def planned(capsys, *arguments):
    command("plan", *arguments)
    text = capsys.readouterr().out
    rows = re.findall(r"^ +\*? (\d+x\d+) (.*)%$", text, re.MULTILINE)
    sizes = {
        k: [float(n) * UNITS[u] for n, u in re.findall(r"([\d.]+) (\w?B)", v)] for k, v in rows
    }
    return text, sizes


def test_figures_and_written_plan_hold_in_a_real_run(capsys):
    model = [f"--model.{key}={value}" for key, value in SIZES.items()]
    text, sizes = planned(capsys, f"--config={CONFIGS}/demo.yaml", *model, "--out=my plan.yaml")
    assert list(sizes) == ["4x1", "2x2", "1x4"]
    assert "Activations are not counted" in text
    strategy = yaml.safe_load(Path("my plan.yaml").read_text())["trainer"]["strategy"]["init_args"]

    def scenario(run):
        model, log, held = SmallLlama(**SIZES), CollectiveLog(), []

        class Measure(Callback):
            def on_train_batch_end(self, trainer, *_):
                parameters, state = list(model.parameters()), trainer.optimizers[0].state
                moments = [v for own in state.values() for v in own.values() if v.ndim]
                parts = parameters, [p.grad for p in parameters], moments
                held[:] = [sum(t.to_local().nbytes for t in part) for part in parts]

        trainer = run.trainer(
            {"tp_plan": strategy["tp_plan"], "resident_bytes": 0}, callbacks=[log, Measure()]
        )
        trainer.fit(model, run.loader(tokens(36)))
        calls = [call for call in log.training[-1] if call[1] == "data_parallel"]
        return (
            held,
            sum(dtype.itemsize * size for _, _, dtype, size in calls),
            str(trainer.strategy.plan),
        )

    held, sent, plan = launch("2x2", scenario, accelerator="cpu")[0]
    assert sizes["2x2"][:3] == pytest.approx(held, rel=1e-3)
    assert sizes["2x2"][4] == pytest.approx(sent, rel=1e-3)
    for line in plan.splitlines():
        assert line.partition(" [")[0] in text


def test_cluster_that_this_machine_lacks_and_a_model_with_no_weights(capsys):
    heads = {"num_attention_heads": 12, "num_key_value_heads": 3, "hidden_size": 384}
    tiny_config("llama", num_hidden_layers=30, **heads).save_pretrained("no weights")
    cluster = ["--trainer.accelerator=cuda", "--trainer.devices=8", "--trainer.num_nodes=8"]
    config = [f"--config={CONFIGS}/smollm2_zero3.yaml", "--model.name=no weights"]
    text, sizes = planned(capsys, *config, *cluster, "--trainer.precision=bf16-mixed")
    assert "self_attn (30): whole: it has 12 heads and 3 KV heads" in text
    assert "* 8x8" in text
    assert list(sizes) == ["64x1", "32x2", "16x4", "8x8"]
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--world_size=0"], "Give --world_size"),
        (["--trainer.devices=auto"], "Give --world_size"),
        (["--world_size=6", "--node_size=4"], "does not divide"),
        (["--world_size=6", "--trainer.strategy.tensor_parallel_size=4"], "cannot multiply"),
    ],
)
def test_bad_sizes(arguments, message):
    with pytest.raises(SystemExit, match=message):
        command("plan", *arguments)


def test_context_parallel_size_is_planned_and_written(capsys):
    model = [f"--model.{key}={value}" for key, value in SIZES.items()]
    common = f"--config={CONFIGS}/demo.yaml", *model
    context = "--trainer.strategy.context_parallel_size=2"
    text, sizes = planned(capsys, *common, context, "--out=plan.yaml")
    assert "2x1 with context 2" in text and "wo rowwise, exchanges its tokens" in text
    assert "1x2 is refused: context_parallel_size=2 cannot split" in text
    assert sizes == {"2x1": planned(capsys, *common)[1]["4x1"]}
    assert "context_parallel_size: 2" in Path("plan.yaml").read_text()


@pytest.mark.parametrize(("limit", "written"), [("30GB", "30GB"), ("30GiB", 30 * 2**30)])
def test_advice_keeps_automatic_checkpointing_and_its_limit(capsys, limit, written):
    options = {"activation_checkpointing": "auto", "memory_limit": limit}
    flags = [f"--trainer.strategy.{name}={value}" for name, value in options.items()]
    job = f"--config={CONFIGS}/demo.yaml", "--gpus=1xA100", "--batch=2x16", "--out=plan.yaml"
    text, _ = planned(capsys, *job, *flags)
    assert "--trainer.strategy.activation_checkpointing=auto " in text
    advised = yaml.safe_load(Path("plan.yaml").read_text())["trainer"]["strategy"]["init_args"]
    assert {name: advised[name] for name in options} == options | {"memory_limit": written}
    assert Sharded2DStrategy(**advised).settings.memory_limit >= 30e9
