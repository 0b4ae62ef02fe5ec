"""Batches, randomness and what is logged."""

import csv
import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, ModelSummary
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset
from torchmetrics import CatMetric, MetricCollection, SumMetric

from tests.harness import (
    LAYOUTS,
    assert_identical,
    assert_matches_reference,
    assert_refused,
    launch,
    whole,
)
from tests.models import MLP, WIDTH, Attention, Language, Regression, numbered, tokens

pytestmark = pytest.mark.both_engines


class Augmented(Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(()), random.random(), np.random.rand()] * 6).float()


class Remembers(Regression):
    def __init__(self):
        super().__init__(MLP(), lambda model: torch.optim.SGD(model.parameters(), 1e-4))
        self.batches = []

    def on_train_batch_start(self, batch, batch_idx):
        self.batches.append(batch.cpu())

    def on_train_epoch_end(self):
        if self.draws_on_rank_zero and self.global_rank == 0:
            torch.rand(3), random.random()


@pytest.mark.parametrize(("workers", "seeded"), [(0, False), (1, False), (1, True)])
@pytest.mark.one_engine_will_do
def test_peers_get_the_same_shuffled_and_augmented_batches(workers, seeded):
    def scenario(run):
        torch.manual_seed(run.rank)
        random.seed(run.rank)
        np.random.seed(run.rank)
        if seeded:
            seed_everything(3, workers=True)
        model = Remembers()
        model.draws_on_rank_zero = bool(workers)
        run.trainer(max_epochs=2).fit(model, run.loader(Augmented(), num_workers=workers))
        return torch.cat(model.batches)

    a, a_peer, b, b_peer = launch("2x2", scenario)
    assert_identical((a, b), (a_peer, b_peer))
    assert sorted(torch.cat([a[:12, 0], b[:12, 0]]).tolist()) == list(range(24))
    assert len(torch.cat([a[:, 1], b[:, 1]]).unique()) == 48


class ByGlobalRank(IterableDataset):
    def __iter__(self):
        yield from tokens()[torch.distributed.get_rank() :: 4]


@pytest.mark.parametrize("source", ["sampler", "iterable"])
@pytest.mark.one_engine_will_do
def test_data_divided_by_global_rank_is_caught_on_the_first_batch(source):
    class Untouched(Language):
        def training_step(self, batch, batch_idx):
            raise AssertionError("the step ran")

        def train_dataloader(self):
            if source == "iterable":
                return DataLoader(ByGlobalRank(), 2)
            return DataLoader(tokens(), 2, sampler=DistributedSampler(tokens()))

    assert_refused(
        "2x2", lambda run: run.trainer().fit(Untouched()), "different batches", "sampler_kwargs"
    )


