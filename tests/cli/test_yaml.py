"""Settings as people type them."""

from datetime import timedelta
from pathlib import Path

import pytest
from lightning.pytorch.cli import LightningCLI

from lightning_sharded.demos.llama import SmallLlama

TYPED = {
    "timeout: 600": ("timeout", timedelta(minutes=10)),
    "timeout: 0:10:00": ("timeout", timedelta(minutes=10)),
    "timeout: 1:30:00": ("timeout", timedelta(minutes=90)),
    "timeout: 1.5 Hours": ("timeout", timedelta(minutes=90)),
    "resident_bytes: 2e9": ("resident_bytes", 2 * 10**9),
    "resident_bytes: 2GB": ("resident_bytes", 2 * 10**9),
    "resident_bytes: 1.5 GiB": ("resident_bytes", 3 * 2**29),
    "resident_bytes: AUTO": ("resident_bytes", "auto"),
    "tensor_parallel_size: Auto": ("tp", "auto"),
    'data_parallel_size: "1"': ("dp", 1),
    "tp_plan: Auto": ("tp_plan", {}),
    "activation_checkpointing: net.layers.*": ("activation_checkpointing", ("net.layers.*",)),
    "activation_checkpointing: [a, b]": ("activation_checkpointing", ("a", "b")),
    "activation_checkpointing: yes": ("activation_checkpointing", True),
}


def parsed(config):
    arguments = ["--config", config, "--model.width=32", "--trainer.accelerator=cpu"]
    return LightningCLI(SmallLlama, args=arguments, run=False, seed_everything_default=False)


@pytest.mark.parametrize("line", TYPED)
def test_setting_means_what_it_says_also_once_saved(line):
    strategy = f"class_path: lightning_sharded.Sharded2DStrategy\n    init_args:\n      {line}"
    Path("typed.yaml").write_text(f"trainer:\n  strategy:\n    {strategy}\n")
    cli = parsed("typed.yaml")
    Path("saved.yaml").write_text(cli.parser.dump(cli.config))
    name, value = TYPED[line]
    for each in (cli, parsed("saved.yaml")):
        assert getattr(each.trainer.strategy.settings, name) == value
