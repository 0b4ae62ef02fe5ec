"""Lightning's callbacks, profilers and Tuner. docs/guide/callbacks.md lists them."""

from pathlib import Path

import lightning.pytorch.callbacks as built_in
import torch
from lightning.pytorch import profilers
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

from tests.harness import (
    ROOT,
    assert_identical,
    assert_matches_reference,
    launch,
    weights_of,
)
from tests.models import Language, tokens


def test_the_docs_list_every_callback_and_profiler():
    page = (ROOT / "docs/guide/callbacks.md").read_text()
    bases = {"Callback", "Checkpoint", "ProgressBar", "Profiler"}
    names = {*built_in.__all__, *profilers.__all__} - bases
    assert [name for name in names if f"`{name}`" not in page] == []


def test_callbacks_that_watch_or_steer_a_run():
    class WithBackbone(Language):
        @property
        def backbone(self):
            return self.net.layers[0]

        def configure_optimizers(self):
            return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 0.1)

    class Writer(built_in.BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, indices, *_):
            self.written = [*getattr(self, "written", []), *indices]

    def scenario(run):
        model, ends, writer = WithBackbone(), [], Writer()
        model.flops_per_batch = 1000
        callbacks = [
            built_in.BackboneFinetuning(1),
            built_in.DeviceStatsMonitor(cpu_stats=True),
            built_in.GradientAccumulationScheduler({1: 2}),
            built_in.LambdaCallback(on_train_epoch_end=lambda *_: ends.append(1)),
            built_in.LearningRateMonitor(),
            built_in.RichModelSummary(),
            built_in.RichProgressBar(),
            built_in.SpikeDetection(warmup=1, atol=100),
            built_in.ThroughputMonitor(batch_size_fn=len),
            built_in.Timer("00:01:00:00"),
        ]
        shown = {"enable_progress_bar": True, "enable_model_summary": True, "log_every_n_steps": 2}
        logger = CSVLogger(str(run.layout))
        record = run.fit(
            model, tokens(), tokens(12), callbacks, max_epochs=2, logger=logger, **shown
        )
        run.trainer(callbacks=[writer]).predict(model, DataLoader(tokens(8), 2))
        assert writer.written == [i for i in range(8) if i // 2 % run.dp == run.dp_rank]
        return record, ends

    assert_matches_reference("2x2", scenario)
    header = Path("2x2/lightning_logs/version_0/metrics.csv").read_text().partition("\n")[0]
    assert all(word in header for word in ("lr-SGD", "cpu_percent", "train/samples"))


def test_profilers():
    def scenario(run):
        kinds = ("SimpleProfiler", "AdvancedProfiler", "PyTorchProfiler", "PassThroughProfiler")
        made = [getattr(profilers, kind)(str(run.layout), kind) for kind in kinds]
        return [run.fit(Language(), tokens(24), profiler=profiler)["losses"] for profiler in made]

    assert_matches_reference("2x1", scenario)
    assert len(list(Path("2x1").glob("fit-*-1.txt"))) == 4


def test_learning_rate_finder_and_tuner():
    class Tuned(Language):
        lr = 0.1

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.lr, 0.9)

    def scenario(run):
        search = {"min_lr": 1e-3, "max_lr": 0.3}
        model, trainer, loader = Tuned(), run.trainer(), run.loader(tokens(12 * 14))
        before = weights_of(model)
        finder = Tuner(trainer).lr_find(model, loader, num_training=14, **search)
        torch.testing.assert_close(weights_of(model), before, atol=0, rtol=0)
        trainer.fit(model, loader)
        finding = built_in.LearningRateFinder(num_training_steps=14, **search)
        run.fit(other := Tuned(), tokens(12 * 14), callbacks=[finding])
        return finder.results["loss"], model.lr, weights_of(model), other.lr, weights_of(other)

    assert assert_matches_reference("1x2", scenario)[1] != Tuned.lr
    # As under DDP, the search goes by the first rank's losses.
    first, second = launch("2x1", scenario, defaults={"engine": "zero3"})
    assert_identical(first[1:], second[1:])
