"""Logged values are those of the global data, with or without `sync_dist`."""

import csv
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, LearningRateFinder, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR
from torchmetrics import MeanMetric, SumMetric

from tests.batch.ragged import LOSSES, Tagger, batches, mean, ragged, small_net
from tests.harness import (
    assert_close,
    assert_matches_reference,
    assert_refused,
    launch,
    warnings_of,
    weights_of,
)
from tests.integrations.test_fabric import launched


class Logging(Tagger):
    def __init__(self, sync_dist=False, **options):
        super().__init__(**options)
        self.rows, self.ids, self.sync_dist = SumMetric(), MeanMetric(), sync_dist

    def log_all(self, prefix, batch, **options):
        (x, y), options = batch, options | {"sync_dist": self.sync_dist}
        logits = self.net(x)
        loss = mean(logits, y)
        values = {
            "loss": loss,
            "number": loss.item(),
            "perplexity": loss.exp(),
            "mixed": LOSSES["two heads and a z-loss"](logits, y),
            "accuracy": (logits.argmax(-1) % 3 == y % 3)[y >= 0].float().mean(),
            "by hand": (y % 2 * (y >= 0)).sum() / (y >= 0).sum(),
            "of rows": x.float().mean(),
            "constant": 0.1,
        }
        self.log_dict({f"{prefix} {name}": value for name, value in values.items()}, **options)
        self.log(f"{prefix} weighted", loss, batch_size=int((y >= 0).sum()), **options)
        self.log(f"{prefix} labels", (y >= 0).sum().float(), reduce_fx="sum", **options)
        self.log(f"{prefix} largest", logits.max(), reduce_fx=torch.max, **options)
        return loss

    def training_step(self, batch, batch_idx):
        self.rows.update(torch.ones(len(batch[0]), device=self.device))
        self.log("rows", self.rows, on_step=False, on_epoch=True)
        self.ids(batch[0].float())
        self.log("ids", self.ids, on_step=True, on_epoch=True)
        self.log_all("step", batch)
        self.log_all("both", batch, on_epoch=True)
        loss = super().training_step(batch, batch_idx)
        self.log("after backward", loss, on_epoch=True)
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("in a hook", batch[0].float().mean(), on_epoch=True, sync_dist=self.sync_dist)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log_all("val", batch)
        self.firsts += batch[0][:, 0].float()

    def on_validation_epoch_start(self):
        self.firsts = []

    def on_validation_epoch_end(self):
        self.log("of own rows", torch.stack(self.firsts).mean(), sync_dist=self.sync_dist)


class Reads(Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, trainer, module, outputs, *_):
        metrics = trainer.callback_metrics.items()
        self.seen.append({name: value.cpu() for name, value in metrics if "hook" not in name})
        self.seen += [outputs["loss"].cpu()] if module.automatic_optimization else []


def rows_of(logger):
    with open(Path(logger.log_dir) / "metrics.csv") as file:
        return [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]


@pytest.mark.both_engines
@pytest.mark.one_engine_will_do
@pytest.mark.also_simulated
@pytest.mark.every_layout
@pytest.mark.parametrize("layout", ["2x2", "3x1"])
def test_what_callbacks_and_loggers_get(layout):
    def fitted(run, name, model):
        reads, logger = Reads(), CSVLogger(".", f"{run.layout} {name}", version=0)
        trainer = run.trainer(callbacks=[reads], logger=logger, log_every_n_steps=1, max_epochs=2)
        validation = [batches(run, ragged(samples)) for samples in (13, 20)]
        model.firsts = []
        messages = warnings_of(lambda: trainer.fit(model, batches(run, ragged()), validation))
        assert not any("sync_dist" in message for message in messages)
        trainer.strategy.barrier()
        final = {name: value.cpu() for name, value in trainer.callback_metrics.items()}
        return reads.seen, rows_of(logger), final

    def scenario(run):
        automatic, manual = Logging(), Logging(sync_dist=True, backward=Tagger.manual_backward)
        return fitted(run, "automatic", automatic), fitted(run, "manual", manual)

    assert_matches_reference(layout, scenario)


