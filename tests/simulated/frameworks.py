"""The simulated device as an accelerator of Lightning and of DeepSpeed."""

import torch
from deepspeed.accelerator import set_accelerator
from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator
from lightning.fabric.accelerators import CPUAccelerator as FabricCPUAccelerator
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.plugins import MixedPrecision

from tests.simulated.device import DEVICE


class LightningAccelerator(CPUAccelerator):
    def setup_device(self, device):
        pass

    @staticmethod
    def get_parallel_devices(devices):
        return [DEVICE] * devices


class FabricAccelerator(FabricCPUAccelerator):
    setup_device = LightningAccelerator.setup_device
    get_parallel_devices = staticmethod(LightningAccelerator.get_parallel_devices)


def trainer_options(options):
    """The options for this device. Lightning's own mixed precision knows only CUDA and the CPU."""
    options = options | {"accelerator": LightningAccelerator()}
    if str(options.get("precision")).endswith("-mixed"):
        precision = options.pop("precision")
        scaler = torch.amp.GradScaler("sim") if precision == "16-mixed" else None
        options["plugins"] = [*options.get("plugins", ()), MixedPrecision(precision, "sim", scaler)]
    return options


class DeepSpeedAccelerator(CPU_Accelerator):
    """It answers as DeepSpeed's CUDA accelerator does."""

    Stream, Event = staticmethod(torch.sim.Stream), staticmethod(torch.sim.Event)
    stream, current_stream = staticmethod(torch.sim.stream), staticmethod(torch.sim.current_stream)
    synchronize = staticmethod(torch.sim.synchronize)
    _default_stream = torch.sim.current_stream()

    def default_stream(self, device_index=None):
        return self._default_stream

    def is_synchronized_device(self):
        return False

    use_host_timers = resolves_data_dependency = handles_memory_backpressure = (
        is_synchronized_device
    )

    def device_name(self, device_index=None):
        return DEVICE.type if device_index is None else str(DEVICE)

    def current_device_name(self):
        return str(DEVICE)

    def on_accelerator(self, tensor):
        return tensor.device == DEVICE

    def pin_memory(self, tensor, *args, **kwargs):
        return tensor.pin_memory()


set_accelerator(DeepSpeedAccelerator())
