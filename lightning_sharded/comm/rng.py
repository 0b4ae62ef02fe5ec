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
    with replayed_rng(rng_state(device), device):
        seed_all(device, seed)
        yield


def seed_all(device: torch.device, seed: int) -> None:
    """Start all the generators from `seed`."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    default_generator(device).manual_seed(seed)


def rng_fingerprint(device: torch.device) -> int:
    """Return a checksum of the state of all the generators."""
    _, keys, position, *_ = np.random.get_state()
    checksum = zlib.crc32(np.asarray(keys).data, hash((random.getstate()[1], position)) % 2**32)
    for generator in {torch.default_generator: None, default_generator(device): None}:
        checksum = zlib.crc32(generator.get_state().numpy().data, checksum)
    return checksum