@pytest.mark.parametrize("monitor", ["val", "of step", "of epoch", "hook"])
def test_plateau_checkpoint_and_early_stopping_go_by_the_global_data(monitor):
    """Rank 0's own values fall and rank 1's rise, while their mean falls and then rises."""

    class Steered(Tagger):
        def score(self, batch):
            epoch, sign = self.current_epoch, 1 - 2 * (batch[0][:, 0] % 2)
            return ((epoch - 2) ** 2 - 20.0 * epoch * sign).mean()

        def training_step(self, batch, batch_idx):
            self.own = self.score(batch)
            self.log("of step", self.own)
            self.log("of epoch", self.own, on_step=False, on_epoch=True)
            return self.loss(batch)

        def validation_step(self, batch, batch_idx):
            self.log("val", self.score(batch))

        def on_train_epoch_end(self):
            self.log("hook", self.own)

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": monitor}

    def scenario(run):
        data, model = ragged(6, ()), Steered()
        for index, (x, _) in enumerate(data):
            x[0] = index
        best = ModelCheckpoint(str(run.layout), "{epoch}", monitor=monitor)
        callbacks = [best, EarlyStopping(monitor, patience=2)]
        trainer = run.trainer(callbacks=callbacks, enable_checkpointing=True, max_epochs=9)
        trainer.fit(model, batches(run, data), batches(run, data))
        assert (Path(best.best_model_path).name, trainer.current_epoch) == ("epoch=2.ckpt", 5)
        return weights_of(model), trainer.optimizers[0].param_groups[0]["lr"]

    assert assert_matches_reference("2x1", scenario)[1] == 0.025


def test_learning_rate_finder():
    def scenario(run):
        model, finder = Tagger(), LearningRateFinder(1e-3, 1, 14, update_attr=False)
        run.trainer(callbacks=[finder], max_steps=20).fit(model, batches(run, ragged()))
        return finder.optimal_lr.results["loss"]

    assert_matches_reference("2x1", scenario)


def test_key_that_one_rank_logs_and_a_total_that_is_global_already():
    class Lopsided(Tagger):
        def training_step(self, batch, batch_idx):
            if self.global_rank == 1:
                self.log("here", 2.0, sync_dist=True)
                self.log("there", 3.0, on_epoch=True)
            self.log("rank", float(self.global_rank), rank_zero_only=True)
            return self.loss(batch)

        def on_train_epoch_end(self):
            self.log("total", 7.0, reduce_fx="sum")
            self.log("each", 7.0, reduce_fx="sum", sync_dist=True)

    def scenario(run):
        trainer = run.trainer()
        trainer.fit(Lopsided(), batches(run, ragged(12)))
        return {name: float(value) for name, value in trainer.callback_metrics.items()}

    for rank, found in enumerate(launch("2x1", scenario)):
        theres = dict.fromkeys(["there", "there_step", "there_epoch"], 3.0)
        assert_close(found, {"here": 2.0, "rank": float(rank), "total": 7.0, "each": 14.0} | theres)


def test_count_of_tokens_and_means_with_another_reduction():
    class Counting(Tagger):
        def training_step(self, batch, batch_idx):
            loss, options = self.loss(batch), {"on_step": False, "on_epoch": True}
            self.log("tokens", (batch[1] >= 0).sum().float(), **options)
            self.log("added", loss.data, reduce_fx="sum", **options)
            self.log("worst", loss, reduce_fx="max", **options)
            return loss

    def scenario(run):
        trainer = run.trainer()
        trainer.fit(Counting(), batches(run, ragged()))
        return dict(trainer.callback_metrics)

    assert_matches_reference("2x1", scenario)


def test_learning_rates_that_come_apart_are_refused():
    def scenario(run, is_global=False):
        fabric, net = launched(run), small_net()
        net, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), 0.1))
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.7, patience=0)
        for x, y in fabric.setup_dataloaders(batches(run, ragged(48, ()))):
            fabric.backward(loss := mean(net(x), y))
            optimizer.step()
            scheduler.step(fabric.all_reduce(loss.detach()) if is_global else loss.item())
        return weights_of(net)

    assert_refused("2x1", scenario, "The learning rate has become", "fabric.all_reduce")
    assert_matches_reference("2x1", lambda run: scenario(run, is_global=True))


def test_optimizer_settings_that_differ_are_refused():
    class Searched(Tagger):
        def configure_optimizers(self):
            lr = 0.1 + (self.global_rank == 1) * (self.differs == "lr")
            optimizer = torch.optim.SGD(self.parameters(), lr)
            return [optimizer], [StepLR(optimizer, 1 + self.global_rank)]

    def fit(differs):
        def scenario(run):
            model = Searched()
            model.differs = differs
            run.trainer().fit(model, batches(run, ragged()))

        return scenario

    def by_fabric(run):
        net = small_net()
        launched(run).setup(net, torch.optim.Adam(net.parameters(), betas=(0.9, run.rank / 2)))

    assert_refused("1x2", fit("lr"), "param_groups[0].lr is 0.1 on rank 0 and 1.1 on rank 1")
    assert_refused("2x1", fit("schedule"), "schedulers[0].step_size is 1 on rank 0 and 2 on")
    assert_refused("2x1", by_fabric, "betas[1] is 0.0 on rank 0", "Seed")
