"""Layouts, what is printed, and what is refused."""

import logging
import os
import resource
import time
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins import Precision
from torch import nn

from benchmarks.launch import Failure
from lightning_sharded import Sharded2DStrategy
from tests.harness import assert_matches_reference, assert_refused, launch, outcomes, warnings_of
from tests.models import WIDTH, Language, Regression, tokens, vectors


def trainer(devices=4, num_nodes=1, plugins=None, **options):
    strategy = Sharded2DStrategy(**options)
    return Trainer(
        strategy=strategy, accelerator="cpu", devices=devices, num_nodes=num_nodes, plugins=plugins
    )


@pytest.mark.parametrize(
    ("devices", "nodes", "options", "dp"),
    [
        *[(1, 1, {}, 1), (2, 1, {}, 2), (3, 1, {}, 3), (4, 1, {}, 2), (8, 1, {}, 4)],
        *[(8, 8, {}, 8), (16, 64, {}, 128), (1, 16, {}, 16), (6, 4, {}, 8)],
        *[(4, 1, {"data_parallel_size": 1}, 1), (6, 1, {"tensor_parallel_size": 3}, 2)],
    ],
)
def test_layout(devices, nodes, options, dp):
    assert trainer(devices, nodes, **options).distributed_sampler_kwargs["num_replicas"] == dp


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_size": 3}, "4 processes.*4x1, 2x2, 1x4"),
        ({"data_parallel_size": 8}, "4 processes"),
        ({"data_parallel_size": 2, "tensor_parallel_size": 1}, "4 processes"),
        ({"tensor_parallel_size": 0}, "tensor_parallel_size=0 is not a size"),
        ({"data_parallel_size": 2.0}, "not a size"),
        ({"engine": "megatron"}, "engine='megatron' is unknown.*fsdp2"),
        ({"tp_plan": "llama"}, "not a plan"),
        ({"resident_bytes": -1}, "resident_bytes=-1"),
        ({"resident_bytes": "2 gigs"}, "not a number of bytes"),
        ({"timeout": "soon"}, "not a duration"),
        ({"timeout": 0}, "not a duration"),
        ({"timeout": True}, "not a duration"),
        ({"start_method": "thread"}, "'thread' is unknown.*forkserver"),
    ],
)
def test_bad_setting_is_refused_before_any_process_starts(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        trainer(**options)


def test_unknown_accelerator_and_precision_are_refused():
    methods = dict.fromkeys(Accelerator.__abstractmethods__, staticmethod(lambda *_: 1))
    methods["get_parallel_devices"] = staticmethod(lambda _: [torch.device("meta")])
    with pytest.raises(ValueError, match=r'Abacus is not supported.*accelerator="cuda"'):
        Trainer(strategy="sharded2d", accelerator=type("Abacus", (Accelerator,), methods)())

    class Quantizing(Precision):
        def convert_module(self, module):
            return module

    with pytest.raises(ValueError, match="Quantizing replaces"):
        trainer(plugins=[Quantizing()])


@pytest.mark.parametrize(
    ("net", "phrase"),
    [
        (lambda run: nn.Linear(WIDTH, WIDTH + run.rank), "rank 1 has net.weight (25, 24)"),
        (lambda run: nn.LazyLinear(WIDTH), "net is a lazy module"),
        (lambda run: nn.Embedding(4, 4, sparse=True), "sparse=False"),
    ],
)
def test_model_that_cannot_be_sharded_is_refused(net, phrase):
    assert_refused("2x1", lambda run: run.fit(Regression(net(run)), vectors()), phrase)


def test_sharded_model_keeps_its_layout():
    def scenario(run):
        model = Language()
        run.fit(model, tokens(12))
        run.dp, run.tp = 1, 2
        run.fit(model, tokens(12))

    assert_refused("2x1", scenario, "already sharded", "2x1 and not 1x2", "ckpt_path")


def test_what_start_up_prints():
    def scenario(run):
        logging.disable(logging.NOTSET)
        lines = []
        handler = logging.Handler()
        handler.emit = lambda record: lines.append(record.getMessage())
        for package in ("lightning.pytorch", "pytorch_lightning"):  # The last import has its say.
            logging.getLogger(package).addHandler(handler)
        model = Language()
        run.fit(model, tokens(), accumulate_grad_batches=2)
        for name in ("file.ckpt", "first.ckpt", "second.ckpt"):
            run.last_trainer.strategy.checkpoint_io.single_file = name == "file.ckpt"
            run.last_trainer.save_checkpoint(name)
        held = sum(p.to_local().numel() for p in model.parameters())
        meshes = {parameter.device_mesh for parameter in model.parameters()}
        assert meshes == {model.device_mesh} == {run.last_trainer.strategy.device_mesh}
        assert model.device_mesh.mesh_dim_names == ("data_parallel", "tensor_parallel")
        unsplit = warnings_of(lambda: run.fit(Regression(nn.Linear(WIDTH, WIDTH)), vectors()))
        return "\n".join(lines), held, unsplit

    results = launch("2x2", scenario)
    text, _, messages = results[0]
    total = sum(parameter.numel() for parameter in Language().parameters())
    shares = [held / total for _, held, _ in results]
    assert max(shares) < 0.32
    assert "layout 2x2" in text
    assert f"holds {min(shares):.1%} to {max(shares):.1%} of {total:,} parameters" in text
    assert text.count("load_from_checkpoint(Language, path)") == 1
    assert "first.ckpt is a folder" in text
    assert "global batch of 24 samples" in text
    assert any("splits only 0% of this model" in message for message in messages)


@pytest.mark.parametrize(
    ("layout", "wait_in"), [("2x1", "step"), ("2x1", "data_parallel"), ("1x2", "tensor_parallel")]
)
def test_timeout_reaches_every_group(layout, wait_in):
    class Stalls(Language):
        def training_step(self, batch, batch_idx):
            if self.global_rank == 1:
                time.sleep(6)
                raise SystemExit
            if wait_in != "step":
                dist.all_reduce(torch.zeros(1), group=self.device_mesh.get_group(wait_in))
            return self.loss(batch)

    def scenario(run):
        run.fit(Stalls(), tokens(), strategy={"timeout": timedelta(seconds=3)})

    waiting = outcomes(layout, scenario, accelerator="cpu")[0]
    assert isinstance(waiting, Failure)
    assert "Timed out waiting 3000ms" in waiting.message


def test_start_up_with_few_open_files_and_beside_the_users_own_groups():
    def scenario(run):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        for _ in range(600):
            os.dup(2)
        resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 12, hard))
        first = run.fit(Language(), tokens(12))
        if run.layout:
            dist.new_group([0])
            before = dist.get_pg_count()
        second = run.fit(Language(), tokens(12), strategy={"timeout": 20})
        # Only the world's control group is made by all ranks together.
        assert not run.layout or dist.get_pg_count() == before + 1
        return first, second["losses"][0].isfinite()

    assert_matches_reference("2x2", scenario)


def test_wrong_network_interface_is_named():
    def scenario(run):
        os.environ["GLOO_SOCKET_IFNAME"] = "nosuch0"
        run.fit(Language(), tokens(12))

    assert_refused("2x1", scenario, "set GLOO_SOCKET_IFNAME", "It is nosuch0")
