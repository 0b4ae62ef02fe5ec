"""What we use of `datasets`, LitData and torch's workers that is not public. Each has a test.

Neither library is imported unless the user has.
"""

import copy
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import get_worker_info

_LOADED = "next_iter_state", "restore", "_starting_state_dict"


def is_instance(value: object, module: str, name: str) -> bool:
    """Whether it is of this class of an optional library."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def change_worker_info(**fields: Any) -> None:
    """In a loader's worker, change what `get_worker_info` returns."""
    if (info := get_worker_info()) is not None:
        for name, value in fields.items():
            object.__setattr__(info, name, value)


def set_litdata_ranks(dataset: Any, rank: int, ranks: int) -> None:
    """Have a dataset of LitData, and those that it combines, take this rank's share."""
    for each in getattr(dataset, "_datasets", ()):
        set_litdata_ranks(each, rank, ranks)
    if hasattr(dataset, "distributed_env"):
        dataset.distributed_env = type(dataset.distributed_env)(ranks, rank, 1)
        dataset.shuffler = None


def sizes_of_litdata_shares(dataset: Any) -> list[int]:
    """Return the samples that each rank gets from a dataset of LitData, with no workers."""
    len(dataset)  # It makes the shuffler.
    _, shares = dataset.shuffler.get_chunks_and_intervals_per_workers(
        dataset.distributed_env, 1, dataset.batch_size, dataset.current_epoch
    )
    return [sum(interval[2] - interval[1] for interval in share) for share in shares]


def is_torchdatas(loader: object) -> bool:
    """Whether it is a `StatefulDataLoader`."""
    return is_instance(loader, "torchdata.stateful_dataloader", "StatefulDataLoader")


def loaded_state(holder: Any) -> Any:
    """Return what torchdata's loader, LitData's or a Hugging Face dataset is about to resume."""
    return next(filter(None, (getattr(holder, name, None) for name in _LOADED)), None)


def forget_loaded_state(holder: Any) -> None:
    """Have it start from its beginning."""
    vars(holder).update({name: None for name in _LOADED if name in vars(holder)})


def node_split(dataset: Any) -> tuple[int, int] | None:
    """Return the rank and the size that `split_dataset_by_node` was given, if it was called."""
    split = dataset._distributed
    return split and (split.rank, split.world_size)


_SHUFFLE, _MIXING = "BufferShuffledExamplesIterable", "InterleavedShardsExamplesIterable"
_FILES = ("ExamplesIterable", "ArrowExamplesIterable")
_SELECTING = {"SkipExamplesIterable": "skip()", "TakeExamplesIterable": "take()"}
_ROW_WISE = ("FormattedExamplesIterable", "SelectColumnsIterable", "RebatchedArrowExamplesIterable")
_MAPS = ("MappedExamplesIterable", "FilteredExamplesIterable")
_INTERLEAVING = (
    "CyclingMultiSourcesExamplesIterable",
    "RandomlyCyclingMultiSourcesExamplesIterable",
)
_CONCATENATION = "VerticallyConcatenatedMultiSourcesExamplesIterable"


def _kind(step: Any) -> str:
    return type(step).__name__


def _inputs(step: Any) -> list[Any]:
    return [step.ex_iterable] if hasattr(step, "ex_iterable") else getattr(step, "ex_iterables", [])


def _steps(step: Any) -> Iterator[Any]:
    yield step
    for each in _inputs(step):
        yield from _steps(each)


def _rebuilt(step: Any, change: Callable[[Any], Any]) -> Any:
    step = copy.copy(step)
    if hasattr(step, "ex_iterable"):
        step.ex_iterable = _rebuilt(step.ex_iterable, change)
    elif hasattr(step, "ex_iterables"):
        step.ex_iterables = [_rebuilt(each, change) for each in step.ex_iterables]
    return change(step)


