"""Reading the ZeRO-3 folders that Lightning's DeepSpeedStrategy writes. Needs no DeepSpeed.

DeepSpeed's own reader drops the optimizer's state, and lets a file run code.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_sharded.checkpoint.storage.location import Location
from lightning_sharded.checkpoint.stored import StoredChunk, StoredTensor
from lightning_sharded.checkpoint.unpickle import Record, load_mapped
from lightning_sharded.init.errors import CheckpointError

TAG = "checkpoint"  # Lightning's name for the inner folder
OPTIMIZER_FILE = re.compile(r"(?:bf16_)?zero_pp_rank_(\d+)_mp_rank_(\d+)_optim_states\.pt")
DEEPSPEED_CLASSES = (
    "deepspeed.runtime.zero.config.ZeroStageEnum",
    "deepspeed.utils.tensor_fragment.fragment_address",
    *(
        f"deepspeed.runtime.fp16.loss_scaler.{name}"
        for name in ("LossScaler", "DynamicLossScaler", "LossScaleConfig", "LossScaleProfile")
    ),
)
DEEPSPEED_KEYS = frozenset(
    "module buffer_names optimizer param_shapes frozen_param_shapes shared_params lr_scheduler "
    "frozen_param_fragments data_sampler random_ltd sparse_tensor_module_names skipped_steps "
    "global_steps global_samples dp_world_size mp_world_size ds_config ds_version".split()
)


def is_deepspeed_folder(folder: Location) -> bool:
    """Whether the folder is one that DeepSpeedStrategy wrote."""
    return any(name.endswith("model_states.pt") for name in (folder / TAG).names())


def read_deepspeed_folder(folder: Location, weights_only: bool) -> dict[str, Any]:
    """Return the folder as a Lightning checkpoint dict whose tensors are still on disk.

    Raises a CheckpointError if it is damaged, or is not of ZeRO stage 3.
    """
    inner = folder / TAG
    if "mp_rank_00_model_states.pt" in inner.names():
        raise CheckpointError(
            f"{folder} is a DeepSpeed checkpoint of stage 1 or 2, and only stage 3 is read. Make "
            "a plain file of its weights with lightning.pytorch.utilities.deepspeed."
            "convert_zero_checkpoint_to_fp32_state_dict."
        )
    try:
        return _Folder(inner, weights_only).checkpoint()
    except (KeyError, TypeError, IndexError, AttributeError, ValueError) as error:
        raise CheckpointError(
            f"{inner} is damaged, or is not from Lightning's DeepSpeedStrategy at stage 3: "
            f"{type(error).__name__} {error}."
        ) from None


class _Folder:
    def __init__(self, folder: Location, weights_only: bool) -> None:
        self._folder, self._weights_only = folder, weights_only
        self._model = self._load_model_file(0)
        matches = [match for match in map(OPTIMIZER_FILE.fullmatch, folder.names()) if match]
        if self._model["mp_world_size"] > 1:
            raise CheckpointError(f"{folder} has DeepSpeed's model parallelism, which is not read.")
        names = {int(match[1]): match[0] for match in matches}
        self._ranks = range(self._model["dp_world_size"])
        files = [
            self._load(names.get(rank, f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"))
            for rank in self._ranks
        ]
        self._zero = [file["optimizer_state_dict"] for file in files]

    def _load(self, name: str) -> Any:
        if not (self._folder / name).is_file():
            raise CheckpointError(f"{self._folder / name} is missing.")
        substitutes = dict.fromkeys(DEEPSPEED_CLASSES, Record)
        return load_mapped(self._folder / name, self._weights_only, substitutes)

    def _load_model_file(self, rank: int) -> Any:
        return self._load(f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")

    def checkpoint(self) -> dict[str, Any]:
        model = self._model
        found = self._frozen()
        for number, shapes in enumerate(model["param_shapes"]):
            found |= _unflattened([zero["fp32_flat_groups"][number] for zero in self._zero], shapes)
        found |= {
            alias: found[name] for alias, name in model["shared_params"].items() if name in found
        }
        # "module" has the order and the buffers, and an empty tensor for each parameter.
        weights = {name: found.get(name, value) for name, value in model["module"].items()}
        checkpoint = {key: value for key, value in model.items() if key not in DEEPSPEED_KEYS}
        checkpoint |= {"state_dict": weights, "optimizer_states": [self._optimizer()]}
        if model["lr_scheduler"] is not None and not checkpoint.get("lr_schedulers"):
            checkpoint["lr_schedulers"] = [model["lr_scheduler"]]
        return checkpoint

    def _frozen(self) -> dict[str, Tensor]:
        shapes = self._model["frozen_param_shapes"] or {}
        files = [self._load_model_file(rank) for rank in self._ranks if shapes]
        return {
            name: _stored([file["frozen_param_fragments"][name] for file in files], shape)
            for name, shape in shapes.items()
        }

    def _optimizer(self) -> dict[str, Any]:
        """DeepSpeed steps on one flat tensor for each sub-group, numbered through the groups."""
        by_rank = [zero["optimizer_state_dict"] for zero in self._zero]
        sub_groups = self._model["param_shapes"]
        state: dict[str, dict[str, Any]] = {}
        for number, values in by_rank[0]["state"].items():
            shapes = sub_groups[number]
            for key, value in values.items():
                if isinstance(value, Tensor) and value.ndim and key != "step":
                    own = _unflattened([each["state"][number][key] for each in by_rank], shapes)
                else:  # DeepSpeed's own Adam counts its steps in an int, and torch's in a tensor.
                    is_count = key == "step" or isinstance(value, Tensor)
                    own = {n: torch.tensor(float(value)) if is_count else value for n in shapes}
                for name in shapes:
                    state.setdefault(name, {})[key] = own[name]
        groups = [
            {**group, "params": [name for number in group["params"] for name in sub_groups[number]]}
            for group in by_rank[0]["param_groups"]
        ]
        return {"state": state, "param_groups": groups}


def _unflattened(flats: Sequence[Tensor], shapes: Mapping[str, torch.Size]) -> dict[str, Tensor]:
    """Each rank's flat tensor holds its equal, padded range of one parameter after another."""
    lengths = [math.ceil(math.prod(shape) / len(flats)) for shape in shapes.values()]
    if any(flat.numel() != sum(lengths) for flat in flats):
        raise ValueError("a rank's values do not fit the parameters' shapes")
    by_parameter = zip(*(flat.split(lengths) for flat in flats), strict=True)
    return {
        name: _stored(ranges, shape)
        for (name, shape), ranges in zip(shapes.items(), by_parameter, strict=True)
    }


def _stored(ranges: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    chunks, total, start = [], math.prod(shape), 0
    for values in ranges:
        values, position = values.detach(), 0
        for offsets, sizes in _boxes(shape, min(start, total), min(start + len(values), total)):
            part = values[position : (position := position + math.prod(sizes))]
            chunks.append(StoredChunk(offsets, sizes, partial(part.view, sizes)))
        start += len(values)
    return StoredTensor(shape, ranges[0].dtype, chunks)


def _boxes(
    shape: Sequence[int], start: int, end: int
) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """The offsets and sizes of the boxes that a range of a flattened tensor covers, in order."""
    if start < end and not shape:
        yield (), ()
    row = math.prod(shape[1:])
    while start < end and shape:
        index, within = divmod(start, row)
        if rows := 0 if within else (end - start) // row:
            yield (index, *[0] * len(shape[1:])), (rows, *shape[1:])
            start += rows * row
        else:
            stop = min(row, within + end - start)
            for offsets, sizes in _boxes(shape[1:], within, stop):
                yield (index, *offsets), (1, *sizes)
            start += stop - within
