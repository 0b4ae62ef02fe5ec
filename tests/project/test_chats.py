"""The tuning examples read the usual files, train the right tokens, and match one device."""

import csv
import gzip
import importlib
import json
import lzma
import math
import shutil
import string
from pathlib import Path

import datasets
import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, processors
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from lightning_sharded import load_full_checkpoint
from tests.families import tiny_config
from tests.harness import ROOT, assert_close, assert_refused, command, launch, reference

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


@pytest.fixture(autouse=True)
def _in_a_copy_with_a_tiny_model(_work_in_a_scratch_folder, monkeypatch):
    shutil.copytree(ROOT / "examples", ".", dirs_exist_ok=True)
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", Path("cache").absolute())
    monkeypatch.setattr("tqdm.tqdm.monitor_interval", 0)  # Later tests fork, so start no thread.
    letters = Tokenizer(models.BPE({c: i for i, c in enumerate(string.printable)}, []))
    letters.decoder = decoders.Fuse()
    letters.add_special_tokens(["<s>"])
    letters.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 100)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=letters, bos_token="<s>", eos_token="<end>", chat_template=TEMPLATE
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


def fit(layout, example, steps, *options, batch_size=3):
    """Returns what the run logged, by name."""

    def scenario(run):
        arguments = [
            f"--config={example}.yaml",
            "--model.name=tiny",
            f"--trainer.max_steps={steps}",
        ]
        arguments += [f"--trainer.devices={run.world_size}", "--trainer.enable_progress_bar=false"]
        arguments += [f"--trainer.default_root_dir=logs-{layout}"]
        own = [f"--trainer.strategy.engine={run.engine}", f"--data.batch_size={batch_size}"]
        if layout is None:  # Stock Lightning takes a whole step at once, in the same order.
            own = ["--trainer.strategy=auto", "--data.batch_size=12"]
            importlib.import_module("chats").Chats.train_dataloader = lambda self: run.loader(
                self.train, collate_fn=self.collate
            )
        command("fit", *arguments, *own, *options)

    launch(layout, scenario)
    with next(Path(f"logs-{layout}").rglob("metrics.csv")).open() as file:
        rows = list(csv.DictReader(file))
    return {name: [float(row[name]) for row in rows if row[name]] for name in rows[0]}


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
    expected, weights = fit(None, "sft", 8, *options), reference(trained_alone)
    shutil.rmtree("sft-checkpoints")
    first = fit("2x2", "sft", 4, *options)
    second = fit("3x1", "sft", 8, *options, f"--ckpt_path={path}", batch_size=2)
    assert_close(first["loss"] + second["loss"], expected["loss"])
    assert_close([first["val_loss"][0], second["val_loss"][-1]], expected["val_loss"])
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
    rewards = fit("2x2", "grpo", 2, "--model.max_new_tokens=6", "--model.learning_rate=0.01")[
        "reward"
    ]
    assert len(rewards) == 2 and 0 < max(rewards) <= 1
    trained = load_full_checkpoint("grpo-checkpoints/last.ckpt")["state_dict"]
    for name, before in load_file("tiny/model.safetensors").items():
        assert 1e-3 < (trained[f"net.{name}"] - before).abs().max() < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["1x1", "3x1", "4x1"])
@pytest.mark.usefixtures("_sft_with_sgd")
def test_each_config_runs_on_one_to_four_ranks(layout):
    options = "--optimizer=torch.optim.SGD", "--optimizer.lr=0.1"
    own = {"batch_size": 1}  # as the configs have it
    for example, more in (("sft", ()), ("dpo", options)):
        expected = fit(None, example, 4, *more)
        found = fit(layout, example, 4, *more, "--trainer.strategy.tensor_parallel_size=1", **own)
        assert_close(found, expected)
        for folder in Path().glob("logs-*"):
            shutil.rmtree(folder)
    assert len(fit(layout, "grpo", 2, "--model.max_new_tokens=2", **own)["reward"]) == 2


def test_a_bad_row_stops_every_rank():
    Path("own.jsonl").write_text(Path("chats.jsonl").read_text() + "{")
    options = ["--config=sft.yaml", "--model.name=tiny", "--data.path=own.jsonl"]
    assert_refused("2x1", lambda _: command("fit", *options, "--trainer.devices=2"), "line 49")


