"""What W&B and MLflow upload. Both are real, and keep everything in the test's folder."""

import importlib
import os
import time
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, WandbLogger

from lightning_sharded import ShardedCheckpointIO
from lightning_sharded.checkpoint.background import Background
from tests.harness import assert_close, launch, reference, warnings_of
from tests.models import MLP, Regression, adamw, vectors

SUBMIT = Background.submit


@pytest.fixture(autouse=True)
def _offline(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    settings = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_SILENT": "true",
        "WANDB_CONSOLE": "off",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "DO_NOT_TRACK": "true",
    }
    for kind in ("CACHE", "CONFIG", "DATA"):
        settings[f"WANDB_{kind}_DIR"] = str(tmp_path / "wandb-home")
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    for library in ("wandb", "mlflow"):  # after those settings, and not again in each rank
        importlib.import_module(library)


def content_of(file):
    saved = torch.load(file, weights_only=True)
    return saved["global_step"], saved["state_dict"], saved["optimizer_states"][0]["state"]


class WandB:
    def __init__(self, folder, log_model):
        import wandb

        # It would probe the machine and its surroundings.
        off = ("x_disable_stats", "x_disable_meta", "x_disable_machine_info", "disable_git")
        settings = wandb.Settings(**dict.fromkeys(off, True))
        self.logger = WandbLogger(save_dir=folder, log_model=log_model, settings=settings)
        self._uploads = []
        log_artifact = self.logger.experiment.log_artifact

        def noting(artifact, aliases):
            log_artifact(artifact, aliases=aliases)
            name = f"{artifact.metadata['original_filename']} {aliases}"
            self._uploads.append((name, artifact.manifest.entries["model.ckpt"].local_path))

        self.logger.experiment.log_artifact = noting

    def uploads(self):
        """Offline, W&B keeps its own copy of each file for a later `wandb sync`."""
        import wandb

        wandb.teardown()
        assert all("wandb-home" in copy for _, copy in self._uploads)
        return {f"{n} {name}": content_of(copy) for n, (name, copy) in enumerate(self._uploads)}


class MLflow:
    def __init__(self, folder, log_model):
        self._store = Path(folder, "mlruns").absolute()
        self.logger = MLFlowLogger(tracking_uri=self._store.as_uri(), log_model=log_model)

    def uploads(self):
        return {
            f"{file.name} {file.with_name('aliases.txt').read_text()}": content_of(file)
            for file in self._store.glob("*/*/artifacts/*/*.ckpt")
        }


def slow_down_the_background():
    """A logger that does not wait for a save then misses it. Returns a list of the jobs."""
    jobs = []

    def submit(self, work, group):
        jobs.append(work)
        return SUBMIT(self, lambda: (time.sleep(0.15), work()), group)

    Background.submit = submit
    return jobs


def fit(run, loggers, saver, callbacks=(), **io):
    jobs = slow_down_the_background()
    trainer = run.trainer(
        logger=loggers,
        callbacks=[saver, *callbacks],
        enable_checkpointing=True,
        plugins=[ShardedCheckpointIO(**io)] if run.layout and io else [],
        max_epochs=3,
    )
    trainer.fit(Regression(MLP(), adamw), run.loader(vectors(12)))
    return jobs


def uploads_of(run, services, log_model, saving, **io):
    """The first rank alone has the loggers, so the others must learn from it when to block."""
    folder = Path(str(run.layout))
    folder.mkdir(exist_ok=True)
    services = [service(folder, log_model) for service in services if run.rank == 0]
    saver = ModelCheckpoint(folder / "saves", **saving)
    fit(run, [service.logger for service in services], saver, **io)
    return [service.uploads() for service in services]


def extended(*values):
    return pytest.param(*values, marks=pytest.mark.extended)


@pytest.mark.parametrize(
    ("layout", "log_model", "saving", "io", "counts"),
    [
        ("2x1", "all", {"save_last": True}, {"async_save": True}, [6, 4]),
        extended("2x2", "all", {}, {}, [3, 3]),
        extended("2x1", True, {}, {}, [1, 1]),
        extended("2x1", True, {"save_last": True}, {"async_save": True}, [2, 2]),
        extended("1x2", True, {"save_top_k": -1}, {"async_save": True}, [3, 3]),
    ],
)
def test_uploads_are_those_of_one_device(layout, log_model, saving, io, counts):
    def scenario(run):
        return uploads_of(run, (WandB, MLflow), log_model, saving, **io)

    expected = reference(scenario)
    assert_close(launch(layout, scenario)[0], expected)
    assert [len(each) for each in expected] == counts


@pytest.mark.extended
def test_mlflow_uploads_a_save_that_is_under_way_at_an_error():
    class Fails(Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 2:
                raise ZeroDivisionError

    def scenario(run):
        mlflow = MLflow(str(run.layout), log_model=True)
        with pytest.raises(ZeroDivisionError):
            saver = ModelCheckpoint(f"{run.layout}/saves")
            fit(run, mlflow.logger, saver, [Fails()], async_save=True)
        return mlflow.uploads()

    expected = reference(scenario)
    assert_close(launch("2x1", scenario)[0], expected)
    assert [step for step, *_ in expected.values()] == [2]


@pytest.mark.extended
def test_saves_block_only_for_a_logger_that_reads_each_one():
    class Own(CSVLogger):
        def after_save_checkpoint(self, checkpoint_callback):
            assert Path(checkpoint_callback.best_model_path).is_file()

    def blocks(run, logger):
        return not fit(run, logger, ModelCheckpoint(type(logger).__name__), async_save=True)

    def scenario(run):
        loggers = CSVLogger("."), MLflow(".", log_model=True).logger, Own(".")
        return [blocks(run, each) for each in loggers]

    assert launch("2x1", scenario)[0] == [False, False, True]


@pytest.mark.extended
def test_a_folder_that_cannot_be_uploaded_is_named_at_start_up():
    class Stops(Callback):
        def on_fit_start(self, trainer, module):
            raise ZeroDivisionError

    def warned(run, service, log_model, folder, **io):
        def start():
            with pytest.raises(ZeroDivisionError):
                fit(run, logger, ModelCheckpoint(folder), [Stops()], **io)

        services = [service(".", log_model)] if run.rank == 0 else []
        logger = [each.logger for each in services]
        warnings = [text for text in warnings_of(start) if "will upload no checkpoint" in text]
        assert not any(each.uploads() for each in services)
        return warnings

    def scenario(run):
        return [
            warned(run, WandB, "all", "saves", single_file=False),
            warned(run, MLflow, True, "memory://bucket/saves"),
            warned(run, MLflow, False, "saves", single_file=False),
            warned(run, MLflow, True, "saves"),
        ]

    (on_disk,), (in_store,), unasked, as_a_file = launch("2x1", scenario)[0]
    assert "WandbLogger" in on_disk and "leave out single_file=False" in on_disk
    assert "MLFlowLogger" in in_store and "memory://bucket/saves" in in_store
    assert unasked == as_a_file == []
