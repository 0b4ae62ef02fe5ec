"""Finding the frozen weights of a Hugging Face model in the files that it was loaded from."""

import os
from collections.abc import Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_sharded.checkpoint.export.architecture import build_model, is_of_diffusers
from lightning_sharded.checkpoint.export.description import NOTE, base_name
from lightning_sharded.checkpoint.frozen import FROZEN, FrozenWeight, put_back
from lightning_sharded.checkpoint.stored import StoredChunk, StoredTensor
from lightning_sharded.checkpoint.tree import OWN_KEY
from lightning_sharded.init.errors import CheckpointError
from lightning_sharded.init.pretrained import list_tensors, under_names_in_memory
from lightning_sharded.init.unread import Unread
from lightning_sharded.modules.four_bit import DESCRIPTION, saved_state
from lightning_sharded.tensors.checksum import checksum_of

FILES = [
    f"{stem}{number}.safetensors"
    for stem in ("model", "diffusion_pytorch_model")
    for number in ("", "-*-of-*")
]


def local_folder(name: str, revision: str | None = None) -> Path | None:
    """Return the folder of this name, or that of a hub's model in the cache, if it has weights."""
    folder = Path(name).expanduser()
    if name and not folder.is_dir():
        from huggingface_hub import try_to_load_from_cache

        try:
            config = try_to_load_from_cache(name, "config.json", revision=revision)
        except ValueError:  # It is no name that the hub takes.
            return None
        folder = Path(config).parent if isinstance(config, str) else folder
    return folder if name and _files_in(folder) else None


def note_of_source(name: str) -> dict[str, str | None]:
    """Return what finds a model again from another working directory, or after a hub's update."""
    if os.path.isdir(name):
        return {"name": os.path.abspath(name), "revision": None}
    cached = local_folder(name)
    return {"name": name, "revision": None if cached is None else cached.name}


def _files_in(folder: Path) -> list[Path]:
    return sorted(file for pattern in FILES for file in folder.glob(pattern))


def path_of_model(name: str, models: Mapping[str, Any]) -> str | None:
    """Return the path of the one of these models that holds the weight, if any does."""
    return next((path for path in models if not path or name.startswith(f"{path}.")), None)


class BaseFiles:
    """The files of the model that stands at `path` in a `state_dict`."""

    def __init__(self, folder: Path, path: str, description: dict[str, Any]) -> None:
        self._prefix = f"{path}." if path else ""
        self._stored: dict[str, Unread] = {}
        for file in _files_in(folder):
            self._stored |= list_tensors(file)
        if description["library_class"] is not None and not is_of_diffusers(description):
            with torch.device("meta"), torch.random.fork_rng(devices=[]):
                self._stored |= under_names_in_memory(build_model(description), self._stored)

    def read(self, weight: FrozenWeight, state: Mapping[str, Any]) -> Tensor | None:
        """Return the weight as the run had it, or None if the files do not give its checksum.

        `state` has the scales of 4-bit weights.
        """
        names = (base_name(name.removeprefix(self._prefix)) for name in weight.names)
        source = next((self._stored[name] for name in names if name in self._stored), None)
        if source is None:
            return None
        scales = {key: value for key, value in state.items() if key.startswith(f"{weight.name}.")}
        for values in _as_loaded(source.read(), weight, scales):
            if values.shape == weight.shape and checksum_of(values).item() == weight.checksum:
                return values
        return None


def _as_loaded(stored: Tensor, weight: FrozenWeight, scales: dict[str, Any]) -> Iterator[Tensor]:
    """Yield what loading may have made of the values. The checksum tells which it did."""
    for dtype in dict.fromkeys((stored.dtype, torch.bfloat16, torch.float16)):
        if stored.shape == weight.shape:
            yield stored.to(dtype).to(weight.dtype)
        elif any(DESCRIPTION in key for key in scales):
            yield from _packed(stored.to(dtype), weight.dtype, scales)


def _packed(values: Tensor, storage: torch.dtype, scales: dict[str, Any]) -> Iterator[Tensor]:
    from bitsandbytes.functional import quantize_4bit

    how = saved_state(scales, torch.device("cpu"))
    options = {"blocksize": how.blocksize, "quant_type": how.quant_type, "quant_storage": storage}
    # A GPU's kernel may round otherwise than the CPU's.
    for device in ("cuda", "cpu") if torch.cuda.is_available() else ("cpu",):
        for each in (values, values.T):  # GPT-2's layers are packed transposed.
            if each.shape == how.shape:
                yield quantize_4bit(each.to(device, how.dtype).contiguous(), **options)[0].cpu()


def with_base_weights(checkpoint: dict[str, Any], base: str | None = None) -> dict[str, Any]:
    """Put the weights that were left out back into the checkpoint, and return it.

    Each is looked for and checked when it is first read, which may raise a CheckpointError.

    Args:
        base: A folder or a hub's model, in place of those that the checkpoint names.
    """
    notes = checkpoint.get(OWN_KEY, {})
    models = notes.get(NOTE, {}).get("models", {})
    sources = notes.get(FROZEN, {}).get("sources", {})

    @cache
    def files_of(path: str) -> tuple[Path, BaseFiles]:
        folder = _fetch(base) if base else _fetch(**sources[path])
        return folder, BaseFiles(folder, path, models[path])

    def read(weight: FrozenWeight) -> Tensor:
        if (path := path_of_model(weight.name, models)) is None:
            raise CheckpointError(
                f"The checkpoint was saved with save_frozen=False and leaves out {weight.name}, "
                "which only your code can make. Load it with lightning_sharded's "
                "load_from_checkpoint, or resume it under sharded2d and save with save_frozen=True."
            )
        folder, files = files_of(path)
        if (values := files.read(weight, checkpoint["state_dict"])) is None:
            raise CheckpointError(
                f"{folder} does not have the {weight.name} that the run was trained with, and "
                "that save_frozen=False has left out. Name the run's base model with `export "
                "--base`, or load the checkpoint with lightning_sharded's load_from_checkpoint."
            )
        return values

    def unread(weight: FrozenWeight) -> Tensor:
        chunk = StoredChunk([0] * len(weight.shape), weight.shape, partial(read, weight))
        return StoredTensor(weight.shape, weight.dtype, [chunk])

    put_back(checkpoint, unread)
    return checkpoint


def _fetch(name: str, revision: str | None = None) -> Path:
    """A hub's model is downloaded, unless it is in the cache."""
    folder, failure = local_folder(name, revision), None
    if folder is None and name and not os.path.isabs(name) and not os.path.exists(name):
        from huggingface_hub import snapshot_download

        try:
            patterns = ["config.json", *FILES]
            folder = Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
        except Exception as error:  # The hub's client has many classes of them.
            failure = error
    if folder is None or not _files_in(folder):
        raise CheckpointError(
            "The checkpoint was saved with save_frozen=False, and no safetensors files of its "
            f'base model "{name}" were found. Name their folder or hub model with `export --base`, '
            "or load the checkpoint with lightning_sharded's load_from_checkpoint."
        ) from failure
    return folder
