"""A run resumes on any layout, and goes on as the reference does."""

from functools import partial

import pytest
import torch
from lightning.pytorch import Callback, LightningDataModule, seed_everything
from lightning.pytorch.callbacks import (
    BaseFinetuning,
    EMAWeightAveraging,
    LambdaCallback,
    ModelCheckpoint,
)
from lightning.pytorch.plugins import MixedPrecision
from torch import nn, optim
from torch.utils.data import DataLoader, SubsetRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_sharded import load_full_checkpoint
from tests.harness import (
    assert_close,
    assert_identical,
    assert_matches_reference,
    assert_refused,
    launch,
    reference,
    warnings_of,
    weights_of,
    whole,
)
from tests.models import (
    MLP,
    Attention,
    Language,
    adamw,
    grouped_with_schedule,
    numbered,
    sgd,
    tokens,
)
from tests.saving import Everything, save_after

pytestmark = pytest.mark.both_engines


@pytest.mark.one_engine_will_do
def test_chain_of_layouts_follows_the_reference():
    def leg(run, number):
        torch.manual_seed(number)
        start = f"{number - 1}.ckpt" if number else None
        model = Language(grouped_with_schedule)
        return save_after(run, model, 3 * number + 3, f"{number}.ckpt", ckpt_path=start)

    layouts = ("2x2", "4x1", "1x2", "3x1", "1x1")
    legs = [launch(layout, partial(leg, number=n))[0] for n, layout in enumerate(layouts)]
    expected = reference(lambda run: save_after(run, Language(grouped_with_schedule), 15))
    assert_close([loss for each in legs for loss in each["losses"]], expected["losses"])
    assert_close([grad for each in legs for grad in each["grads"]], expected["grads"])
    assert_close(legs[-1]["weights"], expected["weights"])


class Counter(Callback):
    count = 0

    def on_train_batch_end(self, *_):
        self.count += 1

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state_dict):
        self.count = state_dict["count"]


class CountingData(LightningDataModule):
    def __init__(self, run):
        super().__init__()
        self.run, self.mark = run, "new"

    def train_dataloader(self):
        return self.run.loader(tokens())

    def state_dict(self):
        return {"mark": "saved"}

    def load_state_dict(self, state_dict):
        self.mark = state_dict["mark"]


@pytest.mark.also_simulated
def test_everything_returns_and_edits_apply():
    def first(run):
        trainer = run.trainer(callbacks=[Counter()])
        trainer.fit(Everything(), CountingData(run))
        trainer.save_checkpoint(f"{bool(run.layout)}.ckpt")

    def second(run):
        torch.manual_seed(9)
        model, counter, data = Everything("second"), Counter(), CountingData(run)
        trainer = run.trainer(callbacks=[counter], max_epochs=2)
        trainer.fit(model, data, ckpt_path=f"{bool(run.layout)}.ckpt")
        assert (counter.count, data.mark, trainer.global_step) == (8, "saved", 16)
        groups = [g for optimizer in trainer.optimizers for g in optimizer.param_groups]
        settings = [{k: v for k, v in group.items() if k != "params"} for group in groups]
        return (weights_of(model), whole(model.extra["copy"]), model.extra["number"]), settings

    launch("2x2", first)
    reference(first)
    (found, settings), (expected, expected_settings) = launch("3x1", second)[1], reference(second)
    assert_close(found, expected)
    assert settings == expected_settings
    assert (settings[0]["tag"], settings[0]["initial_lr"], settings[2]["lr"]) == (
        "first",
        1e-2,
        0.05,
    )
    assert load_full_checkpoint("True.ckpt")["hyper_parameters"] == {"note": "first"}


@pytest.mark.one_engine_will_do
def test_loss_scale_returns():
    def scenario(run, scale, **options):
        plugin = MixedPrecision(
            "16-mixed", run.device.type, torch.amp.GradScaler(run.device.type, scale)
        )
        save_after(run, Language(), plugins=[plugin], **options)
        return plugin.scaler.get_scale()

    launch("2x1", partial(scenario, scale=64.0, steps=1))
    assert launch("1x2", partial(scenario, scale=8.0, steps=2, ckpt_path="saved.ckpt")) == [64, 64]


