"""Compiled blocks see the attributes of their weights, as bitsandbytes' layers must."""

from functools import partial

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

from tests.families import BuiltLate
from tests.harness import assert_matches_reference, in_tiers
from tests.models import WIDTH, Regression, tokens, vectors
from tests.parallel.test_adapters import WIDE, qlora, save_base
from tests.runtime.test_options import compiles


def compiled_fit(run, model, data, backend="aot_eager", **strategy):
    torch.compiler.set_stance(force_backend=backend)
    record = run.fit(model, data, strategy={"compile": True, **strategy})
    assert run.layout is None or counters["stats"]["unique_graphs"] > 0
    assert not counters["graph_break"]
    return record


class Scaled(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.layer = nn.Linear(WIDTH, WIDTH)
        if scale is not None:
            self.layer.weight.scale = scale

    def forward(self, x):
        return self.layer(x) * getattr(self.layer.weight, "scale", 1.0)


@compiles
@pytest.mark.both_engines
@pytest.mark.one_engine_will_do
def test_attribute_that_the_user_sets_and_changes():
    class Halves(Regression):
        def on_train_batch_end(self, *_):
            self.net[0].layer.weight.scale /= 2

    def scenario(run):
        model = Halves(nn.Sequential(Scaled(4.0), Scaled(None), Scaled(0.5)))
        return compiled_fit(run, model, vectors(36), backend="eager")

    assert_matches_reference("2x1", scenario)


QLORA = {
    "2x1": (qlora, {}),
    "2x2": (qlora, {"activation_checkpointing": True}),
    "1x2": (partial(qlora, {"use_dora": True}), {}),
    "3x1": (partial(qlora, {"use_dora": True}, use_double_quant=False), {}),
}


@compiles
@pytest.mark.both_engines
@pytest.mark.one_engine_will_do
@pytest.mark.parametrize("case", in_tiers(QLORA, quick=0, in_ci=1))
def test_qlora(case):
    build, options = QLORA[case]
    save_base(**WIDE)

    def scenario(run):
        return compiled_fit(run, BuiltLate(build), tokens(24), **options)

    assert_matches_reference(case, scenario)
