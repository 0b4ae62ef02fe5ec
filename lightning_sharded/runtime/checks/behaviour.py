"""Probes of what we rely on in torch, though it does not promise it.

docs/development/architecture.md says why each has no supported way. A name that is gone is found
by `compatibility/check.py`. These find one that is still there, but works in another way.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_sharded.compatibility.check import require_behaviour
from lightning_sharded.tensors.upstream import is_making_a_parameter
from lightning_sharded.tensors.whole import upstream
from lightning_sharded.tensors.whole.proxies import Proxy


@functools.cache
def require_known_behaviour() -> None:
    """Raise an ImportError if a probe fails. The proxies' rules must be registered."""
    probes = {
        "`x.data = y` asking the dispatcher about the two types": _sees_assignments_to_data,
        "a storage counting its tensors": _counts_aliases,
        "`nn.Parameter(x)` calling `x.detach()` itself": _sees_new_parameters,
    }
    for behaviour, probe in probes.items():
        require_behaviour(probe(), "torch", behaviour)


def _sees_assignments_to_data() -> bool:
    plain, memory = torch.zeros(1, device="cpu"), torch.ones(1, device="cpu")

    class Probe(Proxy):
        @override
        def in_memory(self) -> Tensor:
            return memory

    plain.data = upstream.new_proxy(Probe, memory, memory.device)
    return upstream.shares_storage(plain, memory)


def _counts_aliases() -> bool:
    tensor = torch.zeros(2, device="cpu")
    counts = [upstream.storage_users(tensor)]
    aliases: list[object] = []
    for make_alias in (Tensor.detach, Tensor.untyped_storage):
        aliases.append(make_alias(tensor))
        counts.append(upstream.storage_users(tensor))
    return counts == [1, 2, 3]


def _sees_new_parameters() -> bool:
    answers = []

    class Probe(Tensor):
        @override
        def detach(self) -> Any:
            answers.append(is_making_a_parameter())
            return self

    probe = torch.zeros(1, device="cpu").as_subclass(Probe)
    probe.detach()
    nn.Parameter(probe)
    return answers == [False, True]