class SavesAlways(Callback):
    def on_train_start(self, trainer, module):
        trainer.save_checkpoint("start.ckpt")

    def on_train_batch_end(self, trainer, *_):
        trainer.save_checkpoint(f"batch{trainer.global_step}.ckpt")

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            trainer.save_checkpoint(f"validation{trainer.global_step}.ckpt")


class Planned(Language):
    def configure_optimizers(self):
        optimizer = adamw(self)
        steps = self.trainer.estimated_stepping_batches  # builds the loader before the restore
        schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


@pytest.mark.parametrize("layout", ["2x2", "2x1"])
@pytest.mark.every_layout
def test_resume_on_the_same_layout_is_bit_exact_and_saving_changes_nothing(layout):
    workers = 1 if layout == "2x1" else 0

    def train(run, callbacks=(), ckpt_path=None):
        torch.manual_seed(run.rank + (100 if ckpt_path else 0))
        model = Planned(
            attn=partial(Attention, dropout=0.2), mlp=lambda: MLP(between=nn.Dropout()), dropout=0.2
        )
        trainer = run.trainer(
            max_epochs=3, val_check_interval=2, callbacks=list(callbacks), enable_checkpointing=True
        )
        loaders = run.loader(tokens(47), num_workers=workers), run.loader(tokens(12), shuffle=False)
        trainer.fit(model, *loaders, ckpt_path=ckpt_path)
        assert trainer.global_step == 12, ckpt_path
        return weights_of(model)

    def scenario(run):
        at_epoch_end = ModelCheckpoint(".", "{epoch}", save_top_k=-1, save_on_train_epoch_end=True)
        expected = train(run)
        assert_identical(train(run, [SavesAlways(), at_epoch_end]), expected)
        points = ("start", "batch5", "batch6", "validation6", "batch8", "validation8", "epoch=1")
        for point in points if run.tp == 1 else points[2:5]:
            found = train(run, ckpt_path=f"{point}.ckpt")
            torch.testing.assert_close(found, expected, atol=0, rtol=0, msg=point)

    launch(layout, scenario)


class Seen(Language):
    def on_train_start(self):
        self.seen = {}

    def on_train_batch_start(self, batch, batch_idx):
        self.seen.setdefault(self.current_epoch, []).extend(batch[:, 0].tolist())

    def loss(self, batch):
        return super().loss(batch % 37)


def samples_seen(layout, loader, ckpt_path=None, **options):
    """By epoch over all data-parallel ranks, and rank 0's warnings."""

    def scenario(run):
        seed_everything(5 if ckpt_path else 4)
        model, trainer = Seen(), run.trainer(**{"max_epochs": 2} | options)
        messages = warnings_of(lambda: trainer.fit(model, loader(), ckpt_path=ckpt_path))
        trainer.save_checkpoint("position.ckpt")
        return model.seen if run.rank % run.tp == 0 else {}, messages

    results = launch(layout, scenario)
    epochs = {0: [], 1: []}
    for seen, _ in results:
        for epoch, samples in seen.items():
            epochs[epoch] += samples
    return epochs, [m for m in results[0][1] if "global batch" in m or "epoch" in m]


@pytest.mark.one_engine_will_do
def test_each_sample_is_seen_once_when_dp_changes_in_the_middle_of_an_epoch():
    def loader():
        return DataLoader(numbered(48), 4, shuffle=True)

    first, _ = samples_seen("2x2", loader, max_steps=2)
    second, (warning,) = samples_seen("3x1", loader, "position.ckpt", max_steps=3)
    third, _ = samples_seen("2x1", loader, "position.ckpt")
    assert (len(first[0]), len(second[0])) == (16, 12)
    assert sorted(first[0] + second[0] + third[0]) == sorted(third[1]) == list(range(48))
    assert "was 8 samples and is now 12" in warning


@pytest.mark.one_engine_will_do
def test_random_sampler_of_the_users_own_gives_each_sample_once():
    def loader():
        return DataLoader(numbered(48), 3, sampler=SubsetRandomSampler(range(36)))

    first, _ = samples_seen("2x1", loader, max_steps=2)
    second, _ = samples_seen("3x1", loader, "position.ckpt")
    assert sorted(first[0] + second[0]) == sorted(second[1]) == list(range(36))


@pytest.mark.one_engine_will_do
def test_finished_epoch_stays_finished_when_dp_changes():
    def loader():
        return DataLoader(numbered(48), 4, shuffle=True)

    samples_seen("3x1", loader, max_steps=4)
    epochs, (warning,) = samples_seen("1x2", loader, "position.ckpt")
    assert (epochs[0], sorted(epochs[1])) == ([], list(range(48)))
    assert "global_batch_size=12" in warning


