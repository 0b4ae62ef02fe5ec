"""The devices and links that an estimate of time is for: from data sheets, or as measured."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from lightning_sharded.comm.layout import Layout, Role

# The shares of a data sheet's figures that real kernels reach. They are rules of thumb.
PRODUCT_EFFICIENCY, MEMORY_EFFICIENCY, LINK_EFFICIENCY = 0.7, 0.8, 0.75
SECONDS_PER_OPERATION = 1e-5
LATENCY_IN_NODE, LATENCY_BETWEEN_NODES = 3e-5, 1e-4


class Link(NamedTuple):
    """What one rank gets while all ranks use such a link."""

    latency: float  # the seconds of an all-reduce of one number
    bandwidth: float  # bytes a second, in each direction


class Device(NamedTuple):
    """One rank's device, with the speeds that it reaches."""

    name: str
    memory: int
    half_flops: float  # a second, in products of 16-bit matrices
    full_flops: float  # and of 32-bit ones
    memory_bandwidth: float
    seconds_per_operation: float  # on the host
    share_of_peak: float = 1.0  # that those FLOPs are, for the utilization


class Hardware(NamedTuple):
    """A cluster's devices and links."""

    device: Device
    in_node: Link
    between_nodes: Link
    node_size: int

    @property
    def is_cpu(self) -> bool:
        """Whether the ranks compute on their host, and talk over gloo."""
        return self.device.name == "CPU"

    def share_between_nodes(self, layout: Layout, role: Role) -> float:
        """Return the share of a rank's bytes to this group that leaves its node."""
        members = layout.members(role, 0)
        local = sum(rank < self.node_size for rank in members)
        if local == len(members):
            return 0.0
        if self.is_cpu or role is Role.SAME_BATCH:  # Each rank sends straight to each other one.
            return (len(members) - local) / (len(members) - 1)
        return 1 / local  # NCCL's rings leave a node once, and spread over its network cards.

    def link_of(self, layout: Layout, role: Role) -> Link:
        """Return the speed of a collective in the role's group."""
        if not (share := self.share_between_nodes(layout, role)):
            return self.in_node
        bandwidth = self.between_nodes.bandwidth / share
        if share < 1:
            bandwidth = min(bandwidth, self.in_node.bandwidth)
        return Link(self.between_nodes.latency, bandwidth)


class _Sheet(NamedTuple):
    gigabytes: float  # as the driver reports them, so "80GB" is 85
    half_teraflops: float  # with no sparsity, and with sums in fp32
    full_teraflops: float  # without TF32, as torch has it by default
    memory_bandwidth: float  # GB/s
    in_node: float  # GB/s in each direction, over NVLink, Infinity Fabric or PCIe
    network: float  # Gbit/s for each GPU, in a usual cluster


GPUS = {
    "B200": _Sheet(191, 2250, 75, 8000, 900, 400),
    "H200": _Sheet(150, 989, 67, 4800, 450, 400),
    "H100": _Sheet(85, 989, 67, 3350, 450, 400),
    "H100-NVL": _Sheet(100, 835, 60, 3900, 64, 100),
    "H100-PCIe": _Sheet(85, 756, 51, 2000, 64, 100),
    "A100": _Sheet(85, 312, 19.5, 2039, 300, 200),
    "A100-40GB": _Sheet(42, 312, 19.5, 1555, 300, 200),
    "A100-PCIe": _Sheet(85, 312, 19.5, 1935, 32, 50),
    "V100": _Sheet(34, 125, 15.7, 900, 150, 50),
    "V100-16GB": _Sheet(17, 125, 15.7, 900, 150, 50),
    "L40S": _Sheet(48, 362, 91.6, 864, 32, 50),
    "L4": _Sheet(24, 121, 30.3, 300, 32, 12.5),
    "A40": _Sheet(48, 150, 37.4, 696, 32, 12.5),
    "A10": _Sheet(24, 125, 31.2, 600, 32, 12.5),
    "A10G": _Sheet(24, 70, 35, 600, 32, 12.5),
    "T4": _Sheet(16, 65, 8.1, 320, 16, 12.5),
    "A6000": _Sheet(51, 155, 38.7, 768, 32, 12.5),
    "RTX3090": _Sheet(25, 71, 35.6, 936, 32, 2.5),
    "RTX4090": _Sheet(25, 165, 82.6, 1008, 32, 2.5),
    "RTX5090": _Sheet(34, 209, 105, 1792, 64, 2.5),
    "MI300X": _Sheet(206, 1307, 163, 5300, 448, 400),
}
WITHOUT_BFLOAT16 = ("V100", "V100-16GB", "T4")


def gpu_named(name: str) -> str | None:
    """Return the key in `GPUS` for a name such as "h100" or "NVIDIA A100-SXM4-40GB"."""

    def words(text: str) -> str:
        return re.sub(r"nvidia|amd|geforce|tesla|rtx|sxm\d?|hbm\de?|[\s_-]", "", text.lower())

    keys = {words(key): key for key in GPUS}
    if words(name) in keys:
        return keys[words(name)]
    sized = re.fullmatch(r"(?i)(.*)[\s_-]([1-9]\d*) ?gb(.*)", name)
    if sized is None or (key := keys.get(words(sized[1] + sized[3]))) is None:
        return None
    return key if 1 <= GPUS[key].gigabytes / int(sized[2]) < 1.1 else None


def from_data_sheet(name: str, node_size: int) -> Hardware:
    """Return a usual cluster of one of the `GPUS`."""
    sheet = GPUS[name]
    device = Device(
        name,
        round(sheet.gigabytes * 1e9),
        PRODUCT_EFFICIENCY * sheet.half_teraflops * 1e12,
        PRODUCT_EFFICIENCY * sheet.full_teraflops * 1e12,
        MEMORY_EFFICIENCY * sheet.memory_bandwidth * 1e9,
        SECONDS_PER_OPERATION,
        PRODUCT_EFFICIENCY,
    )
    in_node = Link(LATENCY_IN_NODE, LINK_EFFICIENCY * sheet.in_node * 1e9)
    between_nodes = Link(LATENCY_BETWEEN_NODES, LINK_EFFICIENCY * sheet.network * 1e9 / 8)
    return Hardware(device, in_node, between_nodes, node_size)


class Speeds(NamedTuple):
    """What `check` has measured. It lacks a link that its ranks did not have."""

    device: Device
    in_node: Link | None
    between_nodes: Link | None
    node_size: int
    nodes: int

    def save(self, path: Path) -> None:
        """Write them as JSON."""
        fields = {
            name: dict(zip(value._fields, value, strict=True))
            if isinstance(value, Device | Link)
            else value
            for name, value in zip(self._fields, self, strict=True)
        }
        path.write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, path: Path) -> "Speeds":
        """Return what `save` has written, or raise a ValueError."""
        try:
            fields = json.loads(path.read_bytes())
            device = Device(**fields["device"])
            inner, outer = (fields[key] and Link(**fields[key]) for key in cls._fields[1:3])
            sizes = int(fields["node_size"]), int(fields["nodes"])
            if min(*device[1:], *(inner or ()), *(outer or ()), *sizes) <= 0:
                raise ValueError("each figure must be above zero")
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise ValueError(
                f"{path} does not hold the speeds that check measures ({error!r}). Write it with "
                "`lightning-sharded check --out FILE`."
            ) from None
        return cls(device, inner, outer, *sizes)
