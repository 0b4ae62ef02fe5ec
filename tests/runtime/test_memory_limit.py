"""`activation_checkpointing="auto"` meets `memory_limit`, and changes no result."""

import re
from collections import Counter

import pytest
import torch
from lightning.pytorch import Callback
from torch import nn
from torch.utils.data import DataLoader

from lightning_sharded import Sharded2DStrategy
from lightning_sharded.runtime.options.quantities import parse_bytes
from tests.harness import (
    assert_close,
    assert_identical,
    in_tiers,
    launch,
    outcomes,
    reference,
    weights_of,
)
from tests.integrations.test_fabric import launched
from tests.models import MLP, VOCABULARY, WIDTH, Language, Layer, Regression, adamw, sgd
from tests.parallel.test_padding import causal

AUTO = {"activation_checkpointing": "auto"}
LAYERS, STEPS = 4, 5


def rows(length=64):
    shape, generator = (STEPS * 12, length), torch.Generator().manual_seed(1)
    return torch.randint(3, VOCABULARY, shape, generator=generator)


def language(optimizer=sgd, **options):
    return Language(optimizer, layers=LAYERS, **options)


class Passes(Callback):
    """How many blocks each batch has run a second time. It patches a class, so use it in a rank."""

    def __init__(self, block=Layer):
        self.again, forward = [], block.forward

        def counted(module, *args, **kwargs):
            if self.again and torch._C._current_graph_task_id() != -1:
                self.again[-1] += 1
            return forward(module, *args, **kwargs)

        block.forward = counted

    def on_train_batch_start(self, *_):
        self.again.append(0)


def least_limit(layout, scenario):
    """What the refusal of one kilobyte names, which must be the same on all ranks."""
    refusals = outcomes(layout, lambda run: scenario(run, "1kB"))
    (message,) = {getattr(refusal, "message", "not refused") for refusal in refusals}
    found = re.search(r'cannot be met.* needs memory_limit="(.*?)"', message)
    assert found, getattr(refusals[0], "trace", message)
    return parse_bytes("least", found[1])


@pytest.mark.both_engines
@pytest.mark.parametrize("layout", ["2x2", "1x1", "2x1"])
def test_a_higher_limit_recomputes_less_with_the_same_result(layout):
    def scenario(run, limit=None):
        passes = Passes()
        options = AUTO | {"memory_limit": limit}
        return run.fit(language(), rows(), callbacks=[passes], strategy=options), passes.again

    least, (expected, _) = least_limit(layout, scenario), reference(scenario)
    last_steps = []
    for limit in (least, 1.5 * least, None):
        results = launch(layout, lambda run, limit=limit: scenario(run, limit))
        for record, again in results:
            assert_close(record, expected)
            assert again == results[0][1] and again[0] == LAYERS
        last_steps.append(again[-1])
    assert last_steps[0] > last_steps[1] > last_steps[2] == 0


@pytest.mark.needs_device
@pytest.mark.both_engines
@pytest.mark.parametrize("layout", ["2x1", "1x2"])
def test_the_devices_own_peak_stays_under_the_limit(layout):
    def scenario(run, limit):
        options = AUTO | {"memory_limit": limit}
        lengths = iter([24, 64, 16, 60, 64])
        model = language(adamw)
        model.on_after_batch_transfer = lambda batch, _: batch[:, : next(lengths)]
        run.fit(model, rows(), strategy=options)
        return torch.get_device_module(run.device).max_memory_allocated()

    def longest(run, limit):
        return run.fit(language(adamw), rows(), strategy=AUTO | {"memory_limit": limit})

    least = least_limit(layout, longest)
    for limit in (1.05 * least, 1.6 * least):
        peak = max(launch(layout, lambda run, limit=limit: scenario(run, limit)))
        assert 0.6 * limit < peak <= limit


@pytest.mark.extended
@pytest.mark.needs_device
def test_the_inputs_that_a_kept_block_holds_count_under_activation_offload():
    def scenario(run, limit):
        model = Regression(nn.Sequential(*(MLP(12) for _ in range(24))))
        options = AUTO | {"memory_limit": limit, "activation_offload": True}
        run.fit(model, torch.randn(36, 200, WIDTH), strategy=options)
        return torch.get_device_module(run.device).max_memory_allocated()

    limit = 2.5 * least_limit("1x1", scenario)
    assert 0.6 * limit < launch("1x1", lambda run: scenario(run, limit))[0] <= limit


def test_measuring_ends_after_a_call_that_gets_no_backward_pass():
    def scenario(run):
        fabric = launched(run, AUTO)
        model, batch, modes = fabric.setup(language().net), fabric.to_device(rows()), []
        for has_gradients in (True, False):
            with torch.set_grad_enabled(has_gradients):
                model(batch)
            modes.append(torch._C._len_torch_dispatch_stack())
        return modes

    assert launch("1x1", scenario)[0] == [1, 0]


def with_batch_norm():
    class Normed(MLP):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(self.down_proj.out_features)

        def forward(self, x):
            return self.norm(super().forward(x).transpose(1, 2)).transpose(1, 2)

    return Normed()


