"""The cluster that `plan` is asked about: `--gpus`, `--speeds` and `--memory` taken together."""

import re
from dataclasses import dataclass
from pathlib import Path

from lightning_sharded.advisor.hardware import GPUS, Hardware, Speeds, from_data_sheet, gpu_named

ASSUMED_GPU = "H100"


@dataclass
class Target:
    """What the command line says of the cluster. The config may give its sizes."""

    count: int | None
    gpu: str | None  # a key of `GPUS`
    speeds: Speeds | None
    memory: int | None

    @classmethod
    def parsed(cls, gpus: str | None, speeds: Path | None, memory: int | None) -> "Target":
        """Return what the three flags mean, or raise a ValueError."""
        measured = None if speeds is None else Speeds.load(speeds)
        if gpus is None:
            return cls(None, None, measured, memory)
        match = re.fullmatch(r"\s*(\d{1,9})\s*(?:[xX*\u00d7]\s*(\S.*?))?\s*", gpus)
        if match is None or not int(match[1]) or not (match[2] or measured):
            raise ValueError(
                f"--gpus={gpus!r} is not a number and a kind of GPUs. Give both, such as 8xH100, "
                "or the number alone with --speeds."
            )
        gpu = match[2] and gpu_named(match[2])
        if match[2] and not gpu:
            raise ValueError(
                f"{match[2]} is not a GPU that plan knows. It knows {', '.join(GPUS)}. For "
                "another, name the closest and add its --memory. Or run `lightning-sharded check "
                f"--out speeds.json` on it, and pass --gpus {match[1]} --speeds speeds.json."
            )
        return cls(int(match[1]), gpu, measured, memory)

    @property
    def is_named(self) -> bool:
        """Whether the kind of device is given, and not assumed."""
        return self.gpu is not None or self.speeds is not None

    def hardware(self, node_size: int) -> Hardware:
        """Return the devices and links. Measured links win, and a named GPU wins."""
        measured = self.speeds and gpu_named(self.speeds.device.name)
        hardware = from_data_sheet(self.gpu or measured or ASSUMED_GPU, node_size)
        if (speeds := self.speeds) is not None:
            device = hardware.device if self.gpu else speeds.device
            in_node = speeds.in_node or hardware.in_node
            hardware = Hardware(
                device, in_node, speeds.between_nodes or hardware.between_nodes, node_size
            )
        return hardware._replace(
            device=hardware.device._replace(memory=self.memory or hardware.device.memory)
        )

    def describe(self, hardware: Hardware, world_size: int) -> str:
        """Return sentences on the speeds that the estimate rests on, and where each is from."""
        speeds, links = self.speeds, []
        for where, link, is_used, is_measured in (
            ("in a node", hardware.in_node, hardware.node_size > 1, speeds and speeds.in_node),
            (
                "between nodes",
                hardware.between_nodes,
                world_size > hardware.node_size,
                speeds and speeds.between_nodes,
            ),
        ):
            if is_used:
                source = "measured" if is_measured else "assumed"
                links.append((f"{link.bandwidth / 1e9:.3g} GB/s {where} ({source})", is_measured))
        source = f"the {hardware.device.name}'s data sheet"
        if speeds and not self.gpu:
            source = f"the measured speed of the {hardware.device.name}"
        text = f"Times are estimates, from {source}"
        text += f", and for each rank {' and '.join(link for link, _ in links)}." if links else "."
        if not self.is_named:
            text += f" For other devices, add a flag such as --gpus {world_size}xA100."
        elif not all(is_measured for _, is_measured in links):
            text += " `lightning-sharded check --out FILE` measures your links, for --speeds FILE."
        return text
