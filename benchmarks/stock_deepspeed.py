"""DeepSpeed as its users run it, on the CPU too. Tests use this as well."""

import logging

import deepspeed
import torch
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy


def quieten() -> None:
    deepspeed.utils.logger.setLevel(logging.ERROR)
    vars(deepspeed.ops)["__compatible_ops__"] = {}  # or each start compiles for 40 s


class AnyDeviceDeepSpeedStrategy(DeepSpeedStrategy):
    """Lightning's own, less its check for CUDA."""

    @property
    def root_device(self):
        return torch.device(super().root_device.type, self.local_rank)

    def setup_environment(self):
        quieten()
        DDPStrategy.setup_environment(self)

    def setup_distributed(self):
        self.set_world_ranks()
        self._init_deepspeed_distributed()