@pytest.mark.extended
@pytest.mark.parametrize("example", ["sft", "dpo", "grpo"])
@pytest.mark.usefixtures("_sft_with_sgd")
def test_short_last_batches_validate_as_on_one_device(example):
    """Five samples train and five validate, so one rank has no last batch in either loop."""
    source = Path("preferences.jsonl" if example == "dpo" else "chats.jsonl")
    Path("own.jsonl").write_text("\n".join(source.read_text().splitlines()[:10]))
    options = ["--data.path=own.jsonl", "--data.validation=5", "--trainer.val_check_interval=3"]
    if example != "sft":
        options += [
            "--optimizer=torch.optim.SGD",
            f"--optimizer.lr={0 if example == 'grpo' else 0.1}",
        ]
    name = "val_reward" if example == "grpo" else "val_loss"
    found = fit("2x1", example, 3, *options)[name]
    assert_close(found, fit(None, example, 3, *options)[name])
    assert len(found) == 1 and found[0] > 0


@pytest.mark.parametrize("is_as_in_0_4", [False, True])
def test_the_schedule_spans_the_run_and_an_older_config_has_none(is_as_in_0_4):
    if is_as_in_0_4:
        newer = ("val_check", "check_val", "schedule:", "warmup:", "validation:")
        lines = Path("sft.yaml").read_text().splitlines()
        Path("sft.yaml").write_text("\n".join(x for x in lines if not x.strip().startswith(newer)))
    logged = fit(None, "sft", 5, "--trainer.callbacks+=LearningRateMonitor")
    cosine = [0] + [(1 + math.cos(math.pi * step / 4)) / 2 for step in range(4)]
    shares = [1] * 5 if is_as_in_0_4 else cosine
    assert logged["lr-AdamW"] == pytest.approx([5e-4 * share for share in shares])
    assert ("val_loss" in logged) != is_as_in_0_4


def user(content="Q"):
    return {"role": "user", "content": content}


def assistant(content="A", **more):
    return {"role": "assistant", "content": content, **more}


def chat(*messages, **more):
    return {"messages": list(messages), **more}


def prepared(rows, template=TEMPLATE, kind="chats.Chats", **options):
    """Returns the data module, for a path or for rows that are written as JSONL."""
    if isinstance(rows, list):
        Path("own.jsonl").write_text("\n".join(map(json.dumps, rows)))
    module, name = kind.split(".")
    path = "own.jsonl" if isinstance(rows, list) else rows
    data = getattr(importlib.import_module(module), name)(path, **options)
    tokenizer = AutoTokenizer.from_pretrained("tiny")
    tokenizer.chat_template = template
    data.prepare(tokenizer)
    return data


def views(*arguments, **options):
    data = prepared(*arguments, **options)
    return [data.view(sample).strip() for sample in data.train]


GOOD, SEEN = chat(user(), assistant()), "u:Q<end>a:[[A<end>]]"
SHAREGPT = [{"from": "human", "value": "Q"}, {"from": "GPT", "value": "A"}]
PARTS = [{"type": "text", "text": "Q"}, {"type": "text", "text": "R"}]
SHAPES = [
    (chat(user(), assistant(), user(), assistant()), SEEN * 2),
    ({"conversations": SHAREGPT, "system": "S"}, "s:S<end>" + SEEN),
    ({"instruction": "Q", "input": "", "output": "A", "text": "Q A"}, SEEN),
    ({"instruction": "Q", "input": "R", "output": "A"}, "u:Q\n\nR<end>a:[[A<end>]]"),
    ({"instruction": "Q", "output": "A", "history": [["Q", "A"]]}, SEEN * 2),
    ({"instruction": "Q", "input": 0, "output": "A"}, "u:Q\n\n0<end>a:[[A<end>]]"),
    ({"instruction": "Q", "input": math.nan, "output": "A"}, SEEN),
    ({"conversations": [SHAREGPT[0], {"from": "chatgpt", "value": "A"}]}, SEEN),
    ({"Prompt": "Q", "Completion": "A"}, SEEN),
    ({"question": "Q", "answer": 0}, "u:Q<end>a:[[0<end>]]"),
    (
        {"prompt": [user(), assistant(), user()], "completion": [assistant()]},
        "u:Q<end>a:A<end>" + SEEN,
    ),
    (chat(user(), assistant(weight=0), user(), assistant(weight=1)), "u:Q<end>a:A<end>" + SEEN),
    (chat(user(), assistant(train=False), user(), assistant()), "u:Q<end>a:A<end>" + SEEN),
    (chat(assistant("Hi"), user(), assistant(), user()), "a:Hi<end>" + SEEN),
    (chat(user(PARTS), assistant()), "u:QR<end>a:[[A<end>]]"),
    (chat(user("2024-01-02"), assistant("1.50")), "u:2024-01-02<end>a:[[1.50<end>]]"),
    ({"text": "plain"}, "<s>[[plain<end>]]"),
]


