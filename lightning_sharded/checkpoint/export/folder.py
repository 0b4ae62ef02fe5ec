"""Writing a folder of safetensors shards, one shard at a time."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from lightning_sharded.checkpoint.progress import Bar, with_progress
from lightning_sharded.checkpoint.storage.location import Location
from lightning_sharded.init.errors import CheckpointError
from lightning_sharded.init.unread import Unread


@contextlib.contextmanager
def new_folder(target: Location) -> Iterator[Path]:
    """Give a local folder to fill, which then becomes `target`. An error leaves nothing behind."""
    if target.is_file() or target.names():
        raise CheckpointError(f"{target} is there already. Delete it, or use another name.")
    if target.is_local:
        os.makedirs(target.parent.path, exist_ok=True)
    beside = target.parent.path if target.is_local else None  # for a rename in place of a copy
    with tempfile.TemporaryDirectory(prefix=".export-", dir=beside) as scratch:
        draft = Path(scratch, "folder")
        draft.mkdir()
        yield draft
        if target.is_local and not target.exists():
            draft.rename(target.path)
            return
        # The configs come last, since they make it a model.
        for file in sorted(draft.rglob("*"), key=lambda file: file.name.endswith("config.json")):
            place = target / file.relative_to(draft).as_posix()
            if file.is_file() and target.is_local:
                os.makedirs(place.parent.path, exist_ok=True)
                shutil.move(file, place.path)
            elif file.is_file():
                place.fs.put_file(str(file), place.path)


def write_file(folder: Path, name: str, content: bytes) -> None:
    """Write a file whose name comes from a checkpoint, and must stay inside the folder."""
    path = (folder / name).resolve()
    if not path.is_relative_to(folder.resolve()):
        raise CheckpointError(f"The checkpoint names the file {name!r}, outside the folder.")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def write_weights(file: Path, weights: Mapping[str, Unread]) -> None:
    """Read the weights, and write them as one safetensors file, each in the dtype of its `like`."""
    tensors: dict[str, Tensor] = {}
    addresses = set()
    bar = Bar(f"Exporting {file.name}", sum(weight.like.nbytes for weight in weights.values()))
    for name, weight in with_progress(weights.items(), bar, lambda item: item[1].like.nbytes):
        tensor = weight.read().to(weight.like.dtype).contiguous()
        storage = tensor.untyped_storage()
        # safetensors refuses tensors that share memory, as the parts of a fused weight do.
        is_shared = storage.nbytes() != tensor.nbytes or storage.data_ptr() in addresses
        addresses.add(storage.data_ptr())
        tensors[name] = tensor.clone() if is_shared else tensor
    file.touch()
    usual_mode = file.stat().st_mode
    save_file(tensors, file, metadata={"format": "pt"})
    file.chmod(usual_mode)  # safetensors leaves a file that only its owner can read.


def write_shards(
    folder: Path, weights: Mapping[str, Unread], shard_bytes: int, stem: str = "model"
) -> None:
    """Write shards of at most `shard_bytes`, or of one tensor, and their index."""
    sizes = {name: weight.like.nbytes for name, weight in weights.items()}
    shards: list[list[str]] = []
    room = 0
    for name, size in sizes.items():
        if not shards or size > room:
            shards.append([])
            room = shard_bytes
        shards[-1].append(name)
        room -= size
    files: dict[str, str] = {}
    for number, names in enumerate(shards, start=1):
        file = f"{stem}-{number:05}-of-{len(shards):05}.safetensors"
        write_weights(folder / file, {name: weights[name] for name in names})
        files |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files}
    (folder / f"{stem}.safetensors.index.json").write_text(
        json.dumps(index, indent=2, sort_keys=True)
    )
