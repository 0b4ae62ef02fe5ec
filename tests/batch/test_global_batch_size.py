"""With `global_batch_size`, any layout trains as stock Lightning does on one batch of that size."""

import pytest
import torch
from lightning.pytorch.callbacks import (
    EarlyStopping,
    EMAWeightAveraging,
    GradientAccumulationScheduler,
    LambdaCallback,
    LearningRateMonitor,
    ModelCheckpoint,
)
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader, IterableDataset
from transformers import LlamaConfig, LlamaForCausalLM

from lightning_sharded import Sharded2DStrategy
from lightning_sharded.fabric import Sharded2DStrategy as FabricStrategy
from tests.batch.ragged import LOSSES, Tagger, mean, ragged
from tests.harness import (
    ENGINES,
    assert_close,
    assert_matches_reference,
    in_tiers,
    launch,
    reference,
    warnings_of,
    weights_of,
)
from tests.models import VOCABULARY

SIZE = 24
# Three steps and a short one. On one rank, the first and the third micro-batch have no label.
ROWS = ragged(3 * SIZE + 7, empty=(0, 1, 4, 5, 7, 30))


class Curve(Logger):
    name, version = "curve", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append({**metrics, "step": step})

    def log_hyperparams(self, *_, **__):
        pass


class Model(Tagger):
    frequency = 1

    def loss(self, batch):
        if isinstance(batch, dict):
            batch = [torch.cat(pair) for pair in zip(batch["a"], batch["b"], strict=True)]
        return super().loss(batch)

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, on_epoch=not isinstance(batch, dict))
        self.log("lr", self.optimizers().param_groups[0]["lr"])
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val", self.loss(batch))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.5, momentum=0.9)
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, max(steps, 5))
        return [optimizer], [
            {"scheduler": schedule, "interval": "step", "frequency": self.frequency}
        ]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(ROWS)


def trainer_for(run, size=SIZE, strategy=None, **options):
    options = {"max_epochs": 2, "log_every_n_steps": 1, "num_sanity_val_steps": 0} | options
    return run.trainer({"global_batch_size": size} | (strategy or {}), logger=Curve(), **options)


def loader(run, data=ROWS, size=SIZE, own=2, **options):
    return DataLoader(data, size if run.layout is None else own, **options)


def fit(run, train=None, model=None, ckpt_path=None, **options):
    torch.manual_seed(0)
    model, trainer = model or Model(), trainer_for(run, **options)
    validation = DataLoader(ROWS[8:20], 12 // run.dp)
    trainer.fit(model, loader(run) if train is None else train, validation, ckpt_path=ckpt_path)
    assert trainer.accumulate_grad_batches == 1
    rows = trainer.strategy.broadcast(trainer.logger.rows)
    return {"curve": rows, "weights": weights_of(model)}


@pytest.mark.parametrize("layout", in_tiers(["3x1", "1x1", "4x1", "2x1", "2x2"], 2, 3))
def test_one_curve_on_any_layout(layout):
    def scenario(run):
        return [fit(run), fit(run, loader(run, drop_last=True), val_check_interval=2)]

    plain, dropped = assert_matches_reference(layout, scenario)
    assert [sum("loss_step" in row for row in run["curve"]) for run in (plain, dropped)] == [8, 6]


@pytest.mark.parametrize("layout", in_tiers(["2x1", "3x1", "1x1"], 0, 1))
def test_limits_intervals_and_loaders(layout):
    def scenario(run):
        def two(**options):
            a, b = loader(run, ROWS, 12, 1, **options), loader(run, ROWS[:30], 12, 1, **options)
            return {"a": a, "b": b}

        skipping, sizes = Model(), iter([2, 4])
        skipping.frequency = 2
        reloading = Model()
        reloading.train_dataloader = lambda: loader(run, own=next(sizes))
        trainer = trainer_for(run, reload_dataloaders_every_n_epochs=1, limit_val_batches=0)
        trainer.fit(reloading)
        return [
            weights_of(reloading),
            fit(run, model=skipping, val_check_interval=0.5, log_every_n_steps=2),
            fit(run, val_check_interval=3, check_val_every_n_epoch=None, max_steps=7),
            fit(run, limit_train_batches=2),
            fit(run, limit_train_batches=0.8),
            fit(run, loader(run, Stream())),
            fit(run, loader(run, Stream(), drop_last=True)),
            fit(run, loader(run, Stream()), limit_train_batches=2),
            fit(run, two(drop_last=True)),
            fit(run, strategy={"loss_weight": lambda batch: (batch[1] >= 0).sum()}),
        ]

    assert_matches_reference(layout, scenario)


@pytest.mark.parametrize("layout", in_tiers(["2x1", "4x1"], 1, 1))
def test_gradients_that_wait_for_the_end_of_the_window(layout):
    def scenario(run):
        options = [{"resident_bytes": "1GB", "engine": engine} for engine in ENGINES]
        options += [{"replicate_size": 2}, {"cpu_offload": True, "resident_bytes": 5000}]
        return [fit(run, strategy=each, max_epochs=1, gradient_clip_val=0.3) for each in options]

    assert_matches_reference(layout, scenario)


EXACT = (
    "smoothed,class weights,scaled,mean of two,masked sum,clamped count,reciprocal,guarded,"
    "divided first,selected,chunks,fused,each row's own mean,unknown,sum,sums,nanmean"
).split(",")


@pytest.mark.parametrize("layout", in_tiers(["2x1", "1x1"], 0, 1))
def test_kinds_of_loss(layout):
    def scenario(run):
        def trained(loss):
            torch.manual_seed(0)
            model = Tagger(loss)
            said = warnings_of(lambda: trainer_for(run, max_epochs=1).fit(model, loader(run)))
            assert not [text for text in said if "accumulated exactly" in text]
            return weights_of(model)

        return {name: trained(LOSSES[name]) for name in EXACT}

    assert_matches_reference(layout, scenario)


@pytest.mark.extended
@pytest.mark.parametrize("engine", ENGINES)
def test_hugging_face_loss(engine):
    class Llama(Model):
        def __init__(self):
            super().__init__()
            sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
            config = LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=1, **sizes)
            self.net = LlamaForCausalLM(config)

        def loss(self, batch):
            return self.net(input_ids=batch[0], labels=batch[1]).loss

    assert_matches_reference(
        "2x1", lambda run: fit(run, model=Llama(), max_epochs=1, strategy={"engine": engine})
    )