def test_ranks_with_other_lengths_recompute_the_same_blocks():
    """A BatchNorm's second pass needs all ranks. A batch that is short on all recomputes none."""
    lengths = [(64, 64), (64, 64), (40, 64), (64, 36), (34, 34), (8, 8), (8, 8), (8, 8)]

    def scenario(run, limit=None, setting="auto"):
        passes, model = Passes(), language(mlp=with_batch_norm)
        own = rows()[6 * run.rank :][:6]
        options = {"activation_checkpointing": setting, "memory_limit": limit}
        trainer = run.trainer(options, callbacks=[passes], use_distributed_sampler=False)
        trainer.fit(model, DataLoader([own[:, : n[run.rank]] for n in lengths], None))
        return weights_of(model), passes.again

    limit = 1.4 * least_limit("2x1", scenario)
    (weights, again), (_, others) = launch("2x1", lambda run: scenario(run, limit))
    assert again == others and 0 < again[2] < LAYERS and again[-1] == 0
    assert_close(weights, launch("2x1", lambda run: scenario(run, None, False))[0][0])


def test_elementwise_results_are_dropped_before_any_block():
    def scenario(run, limit=None):
        passes, computed, silu = Passes(), Counter(), torch.ops.aten.silu.default

        class Counting(torch.utils._python_dispatch.TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                computed[len(passes.again)] += func is silu
                return func(*args, **(kwargs or {}))

        with Counting():
            options = AUTO | {"memory_limit": limit}
            model = language(mlp=lambda: MLP(400))
            record = run.fit(model, rows(), callbacks=[passes], strategy=options)
        return record, passes.again[-1], computed[STEPS]

    limit = 2.1 * least_limit("1x1", scenario)
    record, again, computed = launch("1x1", lambda run: scenario(run, limit))[0]
    assert again == 0 and computed > LAYERS
    assert_identical(record, launch("1x1", scenario)[0][0])


def test_a_graph_that_outlives_its_step_and_frozen_blocks_cause_no_recomputation():
    class Remembering(MLP):
        def forward(self, x):
            self.unused = [*getattr(self, "unused", []), x.tanh()]
            return super().forward(x)

    def scenario(run):
        passes, model = Passes(), language(mlp=Remembering)
        nn.ModuleList([model.net.embed, *model.net.layers[:2]]).requires_grad_(False)
        run.fit(model, rows(), callbacks=[passes], strategy=AUTO)
        return passes.again

    assert launch("1x1", scenario)[0] == [2, 0, 0, 0, 0]


def test_weights_stay_gathered_only_in_what_activations_leave():
    def scenario(run, limit=None):
        options = AUTO | {"memory_limit": limit}
        run.fit(language(), rows(), strategy=options)
        stats = run.last_trainer.strategy.inflight_stats()["fit"]
        return stats.prefetched + stats.on_demand

    limit = 1.5 * least_limit("2x1", scenario)
    assert launch("2x1", scenario)[0] < launch("2x1", lambda run: scenario(run, limit))[0]


COMBINED = {
    "context": ("1x1c2", {}, {}),
    "sequence": ("1x2", {"sequence_parallel": True}, {}),
    "padding": ("2x1", {"skip_padding": True}, {}),
    "accumulation": ("2x1", {}, {"accumulate_grad_batches": 2}),
    "compile": ("1x2", {"compile": True}, {}),
    "offload": ("2x1", {"cpu_offload": True}, {}),
}


@pytest.mark.parametrize("case", in_tiers(COMBINED, 0, 4))
def test_with_other_options(case):
    layout, options, arguments = COMBINED[case]

    def scenario(run, limit=None):
        torch.compiler.reset()
        model = causal("llama", num_hidden_layers=LAYERS)
        data = rows(24).clamp(max=18)
        return run.fit(model, data, strategy=AUTO | options | {"memory_limit": limit}, **arguments)

    limit = 1.25 * least_limit(layout, scenario)
    assert_close(launch(layout, lambda run: scenario(run, limit))[0], reference(scenario))


@pytest.mark.both_engines
@pytest.mark.parametrize("layout", ["2x1"])
def test_fabric_with_two_calls_before_a_backward_pass(layout):
    def scenario(run, limit=None):
        fabric, passes, module = launched(run, AUTO | {"memory_limit": limit}), Passes(), language()
        model, optimizer = fabric.setup(module.net, sgd(module.net))
        for batch in rows().chunk(STEPS):
            passes.on_train_batch_start()
            halves = [half.chunk(run.dp)[run.dp_rank] for half in fabric.to_device(batch).chunk(2)]
            fabric.backward(sum(model(half).square().mean() for half in halves) / 10)
            optimizer.step()
            optimizer.zero_grad()
        return weights_of(module.net), passes.again[-1]

    limit = 1.9 * least_limit(layout, scenario)
    weights, again = launch(layout, lambda run: scenario(run, limit))[0]
    assert 0 < again < 2 * LAYERS
    assert_close(weights, reference(scenario)[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory_limit": "2GB"}, 'needs activation_checkpointing="auto"'),
        (AUTO | {"memory_limit": "much"}, "memory_limit='much' is not a number of bytes"),
    ],
)
def test_bad_limit_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Sharded2DStrategy(**options)
