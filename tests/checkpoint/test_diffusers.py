"""`export --format hf` writes a model of diffusers as its `save_pretrained` does."""

from pathlib import Path

import pytest
import torch
from diffusers import ConfigMixin, ModelMixin, UNet2DModel
from diffusers.configuration_utils import register_to_config
from peft import LoraConfig, PeftModel, get_peft_model, inject_adapter_in_model
from torch import nn

from lightning_sharded import ShardedCheckpointIO, load_from_checkpoint, load_full_checkpoint
from tests.checkpoint.test_hugging_face import export, saved_after_a_step, tensors_in
from tests.families import waves
from tests.harness import assert_close, assert_identical, in_tiers, launch
from tests.models import Language, tokens


def unet():
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}
    sizes = {"block_out_channels": [8], "layers_per_block": 1, "attention_head_dim": 4}
    return UNet2DModel(sample_size=4, norm_num_groups=2, **blocks, **sizes)


def denoised(net, batch):
    return net(waves(batch, 3, 4, 4), batch[:, 1]).sample


class Denoiser(Language):
    def loss(self, batch):
        return denoised(self.net, batch).square().mean()


@pytest.mark.parametrize("size", ["10kB", "5GB"])
def test_folder_is_that_of_save_pretrained(size, capsys):
    net = saved_after_a_step(lambda: Denoiser(net=unet())).net
    net.save_pretrained("theirs", max_shard_size=size)
    export("--shard-size", size)
    assert "tokenizer" not in capsys.readouterr().out
    assert_identical(tensors_in("out"), tensors_in("theirs"))
    own, theirs = (
        {file.name for file in Path(name).iterdir() if "-of-" not in file.name}
        for name in ("out", "theirs")
    )
    assert own == theirs
    assert Path("out/config.json").read_text() == Path("theirs/config.json").read_text()
    loaded = UNet2DModel.from_pretrained("out")
    assert_identical(denoised(loaded, tokens(2)), denoised(net, tokens(2)))


class Own(ModelMixin, ConfigMixin):
    _keep_in_fp32_modules = ["exact"]  # noqa: RUF012

    @register_to_config
    def __init__(self, width=3):
        super().__init__()
        self.exact, self.inexact, self.tied = (nn.Linear(width, width) for _ in range(3))
        self.tied.weight = self.inexact.weight

    def forward(self, x):
        return self.tied(self.inexact(self.exact(x)))


class WithOwn(Language):
    def loss(self, batch):
        return self.net(waves(batch, 4)).square().mean()


class Forgetful(WithOwn):
    def on_save_checkpoint(self, checkpoint):
        del checkpoint["state_dict"]["net.exact.bias"]


def test_own_class_in_another_dtype():
    net = saved_after_a_step(lambda: WithOwn(net=Own(4))).net
    net.save_pretrained("theirs", safe_serialization=False)
    export("--dtype", "bfloat16")
    expected = Own.from_pretrained("theirs", torch_dtype=torch.bfloat16).state_dict()
    assert {each.dtype for each in expected.values()} == {torch.float32, torch.bfloat16}
    assert_identical(tensors_in("out"), dict(expected))


def test_missing_weight_is_refused():
    def scenario(run):
        run.fit(Forgetful(net=Own(4)), tokens(12))
        run.last_trainer.save_checkpoint("last.ckpt")

    launch("1x1", scenario)
    with pytest.raises(SystemExit, match=r"lacks exact\.bias"):
        export()


class Adapted(Denoiser):
    def __init__(self, is_wrapped):
        net = UNet2DModel.from_pretrained("base").train()
        config = LoraConfig(r=2, target_modules=["to_q", "conv1"], init_lora_weights=False)
        if is_wrapped:
            net = get_peft_model(net, config)
        else:
            inject_adapter_in_model(config, net)
        super().__init__(net=net)


@pytest.mark.parametrize("is_wrapped", in_tiers([True, False], quick=1))
def test_lora_with_the_frozen_weights_left_out(is_wrapped):
    unet().save_pretrained("base")

    def scenario(run):
        run.fit(Adapted(is_wrapped), tokens(12), plugins=[ShardedCheckpointIO(save_frozen=False)])
        run.last_trainer.save_checkpoint("last.ckpt")

    launch("2x1", scenario)
    assert "conv_in" not in str(load_full_checkpoint("last.ckpt")["state_dict"].keys())
    trained = load_from_checkpoint(Adapted, "last.ckpt", is_wrapped=is_wrapped).net
    export("--merge", out="merged")
    export(out="adapter")
    adapted = PeftModel.from_pretrained(UNet2DModel.from_pretrained("base"), "adapter")
    for net in (UNet2DModel.from_pretrained("merged"), adapted):
        assert_close(denoised(net, tokens(2)), denoised(trained, tokens(2)))
