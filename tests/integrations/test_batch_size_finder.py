"""`BatchSizeFinder` and `Tuner.scale_batch_size` on several ranks."""

import gc
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.callbacks import BatchSizeFinder
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

from tests.harness import (
    Recorder,
    assert_identical,
    assert_refused,
    in_tiers,
    launch,
    weights_of,
    whole,
)
from tests.models import Language, adamw, tokens

PLACES = ("forward", "backward", "optimizer", "validation")


def loader(samples, size, shuffle=False):
    return DataLoader(tokens(samples), size, shuffle=shuffle)


class Data(LightningDataModule):
    def __init__(self, batch_size=1):
        super().__init__()
        self.batch_size = batch_size

    def train_dataloader(self):
        return loader(48, self.batch_size, shuffle=True)

    def val_dataloader(self):
        return loader(48, self.batch_size)


class Limited(Language):
    """Its last rank has no memory for more than `most` samples, at one `place` of a step."""

    def __init__(self, most=99, place="forward", error=torch.OutOfMemoryError):
        super().__init__(dropout=0.1)
        self.most, self.place, self.error, self.seen = most, place, error, []
        self.net.layers[1].mlp.register_forward_pre_hook(self.in_block)

    def need_memory(self, place):
        is_last = self.global_rank == self.trainer.world_size - 1
        if is_last and place == self.place and len(self.seen[-1]) > self.most:
            raise self.error("No memory is left.")

    def in_block(self, _, args):
        self.need_memory("forward" if self.training else "validation")
        if args[0].requires_grad:
            args[0].register_hook(lambda _: self.need_memory("backward"))

    def loss(self, batch):
        self.seen.append(batch.cpu())
        return super().loss(batch)

    def on_before_optimizer_step(self, optimizer):
        self.need_memory("optimizer")

    def configure_optimizers(self):
        optimizer, steps = adamw(self), self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class WithOwnData(Limited):
    batch_size = 1
    train_dataloader, val_dataloader = Data.train_dataloader, Data.val_dataloader


def train(run, model, data, finder=None, tune=None, ckpt_path=None, **options):
    """Return all that the fit leaves behind."""
    recorder, files = Recorder(), set(Path().rglob("*"))
    options = {"val_check_interval": 2, "limit_val_batches": 1, "max_steps": 4, **options}
    trainer = run.trainer(callbacks=[recorder, *([finder] if finder else [])], **options)
    if tune is not None:
        size = Tuner(trainer).scale_batch_size(model, datamodule=data, **tune)
        assert size == (data or model).batch_size
    trainer.fit(model, datamodule=data, ckpt_path=ckpt_path)
    run.last_trainer = trainer
    assert set(Path().rglob("*")) == files
    states = trainer.optimizers[0].state.values()
    return recorder.record | {
        "weights": weights_of(model),
        "optimizer": [{name: whole(value) for name, value in own.items()} for own in states],
        "random": [torch.rand(2), torch.rand(2, device=run.device).cpu()],
        "batches": model.seen,
        "progress": [trainer.global_step, trainer.current_epoch, trainer.num_training_batches],
    }


def built(kind=Limited, *args, **options):
    torch.manual_seed(0)
    return kind(*args, **options)


@pytest.mark.both_engines
@pytest.mark.also_simulated
@pytest.mark.parametrize("layout", in_tiers(["2x1", "2x2", "1x2", "1x2c2"], quick=1, in_ci=2))
@pytest.mark.slow_path("for a layer or a custom function")
def test_one_rank_runs_out_anywhere_and_training_is_as_with_that_size(layout):
    def scenario(run):
        expected = train(run, built(), Data(4))
        for place in PLACES:
            data, finder = Data(), BatchSizeFinder(init_val=4, steps_per_trial=2)
            found = train(run, built(Limited, 5, place), data, finder)
            assert (data.batch_size, finder.optimal_batch_size) == (4, 4), place
            assert_identical(found, expected)

    launch(layout, scenario)


@pytest.mark.extended
def test_tuner_narrows_the_size_on_the_module():
    def scenario(run):
        model, search = built(WithOwnData, 5), {"mode": "binsearch", "steps_per_trial": 1}
        found = train(run, model, None, tune=search | {"margin": 0, "init_val": 16})
        assert model.batch_size == 5
        assert_identical(found, train(run, built(), Data(5)))
        assert Tuner(run.trainer()).scale_batch_size(built(WithOwnData, 5), **search) == 4
        assert Tuner(run.trainer()).scale_batch_size(built(WithOwnData), init_val=16) == 24

    launch("2x1", scenario)


@pytest.mark.extended
def test_global_batch_size_allows_its_divisors_and_a_resume_keeps_its_position():
    def scenario(run):
        options, data = {"strategy": {"global_batch_size": 12}, "max_epochs": 2}, Data()
        found = train(run, built(Limited, 5), data, BatchSizeFinder("binsearch", 1), **options)
        assert data.batch_size == 3
        assert_identical(found, train(run, built(), Data(3), **options))
        train(run, built(), Data(3), **options, max_steps=2)
        run.last_trainer.save_checkpoint("half.ckpt")
        options["ckpt_path"] = "half.ckpt"
        found = train(run, built(Limited, 5), Data(), BatchSizeFinder("binsearch", 1), **options)
        assert_identical(found, train(run, built(), Data(3), **options))

    launch("2x1", scenario)


@pytest.mark.extended
def test_validate():
    def scenario(run):
        model, data = built(Limited, 9, "validation"), Data()
        found = run.trainer(callbacks=[BatchSizeFinder()]).validate(model, data, verbose=False)
        assert data.batch_size == 8 and model.training
        other = built()
        assert found == run.trainer().validate(other, Data(8), verbose=False)
        assert_identical(model.seen, other.seen)
        tuner, model = Tuner(run.trainer()), built(Limited, 5, "validation")
        assert tuner.scale_batch_size(model, datamodule=Data(), method="validate") == 4

    launch("2x1", scenario)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("most", "error", "message"),
    [(0, torch.OutOfMemoryError, "not even batch_size=1"), (2, KeyError, "No memory is left")],
)
def test_search_that_fails_raises_on_all_ranks(most, error, message):
    def scenario(run):
        train(run, built(Limited, most, "backward", error), Data(), BatchSizeFinder())

    assert_refused("1x2", scenario, message)


@pytest.mark.simulated
@pytest.mark.both_engines
@pytest.mark.parametrize("layout", in_tiers(["2x1", "2x2"], quick=0, in_ci=1))
def test_device_that_really_runs_out(layout):
    """Limits that are close together make other allocations fail, on one rank and on all."""

    def scenario(run):
        from tests.simulated import device

        def fit(data, finder=None):
            record = train(run, built(), data, finder, strategy={"resident_bytes": 0})
            del run.last_trainer
            gc.collect()
            return record

        fit(Data(5))
        peak, expected = torch.sim.max_memory_allocated(), {}
        for limit in range(3):
            is_limited = limit == 0 or run.rank == limit % run.world_size
            device.set_memory_limit(int(peak * (1.05 + limit / 7)) if is_limited else 2**31)
            data = Data()
            found = fit(data, BatchSizeFinder("binsearch", 2, init_val=4, margin=0.1))
            device.set_memory_limit(2**31)
            expected[limit] = data.batch_size
            assert_identical(found, fit(Data(data.batch_size)))
        assert 4 <= expected[0] < expected[2] < 16, expected
        return expected

    first, *others = launch(layout, scenario)
    assert all(other == first for other in others)
