"""The checkpoints that SLURM's requeue signal saves, and whose they are.

They keep Lightning's names, `hpc_ckpt_N.ckpt` in `default_root_dir`. The jobs of a sweep may share
that folder, and get their signals at one moment. So a job first claims its number, by creating
`.requeue-N.json`, which also says who has saved that checkpoint.
"""

import contextlib
import itertools
import json
import os
import re
from typing import NamedTuple

from lightning_sharded.checkpoint.storage.location import Location

_NAME = re.compile(r"hpc_ckpt_(\d+)\.ckpt")


class Claim(NamedTuple):
    """What tells the run that has saved a checkpoint from others."""

    job: str | None  # A requeued job keeps its id.
    array_task: str | None
    folders: list[str]  # those of its `ModelCheckpoint` callbacks

    @staticmethod
    def of_this_job(folders: list[str]) -> "Claim":
        """Return the claim of this process, whose Trainer saves to these folders."""
        task = os.environ.get("SLURM_ARRAY_TASK_ID")
        job = os.environ.get("SLURM_JOB_ID" if task is None else "SLURM_ARRAY_JOB_ID")
        return Claim(job, task, folders)


def is_for_requeue(checkpoint: Location) -> bool:
    """Whether it has the name that the requeue signal gives a checkpoint."""
    return _NAME.fullmatch(checkpoint.name) is not None


def saved_for_requeue(folder: Location) -> list[Location]:
    """Return the folder's checkpoints of that kind, of any job and whole or not."""
    return [folder / name for name in folder.names() if _NAME.fullmatch(name)]


def _number_of(checkpoint: Location) -> int:
    return int(_NAME.findall(checkpoint.name)[0])


def claim_path(folder: Location, claim: Claim) -> str:
    """Return the path for a new checkpoint, which no other job gets."""
    if folder.is_local:
        os.makedirs(folder.path, exist_ok=True)
    for number in itertools.count(1 + max(map(_number_of, saved_for_requeue(folder)), default=0)):
        with contextlib.suppress(FileExistsError):
            with (folder / f".requeue-{number}.json").open("xb") as file:
                file.write(json.dumps(claim).encode())
            break
    return str(folder / f"hpc_ckpt_{number}.ckpt")


def claim_of(checkpoint: Location) -> Claim | None:
    """Return who has saved it, or None if that was another strategy or an earlier release."""
    file = checkpoint.parent / f".requeue-{_number_of(checkpoint)}.json"
    return Claim(*json.loads(file.read_bytes())) if file.is_file() else None
