"""Saving to one file: each rank writes its own tensors into it, and the first commits."""

import contextlib
import errno
import os
import sys
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import IO

import torch.distributed as dist
from torch import Tensor

from lightning_sharded.checkpoint.file.archive import Member, write_directory
from lightning_sharded.checkpoint.file.collect import Collector
from lightning_sharded.checkpoint.file.index import REST, block_bytes, index_records
from lightning_sharded.checkpoint.file.plan import (
    PAGE,
    Record,
    offers_of,
    plan_file,
    start_of_first_rank,
)
from lightning_sharded.checkpoint.file.stock import records_of
from lightning_sharded.checkpoint.progress import with_progress
from lightning_sharded.checkpoint.saving import Save, is_visible
from lightning_sharded.checkpoint.snapshot import Snapshot
from lightning_sharded.checkpoint.storage.commit import Transaction, closing, naming_the_file
from lightning_sharded.checkpoint.storage.location import Location
from lightning_sharded.checkpoint.writers import keys_sharded_alike
from lightning_sharded.comm.agreement import gather_to_first, value_of_rank
from lightning_sharded.comm.messages import SlowPathWarning, warn_on_first_rank
from lightning_sharded.init.errors import CheckpointError

Checksums = dict[str, list[int]]  # of each tensor's blocks


class _NotShared(CheckpointError):
    """What one rank writes to the file does not reach another."""


def write_to_file(snapshot: Snapshot, target: Location, group: dist.ProcessGroup | None) -> None:
    """Write all ranks' snapshots as one file, and commit. An error is raised on all ranks.

    A collective over `group`, or the work of this process alone if that is None.
    """
    save = Save(target, group)
    if target.is_local and group is not None and group.size() > 1:
        try:
            return _write(snapshot, save, group.size())
        except (_NotShared, OSError) as error:
            # A mounted bucket may tell so that another host has changed the file.
            if isinstance(error, OSError) and error.errno != errno.ESTALE:
                raise
        warn_on_first_rank(
            f"The ranks cannot write to one file in {target.parent}, so the first writes all of "
            "it. For a faster save, use a file system that all nodes share, or a URL such as s3://.",
            SlowPathWarning,
        )
    return _write(snapshot, save, writers=1)  # An object is written from start to end.


def _write(snapshot: Snapshot, save: Save, writers: int) -> None:
    group, is_first = save.group, save.rank == 0
    sharded_alike = set(keys_sharded_alike(snapshot, group))
    offers = gather_to_first(offers_of(snapshot, sharded_alike), group)
    with contextlib.ExitStack() as cleanup, contextlib.ExitStack() as open_file:
        transaction: Transaction | None = None
        file: IO[bytes] | None = None

        def begin() -> tuple[list[list[Record]], str]:
            nonlocal transaction, file
            plan = plan_file(snapshot, sharded_alike, offers, writers)
            transaction = Transaction(save.target, single_file=True)
            cleanup.callback(transaction.close)
            file = open_file.enter_context(transaction.new_file())
            return plan, transaction.draft.path

        plan, path = value_of_rank(save.on_all(lambda: begin() if is_first else ([], "")), 0, group)
        draft, own = Location(save.target.fs, path), plan[save.rank] if save.rank < writers else []

        def join() -> Collector:
            nonlocal file
            if own and not is_first:
                file = open_file.enter_context(_opened_for_a_part(draft))
            if file is not None and writers > 1:
                file.seek(start_of_first_rank(plan) if is_first else own[0].member.position)
            return Collector(snapshot, plan, group)

        collector, total = save.on_all(join), sum(record.member.size for record in own)
        records = with_progress(collector, save.bar(total), lambda each: len(each[1]))
        failure, checksums = None, {}
        for record, raw in records:  # The others need this rank's pieces even after it has failed.
            assert file is not None
            try:
                if failure is None:
                    checksums[record.key] = _write_tensor(file, record, raw)
                    if draft.is_local:
                        _start_writeback(file, record.member)
            except Exception as error:
                failure = error

        def finish_own() -> None:
            with naming_the_file(draft):
                if failure is not None:
                    raise failure
                if not is_first:
                    open_file.close()

        save.on_all(finish_own)
        everyones = gather_to_first(checksums, group)

        def commit() -> None:
            assert transaction is not None and file is not None
            by_key = dict(chain.from_iterable(each.items() for each in everyones))
            with naming_the_file(draft):
                _write_end(file, snapshot, list(chain(*plan)), by_key)
                open_file.close()
            _require_written(draft, [_with_sum(row[0], by_key) for row in plan[1:] if row])
            transaction.commit_draft()

        save.on_all(lambda: commit() if is_first else None)


@contextlib.contextmanager
def _opened_for_a_part(draft: Location) -> Iterator[IO[bytes]]:
    try:
        is_visible(draft.parent, draft.exists)
        file = open(draft.path, "r+b")  # noqa: SIM115
    except OSError as error:
        raise _NotShared(draft.path) from error
    with closing(file) as opened:
        yield opened
    draft.flush_to_disk()


def _write_tensor(file: IO[bytes], record: Record, raw: Tensor) -> list[int]:
    """Each block's checksum goes on from the one before, so the last is the zip's own."""
    content, block = raw.numpy().data, block_bytes(record.dtype, record.shape)
    checksums, crc32 = [], 0
    for start in range(0, len(content), block):
        checksums.append(crc32 := zlib.crc32(content[start : start + block], crc32))
    file.write(record.member._replace(crc32=crc32).header())
    file.write(content)
    return checksums


def _start_writeback(file: IO[bytes], member: Member) -> None:
    """Let the disk work while the next tensor is collected. Linux takes this advice for that."""
    if sys.platform == "linux" and member.size >= PAGE:
        os.posix_fadvise(file.fileno(), member.position, member.size, os.POSIX_FADV_DONTNEED)


def _with_sum(record: Record, checksums: Checksums) -> Member:
    return record.member._replace(crc32=([0, *checksums[record.key]])[-1])


def _write_end(
    file: IO[bytes], snapshot: Snapshot, records: Sequence[Record], checksums: Checksums
) -> None:
    members = sorted((_with_sum(each, checksums) for each in records), key=lambda m: m.position)

    def append(contents: Mapping[str, bytes]) -> None:
        for name, content in contents.items():
            members.append(Member(name, file.tell(), len(content), zlib.crc32(content)))
            file.write(members[-1].header())
            file.write(content)

    append(records_of(snapshot.stock) | {REST: snapshot.rest})
    tensors = {r.key: (r.dtype, r.shape, r.member, checksums[r.key]) for r in records}
    append(index_records(tensors, members[-1], snapshot.summary | {"saved_at": time.time()}))
    write_directory(file, members)


def _require_written(draft: Location, members: Iterable[Member]) -> None:
    """On a mounted bucket each host uploads a file of its own, and the last one wins."""
    for member in members:
        with draft.open("rb") as file:
            file.seek(member.position)
            if file.read(len(member.header())) != member.header():
                raise _NotShared(draft.path)
