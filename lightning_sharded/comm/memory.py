"""How much memory a rank has."""

import psutil
import torch


def total_memory(device: torch.device, ranks_on_host: int) -> int:
    """Return the bytes of the device. On the CPU, that is one rank's share of the host's."""
    if device.type == "cpu":
        return int(psutil.virtual_memory().total // ranks_on_host)
    return int(torch.get_device_module(device).mem_get_info(device)[1])


def free_memory(device: torch.device, ranks_on_host: int) -> int:
    """Return the bytes that new tensors can take. On the CPU, that is all of its share."""
    if device.type == "cpu":
        return total_memory(device, ranks_on_host)
    module = torch.get_device_module(device)
    cached = module.memory_reserved(device) - module.memory_allocated(device)
    return int(module.mem_get_info(device)[0] + cached)
