"""Pretrained safetensors, read one tensor at a time as the model is sharded."""

import os
from collections.abc import Collection
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from lightning_sharded.init.aliases import find_aliases
from lightning_sharded.init.deferred import read_later
from lightning_sharded.init.errors import CheckpointError
from lightning_sharded.init.hugging_face import is_pretrained_model
from lightning_sharded.init.meta import initialize_meta
from lightning_sharded.init.unread import Unread, converted
from lightning_sharded.init.upstream import groups_for_loading
from lightning_sharded.tensors.shards import is_sharded


def load_safetensors(
    module: nn.Module, path: str | os.PathLike[str], *, strict: bool = True
) -> None:
    """Give a module, which may be on the meta device, the weights of safetensors files.

    Each weight is read when it is first needed, so no rank has to hold the whole model. Call it on
    every rank, in `__init__` or `configure_model`. It also works with no Trainer.

    Args:
        module: The module to fill, in place. Its weights' names must be those in the files, with
            or without its `base_model_prefix`. A Hugging Face model also takes the names that its
            `save_pretrained` writes.
        path: A local `.safetensors` file, or a folder of them.
        strict: With the default, `True`, the files must hold every weight of the module. `False`
            leaves those that they lack with their initial values.

    Raises:
        FileNotFoundError: If there is no such file at `path`.
        CheckpointError: If a file is damaged, or a weight is missing, has another shape or is in
            two files. It is a `RuntimeError`.
        RuntimeError: If the module is already sharded.
    """
    state = {k: v for k, v in module.state_dict(keep_vars=True).items() if isinstance(v, Tensor)}
    if any(map(is_sharded, state.values())):
        raise RuntimeError("The model is already sharded. Load it in __init__ or configure_model.")
    stored = list_tensors(Path(path).expanduser().absolute())
    prefix = getattr(module, "base_model_prefix", "")
    keys = {name: stored[key] for name in state if (key := _key_of(name, prefix, stored))}
    if is_pretrained_model(module) and len(keys) < len(state):
        keys |= under_names_in_memory(module, stored)
    for name, source in keys.items():
        if (shape := tuple(state[name].shape)) != source.like.shape:
            raise CheckpointError(
                f"{name} has the shape {shape}, and {tuple(source.like.shape)} in {path}."
            )
    found = {id(state[name]) for name in keys}
    missing = [name for name, tensor in state.items() if id(tensor) not in found]
    if missing and (strict or not keys):
        raise CheckpointError(
            f"{path} lacks {missing[0]} and {len(missing) - 1} more of the module's weights. Pass "
            "strict=False if they are new. If the files are those of a part of it, pass that part."
        )
    initialize_meta(module, loaded=keys)
    state = module.state_dict(keep_vars=True)
    aliased = {id(tensor) for aliases in find_aliases(module) for tensor in aliases.values()}
    for name, (_, read) in keys.items():
        target = state[name]
        can_wait = target.is_cpu and target.is_floating_point() and id(target) not in aliased
        if can_wait and isinstance(target, nn.Parameter):
            read_later(target, read)
        else:
            target.detach().copy_(read())


def under_names_in_memory(model: nn.Module, stored: dict[str, Unread]) -> dict[str, Unread]:
    """As `from_pretrained` renames, stacks and joins the weights of a file."""
    found: dict[str, Unread] = {}
    for keys, convert in groups_for_loading(model, stored):
        found |= converted({key: stored[key] for key in keys}, convert)
    return {name: found[name] for name in model.state_dict() if name in found}


def list_tensors(path: Path) -> dict[str, Unread]:
    """Return the tensors of a safetensors file or a folder of them. The `like`s are all fp32."""
    files = [path]
    if path.is_dir():
        files = sorted(file for file in path.iterdir() if file.suffix.lower() == ".safetensors")
    if not files or not files[0].exists():
        raise FileNotFoundError(f"There is no .safetensors file at {path}.")
    stored: dict[str, Unread] = {}
    holders: dict[str, Path] = {}
    for file in files:
        try:
            with safe_open(file, "pt", backend="pread") as content:
                shapes = {key: content.get_slice(key).get_shape() for key in content.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise CheckpointError(f"{file} is damaged, or is not safetensors: {error}.") from None
        if twice := shapes.keys() & stored.keys():
            raise CheckpointError(
                f"{file} and {holders[min(twice)]} both hold {min(twice)}. Name one file, or a "
                "folder with one copy of the model."
            )
        for key, shape in shapes.items():
            stored[key] = Unread(torch.empty(shape, device="meta"), partial(_read, file, key))
            holders[key] = file
    return stored


def _key_of(name: str, prefix: str, stored: Collection[str]) -> str | None:
    candidates = (name, name.removeprefix(f"{prefix}."), f"{prefix}.{name}")
    return next((key for key in candidates if key in stored), None)


def _read(file: Path, key: str) -> Tensor:
    with safe_open(file, "pt", backend="pread") as content, torch.device("cpu"):
        values: Tensor = content.get_tensor(key)
    return values
