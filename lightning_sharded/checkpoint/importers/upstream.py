"""The classes, some of them private, that torch pickles in a DCP folder."""

import pathlib
from typing import Any

import torch
from torch.distributed.checkpoint import metadata as dcp_metadata

from lightning_sharded.checkpoint.format.manifest import DTYPES
from lightning_sharded.checkpoint.unpickle import Record

_METADATA_CLASSES = (
    *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "ChunkStorageMetadata"),
    *("TensorStorageMetadata", "BytesStorageMetadata", "_MEM_FORMAT_ENCODING"),
)
DCP_CLASSES: dict[tuple[str, str], Any] = {
    **{(dcp_metadata.__name__, name): getattr(dcp_metadata, name) for name in _METADATA_CLASSES},
    **{("torch", name): dtype for name, dtype in DTYPES.items()},
    **{(module, "PosixPath"): pathlib.PurePosixPath for module in ("pathlib", "pathlib._local")},
    ("torch", "Size"): torch.Size,
    ("torch.serialization", "_get_layout"): Record,
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"): Record,
}
