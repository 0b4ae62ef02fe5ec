"""DeepSpeed as its users run it, on the CPU too. Tests use this as well."""

import logging

import deepspeed
import torch
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy


def quieten() -> None:
    deepspeed.utils.logger.setLevel(logging.ERROR)
    vars(deepspeed.ops)["__compatible_ops__"] = {}  # or each start compiles for 40 s


def initialize(net, tp, colwise, rowwise):
    quieten()
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": 3},
    }
    if tp > 1:
        specs = [
            {"patterns": [rf".*\.{name}\.weight$" for name in names], "partition_type": kind}
            for names, kind in ((colwise, "column"), (rowwise, "row"))
        ]
        layers = {"use_default_specs": False, "layer_specs": specs}
        config["tensor_parallel"] = {"autotp_size": tp, "partition_config": layers}
    return deepspeed.initialize(
        model=net, optimizer=lambda weights: torch.optim.AdamW(weights, 1e-3), config=config
    )[0]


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
