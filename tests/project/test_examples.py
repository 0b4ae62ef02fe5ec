"""The examples run from a copy of their folder, on a tiny model, and match one device."""

import csv
import importlib
import json
import runpy
import shutil
import string
from pathlib import Path

import pytest
import torch
from lightning.pytorch import seed_everything
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from lightning_sharded import load_full_checkpoint
from lightning_sharded.demos.text import TextData
from tests.families import tiny_config
from tests.harness import ROOT, assert_close, command, launch, reference

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


@pytest.fixture(autouse=True)
def _in_a_copy_with_a_tiny_model(_work_in_a_scratch_folder, monkeypatch):
    shutil.copytree(ROOT / "examples", ".", dirs_exist_ok=True)
    monkeypatch.syspath_prepend(ROOT / "examples")
    letters = Tokenizer(models.BPE({c: i for i, c in enumerate(string.printable)}, []))
    letters.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=letters, eos_token="<end>", chat_template=TEMPLATE
    )
    tokenizer.save_pretrained("tiny")
    torch.manual_seed(0)
    config = tiny_config("llama", vocab_size=len(tokenizer), max_position_embeddings=256)
    AutoModelForCausalLM.from_config(config).save_pretrained("tiny")


@pytest.fixture
def _sft_with_sgd(_in_a_copy_with_a_tiny_model, monkeypatch):
    """Adam's first steps would turn rounding in a tiny gradient into a whole step."""
    model = importlib.import_module("sft").ChatModel
    monkeypatch.setattr(
        model, "configure_optimizers", lambda self: torch.optim.SGD(self.parameters(), lr=0.3)
    )


def fit(layout, example, steps, *options):
    """Returns what the run logged, by name."""

    def scenario(run):
        arguments = [
            f"--config={example}.yaml",
            "--model.name=tiny",
            f"--trainer.max_steps={steps}",
        ]
        arguments += [f"--trainer.devices={run.world_size}", "--trainer.enable_progress_bar=false"]
        arguments += [f"--trainer.default_root_dir=logs-{layout}"]
        own = [f"--trainer.strategy.engine={run.engine}"] if layout else ["--trainer.strategy=auto"]
        command("fit", *arguments, *own, *options)

    launch(layout, scenario)
    with next(Path(f"logs-{layout}").rglob("metrics.csv")).open() as file:
        rows = list(csv.DictReader(file))
    return {name: [float(row[name]) for row in rows] for name in rows[0]}


@pytest.mark.both_engines
@pytest.mark.one_engine_will_do
@pytest.mark.parametrize("lora_rank", [8, pytest.param(0, marks=pytest.mark.slow)])
@pytest.mark.usefixtures("_sft_with_sgd")
def test_sft_resumes_on_another_layout_and_exports_what_one_device_does(lora_rank):
    def trained_alone(_):
        net = importlib.import_module("sft").ChatModel.load_from_checkpoint(path).net
        return (net.merge_and_unload() if lora_rank else net).state_dict()

    path = "sft-checkpoints/last.ckpt"
    options = [f"--model.lora_rank={lora_rank}"]
    expected, weights = fit(None, "sft", 8, *options)["loss"], reference(trained_alone)
    shutil.rmtree("sft-checkpoints")
    losses = fit("2x2", "sft", 4, *options)["loss"]
    losses += fit("2x1", "sft", 8, *options, f"--ckpt_path={path}")["loss"]
    assert_close(losses, expected)
    reference(lambda _: command("export", path, "out", "--format=hf", *["--merge"][:lora_rank]))
    assert_close(AutoModelForCausalLM.from_pretrained("out").state_dict(), weights)
    assert AutoTokenizer.from_pretrained("out").chat_template == TEMPLATE
    name = "model.layers.0.mlp.up_proj.weight"
    assert not torch.allclose(weights[name], load_file("tiny/model.safetensors")[name], atol=1e-4)


@pytest.mark.extended
@pytest.mark.usefixtures("_sft_with_sgd")
def test_qlora():
    options = ["--model.four_bit=true"]
    losses = fit("2x2", "sft", 3, *options)["loss"]
    assert_close(losses, fit(None, "sft", 3, *options)["loss"])


def test_dpo():
    options = "--optimizer=torch.optim.SGD", "--optimizer.lr=0.1"
    losses = fit("2x2", "dpo", 3, *options)["loss"]
    assert_close(losses, fit(None, "dpo", 3, *options)["loss"])
    assert losses[0] == pytest.approx(0.6931, abs=1e-4) and losses[-1] != losses[0]


def test_grpo():
    rewards = fit("2x2", "grpo", 4, "--model.max_new_tokens=6", "--model.learning_rate=0.01")[
        "reward"
    ]
    assert len(rewards) == 4 and 0 < max(rewards) <= 1
    trained = load_full_checkpoint("grpo-checkpoints/last.ckpt")["state_dict"]
    for name, before in load_file("tiny/model.safetensors").items():
        assert 1e-3 < (trained[f"net.{name}"] - before).abs().max() < 0.1


@pytest.mark.extended
@pytest.mark.parametrize(("script", "layout"), [("experts", "2x2"), ("long_sequences", "1x1c2")])
def test_script_learns_as_one_device_does(script, layout):
    def scenario(run):
        name = "__main__" if run.layout else "example"
        found = runpy.run_path(f"{script}.py", run_name=name)
        if run.layout:
            return found["trainer"].callback_metrics["loss"]
        seed_everything(0)
        long = {"tokens": 2048, "global_batch_size": 2} if script == "long_sequences" else {}
        model = found["LongReader" if long else "Mixture"]()
        (trainer := run.trainer(max_steps=10)).fit(model, TextData(**long))
        return trainer.callback_metrics["loss"]

    loss = launch(layout, scenario, accelerator="cpu")[0]
    assert_close(loss, reference(scenario, accelerator="cpu"))
    assert loss < 4.5  # A model that knows nothing has 5.5.


GOOD = {"messages": [{"role": "User", "content": "é?"}, {"role": "assistant", "content": "no"}]}


def test_labels_are_the_assistants_tokens_and_files_may_come_from_windows():
    chats, tokenizer = importlib.import_module("chats"), AutoTokenizer.from_pretrained("tiny")
    twice = {"messages": GOOD["messages"] * 2}
    Path("own.jsonl").write_text(f"\n{json.dumps(twice)}\n \n", "utf-8-sig", newline="\r\n")
    (messages,) = chats.read_lines("own.jsonl", chats.messages_of)
    labels = chats.encode(tokenizer, messages, 99)["labels"]
    assert tokenizer.decode(labels[labels >= 0]) == "no<end>no<end>"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"messages": [', "not JSON at column"),
        (b"[]", "one JSON object"),
        (b'{"text": "hi"}', 'needs "messages"'),
        (b'{"messages": [{"role": "user"}]}', '"content" as text'),
        (b'{"messages": [{"role": "user", "content": "hi"}]}', "end with the assistant"),
        (json.dumps(GOOD, ensure_ascii=False).encode("cp1252"), "as UTF-8"),
    ],
)
def test_malformed_line_is_named_by_its_number(line, cause):
    chats = importlib.import_module("chats")
    Path("own.jsonl").write_bytes(json.dumps(GOOD).encode() + b"\n\n" + line)
    with pytest.raises(ValueError, match=f"own.jsonl, line 3: .*{cause}"):
        chats.read_lines("own.jsonl", chats.messages_of)
