"""`--ckpt_path` brings the checkpoint's hyperparameters, or a warning says that it did not."""

import sys
from pathlib import Path

import pytest
import pytorch_lightning
import torch
import torch.utils.serialization
import yaml
from lightning.pytorch import LightningModule
from lightning.pytorch.cli import LightningCLI
from torch.utils.data import DataLoader

from lightning_sharded import ShardedCheckpointIO
from lightning_sharded.cli import train
from lightning_sharded.integrations.trainer.hyperparameters import differences
from tests.harness import assert_refused, command, launch, warnings_of

QUIET = ["--trainer.logger=false", "--trainer.enable_progress_bar=false"]
TWO_RANKS = ["--trainer.accelerator=cpu", "--trainer.devices=2", *QUIET]
AS_FOLDER = ["--trainer.plugins=lightning_sharded.ShardedCheckpointIO"]
AS_FOLDER += ["--trainer.plugins.single_file=false"]
SAVED = "--ckpt_path=checkpoints/epoch=0-step=1.ckpt"


class Scaled(LightningModule):
    """With another `scale` the weights still fit, and the results are silently wrong."""

    tested = None

    def __init__(self, scale: float = 1.0, sizes: tuple[int, int] = (2, 4)):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(*sizes)

    def training_step(self, batch):
        return self.layer(batch).square().mean() * self.hparams.scale

    def test_step(self, batch):
        Scaled.tested = self.hparams.scale, self.layer.out_features

    def train_dataloader(self):
        return DataLoader(torch.ones(4, 2), 2)

    test_dataloader = train_dataloader

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Partly(Scaled):
    def __init__(self, token: str, scale: float = 1.0, inner: torch.nn.Module | None = None):
        LightningModule.__init__(self)
        self.save_hyperparameters(ignore="token")
        self.token, self.layer = token, inner

    def test_step(self, batch):
        Scaled.tested = self.hparams.scale, self.layer.out_features, self.token


class Open(Scaled):
    def __init__(self, scale: float = 1.0, **options):
        LightningModule.__init__(self)
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(2, 4)
        self.more = options

    def test_step(self, batch):
        Scaled.tested = self.more


class Separate(pytorch_lightning.LightningModule):
    def __init__(self, scale: float = 1.0):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(2, 4)

    training_step, test_step = Scaled.training_step, Scaled.test_step
    train_dataloader = test_dataloader = Scaled.train_dataloader
    configure_optimizers = Scaled.configure_optimizers


def stock(subcommand, *arguments):
    sys.argv = ["mine.py", subcommand, "--trainer.strategy=sharded2d", *TWO_RANKS, *arguments]
    LightningCLI(Scaled, save_config_kwargs={"overwrite": True})


def ours(subcommand, *arguments):
    Path("config.yaml").unlink(missing_ok=True)
    if not any(each.startswith(("--model=", "--config=")) for each in arguments):
        arguments = f"--model={__name__}.Scaled", *arguments
    command(subcommand, *TWO_RANKS, *arguments)


def fit(cli, *arguments):
    launch("2x1", lambda _: cli("fit", "--trainer.max_epochs=1", *arguments, "--model.scale=3"))


def evaluate(cli, *arguments):
    """Return the values that the test step saw, and the warnings about them."""
    warned = warnings_of(lambda: cli("test", *arguments))
    return Scaled.tested, [text for text in warned if "other hyperparameters" in text]


def test_stock_cli_takes_them_from_the_default_checkpoint():
    fit(stock, "--model.sizes=[2, 6]")
    assert launch("2x1", lambda _: evaluate(stock, SAVED)) == [((3.0, 6), [])] * 2


@pytest.mark.extended
def test_stock_cli_takes_them_from_a_mapped_file():
    def scenario(run):
        torch.utils.serialization.config.load.mmap = True
        return evaluate(stock, SAVED)

    fit(stock)
    assert launch("2x1", scenario) == [((3.0, 4), [])] * 2


