"""The way in from the folders that Lightning's DeepSpeedStrategy writes, with real DeepSpeed."""

import os
import sys
from pathlib import Path

import pytest
import torch
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from lightning.pytorch import Trainer
from torch import nn

from benchmarks.stock_deepspeed import AnyDeviceDeepSpeedStrategy
from lightning_sharded import load_full_checkpoint
from lightning_sharded.init.errors import CheckpointError
from tests.harness import ENGINES, assert_close, assert_identical, launch, reference
from tests.models import Language, grouped_with_schedule, tokens


def make():
    """Tied, frozen and scalar weights, a buffer, two groups, a schedule, and three dimensions."""
    model = Language(grouped_with_schedule)
    model.net.layers[0].attn.k_proj.requires_grad_(False)
    model.net.norm = nn.Sequential(model.net.norm, nn.Conv1d(7, 7, 3, padding=1))
    return model


def save_with_deepspeed(layout, stage=3, precision="32-true", **options):
    def scenario(run):
        strategy = AnyDeviceDeepSpeedStrategy(stage=stage, **options)
        quiet = {"enable_progress_bar": False, "logger": False, "enable_checkpointing": False}
        trainer = Trainer(
            accelerator="cpu",
            strategy=strategy,
            devices=run.dp,
            max_epochs=1,
            precision=precision,
            enable_model_summary=False,
            **quiet,
        )
        trainer.fit(make(), run.loader(tokens()))
        trainer.save_checkpoint("theirs.ckpt")

    launch(layout, scenario, accelerator="cpu")


def test_resume_on_any_layout_and_either_engine():
    save_with_deepspeed("3x1", sub_group_size=700)
    expected = reference(lambda run: run.fit(make(), tokens(), max_epochs=2))

    def resume(run):
        torch.manual_seed(1)
        return run.fit(make(), tokens(), max_epochs=2, ckpt_path="theirs.ckpt")

    for engine, layout in zip(ENGINES, ("2x2", "2x1"), strict=True):
        found = launch(layout, resume, defaults={"engine": engine})[0]
        assert_close(found["losses"], expected["losses"][4:])
        assert_close(found["weights"], expected["weights"])


def test_master_weights_need_no_deepspeed_and_damage_is_named(monkeypatch):
    save_with_deepspeed("2x1", precision="bf16-true")
    expected = get_fp32_state_dict_from_zero_checkpoint("theirs.ckpt")
    for name in [name for name in sys.modules if name.startswith("deepspeed")]:
        monkeypatch.setitem(sys.modules, name, None)
    for weights_only in (True, False):
        found = load_full_checkpoint("theirs.ckpt", weights_only=weights_only)["state_dict"]
        assert_identical(
            {k: v.float() for k, v in found.items()}, {k: v.float() for k, v in expected.items()}
        )
    assert not torch.equal(found["net.embed.weight"], found["net.embed.weight"].bfloat16().float())

    (file,) = Path("theirs.ckpt/checkpoint").glob("*rank_1_*optim_states.pt")
    os.truncate(file, 1000)
    with pytest.raises(CheckpointError, match=f"{file.name} is damaged"):
        load_full_checkpoint("theirs.ckpt")
    file.unlink()
    with pytest.raises(CheckpointError, match=r"rank_1.* is missing"):
        load_full_checkpoint("theirs.ckpt")


def test_stage_2_points_to_lightnings_converter():
    save_with_deepspeed("2x1", stage=2)
    with pytest.raises(CheckpointError, match="convert_zero_checkpoint_to_fp32_state_dict"):
        load_full_checkpoint("theirs.ckpt")