@dataclass
class Pipeline:
    """The steps of a Hugging Face `IterableDataset`: a tree, with its files at the leaves."""

    last: Any

    @classmethod
    def of(cls, dataset: Any) -> "Pipeline":
        """Return the dataset's own."""
        return cls(dataset._ex_iterable)

    def in_place_of(self, dataset: Any, keeps_settings: bool) -> Any:
        """Return a copy of the dataset with these steps. The settings are its epoch and split."""
        changed = object.__new__(type(dataset))  # `copy.copy` would share its very `__dict__`.
        vars(changed).update(vars(dataset))
        for redirected in ("state_dict", "load_state_dict"):
            vars(changed).pop(redirected, None)
        changed._ex_iterable = self.last
        if not keeps_settings:
            changed._distributed, changed._epoch = None, 0
        return changed

    def step_that_spans_shards(self) -> str | None:
        """Return the first step that would give other rows if it ran on each shard alone."""
        for step in _steps(self.last):
            kind = _kind(step)
            if kind in _MAPS:
                if step.with_indices:
                    return "with_indices=True"
                if step.batched and (step.drop_last_batch or (step.batch_size or 0) <= 0):
                    return "a batched map that drops its last batch, or has no batch_size"
            elif kind in _INTERLEAVING:
                if step.stopping_strategy != "all_exhausted_without_replacement":
                    return f'stopping_strategy="{step.stopping_strategy}"'
            elif kind not in (*_FILES, *_ROW_WISE, _SHUFFLE, _MIXING, _CONCATENATION):
                return _SELECTING.get(kind) or kind.replace("RepeatExamplesIterable", "repeat()")
        return None

    def selects_after_a_shuffle(self) -> bool:
        """Whether `skip` or `take` follows a `shuffle`."""
        selecting = (step for step in _steps(self.last) if _kind(step) in _SELECTING)
        return any(_kind(each) == _SHUFFLE for step in selecting for each in _steps(step))

    def shuffle_seed(self) -> int | None:
        """Return a number from the generator of the last `shuffle`, or None if there is none."""
        shuffles = (step for step in _steps(self.last) if _kind(step) == _SHUFFLE)
        return next((int(copy.deepcopy(s.generator).integers(2**32)) for s in shuffles), None)

    def shards_mixed(self) -> int:
        """Return how many shards a `shuffle` reads at once."""
        return max(
            (s.max_input_shards for s in _steps(self.last) if _kind(s) == _MIXING), default=1
        )

    def arguments_by_shard(self) -> list[list[Any]]:
        """Return what each shard is read from, such as its file. Several datasets tell nothing."""
        leaves = [step for step in _steps(self.last) if not _inputs(step)]
        count = self.last.num_shards
        values = getattr(leaves[0], "kwargs", {}).values() if len(leaves) == 1 else ()
        lists = [value for value in values if isinstance(value, list) and len(value) == count]
        return [[each[index] for each in lists] for index in range(count)]

    def shard(self, index: int) -> "Pipeline":
        """Return the same steps on one shard."""
        shard = self.last.shard_data_sources(self.last.num_shards, index)
        return Pipeline(_rebuilt(shard, lambda s: s.ex_iterable if _kind(s) == _MIXING else s))

    def rows_that_could_be_divided(self) -> Iterator[Any]:
        """Yield the rows with no shuffle, as they are after the last step that can drop any."""
        last = _rebuilt(self.last, lambda s: s.ex_iterable if _kind(s) == _SHUFFLE else s)
        while _kind(last) in _ROW_WISE or (_kind(last) == _MAPS[0] and not last.batched):
            last = last.ex_iterable
        last._init_state_dict()
        return (row for _, row in last)

    def with_shuffles_as_maps(self, shuffle: Callable[..., Any], open_shards: int) -> "Pipeline":
        """Return it with a batched map for each shuffle buffer. The open shards share its size."""
        library = sys.modules["datasets.iterable_dataset"]

        def as_map(step: Any) -> Any:
            if _kind(step) != _SHUFFLE:
                return step
            rows, size = step.ex_iterable, max(step.buffer_size // open_shards, 1)
            options = {"with_indices": True, "batched": True, "batch_size": size}
            if rows.iter_arrow:
                rows = library.RebatchedArrowExamplesIterable(rows, size)
                options["formatting"] = library.FormattingConfig("arrow")
            return library.MappedExamplesIterable(rows, shuffle, features=rows.features, **options)

        return Pipeline(_rebuilt(self.last, as_map))