def test_stock_cli_warns_of_those_in_a_folder():
    fit(stock, *AS_FOLDER)
    Path("config.yaml").rename("run.yaml")
    (tested, (warning,)), _ = launch("2x1", lambda _: evaluate(stock, SAVED))
    assert tested == (1.0, 4)
    assert "scale=3.0 (not 1.0)." in warning and "--config" in warning
    with_config = launch("2x1", lambda _: evaluate(stock, "--config=run.yaml", SAVED))
    assert with_config == [((3.0, 4), [])] * 2


@pytest.mark.parametrize("saving", [pytest.param([], marks=pytest.mark.extended), AS_FOLDER])
def test_our_command_takes_them_and_says_so(saving):
    def scenario(run):
        said, load = [], torch.load

        def load_no_weights(file, *args, **kwargs):
            assert kwargs.get("mmap") or not isinstance(file, str | Path), "It loads all weights."
            return load(file, *args, **kwargs)

        torch.load = load_no_weights
        train.rank_zero_info = said.append
        return evaluate(ours, SAVED), said

    fit(ours, "--model.sizes=[2, 6]", *saving)
    (outcome, (said,)), (other, _) = launch("2x1", scenario)
    assert other == outcome == ((3.0, 6), [])
    assert "scale=3.0 (not 1.0), sizes=[2, 6] (not (2, 4))" in said


@pytest.mark.extended
def test_our_command_takes_the_arguments_among_what_a_script_has_saved():
    def save(run):
        model = Scaled(scale=5.0)
        model.hparams.note = "no argument"
        plugins = [ShardedCheckpointIO(single_file=False)]
        run.trainer(enable_checkpointing=True, plugins=plugins).fit(model)

    launch("2x1", save)
    assert launch("2x1", lambda _: evaluate(ours, SAVED)) == [((5.0, 4), [])] * 2


@pytest.mark.extended
def test_our_command_keeps_what_was_not_saved_and_takes_nested_classes():
    def config(token, width):
        inner = {"in_features": 2, "out_features": width}
        arguments = {"token": token, "inner": {"class_path": "torch.nn.Linear", "init_args": inner}}
        model = {"class_path": f"{__name__}.Partly", "init_args": arguments}
        Path(f"{token}.yaml").write_text(yaml.safe_dump({"model": model}))
        return f"--config={token}.yaml"

    fit(ours, config("old", 6), *AS_FOLDER)
    new = config("new", 4)
    assert launch("2x1", lambda _: evaluate(ours, new, SAVED)) == [((3.0, 6, "new"), [])] * 2


@pytest.mark.extended
def test_our_command_takes_keyword_arguments_that_the_class_does_not_name():
    fit(ours, model := f"--model={__name__}.Open", "--model.dict_kwargs.depth=7")
    assert launch("2x1", lambda _: evaluate(ours, model, SAVED)) == [({"depth": 7}, [])] * 2


@pytest.mark.extended
def test_our_command_takes_them_for_pytorch_lightning():
    fit(ours, model := f"--model={__name__}.Separate")
    assert launch("2x1", lambda _: evaluate(ours, model, SAVED)) == [((3.0, 4), [])] * 2


@pytest.mark.extended
def test_a_flag_of_our_command_wins_with_a_warning():
    fit(ours, "--model.sizes=[2, 6]")
    (tested, (warning,)), _ = launch("2x1", lambda _: evaluate(ours, "--model.scale", "2", SAVED))
    assert tested == (2.0, 6)
    assert ": scale=3.0 (not 2.0)." in warning


@pytest.mark.extended
def test_our_command_leaves_a_bad_checkpoint_to_the_trainer():
    Path("empty.ckpt").mkdir()
    assert_refused("2x1", lambda _: ours("test", "--ckpt_path=empty.ckpt"), "is not a checkpoint")


def test_only_values_that_surely_differ_are_named():
    saved = {"a": (1, 2), "b": float("nan"), "c": torch.ones(2), "d": 1, "e": {"f": 1}, "old": 0}
    given = {"a": [1, 2], "b": float("nan"), "c": torch.ones(2), "d": 1.0, "e": {"f": 2}, "new": 0}
    assert differences(saved, given) == "e={'f': 1} (not {'f': 2})"
