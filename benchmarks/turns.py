"""Jobs that are alive at once and take turns, so that a change in the machine's speed hits all."""

import multiprocessing
import statistics
from dataclasses import dataclass
from functools import partial
from typing import Any

from benchmarks.launch import results_of

BATCHES_PER_TURN = 3


@dataclass
class Turns:
    """One job's place in the order. All ranks of all jobs must take equally many turns."""

    barrier: Any = None
    position: int = 0
    jobs: int = 0

    def wait(self, turns):
        for _ in range(turns):
            self.barrier.wait()

    def pass_on(self):
        """End this job's turn, and return at the start of its next one."""
        self.wait(self.jobs)


def _rank(work, turns):
    try:
        turns.wait(turns.position)
        result = work(turns)
        turns.wait(turns.jobs - turns.position)
    except BaseException:
        turns.barrier.abort()
        raise
    return result


def _job(queue, ranks, work):
    try:
        queue.put(results_of(ranks, work, 3600))
    except RuntimeError as error:
        queue.put(error)


def in_turns(ranks, works):
    """Run each `work(turns)` as a job of so many ranks. Returns each job's results, by rank."""
    context = multiprocessing.get_context("fork")
    barrier, queues = context.Barrier(ranks * len(works), timeout=900), []
    for position, work in enumerate(works):
        queues.append(context.SimpleQueue())
        rank = partial(_rank, work, Turns(barrier, position, len(works)))
        context.Process(target=_job, args=(queues[-1], ranks, rank)).start()
    results = [queue.get() for queue in queues]
    if errors := [str(result) for result in results if isinstance(result, RuntimeError)]:
        raise RuntimeError("\n".join(errors))
    return results


def summary(ratios, digits=2):
    """The median, with the quartiles."""
    low, middle, high = statistics.quantiles(ratios, n=4, method="inclusive")
    return f"{middle:.{digits}f} ({low:.2f} to {high:.2f})"