@pytest.mark.extended
def test_weight_penalty_and_other_logged_values():
    class Penalized(Model):
        def training_step(self, batch, batch_idx):
            x, y = batch
            loss = super().training_step(batch, batch_idx)
            self.log("labels", (y >= 0).sum().float(), reduce_fx="sum", on_epoch=True)
            self.log("as a number", loss.item(), sync_dist=True)
            self.log("two terms", loss + x.float().mean())
            return 0.1 * self.net[1].weight.square().mean() + loss

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.log("output", outputs["loss"])

    assert_matches_reference("2x1", lambda run: fit(run, model=Penalized()))


def test_loss_that_cannot_be_accumulated_exactly_warns():
    def scenario(run):
        model = Tagger(lambda z, y: mean(z, y) + z.square().mean())
        return warnings_of(lambda: trainer_for(run).fit(model, loader(run)))

    assert sum("cannot be accumulated exactly" in text for text in launch("1x1", scenario)[0]) == 1


def test_callbacks_see_whole_steps():
    def stop(trainer, *_):
        trainer.should_stop |= trainer.global_step == 1

    def scenario(run):
        early = EarlyStopping("val", min_delta=9, patience=1)
        return [
            fit(run, callbacks=LambdaCallback(on_train_batch_start=stop)),
            fit(run, callbacks=early, val_check_interval=2, min_steps=7),
            fit(run, callbacks=[LearningRateMonitor(), EMAWeightAveraging(decay=0.6)]),
        ]

    assert_matches_reference("2x1", scenario)


def test_scaler_keeps_a_step_whose_last_micro_batch_returns_none():
    class Skipping(Tagger):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) if (batch[1] >= 0).any() else None

    def scenario(run):
        model, scaler = Skipping(), torch.amp.GradScaler(run.device.type, init_scale=256)
        trainer = trainer_for(run, plugins=MixedPrecision("16-mixed", run.device.type, scaler))
        trainer.fit(model, loader(run, ragged(2 * SIZE, empty=(0, 1, 22, 23))))
        return weights_of(model)

    assert_matches_reference("1x1", scenario, tolerance=1e-3)  # fp16 rounds by 5e-4.


def stop_at(path, step, micro_batches=0):
    """Saves so many micro-batches after that step, and stops."""

    def save(trainer, module, outputs, batch, batch_idx):
        size = trainer.accumulate_grad_batches
        if trainer.global_step == step and (batch_idx + 1) % size == micro_batches:
            trainer.save_checkpoint(path)
            trainer.should_stop = True

    return LambdaCallback(on_train_batch_end=save)


