"""What a library's scenario is given."""

import torch
import torch.distributed as dist

import lightning_sharded
from lightning_sharded import fabric, pytorch_lightning
from lightning_sharded.tensors.shards import cut_of
from tests.harness import weights_of

STRATEGIES = {
    "lightning": lightning_sharded.Sharded2DStrategy,
    "pytorch_lightning": pytorch_lightning.Sharded2DStrategy,
    "fabric": fabric.Sharded2DStrategy,
}
QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}


class Job:
    """One rank of a layout, or the one device that it is compared with."""

    def __init__(self, run, engine):
        self.run, self._engine, self.split_share = run, engine, 0.0
        self.is_sharded = run.layout is not None

    def devices(self, package):
        """The only arguments that differ from those of one device."""
        options = {"accelerator": "cpu", "devices": self.run.world_size}
        if self.is_sharded:
            strategy = STRATEGIES[package](tensor_parallel_size=self.run.tp, engine=self._engine)
            options["strategy"] = strategy
        return options

    def weights(self, module):
        parameters = list(module.parameters())
        split = sum(p.numel() for p in parameters if cut_of(p))
        self.split_share = split / sum(p.numel() for p in parameters)
        return {k: v for k, v in weights_of(module).items() if v.is_floating_point()}

    def wait(self):
        if dist.is_initialized():
            dist.barrier()


def waves(count, length):
    """Noisy series with a period of twelve."""
    noise = torch.randn(count, length, generator=torch.Generator().manual_seed(0))
    phases = torch.arange(length) / 12 + torch.arange(count)[:, None] / count
    return 2 + (2 * torch.pi * phases).sin() + noise / 10
