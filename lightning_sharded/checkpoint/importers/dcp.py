"""Reading the folders that Lightning's ModelParallelStrategy and FSDPStrategy write."""

import io
import pathlib
import pickle
from functools import partial
from typing import Any

from torch.distributed.checkpoint import metadata as dcp_metadata

from lightning_sharded.checkpoint.importers.upstream import DCP_CLASSES
from lightning_sharded.checkpoint.storage.location import Location
from lightning_sharded.checkpoint.stored import StoredChunk, StoredTensor, loaded
from lightning_sharded.checkpoint.unpickle import load_pickled, needs_trust
from lightning_sharded.init.errors import CheckpointError

METADATA, REST = ".metadata", "meta.pt"


class _MetadataUnpickler(pickle.Unpickler):
    """DCP's own reader unpickles anything."""

    def __init__(self, file: Location) -> None:
        with file.open("rb") as stream:
            super().__init__(io.BytesIO(stream.read()))
        self._file = file

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in DCP_CLASSES:
            raise needs_trust(self._file, f"{module}.{name}")
        return DCP_CLASSES[module, name]


def is_dcp_folder(folder: Location) -> bool:
    """Whether the folder is one that ModelParallelStrategy or FSDPStrategy wrote."""
    return {METADATA, REST} <= set(folder.names())


def read_dcp_folder(folder: Location, weights_only: bool) -> dict[str, Any]:
    """Return the folder as a Lightning checkpoint dict whose tensors are still on disk."""
    metadata = _read_metadata(folder / METADATA, weights_only)
    read = partial(_read_item, folder, metadata.storage_data, weights_only)
    nested: dict[Any, Any] = {}
    for key, item in metadata.state_dict_metadata.items():
        if isinstance(item, dcp_metadata.TensorStorageMetadata):
            chunks = [
                StoredChunk(c.offsets, c.sizes, partial(read, key, c.offsets)) for c in item.chunks
            ]
            value = StoredTensor(item.size, item.properties.dtype, chunks)
        else:
            value = read(key, None)
        *parents, leaf = metadata.planner_data[key]
        level = nested
        for parent in parents:
            level = level.setdefault(parent, {})
        level[leaf] = value

    with (folder / REST).open("rb") as file:
        checkpoint: dict[str, Any] = load_pickled(file.read(), folder / REST, weights_only)
    checkpoint["state_dict"] = nested.get("state_dict", nested.get("model", {}))
    count = sum(key.startswith("optimizer_") for key in nested)
    if count:
        checkpoint["optimizer_states"] = [
            _optimizer(nested[f"optimizer_{i}"]) for i in range(count)
        ]
    return checkpoint


def _optimizer(nested: dict[str, Any]) -> dict[str, Any]:
    groups = nested["param_groups"]
    if isinstance(groups, dict):  # DCP flattens a list of dicts by position.
        groups = [groups[position] for position in sorted(groups)]
    groups = [{"params": [], **{k: loaded(v) for k, v in group.items()}} for group in groups]
    return {"state": nested.get("state", {}), "param_groups": groups}


def _read_metadata(file: Location, weights_only: bool) -> Any:
    try:
        if weights_only:
            return _MetadataUnpickler(file).load()
        with file.open("rb") as stream:
            return pickle.load(stream)
    except (pickle.UnpicklingError, EOFError) as error:
        raise CheckpointError(f"{file} is damaged: {error}.") from None


def _read_item(folder: Location, places: Any, weights_only: bool, key: str, offsets: Any) -> Any:
    place = places[dcp_metadata.MetadataIndex(key, offsets)]
    if pathlib.PurePath(place.relative_path).name != place.relative_path:
        raise CheckpointError(f"{folder / METADATA} names a file outside its folder.")
    file = folder / place.relative_path
    with file.open("rb") as stream:
        stream.seek(place.offset)
        return load_pickled(stream.read(place.length), file, weights_only)