@pytest.mark.parametrize("several", in_tiers([False, True], 1))
def test_restarts_at_other_sizes(tmp_path, several):
    def data(run):
        if not several:
            return run.loader(ROWS, global_batch=2 * run.dp if run.layout else SIZE)
        return {"a": loader(run, ROWS, 12, 1, drop_last=True), "b": loader(run, ROWS[:24], 12, 1)}

    def curve(result):
        rows = [row for row in result["curve"] if "lr" in row]
        return {row["step"]: row.get("loss_step", row.get("loss")) for row in rows}

    one, two = tmp_path / "one.ckpt", tmp_path / "two.ckpt"
    saved = tmp_path / "saved"
    first = launch("4x1", lambda run: fit(run, data(run), callbacks=stop_at(one, 1)))[0]
    second = launch(
        "3x1", lambda run: fit(run, data(run), ckpt_path=one, callbacks=stop_at(two, 2, 3))
    )[0]
    saver = ModelCheckpoint(saved, "{step}", every_n_train_steps=2, save_top_k=-1)
    options = {"callbacks": saver, "enable_checkpointing": True}
    third = launch("1x2", lambda run: fit(run, data(run), ckpt_path=two, **options))[0]
    expected = reference(lambda run: fit(run, data(run)))
    assert_close(curve(first) | curve(second) | curve(third), curve(expected))
    assert_close(third["weights"], expected["weights"])
    steps = range(4, len(curve(expected)) + 1, 2)
    assert {path.name for path in saved.iterdir()} == {f"step={step}.ckpt" for step in steps}


@pytest.mark.extended
def test_resume_from_another_global_batch(tmp_path):
    """The rest of the epoch is cut into whole steps from where it stands, and a short last one."""
    path, model = tmp_path / "plain.ckpt", lambda: Tagger(mean)

    def before(run):
        trainer = run.trainer(accumulate_grad_batches=3, callbacks=stop_at(path, 1, 1))
        trainer.fit(model(), DataLoader(ROWS, 5))

    def after(run):
        trainer, module = trainer_for(run, max_epochs=1), model()
        said = warnings_of(lambda: trainer.fit(module, loader(run), ckpt_path=path))
        return weights_of(module), trainer.global_step, said

    def alone(run):
        module = model()
        cuts = [(0, 5), (5, 10), (10, 15), (15, 39), (39, 63), (63, 79)]
        optimizer = module.configure_optimizers()
        for index, (start, stop) in enumerate(cuts):
            batch = next(iter(DataLoader(ROWS[start:stop], SIZE)))
            (module.loss(batch) / (3 if index < 3 else 1)).backward()
            if index >= 2:
                optimizer.step()
                optimizer.zero_grad()
        return weights_of(module)

    launch("1x1", before)
    weights, steps, said = launch("3x1", after)[0]
    assert_close(weights, reference(alone))
    assert steps == 4
    assert any("was 15 samples" in text and "global_batch_size=15" in text for text in said)


def test_second_fit_and_refusals():
    def scenario(run):
        def refusal(train=None, model=None, **options):
            with pytest.raises(ValueError) as error:
                fit(run, train, model, **options)
            return str(error.value)

        class Iterating(Model):
            def training_step(self, dataloader_iter):
                return self.loss(next(dataloader_iter)[0])

        searching = Model()
        searching.configure_optimizers = lambda: torch.optim.LBFGS(searching.parameters())
        model, trainer = Tagger(), trainer_for(run, max_epochs=1)
        trainer.fit(model, loader(run))
        trainer.fit_loop.max_epochs = 2
        trainer.fit(model, loader(run, own=3))
        assert trainer.global_step == 8
        return [
            refusal(loader(run, own=5)),
            refusal(accumulate_grad_batches=2),
            refusal(callbacks=GradientAccumulationScheduler({1: 2})),
            refusal(model=Tagger(backward=lambda module, loss: module.manual_backward(loss))),
            refusal(DataLoader(ROWS, batch_sampler=[[0], [1, 2]])),
            refusal({"a": loader(run), "b": loader(run, ROWS[:30])}),
            refusal(val_check_interval=5),
            refusal(loader(run, own=2 + run.rank)),
            refusal(model=Iterating()),
            refusal(model=searching),
        ]

    phrases = [
        "Use global_batch_size=20 or 30; or batch_size=1, 2, 3, 4, 6 or 12.",
        "which needs 6 here",
        "GradientAccumulationScheduler",
        "needs automatic optimization",
        "shows none",
        "drop_last=True",
        "an epoch has only 4",
        "batch_size[0] is 2 on rank 0 and 3 on rank 1",
        "dataloader_iter",
        "only the last of the 6 micro-batches",
    ]
    for messages in launch("2x1", scenario):
        for phrase, message in zip(phrases, messages, strict=True):
            assert phrase in message


def test_refused_by_the_constructor():
    for size in (0, 2.5, True, "many"):
        with pytest.raises(ValueError, match=r"global_batch_size=.* is not a size"):
            Sharded2DStrategy(global_batch_size=size)
    with pytest.raises(ValueError, match="under Fabric your loop decides"):
        FabricStrategy(global_batch_size=8)