@pytest.mark.one_engine_will_do
@pytest.mark.also_simulated
def test_dropout_agrees_among_peers_and_differs_between_their_parts():
    class DrawsOnRankZero(Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.is_global_zero:
                torch.rand(5, device=trainer.strategy.root_device)

    def scenario(run):
        torch.manual_seed(run.rank)
        masks = {"whole": [], "split": []}

        class Noted(nn.Dropout):  # With a hook, the block would not run split.
            def forward(self, x):
                output = super().forward(x)
                masks["whole" if x.shape[-1] == WIDTH else "split"].append((output == 0).cpu())
                return output

        class Watch(Callback):
            def on_train_start(self, *_):
                masks.update(whole=[], split=[])

        model = Language(attn=partial(Attention, dropout=0.3), mlp=lambda: MLP(between=Noted()))
        for layer in model.net.layers:
            layer.drop = Noted()
        record = run.fit(model, tokens(), callbacks=[DrawsOnRankZero(), Watch()])
        return record, {kind: torch.stack(found).float() for kind, found in masks.items()}

    (record, masks), (peer_record, peer_masks) = launch("1x2", scenario)
    assert_identical(record, peer_record)
    assert_identical(masks, peer_masks)
    split, peer_split = masks["split"].split(21, -1)
    for a, b in ((split, peer_split), (split[:-1], split[1:]), (split[:-2], split[2:])):
        assert 0.47 < (a == b).float().mean() < 0.53


@pytest.mark.one_engine_will_do
def test_random_numbers_on_whole_activations_are_those_of_one_device():
    assert_matches_reference(
        "1x2", lambda run: run.fit(Language(dropout=0.3), tokens(), max_epochs=2)
    )


class Counts(Language):
    def __init__(self):
        super().__init__()
        self.metrics = MetricCollection({"total": SumMetric()}).clone(prefix="val_")

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        ids = batch[:, 0].float()
        self.metrics.update(ids)
        self.unlisted[0].to(self.device).update(ids)
        self.rows.append(ids)
        self.log_dict(self.metrics)
        self.log("val_count", float(len(batch)), sync_dist=True, reduce_fx="sum")
        self.log("val_most", ids.max(), sync_dist=True, reduce_fx="max")
        self.log("val_mean", ids.mean(), sync_dist=True, on_step=True, on_epoch=True)
        self.in_step.append(self.all_gather(ids).flatten())

    def on_validation_epoch_start(self):
        self.in_step, self.rows, self.unlisted = [], [], [CatMetric()]

    def on_validation_epoch_end(self):
        found = self.all_gather(torch.cat(self.rows)), self.unlisted[0].clone().compute()
        self.gathered = [whole(ids).flatten().sort().values for ids in found]


@pytest.mark.parametrize("layout", [*LAYOUTS, "3x1"])
@pytest.mark.every_layout
def test_each_sample_counts_once_for_any_dataset_size(layout):
    def scenario(run):
        model, results = Counts(), []
        for samples, batch in ((24, 12), (13, 12), (29, 6), (7, run.dp), (1, 12), (2, 12)):
            loader = run.loader(numbered(samples), shuffle=False, global_batch=batch)
            (logged,) = run.trainer().validate(model, loader, verbose=False)
            assert logged["val_count"] == samples
            assert logged["val_total"] == sum(range(samples))
            assert all(ids.tolist() == list(range(samples)) for ids in model.gathered)
            if run.rank == 0:
                assert sorted(torch.cat(model.in_step).tolist()) == list(range(samples))
            results.append(logged)
        return results

    assert_matches_reference(layout, scenario)


@pytest.mark.one_engine_will_do
def test_callbacks_and_loggers(capfd):
    class Worsens(Language):
        def on_validation_epoch_end(self):
            self.log("score", [3.0, 1.0, 2.0, 2.5, 0.0][self.current_epoch], sync_dist=True)

    class Summary(ModelSummary):
        def summarize(self, _, total, trainable, *args, **kwargs):
            print(f"parameters: {total} {trainable}")

    def scenario(run):
        model = Worsens()
        model.example_input_array = tokens(2)
        model.net.norm.requires_grad_(False)
        best = ModelCheckpoint("saved", "{epoch}", monitor="score", save_top_k=2)
        callbacks = [EarlyStopping("score", patience=2), best, Summary()]
        shown = {
            "enable_progress_bar": True,
            "enable_checkpointing": True,
            "enable_model_summary": True,
        }
        logged = {"logger": CSVLogger("logs"), "max_epochs": 5, "num_sanity_val_steps": 0}
        run.fit(model, tokens(12), tokens(12), callbacks, **shown, **logged)
        return run.last_trainer.current_epoch, Path(best.best_model_path).name

    assert launch("2x2", scenario) == [(4, "epoch=1.ckpt")] * 4
    assert sorted(path.name for path in Path("saved").iterdir()) == ["epoch=1.ckpt", "epoch=2.ckpt"]
    with open("logs/lightning_logs/version_0/metrics.csv") as file:
        assert [float(row["score"]) for row in csv.DictReader(file)] == [3.0, 1.0, 2.0, 2.5]
    total = sum(parameter.numel() for parameter in Language().parameters())
    output = capfd.readouterr().out
    assert f"parameters: {total} {total - 2 * WIDTH}" in output
    assert "Epoch 3" in output


@pytest.mark.parametrize("layout", ["1x1", *LAYOUTS, "3x1"])
@pytest.mark.every_layout
@pytest.mark.also_simulated
def test_predictions_come_once_and_in_order(layout):
    def scenario(run):
        model, results = Language(), []
        for samples in (23, 5, 1):
            trainer = run.trainer()
            batches = trainer.predict(model, DataLoader(tokens(samples), 4))
            results.append(trainer.strategy.gather_predictions(batches) if run.layout else batches)
        return results

    assert_matches_reference(layout, scenario)
