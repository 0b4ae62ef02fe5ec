"""Saves and removals that run one after another, off the training thread."""

import atexit
import os
import sys
import traceback
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor

import torch.distributed as dist

from lightning_sharded.comm.agreement import closing_if_a_rank_is_lost, share_errors
from lightning_sharded.comm.collectives import threads_that_wait_their_turn


class Background:
    """After a job fails, later ones are dropped until the failure has been raised."""

    def __init__(self) -> None:
        self._jobs: list[Future[None]] = []

    def submit(self, work: Callable[[], None], group: dist.ProcessGroup | None) -> Future[None]:
        """Run `work` after all earlier jobs, and return at once.

        Args:
            group: The ranks that all submit this job, or None for this rank alone. If an earlier
                job has failed on one of them, all drop this one, since it would wait for that rank.
        """
        if not self._jobs:
            atexit.register(self._wait_at_exit)
        previous = self._jobs[-1] if self._jobs else None

        def run() -> None:
            with closing_if_a_rank_is_lost(group):
                share_errors(lambda: previous and previous.result(), group)
                work()

        executor = ThreadPoolExecutor(1, "lightning_sharded-save")
        with threads_that_wait_their_turn():  # A job that wakes up must not preempt a rank.
            self._jobs.append(executor.submit(run))
        executor.shutdown(wait=False)  # Its thread then ends with the job.
        return self._jobs[-1]

    def wait(self) -> None:
        """Wait for all jobs, and raise the first failure if there was one."""
        futures.wait(self._jobs)
        atexit.unregister(self._wait_at_exit)
        jobs, self._jobs = self._jobs, []
        for job in jobs:
            job.result()

    def _wait_at_exit(self) -> None:
        """Python ignores an exception in an exit handler, and would exit with status 0."""
        try:
            self.wait()
        except Exception:
            traceback.print_exc()
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
            os._exit(1)
