"""`lightning-sharded check` passes where all is well, and says what is wrong where it is not."""

import contextlib
import io
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_sharded.cli.check.cluster import Cluster
from lightning_sharded.cli.check.command import check
from lightning_sharded.comm import collectives
from lightning_sharded.sharding.backends.zero3 import unit as zero3
from tests.harness import command, launch


def rows_of(report):
    return [
        re.split(r"\s{2,}", re.sub(r" \(\de.\d+\)", "", line))
        for line in report.splitlines()
        if re.match(r"\dx\d ", line)
    ]


def test_from_the_command_line_with_no_test_tools(capsys):
    folder = Path("a $HOME; b")
    folder.mkdir()
    Path("pytest.py").write_text("raise ImportError")
    start = [sys.executable, "-m", "lightning_sharded.cli", "check", "--accelerator=CPU"]
    result = subprocess.run(
        [*start, "--devices=2", "--dir", folder, "--out=speeds.json"],
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert rows_of(result.stdout) == [
        ["2x1 fsdp2", "ok", "ok", "2x1 fsdp2"],
        ["2x1 zero3", "ok", "ok", "2x1 fsdp2"],
        ["1x2 fsdp2", "ok", "ok", "2x1 zero3"],
        ["1x2 zero3", "ok", "ok", "1x2 fsdp2"],
        ["1x1 with context 2 fsdp2", "ok", "ok", "1x2 zero3"],
        ["1x1 with context 2 zero3", "ok", "ok", "1x1 with context 2 fsdp2"],
    ]
    assert re.search(
        r"All ranks: Python .* torch 2.*\n(.*\n)*In a node +2 .* ms .* GB/s", result.stdout
    )
    assert not list(folder.iterdir())
    command("plan", "--speeds=speeds.json", "--batch=6x65")
    text = " ".join(capsys.readouterr().out.split())
    assert "on 2 x CPU in 1 node" in text and "in a node (measured)" in text


def checked(cluster):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        return check(cluster, Path()), printed.getvalue()


def test_wrong_numbers_and_errors_are_reported_for_their_own_rows():
    def scenario(run):
        start_reduce_scatter = collectives.start_reduce_scatter

        def sums(output, whole, group, averages):
            return start_reduce_scatter(output, whole, group, False)

        def refuse(*_):
            raise MemoryError("no room")

        sys.modules["lightning_sharded.sharding.backends.fsdp2.gloo"].start_reduce_scatter = sums
        zero3.Zero3Unit.__init__ = refuse
        return checked(Cluster("cpu", run.devices, 1))

    passed, report = launch("2x1", scenario, accelerator="cpu")[0]
    assert [row[1:3] for row in rows_of(report)] == [
        ["WRONG"] * 2,
        ["ERROR"] * 2,
        ["ok"] * 2,
        ["ok"] * 2,
        ["WRONG"] * 2,
        ["ERROR"] * 2,
    ]
    assert not passed and "FAILED: 2x1 zero3, on rank 0: MemoryError: no room" in report


@pytest.mark.slow
@pytest.mark.needs_device
def test_four_ranks_on_one_device(accelerator):
    def scenario(run):
        chosen = run.trainer().accelerator
        return checked(Cluster(chosen, run.devices, 1))

    passed, report = launch("4x1", scenario, seconds=300)[0]
    assert passed and len(rows_of(report)) == 8, report


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--devices=0", "1 or more"),
        ("--out=missing/speeds.json", "is not a file in a folder"),
        ("--dir=missing", "is not a folder"),
        ("--devices=3", "has started 2 ranks"),
    ],
)
def test_bad_arguments(arguments, message, capsys, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | {"LOCAL_WORLD_SIZE": "2", "WORLD_SIZE": "4"})
    with pytest.raises(SystemExit):
        command("check", arguments)
    assert message in capsys.readouterr().err
