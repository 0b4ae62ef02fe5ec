"""The pickle that stock torch reads, whose large tensors refer to records that others write."""

import io
import pickle
import struct
import zipfile
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch

from lightning_sharded.checkpoint.names import under_key
from lightning_sharded.checkpoint.optimizer_keys import with_ids
from lightning_sharded.checkpoint.tree import OWN_KEY, PLACEHOLDER, map_leaves

# With it, torch may compute where each record lies from the order in which it would write them.
_PROMISE_OF_ORDER = ".format_version"
# A record's header ends with the lengths of the two fields after it.
_HEADER = struct.Struct("<26x2H")


def record_name(number: int) -> str:
    """Return the name in the zip of the snapshot's tensor at this position."""
    return f"data/t{number}"


def stock_archive(rest: dict[str, Any], likes: Mapping[str, tuple[torch.dtype, Any]]) -> bytes:
    """Return what `torch.save` writes for the checkpoint, less the records of its large tensors.

    Args:
        rest: The checkpoint, with placeholders for those.
        likes: The dtype and shape of each, by its key and in the snapshot's order.
    """
    stand_ins = {key: _StandIn(number, *likes[key]) for number, key in enumerate(likes)}

    def replace(_: Any, leaf: Any) -> Any:
        if isinstance(leaf, dict):
            return stand_ins[leaf[PLACEHOLDER]]
        # The large ones load to the host, so the others should need no accelerator either.
        is_on_device = type(leaf) is torch.Tensor and not (leaf.is_cpu or leaf.is_meta)
        return leaf.cpu() if is_on_device else leaf

    checkpoint, buffer = with_ids(map_leaves(replace, rest)), io.BytesIO()
    _add_fabrics_keys(checkpoint)
    torch.save(checkpoint, buffer, SimpleNamespace(__name__="pickle", Pickler=_Pickler))
    return buffer.getvalue()


def records_of(archive: bytes) -> dict[str, bytes]:
    """Return the content of each record of a `stock_archive`, by its name."""
    with zipfile.ZipFile(io.BytesIO(archive)) as opened:
        # `opened.read` would want the checksums that `set_crc32_options` tells torch to leave out.
        records = {i.filename.partition("/")[2]: _content(archive, i) for i in opened.infolist()}
    records.pop(_PROMISE_OF_ORDER, None)
    return records


def _content(archive: bytes, record: zipfile.ZipInfo) -> bytes:
    start = record.header_offset + _HEADER.size
    start += sum(_HEADER.unpack_from(archive, record.header_offset))
    return archive[start : start + record.file_size]


def _add_fabrics_keys(checkpoint: dict[str, Any]) -> None:
    """Stock Fabric finds modules and optimizers under the keys that the user gave them."""
    if (keys := checkpoint.get(OWN_KEY, {}).get("fabric")) is None:
        return
    for key in keys["modules"]:
        weights = checkpoint["state_dict"]
        checkpoint.setdefault(key, under_key(weights, key) if len(keys["modules"]) > 1 else weights)
    for number, key in enumerate(keys["optimizers"]):
        checkpoint.setdefault(key, checkpoint["optimizer_states"][number])


class _StandIn:
    """It is pickled as a tensor of one element is, but with another shape and storage."""

    def __init__(self, number: int, dtype: torch.dtype, shape: Any) -> None:
        self._number, self._like = number, torch.empty(shape, dtype=dtype, device="meta")

    def __reduce_ex__(self, protocol: Any) -> Any:
        like = self._like
        rebuild, (storage, offset, _, _, *others) = like.new_empty(1, device="cpu").__reduce_ex__(2)
        in_record = _InRecord(storage, record_name(self._number), like)
        return rebuild, (in_record, offset, tuple(like.shape), like.stride(), *others)


class _InRecord:
    """The storage of a tensor `like` this, of which `element` is one for a single value."""

    def __init__(self, element: Any, name: str, like: torch.Tensor) -> None:
        self.element, self.name, self.like = element, name, like


class _Pickler(pickle.Pickler):
    """torch's subclass of it turns each storage into its kind, record, device and size."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        torchs, of_one_element = self.persistent_id, {}

        def persistent_id(value: Any) -> Any:
            if not isinstance(value, _InRecord):
                return torchs(value)
            if (dtype := value.like.dtype) not in of_one_element:  # torch writes a record of it.
                of_one_element[dtype] = torchs(value.element)
            tag, kind, _, device, size = of_one_element[dtype]
            return tag, kind, value.name.removeprefix("data/"), device, size * value.like.numel()

        self.persistent_id = persistent_id  # type: ignore[method-assign]
        super().__init__(*args, **kwargs)  # It looks that method up once.
