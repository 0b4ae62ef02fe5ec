"""Registries: prefetch by each loop's own order, and nothing in flight between steps."""

import gc
import sys

import pytest
import torch
from lightning.pytorch import Callback
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from tests.harness import (
    CollectiveLog,
    Recorder,
    assert_matches_reference,
    count,
    launch,
    weights_of,
)
from tests.models import Language, Net, cross_entropy, tokens

pytestmark = pytest.mark.both_engines

LAYERS = 5
UNITS = LAYERS + 2
NOTHING_RESIDENT = {"resident_bytes": 0}


class Routed(Language):
    """Training takes the layers in order, and each validation loader takes them another way."""

    def __init__(self):
        super().__init__(layers=LAYERS, tied=False)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.loss(batch, route=[[4, 2, 0], [1, 3, 0, 4]][dataloader_idx])


class Stats(Callback):
    def __init__(self):
        self.history = []

    def on_train_batch_end(self, trainer, *_):
        self.history.append(trainer.strategy.inflight_stats())

    on_validation_batch_end = on_train_batch_end


def since_first_round(history, loop):
    a, b = vars(history[2][loop]), vars(history[-1][loop])
    return {key: b[key] - a[key] for key in a}


def on_cpu(scenario):
    return launch("2x1", scenario, accelerator="cpu")[0]


def test_validation_on_other_routes_costs_training_nothing():
    def scenario(run):
        stats, log = Stats(), CollectiveLog()
        trainer = run.trainer(
            NOTHING_RESIDENT, callbacks=[stats, log], val_check_interval=1, num_sanity_val_steps=0
        )
        validation = [run.loader(tokens(12), shuffle=False)] * 2
        trainer.fit(Routed(), run.loader(tokens()), validation)
        return stats.history, log.training, log.validation

    history, training, validation = on_cpu(scenario)
    assert {s.in_flight for each in history for s in each.values()} == {0}
    # Over the last three rounds, only the first unit of each step waits.
    gathers = 2 * UNITS - 3
    expected = {"prefetched": 3 * (gathers - 1), "on_demand": 3, "wasted": 0, "in_flight": 0}
    assert since_first_round(history, "fit") == expected
    expected = {"prefetched": 3 * (4 + 5), "on_demand": 3 * 2, "wasted": 0, "in_flight": 0}
    assert since_first_round(history, "validate") == expected
    assert [count(calls, "all_gather") for calls in training[1:]] == [gathers] * 3
    assert [count(calls, "all_gather") for calls in validation] == [5, 6] * 4


@pytest.mark.parametrize("budget", ["auto", 40_000, 0])
def test_evaluation_keeps_weights_gathered_within_its_budget(budget):
    def scenario(run):
        log, model, storages, kept = CollectiveLog(), Language(layers=LAYERS, tied=False), {}, []

        def note(module, *_):
            for parameter in module.parameters(recurse=False):
                storages[id(parameter)] = parameter.untyped_storage()

        class Watch(Callback):
            def on_validation_batch_end(self, *_):
                kept.append(sum(storage.nbytes() for storage in storages.values()))

        for module in model.net.layers.modules():
            if isinstance(module, torch.nn.Linear):
                module.register_forward_hook(note)
        trainer = run.trainer({"resident_bytes": budget}, callbacks=[log, Watch()])
        trainer.validate(model, run.loader(tokens(), shuffle=False), verbose=False)
        after = sum(storage.nbytes() for storage in storages.values())
        return [count(calls, "all_gather") for calls in log.validation], kept, after

    gathers, kept, after = on_cpu(scenario)
    assert after == 0
    if budget == "auto":
        assert gathers == [UNITS, 0, 0, 0]
    elif budget == 0:
        assert (gathers, kept) == ([UNITS] * 4, [0] * 4)
    else:
        assert 0 < gathers[-1] < UNITS
        assert 0 < max(kept) <= budget


def test_a_budget_keeps_weights_gathered_through_an_accumulation_window():
    def scenario(run):
        model, logs = Language(layers=LAYERS, tied=False), []
        for budget in (10**9, 40_000, 0):  # Each call has its own.
            logs.append(CollectiveLog())
            trainer = run.trainer(
                {"resident_bytes": budget},
                callbacks=logs[-1:] if run.layout else [],
                accumulate_grad_batches=2,
                max_epochs=2,
            )
            trainer.fit(model, run.loader(tokens()))
        if run.layout:
            whole, some, none = ([count(c, "all_gather") for c in log.training] for log in logs)
            assert whole == [UNITS, 0] * 4
            assert none[-2:] == [2 * UNITS - 3] * 2
            assert 0 < some[-1] < some[-2] <= none[-1]
        return weights_of(model)

    assert_matches_reference("2x1", scenario, accelerator="cpu")


@pytest.mark.parametrize("layout", ["1x1", "2x1"])
def test_resident_weights_follow_writes_to_their_shards_and_end_with_fit(layout):
    def local(tensor):
        return tensor.to_local() if hasattr(tensor, "to_local") else tensor

    class Shrinks(Language):
        @torch.no_grad()
        def on_train_start(self):
            self.kept = [local(self.net.layers[0].mlp.up_proj.weight)]
            self.net.layers[2].mlp.down_proj.register_forward_hook(self.note)

        def note(self, layer, *_):
            self.storage = layer.weight.untyped_storage()

        @torch.no_grad()
        def on_train_batch_end(self, *_):
            self.kept[0].mul_(0.9)
            local(self.net.layers[1].mlp.up_proj.weight.data).data.mul_(0.9)
            self.net.layers[2].mlp.up_proj.weight[0].zero_()

        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 3 else None  # in the middle of a window

    def scenario(run):
        model, recorder = Shrinks(layers=3, tied=False), Recorder()
        strategy = {"resident_bytes": 10**9, "cpu_offload": True}
        trainer = run.trainer(strategy, callbacks=[recorder], accumulate_grad_batches=2)
        trainer.fit(model, run.loader(tokens()))
        assert not run.layout or model.storage.nbytes() == 0
        return recorder.record

    assert_matches_reference(layout, scenario, accelerator="cpu")