def test_rows_of_every_shape_may_share_a_file():
    rows, expected = zip(*SHAPES, strict=True)
    assert views(list(rows)) == list(expected)


FILES = {
    "windows.jsonl": f"\ufeff\r\n{json.dumps(GOOD)}\r\n \r\n{json.dumps(GOOD)}\r\n",
    "array.json": "\n" + json.dumps([GOOD, GOOD], indent=2),
    "lines.JSON": f"{json.dumps(GOOD)}\n" * 2,
    "packed.jsonl.gz": f"{json.dumps(GOOD)}\n" * 2,
    "sheet[1].csv": '\ufeffPrompt;Completion\r\nQ;A\r\n;\r\n"Q"; A;\r\n',
    "sheet.tsv": "question\tanswer\nQ\tA\nQ\tA",
}


@pytest.mark.parametrize("name", FILES)
def test_kinds_of_file(name):
    content = FILES[name].encode()
    Path(name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    assert views(name) == [SEEN] * 2


def test_a_long_cell_with_commas_in_a_compressed_table_of_one_column():
    Path("own.tsv.xz").write_bytes(lzma.compress(b"text\n" + b"a," * 70_000))
    assert views("own.tsv.xz", max_tokens=10**6) == [f"<s>[[{'a,' * 70_000}<end>]]"]


def test_several_files_by_a_pattern_or_as_the_train_split_of_a_folder():
    Path("set").mkdir()
    for name in ("train-0", "train-1", "test"):
        Path(f"set/{name}.jsonl").write_text(json.dumps(chat(user(), assistant(name))))
    expected = [SEEN.replace("A", name) for name in ("train-0", "train-1")]
    assert views("set") == views("set/train-*") == expected
    assert (
        prepared("set", validation="set/test.jsonl")
        .held_out["place"][0]
        .endswith("test.jsonl, line 1")
    )
    with pytest.raises(FileNotFoundError, match="No file matches"):
        prepared("set/trian.jsonl")


def test_each_token_of_a_long_text_is_trained_once():
    Path("book.txt").write_bytes(b"ab\r\ncdefg\r\n\r\n")
    assert views("book.txt", max_tokens=5) == ["<s>[[ab\nc]]", "c[[defg]]", "g[[<end>]]"]


def call(arguments):
    return {"type": "function", "function": {"name": "f", "arguments": arguments}}


def with_tools(arguments):
    calling, result = (
        assistant(None, tool_calls=[call(arguments)]),
        {"role": "tool", "content": "7"},
    )
    return chat(user(), calling, result, assistant(), tools=[{"name": "f"}])


@pytest.mark.parametrize("form", ["jsonl", "strings", "sharegpt", "parquet"])
def test_each_tool_call_keeps_its_own_arguments(form):
    arguments = [{"a": 1}, {"b": "2024-01-02"}]
    if form != "parquet":
        arguments.append({"b": None, "a": 0.123456789012345})
    rows = [with_tools(json.dumps(each) if form == "strings" else each) for each in arguments]
    if form == "sharegpt":
        for row, each in zip(rows, arguments, strict=True):
            row["messages"][1] = {
                "from": "function_call",
                "value": json.dumps(call(each)["function"]),
            }
            row["tools"] = json.dumps(row["tools"])
    if form == "parquet":
        datasets.Dataset.from_list(rows).to_parquet(rows := "own.parquet")
    for view, each in zip(views(rows, chat_template="tools.jinja"), arguments, strict=True):
        written = json.dumps(call(each)["function"])
        assert '{"type": "function", "function": {"name": "f"}}' in view
        assert (
            f"assistant\n[[<tool_call>{written}</tool_call><|im_end|>\n]]<|im_start|>tool\n7"
            in view
        )


def test_templates_with_a_bos_or_generation_markers_or_none_at_all():
    marked = TEMPLATE.replace(
        "{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}"
    )
    assert views([GOOD], marked) == [SEEN]
    assert views([GOOD], "{{ bos_token }}" + TEMPLATE) == ["<s>" + SEEN]
    assert views([GOOD], TEMPLATE.replace("a:{%", "a:<think>{%")) == [SEEN]
    assert views([{"prompt": "Q", "completion": " A"}], None) == ["<s>Q[[ A<end>]]"]


FORGETS = TEMPLATE.replace("m.content", "m.content if loop.last else m.content.split('|')[-1]")


def test_an_answer_that_the_template_rewrites_later_has_its_own_sample():
    row = chat(user(), assistant("why|A"), user(), assistant("so|B"))
    expected = ["u:Q<end>a:[[why|A<end>]]", "u:Q<end>a:A<end>u:Q<end>a:[[so|B<end>]]"]
    assert views([row], FORGETS) == expected
    other = chat(user("R"), *row["messages"][1:])
    assert len(prepared([row, other], FORGETS, validation=1).held_out) == 2


IMAGE = [{"type": "image_url", "image_url": {"url": "cat.png"}}]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"messages": [', "not JSON at column"),
        (b"[]", "one JSON object"),
        ('{"text": "é"}'.encode("cp1252"), "as UTF-8"),
        ({"body": "hi"}, "has the keys .'body'."),
        (chat({"role": "user"}), 'no "content"'),
        (chat({"role": "usr", "content": "Q"}), "role 'usr'"),
        ({"prompt": "Q", "completion": math.nan}, "no assistant's message"),
        ({"prompt": "Q", "completion": {"a": 1}}, 'an object with "role"'),
        (chat(user()), "no assistant's message"),
        (chat(user(IMAGE), assistant()), "'image_url', and only text"),
        (chat(user(), assistant(weight=0.5)), "0 or 1"),
        (with_tools({}), "ignores its tools and tool calls.*tools.jinja"),
        (with_tools("{a: 1}"), "must be JSON"),
    ],
)
def test_a_bad_row_is_named_or_else_counted(line, cause, capsys):
    line = line if isinstance(line, bytes) else json.dumps(line).encode()
    Path("own.jsonl").write_bytes(json.dumps(GOOD).encode() + b"\n\n" + line)
    with pytest.raises(ValueError, match=f"own.jsonl, line 3: .*{cause}"):
        prepared("own.jsonl")
    assert views("own.jsonl", skip_bad_rows=True) == [SEEN]
    assert "own.jsonl, line 3: left out" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (
            TEMPLATE.replace("in messages", "in messages if m.role != 'system'"),
            "ignores its system",
        ),
        (TEMPLATE.replace("{{ m.c", "{{ '!' if loop.last }}{{ m.c"), "changes a prompt"),
        ("{{ raise_exception('No system role') }}", "No system role"),
        (None, "no chat template"),
    ],
)
def test_a_template_that_cannot_write_the_chat_is_refused(template, cause):
    with pytest.raises(ValueError, match=f"line 1: .*{cause}"):
        prepared([GOOD | {"system": "S"}], template)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("own.csv", "prompt,completion\nQ,A\nQ,yes, A", "line 3: it has more cells"),
        ("own.csv", 'prompt,completion\nQ,"A', "line 2: not CSV"),
        ("own.csv", "prompt,completion,completion\nQ,A,B", "line 1: .*the same name"),
        ("own.json", '[\n{"text": "a"},\n{]', "line 3: not JSON"),
        ("own.json", '[{"text": "a"}, 3]', "row 2: it must be one JSON object"),
        ("own.jsonl", "\n", "has no rows"),
    ],
)
def test_a_bad_file_is_named(name, content, cause):
    Path(name).write_text(content)
    with pytest.raises(ValueError, match=f"{name},? {cause}"):
        prepared(name)


