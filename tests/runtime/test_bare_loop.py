"""The runtime trains, saves and resumes in a plain loop, with no Trainer."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from lightning_sharded.comm.layout import Layout
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.init.errors import CheckpointError
from lightning_sharded.runtime.options.settings import Settings
from lightning_sharded.runtime.parallelize import parallelize
from tests.harness import assert_close, assert_identical, launch, reference, weights_of
from tests.models import Language, tokens

BATCHES = torch.stack(list(tokens(48))).split(12)
LIMIT = 0.3


def build(**options):
    net = Language(**options).net
    return net, torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)


def loss_of(net, batch):
    return F.cross_entropy(net(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())


def shard(run, net, optimizer):
    dist.init_process_group("gloo")
    mesh = Mesh(Layout(run.dp, run.tp), torch.device("cpu"))
    sharded = parallelize(net, mesh, Settings.checked(engine=run.engine))
    sharded.adopt_optimizer(optimizer)
    return sharded


def train(run, sharded, optimizer, batches):
    for batch in batches:
        own = batch.chunk(run.dp)[run.dp_rank]
        with sharded.step(own):
            loss = loss_of(sharded.model, own)
        sharded.backward(loss)
        sharded.clip_by_norm(optimizer, LIMIT)
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.both_engines
def test_train_save_and_resume_at_another_layout():
    def on_one_device(_):
        net, optimizer = build()
        for batch in BATCHES:
            loss_of(net, batch).backward()
            assert torch.nn.utils.clip_grad_norm_(net.parameters(), LIMIT) > LIMIT
            optimizer.step()
            optimizer.zero_grad()
        return weights_of(net)

    def first_half(run):
        net, optimizer = build()
        sharded = shard(run, net, optimizer)
        assert sharded.plan.styles
        train(run, sharded, optimizer, BATCHES[:2])
        sharded.save("half.ckpt", [optimizer], batches=2)

    def second_half(run):
        torch.manual_seed(1)
        net, optimizer = build()
        sharded = shard(run, net, optimizer)
        before = weights_of(net)
        with pytest.raises(CheckpointError, match="has 1 optimizers"):
            sharded.load("half.ckpt", [optimizer, optimizer])
        assert_identical(weights_of(net), before)
        done = sharded.load("half.ckpt", [optimizer])["batches"]
        train(run, sharded, optimizer, BATCHES[done:])
        weights = weights_of(net)
        sharded.end_training()
        return weights

    launch("2x2", first_half)
    for weights in launch("3x1", second_half):
        assert_close(weights, reference(on_one_device))
