"""Many Trainers in one process hold no more sockets and threads than a few."""

import contextlib
import threading
import time

import psutil
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_sharded import ShardedCheckpointIO
from lightning_sharded.comm.ending import wait_for_readers
from tests.harness import assert_matches_reference, launch, weights_of
from tests.integrations.test_fabric import launched
from tests.models import MLP, Regression, vectors


class Pruned(Regression):
    def on_train_batch_start(self, *_):
        raise StopAsyncIteration


def trial(run, number):
    """Returns what a sweep keeps of it."""
    io = ShardedCheckpointIO(async_save=True)
    if number % 3 == 2:
        fabric = launched(run, {"checkpoint_io": io})
        model = fabric.setup(MLP())
        fabric.backward(model(vectors(2)).mean())
        return fabric.save(f"{number}.ckpt", {"model": model})
    saver = ModelCheckpoint(str(number))
    trainer = run.trainer(max_steps=1, plugins=[io], callbacks=[saver], enable_checkpointing=True)
    with contextlib.suppress(StopAsyncIteration):
        trainer.fit((Pruned if number % 3 else Regression)(MLP()), run.loader(vectors()))
        trainer.save_checkpoint(f"{number}.ckpt")
    return saver


@pytest.mark.both_engines
@pytest.mark.parametrize("trials", [24, pytest.param(200, marks=pytest.mark.slow)])
def test_descriptors_and_threads_stay_flat(trials):
    def scenario(run):
        process, readings, kept = psutil.Process(), [], []
        for number in range(trials):
            kept.append(trial(run, number))
            if number in (11, trials - 1):
                time.sleep(1.2)  # A dead model's watchdog ends within a second.
                readings.append((process.num_fds(), process.num_threads()))
        return readings

    for (descriptors, threads), at_end in launch("2x1", scenario, 600):
        # A mesh has over 10 of each. The last one may since have got its group for saves.
        assert at_end[0] <= descriptors + 8 and at_end[1] <= threads + 8


def test_model_that_is_kept_works_beside_later_ones():
    def scenario(run):
        models = []
        for number in range(8):
            torch.manual_seed(number)
            model = Regression(MLP())
            run.trainer(max_steps=1).fit(model, run.loader(vectors()))
            models += [model] if number in (0, 7) else []
        if run.rank == 0:  # a read on one rank alone
            assert models[0].net.down_proj.weight.sum().isfinite()
        return [(weights_of(model), model(vectors(2)).detach()) for model in models]

    assert_matches_reference("2x1", scenario)


def test_no_listener_outlasts_a_trainer_that_has_fit_two_models():
    def scenario(run):
        trainer = run.trainer()
        for epochs in (1, 2):
            trainer.fit_loop.max_epochs = epochs
            trainer.fit(Regression(MLP()), run.loader(vectors(24)))
        wait_for_readers()
        return [thread.name for thread in threading.enumerate() if "sharded2d" in thread.name]

    assert launch("2x1", scenario) == [[], []]
