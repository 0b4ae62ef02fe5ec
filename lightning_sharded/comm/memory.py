"""How much memory a rank has."""

import resource

import psutil
import torch


def total_memory(device: torch.device, ranks_on_host: int) -> int:
    """Return the bytes of the device. On the CPU, that is one rank's share of the host's."""
    if device.type == "cpu":
        return int(psutil.virtual_memory().total // ranks_on_host)
    return int(torch.get_device_module(device).mem_get_info(device)[1])


def allocated_memory(device: torch.device) -> int:
    """Return the bytes of this process's tensors, or 0 on the CPU, which does not count them."""
    if device.type == "cpu":
        return 0
    return int(torch.get_device_module(device).memory_allocated(device))


def free_memory(device: torch.device, ranks_on_host: int) -> int:
    """Return the bytes that new tensors can take. On the CPU, that is all of its share."""
    if device.type == "cpu":
        return total_memory(device, ranks_on_host)
    module = torch.get_device_module(device)
    cached = module.memory_reserved(device) - module.memory_allocated(device)
    return int(module.mem_get_info(device)[0] + cached)


def memory_above_peak(device: torch.device, ranks_on_host: int) -> int:
    """Return the bytes that would have been free when this process held the most."""
    if device.type == "cpu":
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        held, free = psutil.Process().memory_info().rss, psutil.virtual_memory().available
        return int(held + free // ranks_on_host - peak)
    module = torch.get_device_module(device)
    capacity = module.mem_get_info(device)[0] + module.memory_reserved(device)
    return int(capacity - module.max_memory_allocated(device))
