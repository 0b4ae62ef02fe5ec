"""Code that runs on one rank alone works, or raises on every rank. It never hangs."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import EarlyStopping
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from lightning_sharded.comm.layout import Role
from lightning_sharded.comm.lockstep import watchdog
from tests.harness import (
    assert_close,
    assert_refused,
    collectives_on,
    launch,
    reference,
    warnings_of,
)
from tests.models import MLP, Language, adamw, tokens
from tests.programs.program import Program
from tests.sharding.test_uneven import Listed

pytestmark = pytest.mark.both_engines


class Histograms(Language):
    """It reads as TensorBoard does, and the other ranks go on, or wait where we cannot see them."""

    def look(self, *_):
        if self.trainer.is_global_zero:
            weight = self.net.layers[1].mlp.up_proj.weight
            state = self.trainer.optimizers[0].state.get(weight, {})
            for tensor in (weight, weight.grad, state.get("exp_avg")):
                if tensor is not None:
                    self.found.append(torch.tensor(tensor.detach().double().cpu().numpy()).float())

    on_before_zero_grad = on_after_backward = on_train_batch_end = look

    def training_step(self, batch, batch_idx):
        self.look()
        return self.loss(batch)

    def on_train_epoch_end(self):
        self.look()
        if dist.is_initialized():
            dist.barrier()


@pytest.mark.parametrize("layout", ["2x1", "1x2", "2x2"])
@pytest.mark.also_simulated
def test_first_rank_reads_weights_gradients_and_optimizer_state(layout):
    def scenario(run):
        model = Histograms(adamw)
        model.found = []
        record = run.fit(model, tokens(60))
        model.look()
        run.last_trainer.strategy.barrier()
        return record, model.found

    assert_close(launch(layout, scenario, seconds=60)[0], reference(scenario))


def test_read_is_that_of_its_moment_though_a_rank_is_late_or_early():
    class Racing(Language):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            weight = self.net.layers[0].mlp.up_proj.weight
            for late in (0, 1):
                time.sleep(0.2 * (self.global_rank == late))
                if self.global_rank == 0:
                    self.found.append(weight.sum(1).detach())
                time.sleep(0.2 * (self.global_rank == late))
                weight.data.mul_(0.5)
            time.sleep(0.3 * (self.global_rank == 1))
            getattr(weight.data, "to_local", lambda: weight.data)().add_(0.1)
            self.found.append(weight.sum(1).detach())

    def scenario(run):
        model = Racing()
        model.found = []
        run.fit(model, tokens(12))
        return model.found

    assert_close(launch("2x1", scenario)[0], reference(scenario))


@pytest.mark.one_engine_will_do
def test_read_keeps_off_the_device_while_another_rank_has_queued_a_collective():
    """NCCL would run the read behind that collective, which waits for the reader."""

    class Queues(Language):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            strategy = self.trainer.strategy
            group = self.device_mesh.get_group("data_parallel") if batch_idx else None
            if self.global_rank == 0:
                with collectives_on(strategy._mesh.axis(Role.WEIGHT_REPLICAS).group) as calls:
                    assert self.net.layers[batch_idx % 2].mlp.up_proj.weight.grad is not None
                assert not calls
            work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
            strategy.reduce_boolean_decision(True)
            work.wait()

    def scenario(run):
        trainer = run.trainer({"replicate_size": 2}, accumulate_grad_batches=3)
        trainer.fit(Queues(), run.loader(tokens(36)))

    launch("2x1", scenario, accelerator="cpu")


class LogsInside(MLP):
    logs = False

    def forward(self, x):
        hidden = self.gate_proj(x) * self.up_proj(x)
        if self.logs and dist.get_rank() == 0:
            print(hidden.mean())
        return self.down_proj(hidden)


@pytest.mark.one_engine_will_do
def test_lone_reads_are_not_taken_for_a_deadlock(engine, monkeypatch):
    """A waiting peer takes part in each read, so the count that it has sent goes stale."""
    monkeypatch.setattr(watchdog, "CHECK_EVERY", 0.001)
    Program(3247, ["snapshots", "penalty: slices"], strategy={"engine": engine}).check()


@pytest.mark.one_engine_will_do
@pytest.mark.parametrize("what", ["activation", "call", "write"])
def test_what_one_peer_cannot_do_alone_raises_on_every_rank(what):
    class Lopsided(Language):
        def validation_step(self, batch, batch_idx):
            self.net.layers[1].mlp.logs = what == "activation"
            self.loss(batch)
            if self.global_rank == 0 and what == "call":
                self.loss(batch)
            if self.global_rank == 0 and what == "write":
                self.net.embed.weight.data.zero_()

    def scenario(run):
        run.fit(Lopsided(mlp=LogsInside), tokens(), tokens(24))

    layout = "1x2" if what == "write" else "2x2"
    assert_refused(layout, scenario, "out of step", "is_global_zero", seconds=30)


@pytest.mark.parametrize("kind", ["iterable", "sized"])
@pytest.mark.one_engine_will_do
def test_rank_with_no_validation_batch(kind):
    class Validates(Language):
        def __init__(self):
            super().__init__()
            self.mean = MeanMetric()

        def validation_step(self, sample, batch_idx, dataloader_idx=0):
            loss = self.loss(sample[None])
            logs = [("val_loss", "mean"), ("val_most", "max"), ("val_sum", "sum")]
            for name, reduction in logs if sample[0] % 2 else reversed(logs):
                self.log(name, loss, sync_dist=True, reduce_fx=reduction, batch_size=1)
            if dataloader_idx == 0:
                self.mean(loss)
                self.log("val_metric", self.mean, add_dataloader_idx=True)

    def scenario(run):
        def loader(*by_rank):
            own = list(by_rank[run.dp_rank]) if run.dp > 1 else [x for s in by_rank for x in s]
            return DataLoader(Listed(own) if kind == "iterable" else own, batch_size=None)

        samples, model = tokens(8), Validates()
        samples[:, 0] = torch.arange(8)
        stopping = EarlyStopping("val_loss")
        trainer = run.trainer(max_epochs=2, callbacks=[stopping], use_distributed_sampler=False)
        own_batches = tokens(12).chunk(run.dp)[run.dp_rank]
        trainer.fit(model, DataLoader(own_batches, 12), loader([], samples[:3]))
        several = [
            loader(samples[:2], []),
            loader([], samples[2:4]),
            loader(samples[4:5], samples[5:]),
        ]
        validator = run.trainer(use_distributed_sampler=False)
        return stopping.best_score, validator.validate(model, several, verbose=False)

    expected = reference(scenario)
    for found in launch("2x1", scenario, seconds=60):
        assert_close(found, expected)


@pytest.mark.one_engine_will_do
def test_collective_over_the_world_group_warns_once():
    class Contrastive(Language):
        def training_step(self, batch, batch_idx):
            if self.gathers:
                dist.all_gather([batch.clone() for _ in range(2)], batch)
            self.log("loss", self.all_gather(self.temperature).mean(), sync_dist=True)
            self.trainer.strategy.broadcast(1)
            return self.loss(batch)

    def scenario(run):
        counts = []
        for gathers in (False, True):
            model = Contrastive()
            model.gathers = gathers
            options = {"gradient_clip_val": 1, "enable_checkpointing": True}
            found = warnings_of(lambda m=model, o=options: run.fit(m, tokens(), tokens(12), **o))
            counts.append(sum('get_group("data_parallel")' in message for message in found))
        return counts

    assert launch("1x2", scenario) == [[0, 1], [0, 0]]
    assert launch("2x1", scenario) == [[0, 0], [0, 0]]


SCRIPT = """
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning_sharded import Sharded2DStrategy

model = BoringModel()
trainer = Trainer(strategy=Sharded2DStrategy(), accelerator="cpu", devices=2, max_steps=2)
trainer.fit(model)
if trainer.is_global_zero:
    print("read", model.layer.weight.tolist()[0][0] == model.layer.weight[0, 0].item())
trainer.strategy.barrier()
"""


@pytest.mark.one_engine_will_do
def test_processes_end_cleanly_with_the_listening_thread():
    Path("script.py").write_text(SCRIPT)
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ended = subprocess.run(
        [sys.executable, "script.py"], env=environment, capture_output=True, text=True, timeout=120
    )
    assert (ended.returncode, "read True" in ended.stdout) == (0, True), ended.stderr
    assert not any(word in ended.stderr for word in ("terminate", "Traceback", "Exception"))
