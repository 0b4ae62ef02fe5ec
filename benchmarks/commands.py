"""Our command and its stock peers, as subprocesses whose time includes Python's start."""

import json
import os
import subprocess
import sys
import time

import torch

from benchmarks.contenders import sizes_of, world_size

OUR_COMMAND = "lightning_sharded.cli"


def run_module(*arguments):
    """Return the times at which `python -m` with these arguments started and ended."""
    command = [sys.executable, "-m", *map(str, arguments)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    started = time.time()
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return started, time.time()


def fit(job):
    """Return each rank's loss, and its time to the end of the first step."""
    if job.side == "ours":
        module, model, strategy = OUR_COMMAND, "FirstStep", "lightning_sharded.Sharded2DStrategy"
    else:
        module, model, strategy = "benchmarks.stock_cli", "TaughtFirstStep", "ModelParallelStrategy"
    dp, tp = sizes_of(job.layout)
    mesh = {"data_parallel_size": dp, "tensor_parallel_size": tp}
    config = {
        "seed_everything": 0,
        "model": {
            "class_path": f"benchmarks.stock_cli.{model}",
            "init_args": {"sizes": job.sizes, "folder": str(job.folder)},
        },
        "trainer": {
            "accelerator": "cpu",
            "devices": dp * tp,
            "strategy": {"class_path": strategy, "init_args": mesh},
            "max_steps": 1,
            "enable_checkpointing": False,
            "default_root_dir": str(job.folder / job.side),
        },
    }
    path = job.folder / "fit.json"
    path.write_text(json.dumps(config))
    started, _ = run_module(module, "fit", "--config", path)
    files = [job.folder / f"rank{rank}.json" for rank in range(world_size(job.layout))]
    ranks = [json.loads(file.read_text()) for file in files]
    return [{"losses": rank["losses"], "first": rank["ended"] - started} for rank in ranks]


def export(job):
    """Convert the job's checkpoint to one file. Its weights' norm stands in for a loss."""
    output = job.folder / "plain.ckpt"
    output.unlink(missing_ok=True)
    if job.side == "ours":
        started, ended = run_module(OUR_COMMAND, "export", job.checkpoint, output)
    else:
        module = "lightning.pytorch.utilities.consolidate_checkpoint"
        started, ended = run_module(module, job.checkpoint, "--output_file", output)
    weights = torch.load(output, weights_only=False)["state_dict"]
    norm = sum(weight.double().square().sum() for weight in weights.values()).sqrt()
    return [{"losses": [norm.item()], "first": ended - started}]
