"""Each private name of Lightning that we use means what we take it to mean."""

import inspect
import signal

import pytest
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader, DistributedSampler
from torchmetrics import MeanMetric

from lightning_sharded.data.upstream import loader_with
from lightning_sharded.integrations.trainer import upstream as lightning
from tests.harness import reference
from tests.models import Language, tokens


def test_lightning():
    module = LightningModule()
    lightning.set_device_mesh(module, "mesh")
    assert module.device_mesh == "mesh"
    advance = inspect.getsource(type(Trainer(accelerator="cpu").fit_loop.epoch_loop).advance)
    assert "self._broadcast_sigterm_tensor()" in advance
    trainer = Trainer(accelerator="cpu")
    trainer._signal_connector.register_signal_handlers()
    assert lightning.earlier_handler(trainer, signal.SIGINT) is signal.getsignal(signal.SIGINT)
    trainer._signal_connector.teardown()
    lightning.note_sigterm(trainer)
    assert trainer.received_sigterm
    assert "_configure_launcher" in vars(DDPStrategy)
    assert {"_layer_sync", "_checkpoint_io"} <= vars(DDPStrategy()).keys()

    def scenario(run):
        model, trainer = Language(), run.trainer()
        loader = DataLoader(tokens(4), 2, num_workers=1, persistent_workers=True)
        list(loader)
        assert [len(b) for b in loader_with(loader, batch_sampler=[[0, 1, 2]])] == [3]
        trainer.fit(model, DataLoader(tokens(4), 2))
        assert "_batches_that_stepped" in trainer.fit_loop.state_dict()["epoch_loop.state_dict"]
        lightning.rebuild_train_loader_on_next_use(trainer)
        assert trainer.train_dataloader is None
        trainer.predict(model, DataLoader(tokens(4), 2))
        recorder = trainer.predict_dataloaders.batch_sampler
        assert list(lightning.unwrap_index_recorder(recorder)) == [[0, 1], [2, 3]]

    reference(scenario)

    def injects(run, enabled):
        trainer = Trainer(strategy="ddp", accelerator="cpu", devices=1, logger=False)
        assert lightning.set_sampler_injection(trainer, enabled) is True
        trainer.predict(Language(), DataLoader(tokens(4), 2))
        return isinstance(trainer.predict_dataloaders.batch_sampler.sampler, DistributedSampler)

    assert reference(lambda run: [injects(run, True), injects(run, False)]) == [True, False]


def test_lightnings_weight_averaging():
    callback, model = WeightAveraging(), Language()
    assert lightning.average_of(callback) is None
    callback.setup(None, model, "fit")
    assert lightning.average_of(callback).module.temperature == model.temperature
    called = []
    for name in (names := lightning.stock_transfers_of(callback)):
        setattr(callback, name, lambda _, name=name: called.append(name))
    callback.on_validation_epoch_start(None, model)
    callback.on_train_end(None, model)
    assert called == names
    assert len(names) == 2


def test_lightnings_epoch_metrics():
    """A metric that is put in place at the end of a loader is computed with the others."""

    def scenario(run):
        model, events, wanted = Language(), [], {}
        model.mean = MeanMetric()

        def validation_step(batch, batch_idx, dataloader_idx):
            model.mean.update(model.loss(batch))
            model.log("val_loss", model.mean)

        model.validation_step = validation_step
        trainer = Trainer(strategy="ddp", accelerator="cpu", devices=1, logger=False)

        def around(index, end_loader):
            events.append(index)
            if index == 0:
                wanted.update(lightning.metrics_awaiting_sync(trainer))
                lightning.await_sync_of(trainer, wanted)
            if index is not None:
                end_loader(index)

        lightning.around_ends_of_loaders(trainer, around)
        lightning.around_epoch_metrics(trainer, *[lambda: events.append("metrics")] * 2)
        results = trainer.validate(model, [DataLoader(tokens(4), 2)] * 2, verbose=False)
        return events, list(wanted), [list(each) for each in results]

    events, wanted, results = reference(scenario)
    assert [event for event in events if event != "metrics"] == [0, 1, None]
    assert "metrics" in events
    assert wanted == ["validation_step.val_loss.0"]
    assert results == [["val_loss/dataloader_idx_0"], ["val_loss/dataloader_idx_1"]]


def test_lightnings_log_and_batches():
    """A logged value can be taken back and replaced, and each batch's hooks lie between ours."""

    def scenario(run):
        model, trainer, events = Language(), run.trainer(), []

        def training_step(batch, batch_idx):
            model.log("rows", 1.0, on_epoch=True)
            events.append(
                (len(lightning.training_iterators(trainer)), lightning.cycles_loaders(trainer))
            )
            assert not lightning.steps_fetch_for_themselves(trainer)
            assert lightning.stepped_batches(trainer) == batch_idx
            return model.loss(batch)

        def around(call, value, batch_size, is_synced):
            before = lightning.logged_state(trainer, call)
            assert lightning.log(trainer, call, value, batch_size) == 2
            assert lightning.step_value(trainer, call) == 1
            lightning.restore_logged_state(trainer, call.loop, call.key, before)
            lightning.log(trainer, call, 5 * value, 7)
            lightning.show_value(trainer, call, 9 * value)

        model.training_step = training_step
        model.on_train_batch_end = lambda outputs, *_: events.append(outputs["loss"])
        lightning.around_log(trainer, around)
        lightning.around_batches(trainer, lambda *_: events.append("("), lambda: events.append(")"))
        lightning.after_each_optimization(trainer, lambda outputs: outputs.update(loss="edited"))
        trainer.fit(model, DataLoader(tokens(4), 2))
        return events, [float(trainer.callback_metrics[key]) for key in ("rows_step", "rows_epoch")]

    assert reference(scenario) == (["(", (1, True), "edited", ")"] * 2, [9.0, 5.0])


def test_choice_of_a_checkpoint(tmp_path):
    trainer, seen = Trainer(accelerator="cpu", logger=False, default_root_dir=tmp_path), []
    trainer.validate(Language(), DataLoader(tokens(2)), verbose=False)
    trainer.save_checkpoint(saved := tmp_path / "hpc_ckpt_4.ckpt")

    def finish(begun, weights_only):
        given, lightnings = begun
        with pytest.raises(ValueError, match="no HPC checkpoint"):
            lightnings()
        seen.extend([given, weights_only])
        return saved

    lightning.around_choice_of_checkpoint(trainer, lambda *begun: begun, finish)
    trainer.validate(Language(), DataLoader(tokens(2)), "hpc", False, weights_only=True)
    assert seen == ["hpc", True] and trainer.ckpt_path == saved


def test_choice_to_validate():
    trainer, asked = Trainer(accelerator="cpu", val_check_interval={"days": 1}, max_steps=2), []
    lightning.around_choice_to_validate(trainer, lambda own: asked.append(own) or True)
    trainer.fit(Language(), DataLoader(tokens(2)), DataLoader(tokens(2)))
    assert asked == [False, False] and "val_loss" in trainer.callback_metrics
