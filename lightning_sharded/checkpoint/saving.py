"""What a save to a file and a save to a folder have in common."""

import threading
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_sharded.checkpoint.progress import Bar
from lightning_sharded.checkpoint.storage.location import Location
from lightning_sharded.checkpoint.storage.retries import becomes_true
from lightning_sharded.comm.agreement import share_errors
from lightning_sharded.init.errors import CheckpointError

T = TypeVar("T")


class Save:
    """One rank's side of a save. A `group` of None is this process alone."""

    def __init__(self, target: Location, group: dist.ProcessGroup | None) -> None:
        self.target, self.group = target, group
        self.rank = 0 if group is None else group.rank()

    def on_all(self, work: Callable[[], T]) -> T:
        """Run `work`, and raise on all ranks if it fails on one. A collective."""

        def noting_the_rank() -> T:
            try:
                return work()
            except Exception as error:
                error.add_note(f"Rank {self.rank} could not save {self.target}.")
                raise

        return share_errors(noting_the_rank, self.group)

    def bar(self, nbytes: int) -> Bar | None:
        """Return the progress bar for this rank's bytes, if the user is waiting for them."""
        is_shown = self.rank == 0 and threading.current_thread() is threading.main_thread()
        return Bar(f"Saving {self.target.name}", nbytes) if is_shown else None


def host_bytes(values: Tensor) -> Tensor:
    """Return the values' bytes in row-major order. That is a view, if they lie so on the host."""
    dense = values.cpu().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def is_visible(folder: Location, look: Callable[[], bool]) -> bool:
    """Whether `look` finds it. What another host has made may take a moment to show."""

    def look_afresh() -> bool:
        folder.refresh()
        return look()

    return look() or becomes_true(look_afresh)


def not_whole(key: str) -> CheckpointError:
    """Return the error for a tensor of which a part is missing."""
    return CheckpointError(
        f"The ranks' pieces of {key} do not make one whole tensor. Every rank must put the "
        "same sharded tensors in a checkpoint, also in on_save_checkpoint."
    )
