"""The streaming datasets of Hugging Face's `datasets`. A part is one shard, which is often a file.

Their own state lacks the rows in a shuffle buffer, so a resume would lose those. We shuffle with a
batched `map` instead, whose state is exact, and mix the shards by reading several at once.
"""

import copy
import functools
import itertools
import math
import os
import zlib
from collections import Counter
from collections.abc import Hashable
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info
from typing_extensions import override

from lightning_sharded.comm.mesh import Axis
from lightning_sharded.data.peers import batch_fingerprint
from lightning_sharded.data.stream import upstream
from lightning_sharded.data.stream.sources import Opened, Plan, Source
from lightning_sharded.tensors.upstream import tree_leaves

_ROWS_COMPARED = 16


class HuggingFaceSource(Source):
    """Reads copies of the user's dataset, which keeps its own state and its shuffle buffers."""

    keeps_state = False

    def __init__(self, dataset: Any, ranks: Axis, has_length: bool) -> None:
        super().__init__(dataset)
        self._pipeline = upstream.Pipeline.of(dataset)
        # The Trainer would stop at that length, and each worker's short batch makes a pass longer.
        why_whole = "a loader that has a length" if has_length else None
        self.why_whole = why_whole or self._pipeline.step_that_spans_shards()
        # We divide in place of `split_dataset_by_node`, whose shares suit one number of ranks.
        self.divides_itself = upstream.node_split(dataset) == (ranks.rank, ranks.size)
        is_whole = self.divides_itself or upstream.node_split(dataset) is None
        self.is_divisible = is_whole and self.why_whole is None and bool(self._shards)
        self.seed = self._pipeline.shuffle_seed() or 0

    @functools.cached_property
    def _shards(self) -> dict[str, int]:
        """Each shard's index by its name, which stays if the files are shuffled, moved or added."""
        entries = [
            list(filter(None, map(_name_of, tree_leaves(each))))
            for each in self._pipeline.arguments_by_shard()
        ]
        paths = [text.split("/")[:-1] for entry in entries for text in entry if "/" in text]
        shared = itertools.takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
        folder = "".join(f"{names[0]}/" for names in shared)
        shards, found = {}, Counter[str]()
        for index, entry in enumerate(entries):
            name = " ".join(dict.fromkeys(text.removeprefix(folder) for text in entry))
            name = name or f"{index} of {len(entries)}, shuffled by {self._pipeline.shuffle_seed()}"
            shards[f"{name} ({found[name]})" if found[name] else name] = index
            found[name] += 1
        return shards

    @override
    def identity(self) -> Hashable:
        # Shuffles and row-wise maps may draw differently on each rank, and divide nothing.
        shard = self._pipeline.shard(self._shards[min(self._shards)])
        first = list(itertools.islice(shard.rows_that_could_be_divided(), _ROWS_COMPARED))
        return zlib.crc32(repr(sorted(self._shards)).encode()), batch_fingerprint(first)

    @override
    def plan(self, epoch: int, readers: int, batch_size: int) -> Plan:
        for_each_reader = math.ceil(len(self._shards) / readers)
        open_parts = min(self._pipeline.shards_mixed(), for_each_reader) if self.is_divisible else 1
        return {"epoch": self.dataset.epoch, "seed": self.seed, "open_parts": open_parts}

    @override
    def parts(self, plan: Plan) -> list[str]:
        if self._pipeline.shuffle_seed() is None and not plan["epoch"]:
            return list(self._shards)
        names = sorted(self._shards)
        order = np.random.default_rng([plan["seed"], plan["epoch"]]).permutation(len(names))
        return [names[index] for index in order]

    @override
    def open(self, part: str | None, plan: Plan, index: int, state: Any) -> Opened:
        if part is None and self._pipeline.selects_after_a_shuffle():
            # With another shuffle, `skip` would keep the rows that `take` gives to validation.
            return Opened(iter(self._pipeline.in_place_of(self.dataset, True)), lambda: None)
        worker = get_worker_info()
        where = part if part is not None else str(worker and worker.id)
        seeds = plan["seed"], plan["epoch"], zlib.crc32(where.encode())
        pipeline = self._pipeline if part is None else self._pipeline.shard(self._shards[part])
        pipeline = pipeline.with_shuffles_as_maps(
            functools.partial(_shuffled, seeds), plan["open_parts"]
        )
        dataset = pipeline.in_place_of(self.dataset, keeps_settings=part is None)
        dataset.load_state_dict(copy.deepcopy(state))
        return Opened(iter(dataset), dataset.state_dict)


def _name_of(argument: Any) -> str | None:
    if upstream.is_instance(argument, "datasets", "Dataset"):  # as from `to_iterable_dataset`
        first = argument.with_format("arrow")[:1].to_pydict()
        return f"{len(argument)} rows from {batch_fingerprint(first)}"
    return str(argument) if isinstance(argument, str | int | os.PathLike) else None


def _shuffled(seeds: tuple[int, ...], rows: Any, indices: list[int]) -> Any:
    """Shuffle a batch of rows, which is an Arrow table or a dict of columns."""
    order = np.random.default_rng([*seeds, indices[0]]).permutation(len(indices))
    if isinstance(rows, dict):
        return {name: [column[index] for index in order] for name, column in rows.items()}
    return rows.take(order)
