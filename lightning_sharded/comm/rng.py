"""The random number generators that a step may draw from: Python's, NumPy's and torch's."""

import contextlib
import random
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch


def default_generator(device: torch.device) -> torch.Generator:
    """Return the generator that torch draws from on this device."""
    if device.type == "cpu":
        return torch.default_generator
    module = torch.get_device_module(device)
    module.init()
    generator: torch.Generator = module.default_generators[device.index]
    return generator


def rng_state(device: torch.device) -> dict[str, Any]:
    """Return the state of all the generators, in types that load without running code."""
    name, keys, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (name, torch.from_numpy(np.asarray(keys, dtype=np.int64)), *rest),
        "cpu": torch.get_rng_state(),
        device.type: default_generator(device).get_state(),
    }


def set_rng_state(state: dict[str, Any], device: torch.device) -> None:
    """Restore what `rng_state` returned. That may have been on another kind of device."""
    random.setstate(state["python"])
    name, keys, position, has_gauss, gauss = state["numpy"]
    np.random.set_state((name, keys.numpy().astype(np.uint32), position, has_gauss, gauss))
    torch.set_rng_state(state["cpu"])
    if device.type in state:
        default_generator(device).set_state(state[device.type])


@contextlib.contextmanager
def replayed_rng(state: dict[str, Any], device: torch.device) -> Iterator[None]:
    """Return a context in which all generators start from `state`, and are then restored."""
    before = rng_state(device)
    set_rng_state(state, device)
    try:
        yield
    finally:
        set_rng_state(before, device)


@contextlib.contextmanager
def isolated_rng(device: torch.device, seed: int) -> Iterator[None]:
    """Return a context in which all generators start from `seed`, and are then restored."""
    with isolated_host_rng(seed), isolated_torch_rng(device, seed):
        yield


@contextlib.contextmanager
def isolated_host_rng(seed: int) -> Iterator[None]:
    """As `isolated_rng`, for Python's and NumPy's generators."""
    python, numpy = random.getstate(), np.random.get_state()
    _seed_host(seed)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextlib.contextmanager
def isolated_torch_rng(device: torch.device, seed: int) -> Iterator[None]:
    """As `isolated_rng`, for torch's generators."""
    states = {generator: generator.get_state() for generator in _torchs(device)}
    for generator in states:
        generator.manual_seed(seed)
    try:
        yield
    finally:
        for generator, state in states.items():
            generator.set_state(state)


def _torchs(device: torch.device) -> list[torch.Generator]:
    return list(dict.fromkeys([torch.default_generator, default_generator(device)]))


def _seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)


class PrivateStream:
    """Generators on the CPU that stand in for the global ones at times, and go on each time."""

    def __init__(self, seed: int) -> None:
        self._device, self.has_drawn = torch.device("cpu"), False
        with isolated_rng(self._device, seed):
            self.state = rng_state(self._device)
            self._first = rng_fingerprint(self._device)

    @classmethod
    def resumed(cls, state: dict[str, Any]) -> "PrivateStream":
        """Return one that goes on from another's `state`."""
        stream = cls(0)
        stream.state, stream.has_drawn = state, True
        return stream

    @contextlib.contextmanager
    def drawing(self) -> Iterator[None]:
        """Return a context in which the global generators are these."""
        with replayed_rng(self.state, self._device):
            yield
            self.state = rng_state(self._device)
            self.has_drawn = self.has_drawn or rng_fingerprint(self._device) != self._first


def seed_all(device: torch.device, seed: int) -> None:
    """Start all the generators from `seed`."""
    _seed_host(seed)
    for generator in _torchs(device):
        generator.manual_seed(seed)


def is_freshly_seeded(device: torch.device) -> bool:
    """Whether torch has drawn nothing since it was seeded, on the CPU and on this device."""
    for generator in _torchs(device):
        seeded = generator.clone_state().manual_seed(generator.initial_seed())
        if not torch.equal(seeded.get_state(), generator.get_state()):
            return False
    return True


def rng_fingerprint(device: torch.device) -> int:
    """Return a checksum of the state of all the generators."""
    return torch_fingerprint(device, host_fingerprint())


def host_fingerprint() -> int:
    """Return a checksum of the state of Python's and NumPy's generators."""
    _, keys, position, *_ = np.random.get_state()
    return zlib.crc32(np.asarray(keys).data, hash((random.getstate()[1], position)) % 2**32)


def torch_fingerprint(device: torch.device, checksum: int = 0) -> int:
    """Return a checksum of the state of torch's generators."""
    for generator in _torchs(device):
        checksum = zlib.crc32(generator.get_state().numpy().data, checksum)
    return checksum
