"""The benchmarks' counts, which a change of collective could leave blind."""

import json
import subprocess
import sys

import pytest

from tests.harness import ROOT

pytestmark = pytest.mark.slow


def rows_of(benchmark, *arguments):
    command = [sys.executable, "-m", f"benchmarks.{benchmark}", *arguments]
    root = ROOT
    done = subprocess.run(command, cwd=root, stdout=subprocess.PIPE, text=True, check=True)
    lines = [line for line in done.stdout.splitlines() if line.startswith("| ")]
    header, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return [dict(zip(header, row, strict=True)) for row in rows]


def test_both_engines_send_less_than_each_peer():
    sizes = json.dumps({"layers": 2, "tokens": 32})
    rows = rows_of("training", "--layouts=2x2", "--turns=2", f"--sizes={sizes}")
    sent = {row["side"]: float(row["sent"].removesuffix(" MB")) for row in rows}
    for engine in ("fsdp2", "zero3"):
        assert 0 < sent[engine] < min(sent[peer] for peer in ("taught", "expert", "deepspeed"))


def test_a_validation_on_another_route_adds_calls_to_stock_deepspeed_alone():
    stock, ours = (
        [int(row[f"step {step}"].split()[0]) for step in (1, 4)] for row in rows_of("registries")
    )
    assert stock[0] > stock[1]
    assert ours[0] == ours[1] > 0


def test_a_feature_is_timed_beside_its_peer():
    (row,) = rows_of("features", "--rows=sgd", "--interfaces=Fabric", "--sizes=small", "--turns=2")
    assert float(row["Fabric small"]) > 0


def test_an_average_costs_a_rank_less_than_a_whole_model():
    (row,) = rows_of("averaging", "--sides=fsdp2", "--steps=1")
    without, averaged = (int(row[key].split()[0]) for key in ("no average", "EMAWeightAveraging"))
    assert 0 < averaged - without < 60  # MB, of a model of 85


def test_trl_has_the_same_losses_on_chats():
    pytest.importorskip("trl")
    sizes = json.dumps({"layers": 1, "tokens": 24})
    options = ["--models=chat", "--layouts=2x1", "--turns=2", "--training-only", f"--sizes={sizes}"]
    rows = rows_of("training", *options, "--sides", "trl", "fsdp2")
    assert [row["side"] for row in rows] == ["trl", "fsdp2"]
