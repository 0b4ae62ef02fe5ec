"""Gathers the evidence that only a GPU can give, and prints it as rows of docs/guide/gpus.md.

It installs nothing and needs no network. Each part ends within ten minutes.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

ROOT = Path(__file__).parents[1]
SECONDS = 570  # for one part
LLAMA = {"width": 2048, "vocabulary": 32000, "heads": 16, "layers": 16, "tokens": 2048}
TINY_LLAMA = {"width": 64, "vocabulary": 256, "heads": 4, "layers": 2, "tokens": 16}


def run(arguments, accelerator="cpu", folder=ROOT):
    """Returns the exit status and the output. A part that is late keeps what it has printed."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    own = {"SHARDED_TEST_ACCELERATOR": accelerator, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = [sys.executable, *arguments]
    with subprocess.Popen(
        command, cwd=folder, env=os.environ | own, start_new_session=True, **pipes
    ) as job:
        try:
            output, _ = job.communicate(timeout=SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(job.pid, signal.SIGKILL)
            output, _ = job.communicate()
    return job.returncode, output


def check(accelerator):
    device = "cuda" if accelerator == "cuda" else "cpu"  # The command knows no simulated device.
    with tempfile.TemporaryDirectory() as folder:
        status, output = run(
            ["-m", "lightning_sharded.cli", "check", "--accelerator", device], folder=folder
        )
    print(output, file=sys.stderr)
    return status == 0, [("`check`", "passed" if status == 0 else "failed")]


def cases_of(engine, accelerator):
    """The first case of each test that is marked for a device, and the files that do not import."""
    marks = "also_simulated or needs_device or gpu"
    _, listed = run(["-m", "pytest", "--collect-only", "-q", "-m", marks], accelerator)
    first = {}
    for case in re.findall(r"^tests/\S+::.*$", listed, re.MULTILINE):
        test, _, given = case.partition("[")
        values = set(given.removesuffix("]").split("-"))
        other_devices = {"simulated", "cuda"} - {accelerator}
        if not values & other_devices and ("zero3" in values) == (engine == "zero3"):
            first.setdefault(test, case)
    return list(first.values()), re.findall(r"^ERROR (tests/\S+)", listed, re.MULTILINE)


def features(engine, accelerator):
    cases, not_imported = cases_of(engine, accelerator)
    workers = str(max(os.cpu_count() // 4, 1))  # Most tests have four ranks.
    options = ["-v", "--tb=short", "-m", "", "-n", workers]
    _, output = run(["-m", "pytest", *options, *cases], accelerator) if cases else (1, "")
    ends = Counter(re.findall(r"^\[gw\d+\] \[ *\d+%\] ([A-Z]+) ", output, re.MULTILINE))
    if failures := output.partition("= FAILURES =")[2]:
        print(failures, file=sys.stderr)
    counts = [f"{count} {end.lower()}" for end, count in ends.items() if end != "PASSED"]
    result = ", ".join([f"{ends['PASSED']} of {len(cases)} passed", *counts])
    if not_imported:
        result += f". These lack a library: {', '.join(not_imported)}"
    is_whole = 0 < len(cases) == ends["PASSED"] + ends["SKIPPED"] and not not_imported
    return is_whole, [(f"Each feature on `{engine}`", result)]


def train_llama(sizes, job):
    import torch
    from torch.utils.data import DataLoader

    from benchmarks.models import Model
    from lightning_sharded import ShardedThroughputMonitor

    rows = torch.randint(sizes["vocabulary"], (4 * 20, sizes["tokens"] + 1))
    options = {"precision": "bf16-mixed", "log_every_n_steps": 10}  # The first ten warm up.
    trainer = job.trainer(callbacks=[ShardedThroughputMonitor()], **options)
    trainer.fit(Model(**sizes, hugging_face=True), DataLoader(rows, 4 // job.dp))
    return {name: value.item() for name, value in trainer.callback_metrics.items()}


def llama(accelerator):
    from tests import conftest  # noqa: F401  (sets up this process for forking)
    from tests.harness import outcomes
    from tests.simulated import build

    if accelerator == "simulated":
        build.library()
    sides = {"Stock Lightning": (None, "fsdp2"), "1x1": ("1x1", "fsdp2")}
    sides |= {f"2x1 `{engine}`, sharing the card": ("2x1", engine) for engine in ("fsdp2", "zero3")}
    work, rows = partial(train_llama, LLAMA if accelerator == "cuda" else TINY_LLAMA), []
    for name, (layout, engine) in sides.items():
        options = {"accelerator": accelerator, "defaults": {"engine": engine}}
        found = outcomes(layout, work, SECONDS / len(sides), **options)[0]
        if isinstance(found, dict):
            result = (
                f"{found['train/tokens_per_sec']:,.0f} tokens/s, {found['train/mfu']:.1%} "
                f"utilization, {found['train/peak_memory_bytes'] / 1e9:.1f} GB on a rank"
            )
        else:
            print(found.trace, file=sys.stderr)
            result = f"failed with {found.kind}"
        rows.append((f"Llama in bf16: {name}", result))
    return not any(result.startswith("failed") for _, result in rows), rows


PARTS = {
    "check": check,
    "fsdp2": partial(features, "fsdp2"),
    "zero3": partial(features, "zero3"),
    "llama": llama,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--accelerator", choices=("cuda", "simulated"), default="cuda")
    options = parser.parse_args()
    print(f"| On {options.accelerator} | Result |\n|---|---|", flush=True)
    all_passed = True
    for part in options.parts:
        has_passed, rows = PARTS[part](options.accelerator)
        all_passed &= has_passed
        for name, result in rows:
            print(f"| {name} | {result} |", flush=True)
    sys.exit(not all_passed)


if __name__ == "__main__":
    main()
