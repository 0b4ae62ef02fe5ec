"""`compile` with context and sequence parallelism."""

from collections import Counter

import pytest
import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from lightning.pytorch import Callback
from torch._dynamo.backends.common import aot_autograd

from lightning_sharded.parallel.tensor.activations import backend
from tests.families import Supervised, tiny
from tests.harness import assert_matches_reference, in_tiers, warnings_of
from tests.models import Language, Layer, adamw, tokens
from tests.runtime.test_options import compiles

pytestmark = compiles
LENGTHS = (12, 12, 14, 13, 18, 17, 20, 15, 22, 19)


class Graphs(Callback):
    """A quick compiler. It keeps the operations of each graph, and counts graphs and calls."""

    def __init__(self):
        self.forward, self.backward, self.calls, self.by_step = [], [], 0, []

    def compile(self, module, inputs):
        def keep(graphs):
            def compiler(graph, _):
                names = (getattr(node.target, "__name__", "") for node in graph.graph.nodes)
                graphs.append(Counter(name.partition(".")[0] for name in names))
                return make_boxed_func(graph)

            return compiler

        lower = aot_autograd(
            fw_compiler=keep(self.forward),
            bw_compiler=keep(self.backward),
            partition_fn=min_cut_rematerialization_partition,
        )
        compiled = lower(module, inputs)

        def call(*args):
            self.calls += 1
            return compiled(*args)

        return call

    def on_train_batch_end(self, *_):
        self.by_step.append(len(self.forward))


def options_of(run, **others):
    return {"compile": True, "sequence_parallel": run.cp == 1, **others}


def fit(run, model, data, **others):
    graphs = Graphs()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "default_compiler", graphs.compile)
        record = run.fit(model, data, callbacks=[graphs], strategy=options_of(run, **others))
    return record, graphs


def assert_blocks_are_compiled(run, graphs, steps, products):
    """Each graph has all of a block's products, and sends just what eager code does."""
    assert graphs.calls == 2 * (steps - 1), graphs.calls  # The first step is eager.
    for forward, backward in zip(graphs.forward, graphs.backward, strict=True):
        assert forward["mm"] + forward["addmm"] == products, forward
        if run.cp > 1:
            assert forward["all_to_all_single"] == backward["all_to_all_single"] == 4, forward
            assert not forward["all_gather_into_tensor"], forward
            assert backward["all_reduce"] == 2, backward  # for the norm that the heads share
        else:
            assert forward["reduce_scatter_tensor"] == 2, forward
            assert forward["all_gather_into_tensor"] <= 2, forward
            assert not forward["all_reduce"], forward


@pytest.mark.both_engines
@pytest.mark.also_simulated
@pytest.mark.parametrize("layout", in_tiers(["1x1c2", "1x2"], quick=1))
def test_blocks_are_one_graph_on_a_ranks_own_tokens(layout):
    def scenario(run):
        record, graphs = fit(run, Language(), tokens(48))
        if run.layout:
            assert_blocks_are_compiled(run, graphs, steps=4, products=7)
            assert graphs.by_step == [0, 1, 1, 1]
        return record

    assert_matches_reference(layout, scenario)


@pytest.mark.parametrize("layout", in_tiers(["1x1c2", "1x2", "1x2c2"], quick=0, in_ci=1))
def test_llama_with_recomputation_and_lengths_that_vary(layout):
    def scenario(run):
        lengths = iter(LENGTHS)

        def inputs(batch):
            ids = batch.repeat(1, 3)[:, : next(lengths)].clone()
            return {"input_ids": ids, "labels": ids, "use_cache": False}

        model = Supervised(tiny("llama").net, inputs)
        record, graphs = fit(run, model, tokens(12 * len(LENGTHS)), activation_checkpointing=True)
        if run.layout:
            assert graphs.calls >= 2 * 2 * (len(LENGTHS) - 1)
            assert all(each["mm"] == 7 for each in graphs.forward), graphs.forward
            assert graphs.by_step[5] == graphs.by_step[-1], graphs.by_step
        return record

    assert_matches_reference(layout, scenario)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["1x1c2", "1x2"])
def test_inductor(layout):
    def scenario(run):
        model = tiny("llama", use_cache=False)
        return run.fit(model, tokens(36), tokens(12), strategy=options_of(run))

    assert_matches_reference(layout, scenario)


@pytest.mark.extended
def test_own_compile_with_one_kv_head():
    def scenario(run):
        model, graphs = tiny("llama", use_cache=False, num_key_value_heads=1), Graphs()
        if run.layout:
            model.net.compile(backend=graphs.compile)
        record = run.fit(model, tokens(36))
        assert graphs.calls == (4 if run.layout else 0)
        return record

    assert_matches_reference("1x1c2", scenario)


class Breaks(Layer):
    def forward(self, x, *args, **kwargs):
        torch._dynamo.graph_break()
        return super().forward(x, *args, **kwargs)


class Writes(Layer):
    def forward(self, x, *args, **kwargs):
        return super().forward(x.mul_(2) + 0, *args, **kwargs)


@pytest.mark.parametrize("kind", in_tiers([Breaks, Writes], quick=0, in_ci=1))
def test_block_that_is_not_one_graph_stays_eager(kind):
    def scenario(run):
        model, results = Language(adamw), []
        for layer in model.net.layers:
            layer.__class__ = kind
        said = warnings_of(lambda: results.extend(fit(run, model, tokens(36))))
        assert any("stays eager" in m for m in said) == (run.cp > 1 and run.rank == 0), said
        assert results[1].calls == 0
        return results[0]["losses"]

    assert_matches_reference("1x1c2", scenario)
