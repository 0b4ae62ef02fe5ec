"""The debug log, the profiler's labels, and what a timeout says."""

import logging
import time
from datetime import timedelta
from logging.handlers import BufferingHandler

import pytest
import torch

from tests.harness import launch, outcomes
from tests.models import Language, tokens


@pytest.mark.both_engines
def test_log_and_profile_name_each_gather_reduction_and_wait():
    def scenario(run):
        logging.disable(logging.NOTSET)
        logger, handler = logging.getLogger("lightning_sharded"), BufferingHandler(10**6)
        logger.setLevel(logging.DEBUG)
        logger.addHandler(handler)
        logger.propagate = False
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            run.trainer().fit(Language(), run.loader(tokens(12)))
        labels = {event.name for event in profile.events() if event.name.startswith("sharded2d")}
        return [record.getMessage() for record in handler.buffer], labels

    lines, labels = launch("2x2", scenario, accelerator="cpu")[1]
    for action in ("agree to gather", "gather", "finish gathering", "reduce"):
        assert f"rank 1: {action} net.layers.1, with rank 3" in lines
        assert f"sharded2d::{action} net.layers.1" in labels
    assert "rank 1: reduce a split activation, with rank 0" in lines
    assert "rank 1: reach the end of a backward pass, with rank 3" in lines
    assert {"sharded2d::step the optimizer", "sharded2d::reduce a split activation"} <= labels


@pytest.mark.both_engines
@pytest.mark.parametrize(
    ("step", "awaited"), [(0, "agree to gather net.layers.1"), (3, "finish gathering net.layers.1")]
)
def test_timeout_names_the_unit_and_the_ranks(step, awaited):
    """By step 3 the ranks replay their schedule, and so wait in the gather itself."""

    def scenario(run):
        model = Language()

        def stall(*_):
            if run.rank == 1 and model.global_step == step:
                time.sleep(6)
                raise SystemExit

        stalled = model.net.layers[1] if step == 0 else model.net.layers[0]
        stalled.register_forward_pre_hook(stall)
        run.fit(model, tokens(72), strategy={"timeout": timedelta(seconds=3)})

    message = outcomes("2x1", scenario, accelerator="cpu")[0].message
    assert message.startswith(f"Rank 0 was waiting for rank 1 to {awaited}."), message
    assert "Timed out waiting 3000ms" in message
