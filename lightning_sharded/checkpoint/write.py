"""Saving: DCP decides which rank writes which piece, and we store and commit them."""

import warnings
import zlib
from typing import IO, Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future
from typing_extensions import override

from lightning_sharded.checkpoint.commit import Transaction, write_file
from lightning_sharded.checkpoint.location import Location
from lightning_sharded.checkpoint.manifest import (
    CheckpointError,
    Chunk,
    Extent,
    Manifest,
    TensorEntry,
)
from lightning_sharded.checkpoint.snapshot import Snapshot
from lightning_sharded.ranks import gather_objects, together


def write_checkpoint(snapshot: Snapshot, target: Location, group: dist.ProcessGroup | None) -> None:
    """A collective over `group`, or the work of this process alone if that is None."""
    rank = 0 if group is None else group.rank()
    transaction = together(lambda: Transaction(target) if rank == 0 else None, group)
    try:
        own = transaction and (transaction.folder.path, transaction.save_id)
        folder, save_id = gather_objects(own, group)[0] or ("", "")
        writer = _Writer(snapshot, Location(target.fs, folder), save_id, rank, transaction)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.save(
                {},
                storage_writer=writer,
                planner=_Planner(snapshot),
                process_group=group,
                no_dist=group is None,
            )
    except dcp.CheckpointException as failure:
        failed_rank, (cause, _) = min(failure.failures.items())
        cause.add_note(f"Rank {failed_rank} could not save {target}.")
        raise cause from None
    finally:
        if transaction is not None:
            transaction.close()


class _Planner(dcp.DefaultSavePlanner):
    """DCP's global plan picks one holder for each piece, and checks that none is missing."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__(flatten_state_dict=False)
        self._snapshot = snapshot
        self._values: dict[MetadataIndex, Tensor] = {}

    @override
    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for key, held in self._snapshot.tensors.items():
            for offsets, values in held.pieces:
                index = MetadataIndex(key, offsets)
                chunk = ChunkStorageMetadata(torch.Size(offsets), values.shape)
                data = TensorWriteData(chunk, TensorProperties(held.dtype), held.shape)
                items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
                self._values[index] = values
        self.plan = dcp.SavePlan(items)
        return self.plan

    @override
    def resolve_data(self, write_item: WriteItem) -> Tensor:
        return self._values[write_item.index]


class _Writer(dcp.StorageWriter):
    """One file a rank, of raw little-endian values."""

    def __init__(
        self,
        snapshot: Snapshot,
        folder: Location,
        save_id: str,
        rank: int,
        transaction: Transaction | None,
    ) -> None:
        self._snapshot, self._folder, self._transaction = snapshot, folder, transaction
        self._file_name, self._rest_name = f"{save_id}.rank{rank}.bin", f"{save_id}.rest.pt"

    @override
    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        results: list[WriteResult] = []

        def write(file: IO[bytes]) -> None:
            start = 0
            for item in plan.items:
                values = planner.resolve_data(item)
                assert isinstance(values, Tensor)
                raw = (
                    values.cpu().resolve_conj().contiguous().view(-1).view(torch.uint8).numpy().data
                )
                file.write(raw)
                extent = Extent(self._file_name, start, len(raw), zlib.crc32(raw))
                chunk = Chunk(tuple(item.index.offset or ()), tuple(values.shape), extent)
                results.append(WriteResult(item.index, len(raw), chunk))
                start += len(raw)

        if self._folder.is_local and not self._folder.is_dir():
            raise self._not_shared(self._folder)
        if plan.items:
            write_file(self._folder / self._file_name, write)
        done: Future[list[WriteResult]] = Future()
        done.set_result(results)
        return done

    @override
    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        assert self._transaction is not None
        rest = self._snapshot.rest
        write_file(self._folder / self._rest_name, lambda file: file.write(rest))
        files = {self._rest_name: len(rest)}
        chunks: dict[str, list[Chunk]] = {}
        for result in (result for own in results for result in own):
            chunks.setdefault(result.index.fqn, []).append(result.storage_data)
            name = result.storage_data.extent.file
            files[name] = files.get(name, 0) + result.size_in_bytes
        if unseen := files.keys() - set(self._folder.names()):
            raise self._not_shared(self._folder / min(unseen))
        tensors = {
            key: TensorEntry(held.dtype, tuple(held.shape), tuple(chunks.get(key, ())))
            for key, held in self._snapshot.tensors.items()
        }
        extent = Extent(self._rest_name, 0, len(rest), zlib.crc32(rest))
        manifest = Manifest(extent, tensors, files, self._snapshot.summary)
        self._transaction.commit(manifest.to_bytes(), files)

    @staticmethod
    def _not_shared(location: Location) -> CheckpointError:
        return CheckpointError(
            f"{location} was made by one rank, and another cannot see it. Save to a folder that "
            "all nodes share, or to a URL such as s3://."
        )

    @override
    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return plan

    @override
    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        return plans

    @override
    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    @override
    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    @classmethod
    @override
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return True
