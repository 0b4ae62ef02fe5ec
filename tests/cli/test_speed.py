"""`plan MODEL --gpus` ranks by step time, from a model's config alone."""

import json
import re
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from tqdm import tqdm

from lightning_sharded.advisor.hardware import Link, Speeds, from_data_sheet, gpu_named
from lightning_sharded.cli import plan
from tests.harness import command

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
LLAMA_8B |= {"max_position_embeddings": 131072}


@pytest.fixture(autouse=True)
def folders():
    configs = {"8b": {"model_type": "llama", **LLAMA_8B}, "images": {"model_type": "vit"}}
    configs["small"] = configs["8b"] | {"num_hidden_layers": 4, "vocab_size": 1024}
    configs["new"] = {"model_type": "not-yet-known"}
    for name, config in configs.items():
        Path(name).mkdir()
        Path(name, "config.json").write_text(json.dumps(config))
    Path("empty").mkdir()


def printed(capsys, *arguments):
    command("plan", *arguments)
    return capsys.readouterr().out


def rows_of(text):
    return [re.split(r"\s{2,}", line) for line in text.splitlines() if re.match(r"\d\. ", line)]


def search_for(*arguments):
    return plan.Job(*plan.parse(list(arguments)), tqdm(disable=True)).search()


def write_speeds(between_nodes, node_size=1):
    usual = from_data_sheet("H100", node_size)
    Speeds(usual.device, usual.in_node, between_nodes, node_size, 2).save(Path("speeds.json"))
    return "--speeds=speeds.json"


def test_answer_comes_first_and_its_figures_agree(capsys):
    command("plan", "--gpus", "2 x h100", "small", "--out=best.yaml")
    text, progress = capsys.readouterr()
    rows = rows_of(text)
    assert text.startswith(f"Fastest by estimate: {rows[0][1]},")
    assert "\x1b" not in text and not progress
    rates = [float(row[4].replace(",", "")) for row in rows]
    assert len(rows) == 3 and rates == sorted(rates, reverse=True)
    milliseconds = float(rows[0][3].removesuffix(" ms"))
    assert rates[0] == pytest.approx(2 * 4096 / milliseconds * 1e3, rel=0.01)
    matrices = 4 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336) + 4096 * 1024
    flops = 6 * matrices + 4 * 12 * 4096 * 4096
    assert float(rows[0][5][:-1]) == pytest.approx(100 * rates[0] * flops / (2 * 989e12), abs=1)
    written = yaml.safe_load(Path("best.yaml").read_text())["trainer"]["strategy"]["init_args"]
    assert f"{written['data_parallel_size']}x{written['tensor_parallel_size']}" == rows[0][1]


def test_narrow_terminal_gets_styles_and_a_table_that_fits(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "60")
    text = printed(capsys, "small", "--gpus=2xH100")
    table = re.sub(r"\x1b\[[\d;]+m", "", text).split("\n\n")[1]
    assert "\x1b[1m" in text and "split_logits" in table
    assert max(map(len, table.splitlines())) <= 60


def test_slow_link_is_used_for_what_is_smaller(capsys):
    speeds = write_speeds(Link(1e-4, 1e8))
    short, long = (printed(capsys, "small", speeds, f"--batch={b}") for b in ("1x128", "8x4096"))
    assert rows_of(short)[0][1] == "1x2" and rows_of(long)[0][1].startswith("2x1")
    assert "0.1 GB/s between nodes (measured)" in " ".join(short.split())


def test_transfers_hide_behind_arithmetic_until_they_take_longer():
    fast, medium, slow = (
        search_for("small", write_speeds(Link(1e-9, rate)), "--batch=8x4096").given
        for rate in (1e15, 3e10, 1e8)
    )
    assert 0 < medium.time.total - fast.time.total < 0.5 * medium.all_sent / 3e10
    assert slow.time.total == pytest.approx(slow.all_sent / 1e8, rel=0.02)


def test_recomputation_costs_time_and_auto_only_the_share_that_must_be():
    search = search_for("8b", "--gpus=8xH100", "--batch=2x8192")
    none, choice = search.given, search.given.choice
    full, auto = (
        search.estimator.estimate(
            choice._replace(settings=replace(choice.settings, activation_checkpointing=setting))
        )
        for setting in (True, "auto")
    )
    assert 1.15 < full.time.total / none.time.total < 4 / 3
    assert none.time.total < auto.time.total < full.time.total
    assert 0.9 * search.room < auto.memory.total <= search.room < none.memory.total


def test_model_that_fits_nowhere(capsys):
    text = printed(capsys, "8b", "--gpus=1xT4")
    assert text.startswith("Nothing fits") and "16-mixed" in text and "bf16" not in text


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("NVIDIA H100 80GB", "H100"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA A100-SXM4-40GB", "A100-40GB"),
        ("a100-80gb", "A100"),
        ("a10g", "A10G"),
        ("4090", "RTX4090"),
        ("H100-40GB", None),
    ],
)
def test_names_of_gpus(name, key):
    assert gpu_named(name) == key


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("empty --gpus=8xH100", "^error: The folder empty has no config.json"),
        ("./missing --gpus=8xH100", "^error: The model's folder ./missing does not exist"),
        ("no--such--name --gpus=8xH100", "^error: .* Check the spelling .* gated"),
        ("new --gpus=8xH100", "^error: transformers cannot use the config of new"),
        ("images --gpus=8xH100", "^error: images is a vit model"),
        ("8b --gpus=8xH900", "H900 is not a GPU that plan knows. It knows B200"),
        *((f"8b --gpus={bad}", "not a number and a kind") for bad in ("8", "H100", "0xH100")),
        ("8b", "Say which GPUs"),
        ("8b --gpus=8xH100 --config run.yaml", "both name a model"),
        ("small --gpus=8xH100 --world_size=4", "another number"),
        ("8b --speeds=8b/config.json", "does not hold the speeds"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(SystemExit, match=message):
        command("plan", *arguments.split())
