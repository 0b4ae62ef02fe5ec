"""The device "sim" and the process group backend "strict". Importing this installs both for good.

So only a rank imports it, through `tests.harness`, and never the process that forks the ranks.
"""

import contextlib
import ctypes
import itertools
import os
import time
import traceback
import types
from collections import defaultdict
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

from tests.simulated import build, kernels

torch.utils.rename_privateuse1_backend("sim")
native = ctypes.CDLL(str(build.library()))
native.memory_limit.restype = native.allocated_bytes.restype = ctypes.c_size_t
native.peak_bytes.restype = native.pinned_blocks.restype = ctypes.c_size_t
native.races.restype = ctypes.c_char_p

DEVICE = torch.device("sim", 0)
POOL_SIZE = 32
# As in torch.cuda, streams are dealt in turn from a pool for each priority.
_pools = defaultdict(lambda: itertools.cycle(torch.Stream(DEVICE) for _ in range(POOL_SIZE)))
streams_of_groups = []  # NCCL takes its own from the same pool.


def set_memory_limit(size):
    native.set_memory_limit(ctypes.c_size_t(size))


def races():
    """A sentence for each race so far. What lost it has been filled with NaN."""
    return native.races().decode().splitlines()


@contextlib.contextmanager
def host_waits():
    """Lists each wait of the host for the device, as its cause and the calls that led to it."""
    waits = []

    @ctypes.CFUNCTYPE(None, ctypes.c_char_p)
    def note(cause):
        waits.append((cause.decode(), traceback.extract_stack()[:-1]))

    native.call_on_host_wait(note)
    try:
        yield waits
    finally:
        native.call_on_host_wait(None)


def _device_module():
    """What `torch.cuda` is for a GPU."""
    module = types.ModuleType("torch.sim")
    module.is_available = module.is_initialized = lambda: True
    module._is_in_bad_fork = lambda: False
    module.init = module.empty_cache = lambda: None
    module.set_device = lambda device: None
    module.device = lambda device: contextlib.nullcontext()
    module.current_device, module.device_count = lambda: 0, lambda: 1
    module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]

    module.Event = partial(torch.Event, DEVICE)
    module.Stream = lambda device=None, priority=0: next(_pools[priority])
    module.stream = lambda stream: stream or contextlib.nullcontext()
    module.current_stream = lambda device=None: torch.accelerator.current_stream()
    module.synchronize = lambda device=None: torch.accelerator.synchronize()

    def mem_get_info(device=None):
        return native.memory_limit() - native.allocated_bytes(), native.memory_limit()

    module.mem_get_info = mem_get_info
    module.max_memory_allocated = lambda device=None: native.peak_bytes()
    module.reset_peak_memory_stats = lambda device=None: native.reset_peak()
    module.memory_allocated = module.memory_reserved = lambda device=None: native.allocated_bytes()
    return module


def _add_generator(module):
    generator = torch.Generator(DEVICE)
    native.use_generator(ctypes.c_void_p(generator._cdata))
    module.default_generators = [generator]
    module.manual_seed_all = generator.manual_seed
    module.get_rng_state = lambda device=None: generator.get_state()
    module.set_rng_state = lambda state, device=None: generator.set_state(state)


class StrictGroup(dist.ProcessGroup):
    """It has a backend for the device alone. `native/collectives.h` runs its collectives."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.links = dist.ProcessGroupGloo(store, rank, size, timeout)
        self._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
        self._register_backend(DEVICE, dist.ProcessGroup.BackendType.GLOO, self.links)
        streams_of_groups.append(next(_pools[0]))

    def getBackendName(self):
        return "strict"

    def abort(self):
        """As NCCL's, it returns only when no group of this rank has a collective in progress."""
        for peer in set(range(self.size())) - {self.rank()}:
            with contextlib.suppress(RuntimeError):  # A wait that times out closes all links.
                self.links.recv([torch.empty(1)], peer, 1).wait(timedelta(milliseconds=1))
        while native.collectives_in_progress():
            time.sleep(0.01)


_module = _device_module()
torch._register_device_module("sim", _module)
_add_generator(_module)
kernels.register()
dist.Backend.register_backend("strict", StrictGroup, devices=["sim"])
# As on a real cluster, no two ranks have quite the same memory to spare.
set_memory_limit(2**31 + 4096 * int(os.environ.get("RANK", 0)))