def test_all_that_is_dropped_is_counted_also_when_the_cache_is_read(capsys, monkeypatch):
    late, long = chat(user("Q" * 9), assistant()), chat(user(), assistant("ABCDE"), id=7)
    rows = [GOOD, late, late, long, chat(user(), assistant(weight=0))]
    assert views(rows, max_tokens=8) == [SEEN, "u:Q<end>a:[[AB]]"]
    report = capsys.readouterr().out
    lines = report.replace(f"{Path.cwd()}/own.jsonl, ", "").splitlines()
    assert lines[:4] == [
        "own.jsonl: 5 rows give 2 samples.",
        "  2 of them, first line 2: left out: no answer starts within max_tokens=8",
        "  1 of them, first line 4: cut at max_tokens=8",
        '  1 of them, first line 4: the key "id" is not read',
    ]
    assert lines[4].startswith("  1 of them, first line 5: left out: an answer of weight 0")
    assert SEEN in lines
    with monkeypatch.context() as patch:
        patch.setattr("chats.record_of", None)
        prepared("own.jsonl", max_tokens=8)
    assert capsys.readouterr().out == report
    assert len(views("own.jsonl", max_tokens=99)) == 4
    assert views("own.jsonl", "!" + TEMPLATE, max_tokens=99)[0] == "!" + SEEN
    assert views([GOOD], max_tokens=8) == [SEEN]


