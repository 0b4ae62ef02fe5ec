"""8-bit AdamW keeps to the blocks of the whole tensor, so the layout does not change its result."""

import bitsandbytes
import pytest
import torch
import torchao.optim
from lightning.pytorch import LightningModule
from torch import nn

from lightning_sharded import ShardedCheckpointIO, load_full_checkpoint
from tests.harness import assert_close, assert_identical, command, launch, reference, weights_of
from tests.models import MLP, vectors

LIBRARIES = {"bitsandbytes": bitsandbytes.optim.AdamW8bit, "torchao": torchao.optim.AdamW8bit}


class GivenGradients(LightningModule):
    """A code would jump where gradients differ by rounding, so these are the same everywhere."""

    def __init__(self, optimizer):
        super().__init__()
        self.make_optimizer = optimizer
        # At 2x2, the first has whole blocks in its rows, and the second in none of its shards.
        self.layers = nn.ModuleList([MLP(256), MLP(192 + 32), MLP(42)])
        self.table = nn.Embedding(171, 25)  # 16.7 blocks
        self.row = nn.Linear(4096, 1)  # Some ranks have none of it.

    def training_step(self, batch, batch_idx):
        return sum(layer(batch).sum() for layer in self.layers)

    def on_before_optimizer_step(self, optimizer):
        seeds = torch.Generator().manual_seed(self.global_step)
        for p in self.parameters():
            scales = torch.logspace(-3, 0, p.numel()).view(p.shape)
            p.grad = (torch.randn(p.shape, generator=seeds) * scales).to(p.device)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters(), lr=0.01)


def train(run, optimizer, steps, ckpt_path=None, **options):
    model, trainer = (
        GivenGradients(optimizer),
        run.trainer(max_steps=steps, max_epochs=-1, **options),
    )
    trainer.fit(model, run.loader(vectors(60)), ckpt_path=ckpt_path)
    trainer.save_checkpoint(f"{run.layout}-{steps}.ckpt")
    state = trainer.optimizers[0].state[model.layers[0].up_proj.weight]
    codes = state["state1"] if "state1" in state else state["exp_avg"].codes
    held = codes.to_local() if hasattr(codes, "to_local") else codes
    return weights_of(model), held.nbytes / codes.numel()


def eagerly(scenario):
    def with_no_compiler(run):
        torch.compiler.set_stance("force_eager")
        return scenario(run)

    return with_no_compiler


@pytest.mark.both_engines
@pytest.mark.parametrize("library", LIBRARIES)
def test_state_is_sharded_and_resumes_anywhere(library):
    def run_for(steps, **options):
        return eagerly(lambda run: train(run, LIBRARIES[library], steps, **options))

    reference(run_for(1))
    (_, share), *_ = launch("2x2", run_for(2, ckpt_path="None-1.ckpt"))
    assert share == 1 / 4
    launch("3x1", run_for(3, ckpt_path="2x2-2.ckpt"))
    launch(None, lambda _: command("export", "3x1-3.ckpt", "plain.ckpt"))
    # Stock Lightning loads no checkpoint of torchao's state, not even its own.
    ((found, _),) = launch(
        "1x1" if library == "torchao" else None, run_for(4, ckpt_path="plain.ckpt")
    )
    assert_close(found, reference(run_for(4))[0], 1e-7)


@pytest.mark.extended
@pytest.mark.parametrize("optimizer", [*LIBRARIES.values(), torchao.optim.AdamWFp8])
def test_from_the_start_with_offloading_and_a_single_file(optimizer):
    def scenario(run):
        plugins = [ShardedCheckpointIO(single_file=True)]
        return train(run, optimizer, 3, strategy={"cpu_offload": True}, plugins=plugins)[0]

    expected = reference(eagerly(scenario))
    first, second = launch("1x2", eagerly(scenario))
    assert_close(first, expected, 1e-7)
    assert_identical(first, second)
    assert_identical(load_full_checkpoint("1x2-3.ckpt")["state_dict"], first)


@pytest.mark.slow
def test_torchaos_compiled_kernel():
    def scenario(run):
        return train(run, torchao.optim.AdamW8bit, 3)[0]

    assert_close(launch("2x1", scenario, 900)[0], launch(None, scenario, 900)[0], 1e-6)