def test_at_most_three_layers_are_gathered_at_any_time_in_training():
    def scenario(run):
        model, storages, live = Language(layers=8), {}, []

        def note(module, _, output):
            storages[module] = module.q_norm.weight.untyped_storage()

            def look(_=None):
                live.append(sum(storage.nbytes() > 0 for storage in storages.values()))

            look()
            output.register_hook(look)

        for layer in model.net.layers:
            layer.attn.register_forward_hook(note)
        run.fit(model, tokens(), strategy={"tp_plan": {}, "resident_bytes": 0})
        return live, sum(storage.nbytes() for storage in storages.values())

    live, after = on_cpu(scenario)
    assert (min(live), after) == (1, 0)
    assert max(live) <= 3


def test_recomputation_and_no_grad_passes_gather_no_unit_twice():
    class Recomputing(Net):
        def forward(self, ids):
            x = self.embed(ids)
            for layer in self.layers:
                x = checkpoint(layer, x, use_reentrant=False)
            return self.head(self.norm(x))

    class Twice(Language):
        def training_step(self, batch, batch_idx):
            with torch.no_grad():
                target = self(batch[:, :-1]).softmax(-1)
            logits = self(batch[:, :-1])
            return cross_entropy(logits + target, batch)

    def scenario(run):
        log = CollectiveLog()
        model = Twice(net=Recomputing(LAYERS, tied=False))
        options = {"callbacks": [log] if run.layout else [], "strategy": {"resident_bytes": 0}}
        record = run.fit(model, tokens(), **options)
        if run.layout:
            assert run.last_trainer.strategy.inflight_stats()["fit"].wasted == 0
            assert count(log.training[-1], "all_gather") == 3 * UNITS - 3 + 1  # and the loss
            assert count(log.training[-1], "reduce_scatter") == UNITS
        return record

    assert_matches_reference("2x1", scenario, accelerator="cpu")


@pytest.mark.also_simulated
def test_nothing_is_stale_after_an_early_exit_a_caught_exception_or_a_load():
    class Fails(torch.nn.Module):
        armed = False

        def forward(self, x):
            if self.armed:
                raise ArithmeticError
            return x

    class Erratic(Language):
        def training_step(self, batch, batch_idx):
            self.net.layers[1].mlp.between.armed = batch_idx == 2
            try:
                return self.loss(batch, route=[0] if batch_idx == 1 else None)
            except ArithmeticError:
                self.net.layers[1].mlp.between.armed = False
                return self.loss(batch, route=[2, 1])

        def on_validation_batch_start(self, batch, batch_idx):
            if batch_idx == 1:
                self.load_state_dict({k: v * 0.9 for k, v in weights_of(self).items()})

    def scenario(run):
        model, stats = Erratic(layers=3), Stats()
        model.net.layers[1].mlp.between = Fails()
        record = run.fit(model, tokens(60), tokens(36), [stats] if run.layout else [], max_epochs=2)
        if run.layout:
            assert {s.in_flight for each in stats.history for s in each.values()} == {0}
            assert stats.history[-1]["fit"].wasted > 0
        return record

    assert_matches_reference("2x2", scenario)


@pytest.mark.parametrize("where", ["forward", "backward", "optimizer"])
def test_model_trains_on_after_fit_raised(where):
    def fail(*_):
        raise ArithmeticError

    def scenario(run):
        model = Language(layers=3)

        class Breaks(Callback):
            def on_train_batch_start(self, trainer, module, batch, batch_idx):
                mlp = model.net.layers[1].mlp
                if batch_idx == 2 and where == "forward":
                    self.hook = mlp.up_proj.register_forward_hook(fail)
                elif batch_idx == 2 and where == "backward":
                    self.hook = mlp.register_forward_hook(
                        lambda _, __, out: out.register_hook(fail) and None
                    )
                elif batch_idx == 2:
                    self.hook = trainer.optimizers[0].register_step_pre_hook(fail)

        with pytest.raises(ArithmeticError):
            run.fit(model, tokens(), callbacks=[breaks := Breaks()])
        breaks.hook.remove()
        return run.fit(model, tokens())

    assert_matches_reference("2x2", scenario)


@pytest.mark.slow
@pytest.mark.one_engine_will_do
def test_memory_is_flat_over_a_thousand_switches():
    class Tiny(Language):
        def validation_step(self, batch, batch_idx):
            self.loss(batch, route=[1])

        def training_step(self, batch, batch_idx):
            return self.loss(batch, route=[0])

    def scenario(run):
        sizes = {}

        class Measure(Callback):
            def on_train_batch_end(self, trainer, *_):
                if trainer.global_step in (50, 500):
                    gc.collect()
                    sizes[trainer.global_step] = len(gc.get_objects()), sys.getallocatedblocks()

        trainer = run.trainer(callbacks=[Measure()], val_check_interval=1)
        trainer.fit(Tiny(), DataLoader(tokens(1000), 1), DataLoader(tokens(2), 1))
        return sizes

    sizes = on_cpu(scenario)
    assert all(late - early < 450 for early, late in zip(sizes[50], sizes[500], strict=True)), sizes