def test_a_row_of_weight_0_is_left_out_and_an_unread_false_is_counted(capsys):
    row = {"prompt": "Q", "completion": "A"}
    assert views([row | {"weight": 0}, row | {"label": False}]) == [SEEN]
    report = capsys.readouterr().out
    assert "line 1: left out: the row has the weight 0" in report
    assert 'line 2: the key "label" is not read' in report


def test_validation_is_apart_from_training_whatever_the_seed_or_the_order():
    rows, held_out = [chat(user(str(n)), assistant()) for n in range(20)] * 2, []
    for seed, order in enumerate([rows, rows[::-1]]):
        torch.manual_seed(seed)
        data = prepared(order, validation=0.1)
        held_out.append({data.view(sample) for sample in data.held_out})
        assert (len(data.train), len(data.held_out)) == (36, 4)
        assert not held_out[-1] & {data.view(sample) for sample in data.train}
    assert held_out[0] == held_out[1]
    with pytest.raises(ValueError, match="Cannot hold out 40 of 40"):
        prepared(rows, validation=40)


def test_many_rows_keep_their_order_and_draw_no_random_number():
    def scenario(_):
        before = torch.get_rng_state()
        found = views([{"text": str(number)} for number in range(4000)])
        return found, torch.equal(before, torch.get_rng_state())

    assert reference(scenario) == ([f"<s>[[{number}<end>]]" for number in range(4000)], True)


def test_shapes_of_preferences(capsys):
    whole = {"chosen": [user(), assistant()], "rejected": [user(), assistant("B")]}
    rows = [
        whole,
        whole | {"prompt": "Q", "messages": whole["chosen"]},
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"prompt": [user()], "chosen": [assistant()], "rejected": [assistant("B")]},
        {"conversations": SHAREGPT[:1], "chosen": SHAREGPT[1], "rejected": assistant("B")},
        {"prompt": "Q", "chosen": "A", "rejected": "A"},
        {key: [user(), assistant(), *messages] for key, messages in whole.items()},
    ]
    pair, history = [SEEN, SEEN.replace("A", "B")], "u:Q<end>a:A<end>"
    expected = [pair] * 5 + [[history + each for each in pair]]
    assert [view.split("\n") for view in views(rows, kind="dpo.Preferences")] == expected
    assert "line 6: left out: the two answers are the same" in capsys.readouterr().out


def test_shapes_of_prompts():
    rows = [
        GOOD,
        {"question": "Q", "answer": "A"},
        {"prompt": [user()], "solution": "A"},
        {"prompt": "Q"},
    ]
    assert views(rows, kind="grpo.Prompts") == ["u:Q<end>a:\nA"] * 3 + ["u:Q<end>a:"]
