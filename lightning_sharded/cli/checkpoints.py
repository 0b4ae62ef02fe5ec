"""`inspect` and `export`."""

import argparse
import os
import sys
from typing import Any

import torch
from torch import Tensor

from lightning_sharded.checkpoint.export.architecture import is_of_diffusers
from lightning_sharded.checkpoint.export.base_model import with_base_weights
from lightning_sharded.checkpoint.export.hugging_face import SHARD_BYTES, write_hugging_face
from lightning_sharded.checkpoint.export.plain import load_full_checkpoint, write_plain
from lightning_sharded.checkpoint.export.safetensors import write_safetensors
from lightning_sharded.checkpoint.file.index import read_index
from lightning_sharded.checkpoint.format.manifest import DTYPES, MANIFEST
from lightning_sharded.checkpoint.read import (
    has_nan,
    locate,
    open_checkpoint,
    read_manifest,
    verify,
)
from lightning_sharded.checkpoint.storage.location import Location
from lightning_sharded.checkpoint.stored import StoredTensor, with_all_loaded
from lightning_sharded.checkpoint.tree import map_leaves
from lightning_sharded.init.errors import CheckpointError
from lightning_sharded.runtime.options.quantities import parse_bytes


def run(command: str, arguments: list[str]) -> None:
    """Run `inspect` or `export` with the rest of the command line."""
    parser = argparse.ArgumentParser(f"lightning-sharded {command}")
    parser.add_argument("checkpoint", help="a path or an fsspec URL")
    parser.add_argument("--trust", action="store_true", help="let the file run code as it loads")
    if command == "export":
        parser.add_argument("out", help="OUT.ckpt, OUT.safetensors, or a folder for --format hf")
        parser.add_argument(
            "--format", type=str.lower, choices=("hf",), help="a folder for from_pretrained"
        )
        parser.add_argument("--merge", action="store_true", help="merge PEFT's adapters in")
        parser.add_argument(
            "--base", help="the folder or hub model with the weights that the save has left out"
        )
        parser.add_argument(
            "--shard-size", "--shard_size", help="the size of the folder's files (default: 5GB)"
        )
        parser.add_argument(
            "--prefix", default="", help="only the weights of this submodule, named without it"
        )
        parser.add_argument(
            "--dtype",
            type=str.lower,
            choices=("float32", "bfloat16", "float16"),
            help="convert the weights that are not kept in fp32 (default: as saved)",
        )
    options = parser.parse_args(arguments)
    try:
        (_export if command == "export" else _inspect)(options)
    except (CheckpointError, OSError, ValueError, ModuleNotFoundError) as error:
        sys.exit(f"error: {error}")


def _export(options: argparse.Namespace) -> None:
    source, target = Location.of(options.checkpoint), Location.of(options.out)
    if f"{os.path.realpath(target.path)}/".startswith(f"{os.path.realpath(source.path)}/"):
        raise CheckpointError(f"{target} is the checkpoint itself, or inside it. Use another name.")
    if options.format == "hf":
        size = parse_bytes("--shard-size", options.shard_size or SHARD_BYTES)
        checkpoint = open_checkpoint(source, weights_only=not options.trust)
        dtype = DTYPES.get(options.dtype)
        description = write_hugging_face(
            checkpoint, target, options.prefix, dtype, options.merge, size, options.base
        )
        has_tokenizer = any("tokenizer" in name or "processor" in name for name in target.names())
        if not (has_tokenizer or is_of_diffusers(description)):
            print(
                "The folder has no tokenizer, since none was an attribute of the module or the "
                "datamodule. If the model needs one, add it with its own save_pretrained."
            )
    elif options.merge or options.shard_size:
        raise CheckpointError("--merge and --shard-size are for --format hf.")
    elif target.name.lower().endswith(".safetensors"):
        checkpoint = open_checkpoint(source, weights_only=not options.trust)
        checkpoint = with_base_weights(checkpoint, options.base)
        write_safetensors(checkpoint, target, options.prefix, DTYPES.get(options.dtype))
    elif options.prefix or options.dtype:
        raise CheckpointError("--prefix and --dtype are for OUT.safetensors, or --format hf.")
    else:
        checkpoint = load_full_checkpoint(options.checkpoint, weights_only=not options.trust)
        write_plain(with_all_loaded(with_base_weights(checkpoint, options.base)), target)
    print(f"Wrote {target}")


def _inspect(options: argparse.Namespace) -> None:
    location = locate(Location.of(options.checkpoint))
    if location.is_file():
        folder, manifest = location.parent, read_index(location)
    else:
        folder = location
        manifest = read_manifest(location) if (location / MANIFEST).is_file() else None
    if manifest is not None:  # It says it all, so nothing is unpickled.
        facts = manifest.summary
        sizes = [(key.partition("/")[0], entry.nbytes) for key, entry in manifest.tensors.items()]
    else:
        facts = open_checkpoint(location, weights_only=not options.trust)
        facts["layout"] = facts.get("sharded2d", {}).get("layout")
        sizes, with_nan = _read_through(facts)
    print(f"checkpoint: {location}")
    print(f"step: {facts.get('global_step')}\nepoch: {facts.get('epoch')}")
    print(f"layout: {facts.get('layout') or 'not recorded'}")
    for label, part in (("weights", "state_dict"), ("optimizer state", "optimizer_states")):
        own = [size for key, size in sizes if key == part]
        print(f"{label}: {sum(own) / 1e6:,.1f} MB in {len(own)} tensors")
    if manifest is not None:
        try:
            with_nan = verify(folder, manifest)
        except CheckpointError:
            print("whole: no")
            raise
    print("whole: yes" if manifest else "whole: it opens, and has no checksums to say more")
    if weights := sorted(key for key in with_nan if key.startswith("state_dict/")):
        print(f"NaN: in {len(weights)} of the weights and buffers, such as {weights[0]}")


def _read_through(checkpoint: dict[str, Any]) -> tuple[list[tuple[str, int]], set[str]]:
    """Return each tensor's part of the checkpoint and its bytes, and the keys of those with NaN."""
    tensors: dict[int, tuple[str, int]] = {}
    with_nan = set()

    def note(path: tuple[Any, ...], value: Any) -> None:
        if not isinstance(value, Tensor):
            return
        if value.ndim:
            tensors[id(value)] = path[0], value.numel() * value.element_size()
        parts = (c.read() for c in value.chunks) if isinstance(value, StoredTensor) else [value]
        for part in parts:
            if part.layout == torch.strided and has_nan(part):
                with_nan.add("/".join(map(str, path)))

    map_leaves(note, checkpoint)
    return list(tensors.values()), with_nan
