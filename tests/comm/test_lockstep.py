"""The lockstep protocol by itself, on real ranks with no model."""

import itertools

import pytest
import torch
import torch.distributed as dist

from lightning_sharded.comm.layout import Layout
from lightning_sharded.comm.lockstep.protocol import Lockstep, LockstepState, RanksDiverged, Request
from lightning_sharded.comm.mesh import Axis, Mesh
from tests.harness import launch

GATHER, BACKWARD, REDUCE = Request.GATHER, Request.GATHER_FOR_BACKWARD, Request.REDUCE
STEADY = [(BACKWARD, 1), (REDUCE, 1), (BACKWARD, 0), (REDUCE, 0)]


class Rank:
    """Notes each collective that it would start, for itself or for another rank."""

    def __init__(self):
        dist.init_process_group("gloo")
        self.lockstep = Lockstep(Axis(dist.group.WORLD, dist.group.WORLD), server=self)
        self.started, self.zeros = [], []

    def name_of(self, subject):
        return str(subject)

    def serve(self, request, subject):
        self.started.append((request, subject))

    def reduce_zeros(self, subject, note):
        self.started.append((REDUCE, subject))
        self.zeros.append(note)

    def ask(self, requests):
        for request, subject in requests:
            self.lockstep.ask(request, subject, note=f"mask {subject}")
            self.started.append((request, subject))

    def run_pass(self, requests):
        """The state as the pass starts, and how many rounds its requests took."""
        lockstep = self.lockstep
        lockstep.begin_pass("backward", lambda value: lockstep.barrier("start", value=value), True)
        state, before = lockstep.state, lockstep.rounds
        self.ask(requests)
        rounds = lockstep.rounds - before
        lockstep.barrier("end")
        assert lockstep.state is LockstepState.NEGOTIATING
        return state.name, rounds


def test_ranks_that_want_different_things_start_the_same_collectives():
    wanted = [[(GATHER, 0), (GATHER, 2), (BACKWARD, 0)], [(GATHER, 1), (BACKWARD, 1)], []]

    def scenario(run):
        rank = Rank()
        rank.ask(wanted[run.rank])
        rank.lockstep.barrier("end")
        return rank.started

    # Forward goes up through the units, and backward comes down.
    order = [(GATHER, 0), (GATHER, 1), (GATHER, 2), (BACKWARD, 1), (BACKWARD, 0)]
    assert launch("3x1", scenario) == [order] * 3


def test_steady_passes_are_replayed_and_a_rank_may_leave_the_schedule():
    def scenario(run):
        rank = Rank()
        passes = [rank.run_pass(STEADY) for _ in range(3)]
        rank.run_pass(STEADY if run.rank == 0 else [*STEADY[:2], (GATHER, 5)])
        passes += [rank.run_pass(STEADY) for _ in range(3)]
        return passes, rank.started, rank.zeros

    (passes, started, zeros), (other_passes, other_started, other_zeros) = launch("2x1", scenario)
    warm_up = [("RECORDING", 4), ("RECORDING", 4), ("REPLAYING", 0)]
    assert passes == other_passes == warm_up * 2
    assert started == other_started == [*STEADY * 4, (GATHER, 5), *STEADY * 3]
    assert (zeros, other_zeros) == ([], ["mask 0"])


def test_barriers_compare_values_and_labels():
    def scenario(run):
        lockstep = Rank().lockstep
        answers = [lockstep.barrier("a", value=7), lockstep.barrier("b", value=run.rank)]
        answers += [lockstep.any_rank("c", run.rank == 1), lockstep.any_rank("d", False)]
        with pytest.raises(RanksDiverged, match="ranks 0, 2: here; rank 1: there"):
            lockstep.barrier("there" if run.rank == 1 else "here")
        return answers

    assert launch("3x1", scenario) == [[True, False, True, False]] * 3


def test_all_ranks_of_a_mesh_get_the_same_answer():
    patterns = list(itertools.product([0, 1], repeat=4))

    def scenario(run):
        dist.init_process_group("gloo")
        mesh = Mesh(Layout(2, 2), torch.device("cpu"))
        lockstep = Lockstep(mesh.gradient_average, mesh.same_batch)
        return [lockstep.barrier("here", values[run.rank]) for values in patterns]

    assert launch("2x2", scenario) == [[len(set(values)) == 1 for values in patterns]] * 4
