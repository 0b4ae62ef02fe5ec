"""Every operator that torch tests gives on a parameter what it gives on a plain tensor."""

import pytest
import torch.distributed as dist

from lightning_sharded.parallel.tensor.collectives import Peers
from tests.harness import in_tiers, launch
from tests.models import vectors
from tests.tensors import operators


def assert_operators_match(layout, per_operator, part, parts):
    """Half of the samples run in a step, and half after `fit`."""

    def scenario(run):
        cases = list(operators.samples(per_operator, part, parts))
        shapes = dict.fromkeys(operators.first_of(sample).shape for _, sample in cases)
        model, results = operators.Weights(shapes), []
        model.action = lambda: results.append(operators.compare(model, cases[::2]))
        run.trainer({"tp_plan": model.plan}).fit(model, run.loader(vectors(12)))
        results.append(operators.compare(model, cases[1::2]))
        return results, len(cases)

    results, cases = launch(layout, scenario, seconds=1500, accelerator="cpu")[0]
    (in_step, wrong_in_step), (after, wrong_after) = results
    print(f"{cases} samples: {dict(in_step + after)}")
    assert not wrong_in_step + wrong_after, "\n".join(wrong_in_step + wrong_after)
    assert min(in_step["equal"], after["equal"]) > cases


@pytest.mark.parametrize("part", in_tiers(range(6), quick=1, in_ci=2))
def test_one_sample_of_each_operator(part):
    assert_operators_match("2x1", 1, part, 6)


@pytest.mark.slow
@pytest.mark.both_engines
@pytest.mark.parametrize("part", range(2))
def test_more_samples_of_each_operator(part):
    assert_operators_match("2x2", 4, part, 2)


@pytest.mark.parametrize(
    "per_operator",
    [pytest.param(2, marks=pytest.mark.extended), pytest.param(30, marks=pytest.mark.slow)],
)
def test_rules_for_split_activations(per_operator):
    def scenario(run):
        dist.init_process_group("gloo")
        return operators.compare_on_split_activations(Peers(dist.group.WORLD), per_operator)

    stayed_split, wrong = launch("1x2", scenario, seconds=1500, accelerator="cpu")[0]
    print(f"{stayed_split.total()} calls of {len(stayed_split)} operators stayed split")
    assert not wrong, "\n".join(wrong)
    assert len(stayed_split) > 80