class Stream(torch.utils.data.IterableDataset):
    position = 0

    def __iter__(self):
        rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
        self.position = self.position or rank
        while self.position < 48:
            self.position += size
            yield numbered(48)[self.position - size]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@pytest.mark.parametrize("dataset", [partial(numbered, 48), Stream])
@pytest.mark.one_engine_will_do
def test_stateful_loader_keeps_its_state_for_each_rank(dataset):
    def loader():
        return StatefulDataLoader(dataset(), 4)

    first, _ = samples_seen("2x1", loader, max_steps=2)
    second, messages = samples_seen("2x1", loader, "position.ckpt", max_steps=4)
    seen = first[0] + second[0]
    assert (len(seen), len(set(seen)), messages) == (32, 32, [])
    assert sorted(seen) == sorted(samples_seen("2x1", loader, max_steps=4)[0][0])
    if dataset is Stream:
        with pytest.raises(RuntimeError, match="Finish the epoch at data_parallel_size=2"):
            samples_seen("1x1", loader, "position.ckpt", max_steps=6)
    else:
        third, _ = samples_seen("1x1", loader, "position.ckpt", max_steps=6)
        assert third[0] == list(range(32, 40))


@pytest.mark.one_engine_will_do
def test_stock_checkpoint_in_the_middle_of_an_epoch_warns_once():
    reference(lambda run: save_after(run, Seen(), 2, "stock.ckpt"))
    _, messages = samples_seen("2x1", lambda: DataLoader(tokens(), 6), "stock.ckpt")
    assert len(messages) == 1
    assert "cannot be carried over" in messages[0]


def test_layers_frozen_or_thawed_since():
    def make(frozen):
        model = Language(
            lambda m: optim.SGD([p for p in m.parameters() if p.requires_grad], 0.1, 0.9)
        )
        model.net.layers[frozen].requires_grad_(False)
        return model

    class Switches(Language):
        def on_train_epoch_start(self):
            for index, layer in enumerate(self.net.layers):
                layer.requires_grad_(index != self.current_epoch)

    launch("2x1", lambda run: save_after(run, make(0), 4))
    found = launch("1x2", lambda run: save_after(run, make(1), 8, ckpt_path="saved.ckpt"))[0]
    assert_close(found["weights"], reference(lambda run: save_after(run, Switches(), 8))["weights"])


@pytest.mark.one_engine_will_do
def test_groups_that_a_finetuning_callback_added():
    class Thaw(BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.net.layers[0])

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(module.net.layers[0], optimizer, lr=0.03)

    def scenario(run):
        def make():
            return Language(
                lambda m: optim.SGD([p for p in m.parameters() if p.requires_grad], 0.1, 0.9)
            )

        path = f"{run.layout}.ckpt"
        run.fit(make(), tokens(), callbacks=[Thaw()], max_epochs=2)
        run.last_trainer.save_checkpoint(path)
        model = make()
        model.on_train_start = model.net.layers[0].requires_grad_  # The callback forgets this.
        return run.fit(model, tokens(), callbacks=[Thaw()], max_epochs=3, ckpt_path=path)

    assert_matches_reference("2x2", scenario)


@pytest.mark.one_engine_will_do
def test_trainable_parameters_only():
    class Partial(Language):
        def state_dict(self, *args, **kwargs):
            return {k: v for k, v in super().state_dict(*args, **kwargs).items() if ".1." in k}

    def scenario(run, strict=False):
        path = f"{run.layout}.ckpt"
        models = []
        for _ in range(2):
            torch.manual_seed(0)
            models.append(Partial(adamw))
            models[-1].requires_grad_(False).net.layers[1].requires_grad_()
            models[-1].strict_loading = strict
        if run.layout:
            save_after(run, models[0], 4, path)
        return save_after(run, models[1], 8, path, ckpt_path=path if run.layout else None)[
            "weights"
        ]

    assert len(assert_matches_reference("2x2", scenario)) < 25


