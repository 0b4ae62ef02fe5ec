"""The user's own `torch.compile`, and lazy modules."""

import copy

import pytest
import torch
from torch import nn

from tests.harness import assert_matches_reference, in_tiers, weights_of
from tests.models import WIDTH, Language, Regression, tokens, vectors
from tests.runtime.test_options import compiles


class Backend:
    """Notes how many linear layers each graph has, and counts its runs."""

    def __init__(self):
        self.graphs, self.runs = [], 0

    def __call__(self, module, inputs):
        self.graphs.append(sum("linear" in str(node.target) for node in module.graph.nodes))
        compiled = torch._dynamo.lookup_backend("aot_eager")(module, inputs)

        def run(*args):
            self.runs += 1
            return compiled(*args)

        return run


def the_module(model, backend):
    return torch.compile(model, backend=backend)


def the_net(model, backend):
    model.net = torch.compile(model.net, backend=backend, fullgraph=True, dynamic=False)


def each_block(model, backend):
    for layer in model.net.layers:
        layer.compile(backend=backend)


def one_split_layer(model, backend):
    model.net.layers[0].mlp.up_proj.compile(backend=backend)


def a_function(model, backend):
    model.loss = torch.compile(model.loss, backend=backend)


def a_blocks_forward(model, backend):
    mlp = model.net.layers[0].mlp
    mlp.forward = torch.compile(mlp.forward, backend=backend)


# The linear layers in the graphs of blocks, and how often those run in the three later steps.
EXPECTED = {the_net: ([7], 6), a_function: None, the_module: ([7], 6), each_block: ([7], 6)}
EXPECTED |= {one_split_layer: ([7], 3), a_blocks_forward: None}


@compiles
@pytest.mark.both_engines
@pytest.mark.one_engine_will_do
@pytest.mark.parametrize("compile_it", in_tiers(EXPECTED, quick=1, in_ci=3))
@pytest.mark.slow_path("then runs eagerly")
def test_own_compile_is_honoured(compile_it):
    def scenario(run):
        model, backend, trainer = Language(), Backend(), run.trainer()
        given = compile_it(model, backend) if run.layout else None
        trainer.fit(
            model if given is None else given,
            run.loader(tokens()),
            run.loader(tokens(12), shuffle=False),
        )
        if run.layout and EXPECTED[compile_it]:
            assert (backend.graphs, backend.runs) == EXPECTED[compile_it]
        elif run.layout and compile_it is a_function:
            assert backend.runs > 0
        copied = copy.deepcopy(model.net)(tokens(2).to(run.device)).detach().cpu()
        return list(weights_of(model).values()), copied

    assert_matches_reference("2x2", scenario)


@pytest.mark.both_engines
@pytest.mark.one_engine_will_do
def test_lazy_modules_get_their_shapes_from_the_example_input():
    def scenario(run):
        model = Regression(nn.Sequential(nn.LazyLinear(40), nn.Tanh(), nn.LazyLinear(WIDTH)))
        model.example_input_array = torch.zeros(2, WIDTH)
        # On one device, it is the summary that runs the example.
        record = run.fit(model, vectors(), enable_model_summary=True)
        assert model.training and (not run.layout or run.last_trainer.strategy.plan.styles)
        return record

    assert_matches_reference("2x2", scenario)
