"""Working out a rank's position from those that the ranks of an earlier run have saved."""

from dataclasses import replace

from lightning_sharded.data.stream.position import Position, dealt

LEAVE_THE_POSITION = (
    'To start its epoch again instead, delete checkpoint["sharded2d"]["streams"] in '
    "on_load_checkpoint, or under Fabric leave the loader out of the state that you load."
)


def divided_by_the_user(saved_ranks: int) -> RuntimeError:
    """Return the error for a stream whose shares are not those of the saved run."""
    return RuntimeError(
        "The checkpoint was saved in the middle of an epoch, and your stream divides itself among "
        "the ranks, so its position does not carry over to other shares. Finish the epoch at "
        f"data_parallel_size={saved_ranks}, divided as it was. A stream that gives each rank the "
        f"same samples is divided for you, and resumes at any size. {LEAVE_THE_POSITION}"
    )


def _of_rank(saved: list[Position], rank: int) -> Position:
    own = next((position for position in saved if position.rank == rank), None)
    if own is None:
        raise RuntimeError(
            f"This state of a stream has the position of rank {saved[0].rank} alone, and each of "
            f"its {saved[0].ranks} ranks had its own. Give fabric.save and fabric.load the loader "
            "itself in place of its state_dict(). The Trainer saves the position unasked."
        )
    return own


def of_whole_stream(saved: list[Position], fresh: Position) -> Position:
    """Return it for a stream that we do not divide. It keeps its number of workers."""
    first = saved[0]
    if first.is_dealt or (first.is_users and first.ranks != fresh.ranks):
        raise divided_by_the_user(first.ranks)
    own = _of_rank(saved, fresh.rank) if first.is_users else first
    return replace(own, rank=fresh.rank, ranks=fresh.ranks, batch_size=fresh.batch_size)


def of_dealt_parts(saved: list[Position], fresh: Position, parts: list[str]) -> Position:
    """Return it for a stream whose parts we divide.

    Args:
        parts: All that the stream has now, in the saved pass's order.
    """
    first, rank = saved[0], fresh.rank
    is_same_job = (first.ranks, first.workers) == (fresh.ranks, fresh.workers)
    if is_same_job and (len(saved) < first.ranks or names_in(saved) == set(parts)):
        return replace(_of_rank(saved, rank), batch_size=fresh.batch_size)
    saved = [_of_rank(saved, each) for each in range(first.ranks)]
    cursors = {name: cursor for each in saved for name, cursor in each.cursors.items()}
    finished = dict.fromkeys(name for each in saved for name in each.finished)
    left = sorted((name for name in parts if name not in finished), key=lambda n: n not in cursors)
    queues = dealt(left, rank, fresh.ranks, fresh.workers)
    return replace(
        fresh,
        epoch=first.epoch,
        plan=first.plan,
        queues=queues,
        cursors={name: cursors[name] for queue in queues for name in queue if name in cursors},
        finished=tuple(finished) if rank == 0 else (),
        samples=sum(each.samples for each in saved) if rank == 0 else 0,
    )


def names_in(saved: list[Position]) -> set[str]:
    """Return the parts that the saved stream had."""
    return {name for each in saved for names in (each.finished, *each.queues) for name in names}


def samples_seen(saved: list[Position]) -> int:
    """Return the samples of the saved pass, over all ranks. An idle rank counts as the others."""
    counts = [each.samples for each in saved]
    if saved[0].is_dealt:
        return sum(counts)
    return max(counts) * (saved[0].ranks if saved[0].is_users else 1)