@pytest.mark.one_engine_will_do
def test_weights_only_checkpoint_evaluates_and_best_is_found():
    def scenario(run):
        best = ModelCheckpoint(
            str(run.layout), monitor="val_loss", save_weights_only=True, mode="max"
        )
        model = Language()
        run.fit(model, tokens(), tokens(), [best], max_epochs=2, enable_checkpointing=True)
        assert "epoch=0" in best.best_model_path
        loader = run.loader(tokens(), shuffle=False)
        again = run.last_trainer.test(model, loader, ckpt_path="best", verbose=False)
        fresh = run.trainer().test(
            Language(), loader, ckpt_path=best.best_model_path, verbose=False
        )
        assert_close((again, fresh), ([{"test_loss": best.best_model_score.item()}],) * 2)
        return again

    assert_matches_reference("2x2", scenario)


@pytest.mark.parametrize(
    ("make", "phrase"),
    [
        (lambda: Language(mlp=partial(MLP, 44)), "net.layers.0.mlp.gate_proj.weight has the shape"),
        (lambda: Language(layers=3), "The model has net.layers.2"),
        (lambda: Language(layers=1), "The checkpoint has net.layers.1"),
    ],
)
@pytest.mark.one_engine_will_do
def test_checkpoint_of_another_model_is_refused(make, phrase):
    launch("1x1", lambda run: save_after(run, Language(), 1))
    assert_refused("2x1", lambda run: run.fit(make(), tokens(), ckpt_path="saved.ckpt"), phrase)


@pytest.mark.parametrize("on_epoch_end", [True, False])
@pytest.mark.one_engine_will_do
def test_plateau_scheduler_loses_no_step(on_epoch_end):
    class Plateau(Language):
        def on_validation_epoch_end(self):
            self.log("flat", 1.0)

        def configure_optimizers(self):
            optimizer = adamw(self)
            schedule = optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": schedule, "monitor": "flat"}

    def scenario(run, ckpt_path=None):
        each = ModelCheckpoint(".", "{epoch}", save_top_k=-1, save_on_train_epoch_end=on_epoch_end)
        options = {"max_epochs": 4, "enable_checkpointing": True, "ckpt_path": ckpt_path}
        weights = run.fit(Plateau(), tokens(24), tokens(12), [each], **options)["weights"]
        return weights, run.last_trainer.optimizers[0].param_groups[0]["lr"]

    expected = launch("2x1", scenario)[0]
    assert expected[1] == 1e-2 / 8
    assert_close(launch("1x2", partial(scenario, ckpt_path="epoch=1.ckpt"))[0], expected)


def test_training_goes_on_from_the_current_weights_and_not_their_average():
    def scenario(run, **options):
        callbacks = [EMAWeightAveraging(decay=0.6), ModelCheckpoint(run.layout or "one", "{epoch}")]
        return run.fit(
            Language(), tokens(36), None, callbacks, enable_checkpointing=True, **options
        )

    launch("1x2", scenario)
    found = launch("2x1", partial(scenario, ckpt_path="1x2/epoch=0.ckpt", max_epochs=2))
    uninterrupted = reference(partial(scenario, max_epochs=2))
    assert_close(found[0]["grads"], uninterrupted["grads"][3:])
    assert_close(found[0]["weights"], uninterrupted["weights"])


@pytest.mark.one_engine_will_do
def test_configure_optimizers_and_callbacks_see_the_restored_weights():
    def scenario(run):
        model, seen = Language(), []
        model.make_optimizer = lambda _: seen.append(weights_of(model)) or sgd(model)
        watch = LambdaCallback(on_fit_start=lambda *_: seen.append(weights_of(model)))
        run.fit(model, tokens(), None, [watch], "saved.ckpt", max_steps=3)
        return seen

    saved = launch("1x1", lambda run: save_after(run, Language(), 2))[0]["weights"]
    assert_identical(launch("2x2", scenario), [[saved, saved]] * 4)


@pytest.mark.one_engine_will_do
def test_optimizer_that_does_not_fit_the_checkpoint_leaves_the_weights_as_they_were():
    def scenario(run):
        model = Language(lambda own: [sgd(own.net.layers), sgd(own.net.norm)])
        model.automatic_optimization = False
        before = weights_of(model)
        with pytest.raises(Exception, match="The checkpoint has 1 optimizers"):
            run.fit(model, tokens(), ckpt_path="saved.ckpt")
        return weights_of(model), before

    launch("1x1", lambda run: save_after(run, Language(), 2))
    assert_identical(*launch("2x1", scenario)[0])
