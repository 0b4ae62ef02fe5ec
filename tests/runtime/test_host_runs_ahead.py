"""In a steady step the host never waits for the device, and seldom for other ranks."""

import contextlib
import itertools
import signal
import sys
from collections import Counter
from datetime import timedelta

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lightning_sharded.comm import agreement
from lightning_sharded.comm.ending import wait_for_readers
from tests.harness import assert_matches_reference, assert_refused, launch, weights_of
from tests.models import MLP, Language, Regression, adamw, tokens, vectors

pytestmark = pytest.mark.both_engines
# Weights stay gathered from the second window on, and two passes must then be alike for a replay.
FIRST_STEADY = 7


class Counting(Language):
    """It counts from one step to the next."""

    def __init__(self, **options):
        super().__init__(adamw, **options)
        self.unused = nn.Parameter(torch.ones(()))
        self.stack, self.seen = contextlib.ExitStack(), {}

    def count_from_here(self, loop, batch_idx):
        self.stack.close()
        if batch_idx == FIRST_STEADY:
            from tests.simulated.device import host_waits

            waits = self.stack.enter_context(host_waits())
            self.seen[loop] = waits, self.stack.enter_context(rounds(self._sharded2d.mesh))

    def training_step(self, batch, batch_idx):
        self.count_from_here("fit", batch_idx)
        self.log("loss", loss := self.loss(batch), on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.count_from_here("validate", batch_idx)
        self.log("val_loss", self.loss(batch))


@contextlib.contextmanager
def rounds(mesh):
    """Counts the blocking exchanges on each control group."""
    names = {mesh.gradient_average.control: "data", mesh.tensor_parallel.control: "peers"}
    counts = Counter()

    def watch(frame, event, _):
        is_round = frame.f_code.co_filename == agreement.__file__
        if event == "call" and is_round and frame.f_code.co_name in ("minimum", "gather_objects"):
            counts[names.get(frame.f_locals["group"], "world")] += 1

    sys.setprofile(watch)
    try:
        yield counts
    finally:
        sys.setprofile(None)


def steady(layout, model_options=(), **options):
    """For a training step and a validation batch: our waits for the device, and the rounds."""

    def scenario(run):
        model = Counting(**dict(model_options))
        data = run.loader(tokens(120), pin_memory=True)
        run.trainer(num_sanity_val_steps=0, **options).fit(model, data, data)
        return {
            loop: ([_place(*wait) for wait in waits if _is_ours(wait[1])], dict(counts))
            for loop, (waits, counts) in model.seen.items()
        }

    return launch(layout, scenario)[0]


def _is_ours(calls):
    """Lightning's own waits are not: its copy of a batch, say, or its `self.log`."""
    packages = ("/lightning_sharded/", "/lightning/", "/tests/models.py")
    callers = [p for call in calls for p in packages if p in call.filename]
    return callers[-1] == "/lightning_sharded/"


def _place(cause, calls):
    return cause, [f"{call.filename}:{call.lineno}" for call in calls[-3:]]


@pytest.mark.parametrize(
    "options",
    [
        {"gradient_clip_val": 0.1, "precision": "bf16-mixed", "model_options": {"layers": 6}},
        pytest.param(
            {"accumulate_grad_batches": 2, "strategy": {"activation_checkpointing": True}},
            marks=pytest.mark.extended,
        ),
        pytest.param(
            {"strategy": {"sequence_parallel": True, "split_logits": True}},
            marks=pytest.mark.extended,
        ),
    ],
    ids=["deep", "accumulating", "split activations"],
)
@pytest.mark.simulated
def test_steady_step_takes_few_rounds_and_no_wait(options):
    """A round of the whole mesh goes first over the peers, and then over the data ranks."""
    found = steady("2x2", **options)
    # With split logits, peers also compare the loss's arguments, and wait at the end of a step.
    splits = "split_logits" in options.get("strategy", ())
    # The counted step of the accumulating run ends its window.
    clips = "gradient_clip_val" in options
    assert found["fit"][1] == {"peers": 5 + clips + 2 * splits, "data": 6 + clips}
    assert found["validate"][1] == {"peers": 1 + 2 * splits}
    # A loss on unbuilt logits waits once, for the number of rows that have a label.
    for waits, _ in found.values():
        assert [cause for cause, _ in waits] == ["aten::nonzero"] * splits, waits


@pytest.mark.extended
@pytest.mark.one_engine_will_do
@pytest.mark.simulated
def test_split_tokens_take_no_wait():
    waits, counts = steady("2x1c2")["fit"]
    assert waits == [] and counts == {"data": 6, "world": 6}  # "world" is any other group.


@pytest.mark.simulated
def test_validation_that_gathers_each_layer_takes_one_round():
    found = steady("2x2", {"layers": 6}, strategy={"resident_bytes": 0})
    assert found["validate"] == ([], {"peers": 1, "data": 1})


@pytest.mark.one_engine_will_do
@pytest.mark.simulated
def test_users_hooks_add_no_round():
    callback = Callback()
    for hook in ("on_before_backward", "on_train_batch_end", "on_before_optimizer_step"):
        setattr(callback, hook, lambda *_: None)
    assert steady("2x1", callbacks=[callback])["fit"] == ([], {"data": 6})


@pytest.mark.one_engine_will_do
@pytest.mark.simulated
def test_callbacks_that_go_by_time_decide_without_the_device():
    def scenario(run):
        model, data = Counting(), run.loader(tokens(96), pin_memory=True)
        hourly = ModelCheckpoint(train_time_interval=timedelta(hours=1))
        options = {"max_time": {"hours": 2}, "val_check_interval": {"hours": 1}}
        run.trainer(
            callbacks=[hourly], enable_checkpointing=True, num_sanity_val_steps=0, **options
        ).fit(model, data, data)
        waits, _ = model.seen["fit"]
        return {call.name for _, calls in waits for call in calls}

    callers = launch("2x1", scenario)[0]
    assert not callers & {"broadcast", "reduce_boolean_decision", "_should_check_val_fx"}


@pytest.mark.one_engine_will_do
@pytest.mark.simulated
def test_lone_read_never_takes_the_stream_of_a_group():
    """That stream may be held up by a collective which waits for the reader."""

    def scenario(run):
        from tests.simulated.device import POOL_SIZE, streams_of_groups

        model, taken, enter = Regression(MLP()), [], torch.sim.stream
        run.trainer(max_steps=1).fit(model, run.loader(vectors()))
        torch.sim.stream = lambda stream: taken.append(stream) or enter(stream)
        if run.rank == 0:
            for layer in [model.net.up_proj, model.net.down_proj] * POOL_SIZE:
                layer.weight.tolist()
        wait_for_readers()
        assert len(taken) >= POOL_SIZE and not set(taken) & set(streams_of_groups)

    launch("2x1", scenario)


@pytest.mark.one_engine_will_do
@pytest.mark.parametrize("where", ["loader", "step", "hook that is added late"])
def test_rank_may_leave_a_steady_run_at_any_step(where):
    """Rank 0 alone calls the model and reads a weight, in a pass that the others replay."""

    def scenario(run):
        model, calls, seen = Language(adamw), itertools.count(), []

        def look(*_):
            if run.rank == 0 and next(calls) % 7 == 6:
                with torch.no_grad():
                    seen.append(model(tokens(1).to(model.device)).sum().item())
                    seen.append(model.net.layers[0].mlp.up_proj.weight.sum().item())

        def training_step(batch, batch_idx):
            if where == "step":
                look()
            if where == "hook that is added late" and run.rank == 0 and batch_idx == 5:
                model.on_after_backward = model.on_train_batch_end = look
            return model.loss(batch)

        def collate(samples):
            if where == "loader":
                look()
            return torch.stack(samples)

        model.training_step = training_step
        trainer = run.trainer(gradient_clip_val=0.3)
        trainer.fit(model, run.loader(tokens(12 * 16), collate_fn=collate))
        seen = trainer.strategy.broadcast(seen)
        assert len(seen) >= 4
        return weights_of(model), seen

    assert_matches_reference("2x1", scenario, 1e-4, seconds=60)


def test_steady_run_with_no_hook_matches_one_device():
    """Most tests read all gradients in each step, through a callback."""

    def scenario(run):
        model, saver = Language(adamw), ModelCheckpoint(str(run.layout), every_n_train_steps=4)
        options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.2, "val_check_interval": 9}
        trainer = run.trainer(callbacks=[saver], enable_checkpointing=True, max_epochs=2, **options)
        trainer.fit(model, run.loader(tokens(12 * 11)), run.loader(tokens(12), shuffle=False))
        return weights_of(model)

    assert_matches_reference("2x2", scenario)


