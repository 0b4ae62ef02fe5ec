"""`pytorch_lightning`, the separate copy of Lightning."""

import subprocess
import sys
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import yaml
from torch.utils.data import DataLoader

import lightning_sharded
from lightning_sharded import pytorch_lightning as twin
from tests.harness import (
    assert_close,
    assert_identical,
    command,
    in_tiers,
    launch,
    reference,
    weights_of,
)
from tests.models import Language, Net, cross_entropy, sgd, tokens
from tests.saving import QUIET


class Separate(pl.LightningModule):
    """`Language`, for that package."""

    def __init__(self):
        super().__init__()
        self.net, self.temperature = Net(), torch.nn.Parameter(torch.tensor(1.1))

    def training_step(self, batch, batch_idx):
        return cross_entropy(self.net(batch[:, :-1]) / self.temperature, batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx), sync_dist=True)

    def train_dataloader(self):
        return DataLoader(tokens(), 6)

    def configure_optimizers(self):
        return sgd(self)


@pytest.mark.both_engines
def test_checkpoints_move_between_the_packages():
    def with_lightning(steps, ckpt_path=None):
        def scenario(run):
            record = run.fit(Language(), tokens(), tokens(12), max_steps=steps, ckpt_path=ckpt_path)
            run.last_trainer.save_checkpoint(f"{steps}.ckpt")
            return record

        return scenario

    def separately(run):
        name = {"fsdp2": "sharded2d", "zero3": "sharded2d_zero3"}[run.engine]
        options = {"accelerator": "cpu", "devices": 4, "max_steps": 3, **QUIET}
        trainer = pl.Trainer(
            strategy=name, plugins=[twin.ShardedCheckpointIO(async_save=True)], **options
        )
        assert type(trainer.strategy) is twin.Sharded2DStrategy
        trainer.fit(model := Separate(), ckpt_path="1.ckpt")
        trainer.save_checkpoint("3.ckpt")
        (metrics,) = trainer.validate(model, DataLoader(tokens(13), 6), verbose=False)
        assert trainer.strategy.plan.styles
        return weights_of(model), metrics["val_loss"]

    launch("2x1", with_lightning(1))
    weights, loss = launch("2x2", separately, accelerator="cpu")[0]
    loaded = twin.load_from_checkpoint(Separate, "3.ckpt")
    assert_identical(weights_of(loaded), weights)
    assert_close(loss, loaded.training_step(tokens(13), 0).item())
    found = launch("1x2", with_lightning(4, "3.ckpt"))[0]
    assert_close(found["weights"], reference(with_lightning(4))["weights"])


def test_same_public_names():
    assert twin.__all__ == lightning_sharded.__all__
    assert issubclass(twin.Sharded2DStrategy, pl.strategies.DDPStrategy)


def test_command_takes_its_modules(capsys):
    config = {
        "model": {"class_path": f"{__name__}.Separate"},
        "trainer": {"accelerator": "cpu", "devices": 2, "max_steps": 1},
    }
    Path("own.yaml").write_text(yaml.safe_dump(config))
    command("plan", f"--model={__name__}.Separate", "--world_size=2", "--out=plan.yaml")
    assert "parameters on 2 ranks" in capsys.readouterr().out
    launch("2x1", lambda _: command("fit", "-c", "own.yaml", "--config=plan.yaml"))
    (saved,) = Path().glob("lightning_logs/*/checkpoints/*.ckpt")
    assert lightning_sharded.load_full_checkpoint(saved)["global_step"] == 1


IMPORTS = """
import sys, {first}
assert ("pytorch_lightning" in sys.modules) == ("{first}" == "pytorch_lightning")
import pytorch_lightning, lightning_sharded
pytorch_lightning.Trainer(strategy="sharded2d", accelerator="cpu")
"""


@pytest.mark.parametrize("first", in_tiers(["lightning_sharded", "pytorch_lightning"], quick=1))
def test_either_order_of_imports(first):
    subprocess.run([sys.executable, "-c", IMPORTS.format(first=first)], check=True)


def test_class_of_the_other_package_names_the_right_one():
    with pytest.raises(
        ValueError, match=r"for lightning.pytorch.*lightning_sharded.pytorch_lightning"
    ):
        pl.Trainer(strategy=lightning_sharded.Sharded2DStrategy(), accelerator="cpu")
