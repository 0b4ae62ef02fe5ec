"""Two nodes, as two network namespaces of this test's own. That takes root and iproute2."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.harness import ROOT

pytestmark = [
    pytest.mark.extended,
    pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and ip"),
]
ADDRESSES = ("10.231.0.1", "10.231.0.2")
TORCHRUN = Path(sys.executable).parent / "torchrun"
SCRIPT = """
import os, sys, time
import torch.distributed as dist
from datetime import timedelta
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader
from lightning_sharded import Sharded2DStrategy
from tests.models import Language, numbered

class Model(Language):
    def __init__(self):
        super().__init__()
        self.seen = []

    def training_step(self, batch, batch_idx):
        self.seen += self.all_gather(batch[:, 0]).flatten().tolist()
        if len(self.seen) == 16 and "pause" in sys.argv and self.trainer.num_nodes == 2:
            open("paused", "w").close()
            time.sleep(5)
        return self.loss(batch % 37)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["seen"] = self.seen

    def on_load_checkpoint(self, checkpoint):
        self.seen = checkpoint["seen"]

model, per_node = Model(), 2
world = int(os.environ.get("WORLD_SIZE") or os.environ["SLURM_NTASKS"])
trainer = Trainer(
    strategy=Sharded2DStrategy(tensor_parallel_size=2, timeout=timedelta(seconds=60)),
    accelerator="cpu", devices=per_node, num_nodes=world // per_node, max_epochs=1,
    callbacks=ModelCheckpoint("saved", every_n_train_steps=1, save_last=True, save_top_k=0),
    enable_progress_bar=False, logger=False,
)
trainer.fit(model, DataLoader(numbered(48), 2), ckpt_path="last")
peers = dist.get_process_group_ranks(model.device_mesh.get_group("tensor_parallel"))
assert {rank // per_node for rank in peers} == {trainer.node_rank}
assert sorted(model.seen) == list(range(48)), model.seen
print(f"finished on {world} ranks")
"""


@pytest.fixture
def start():
    """Starts a command on a node."""
    names, started = [f"sharded{os.getpid()}n{node}" for node in range(2)], []
    Path("train.py").write_text(SCRIPT)

    def ip(*arguments):
        subprocess.run(["ip", *arguments], check=True)

    def start(node, *command, **variables):
        own = {"GLOO_SOCKET_IFNAME": "wire", "PYTHONPATH": ROOT}
        environment = os.environ | {k: str(v) for k, v in (own | variables).items()}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        inside = ["ip", "netns", "exec", names[node], *map(str, command)]
        started.append(subprocess.Popen(inside, env=environment, **pipes))
        return started[-1]

    try:
        for name in names:
            ip("netns", "add", name)
        ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for device in ("lo", "wire"):
                ip("-n", name, "link", "set", device, "up")
        yield start
    finally:
        for process in started:
            kill(process)
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


def kill(process):
    if process.poll() is None:
        for member in [process, *psutil.Process(process.pid).children(recursive=True)]:
            member.send_signal(signal.SIGKILL)


def assert_finished(process, ranks):
    output, _ = process.communicate(timeout=300)
    assert process.returncode == 0, output
    assert f"finished on {ranks} ranks" in output


def test_torchrun(start):
    options = ["--nnodes=2", "--nproc-per-node=2", f"--master-addr={ADDRESSES[0]}"]
    for node in [start(n, TORCHRUN, *options, f"--node-rank={n}", "train.py") for n in range(2)]:
        assert_finished(node, 4)


def test_check_measures_the_link_between_nodes(start):
    options = ["--nnodes=2", "--nproc-per-node=1", f"--master-addr={ADDRESSES[0]}"]
    command = ["-m", "lightning_sharded.cli", "check", "--accelerator=cpu"]
    nodes = [start(n, TORCHRUN, *options, f"--node-rank={n}", *command) for n in range(2)]
    report, _ = [node.communicate(timeout=300)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], report
    assert "2 ranks on 2 node(s)" in report and "Between nodes" in report and "Passed" in report


def test_slurm_variables(start):
    job = {"SLURM_NTASKS": 4, "SLURM_NTASKS_PER_NODE": 2, "SLURM_NNODES": 2, "SLURM_JOB_ID": 12}
    job |= {"SLURM_JOB_NAME": "train", "SLURM_NODELIST": ADDRESSES[0]}
    places = [{"SLURM_PROCID": r, "SLURM_NODEID": r // 2, "SLURM_LOCALID": r % 2} for r in range(4)]
    for rank in [start(p["SLURM_NODEID"], sys.executable, "train.py", **job, **p) for p in places]:
        assert_finished(rank, 4)


def test_job_that_loses_a_node_goes_on_and_sees_each_sample_once(start):
    def torchrun(node):
        options = ["--nnodes=1:2", "--nproc-per-node=2", "--max-restarts=3", "--rdzv-backend=c10d"]
        options += [f"--rdzv-endpoint={ADDRESSES[0]}:29400", f"--local-addr={ADDRESSES[node]}"]
        options.append(f"--rdzv-conf=is_host={1 - node},last_call_timeout=10")
        return start(
            node, TORCHRUN, *options, "train.py", "pause", TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
        )

    survivor, lost = torchrun(0), torchrun(1)
    deadline = time.monotonic() + 200
    while not Path("paused").exists():
        assert time.monotonic() < deadline and survivor.poll() is None
        time.sleep(0.1)
    kill(lost)
    assert_finished(survivor, 2)