@pytest.mark.one_engine_will_do
def test_sigterm_in_a_steady_run_stops_all_ranks_at_one_step():
    class Signalled(Language):
        def training_step(self, batch, batch_idx):
            if (self.global_rank, batch_idx) == (3, 6):
                signal.raise_signal(signal.SIGTERM)
            return self.loss(batch)

    def scenario(run):
        trainer = run.trainer()
        with pytest.raises(SystemExit):
            trainer.fit(Signalled(), run.loader(tokens(120)))
        return trainer.global_step

    assert launch("2x2", scenario) == [7] * 4


@pytest.mark.one_engine_will_do
def test_steady_run_with_validation_by_the_clock():
    def scenario(run):
        model, data = Language(), run.loader(tokens(72))
        run.trainer(val_check_interval="00:01:00:00", num_sanity_val_steps=0).fit(model, data, data)
        return weights_of(model)

    assert_matches_reference("2x1", scenario, seconds=60)


@pytest.mark.one_engine_will_do
def test_rank_that_stops_a_steady_run_alone_is_an_error():
    class Stops(Language):
        def training_step(self, batch, batch_idx):
            self.trainer.should_stop = (self.global_rank, batch_idx) == (1, 6)
            return self.loss(batch)

    def scenario(run):
        run.trainer().fit(Stops(), run.loader(tokens(120)))

    assert_refused("2x1", scenario, "out of step", seconds=30)


@pytest.mark.one_engine_will_do
@pytest.mark.simulated
def test_collective_that_one_peer_queues_alone_is_an_error():
    """NCCL does not block the host in it. The simulated group does, so this goes past that."""

    class Alone(Language):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            if self.global_rank == 0:
                self.device_mesh.get_group("tensor_parallel").links.allreduce([torch.ones(1)])
            return loss

    def scenario(run):
        run.fit(Alone(), tokens())

    phrase = "have not computed the same split layers"
    assert_refused("1x2", scenario, phrase, seconds=30)
