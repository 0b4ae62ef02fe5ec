"""Starting ranks by fork, so that each pays no import. Tests use this too."""

import faulthandler
import gc
import os
import pickle
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

# Imported here once, and not by each rank.
import torch._dynamo
import torch.distributed.checkpoint.state_dict
import torch.distributed.tensor.parallel


@dataclass
class Failure:
    """How a rank ended, if not by returning."""

    kind: str
    message: str
    trace: str = ""


def run_ranks(world_size: int, work: Callable[[], Any], seconds: float = 120) -> list[Any]:
    """Each rank's result or Failure. Ranks that outlast `seconds` are killed."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    sys.stdout.flush()
    gc.freeze()  # or each rank's collector would copy every page of this process
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, str(rank)) for rank in range(world_size)]
        running = []
        for rank, file in enumerate(files):
            if (pid := os.fork()) == 0:
                _be_rank(rank, world_size, port, work, file)
            running.append(pid)
        hung = _wait(running, time.monotonic() + seconds)
        return [
            pickle.loads(file.read_bytes())
            if file.exists()
            else Failure("hang" if pid in hung else "killed", "")
            for pid, file in zip(running, files, strict=True)
        ]


def results_of(world_size: int, work: Callable[[], Any], seconds: float = 120) -> list[Any]:
    results = run_ranks(world_size, work, seconds)
    failures = [
        f"rank {r}: {f.kind}\n{f.trace}" for r, f in enumerate(results) if type(f) is Failure
    ]
    if failures:
        raise RuntimeError("\n".join(failures))
    return results


def _wait(pids: list[int], deadline: float) -> list[int]:
    left = list(pids)
    try:
        while left and time.monotonic() < deadline:
            time.sleep(0.02)
            left = [pid for pid in left if os.waitpid(pid, os.WNOHANG)[0] == 0]
    finally:
        for pid in left:
            os.kill(pid, signal.SIGQUIT)  # It prints where each of its threads is.
            time.sleep(0.2)
        for pid in left:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    return left


def _be_rank(rank: int, world_size: int, port: int, work: Callable[[], Any], file: Path) -> None:
    try:
        os.environ.update(
            MASTER_ADDR="127.0.0.1",
            MASTER_PORT=str(port),
            LOCAL_RANK=str(rank),
            RANK=str(rank),
            WORLD_SIZE=str(world_size),
            OMP_NUM_THREADS="1",
            GLOO_SOCKET_IFNAME="lo",
        )
        torch.set_num_threads(1)
        faulthandler.register(signal.SIGQUIT, file=2)
        try:
            data = pickle.dumps(work())
        except BaseException as error:
            data = pickle.dumps(Failure(type(error).__name__, str(error), traceback.format_exc()))
        file.with_suffix(".part").write_bytes(data)
        file.with_suffix(".part").rename(file)
        sys.stdout.flush()
    finally:
        os._exit(0)


def devices_for(accelerator: str, world_size: int) -> list[torch.device]:
    """Call it in the rank. With too few GPUs, ranks share them as if each were a host."""
    if accelerator == "cpu":
        return [torch.device("cpu")] * world_size
    count = torch.cuda.device_count()
    if count < world_size:  # NCCL allows a GPU only once on a host.
        os.environ.update(NCCL_HOSTID=f"rank{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo")
    return [torch.device("cuda", rank % count) for rank in range(world_size)]


def use_equal_conditions() -> None:
    """For all ranks that start from now on: no tuning for gloo, and one scheduling policy."""
    os.environ["LIGHTNING_SHARDED_GLOO_TUNING"] = "0"
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
