"""Fabric's methods, each against Fabric on one device."""

import copy
from pathlib import Path

import pytest
import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision
from lightning.fabric.strategies import SingleDeviceStrategy
from lightning.fabric.utilities.load import _lazy_load
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_sharded import load_full_checkpoint
from lightning_sharded.fabric import Sharded2DStrategy
from tests.harness import (
    assert_close,
    assert_identical,
    assert_matches_reference,
    assert_refused,
    launch,
    reference,
    warnings_of,
    weights_of,
)
from tests.models import MLP, WIDTH, Language, Net, adamw, cross_entropy, sgd, tokens, vectors
from tests.runtime.test_options import compiles


def launched(run, options=None, **arguments):
    accelerator = run.accelerator
    if accelerator == "simulated":
        from tests.simulated.frameworks import FabricAccelerator

        accelerator = FabricAccelerator()
    if run.layout is None:
        strategy, devices = SingleDeviceStrategy(run.device), 1
    else:
        sizes = {"data_parallel_size": run.dp, "tensor_parallel_size": run.tp}
        sizes["context_parallel_size"] = run.cp
        own = {"engine": run.engine, "parallel_devices": run.devices} | sizes | (options or {})
        strategy, devices = Sharded2DStrategy(**own), run.world_size
    fabric = Fabric(accelerator=accelerator, strategy=strategy, devices=devices, **arguments)
    fabric.launch()
    return fabric


def batches(fabric, run, data):
    return fabric.setup_dataloaders(DataLoader(data, 12 // run.dp))


def train(fabric, run, model, optimizer, data):
    for batch in batches(fabric, run, data):
        fabric.backward(cross_entropy(model(batch[:, :-1]), batch))
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.both_engines
@pytest.mark.also_simulated
@pytest.mark.parametrize("layout", ["2x2", "2x1", "1x2", "1x1"])
def test_loop_with_accumulation_clipping_and_evaluation(layout):
    def scenario(run):
        fabric, record = launched(run, {"activation_checkpointing": True}), []
        model = Net()
        model, optimizer = fabric.setup(model, sgd(model))
        for step, batch in enumerate(batches(fabric, run, tokens(96))):
            with fabric.no_backward_sync(model, enabled=step % 2 == 0):
                loss = cross_entropy(model(batch[:, :-1]), batch)
                fabric.backward(loss)
            record.append(fabric.all_reduce(loss.detach()).cpu())
            if step % 2:
                norm = fabric.clip_gradients(model, optimizer, max_norm=3, norm_type=1 + step // 4)
                fabric.clip_gradients(model, optimizer, clip_val=0.02)
                optimizer.step()
                optimizer.zero_grad()
                with torch.no_grad():
                    record += [norm.cpu(), model.generate(batch.new_ones(1, 2), 2).cpu()]
        count = fabric.all_reduce(torch.tensor(len(batch), device=fabric.device), reduce_op="sum")
        if run.dp > 1:
            assert fabric.strategy.inflight_stats()["fit"].prefetched > 0
        assert run.tp == 1 or fabric.strategy.plan.styles
        return record, weights_of(model), count.item()

    assert_matches_reference(layout, scenario)


@pytest.mark.both_engines
@pytest.mark.slow_path("sharded already")
def test_two_models_with_routes_that_differ_by_rank():
    def scenario(run):
        fabric = launched(run, {"tp_plan": {"up_proj": "replicate"}})
        maker, judge, scale = MLP(), nn.Linear(WIDTH, WIDTH), nn.Parameter(torch.ones(()))
        both = torch.optim.SGD([*maker.parameters(), *judge.parameters(), scale], 0.1, 0.9)
        maker, both = fabric.setup(maker, both)
        judge = fabric.setup_module(judge)
        own = fabric.setup_optimizers(sgd(judge))
        frozen = fabric.setup_module(copy.deepcopy(judge.module).requires_grad_(False))

        def loss_of(batch, rank):
            made = maker(batch)
            return (judge(made) if rank else made - frozen(batch)).square().mean() * scale

        ranks = [run.dp_rank] if run.layout else [0, 1]
        for halves in vectors().view(4, 2, 6, WIDTH):
            fabric.backward(sum(loss_of(halves[rank], rank) for rank in ranks) / len(ranks))
            both.step()
            both.zero_grad()
            fabric.backward(sum(judge(halves[rank]).sin().mean() for rank in ranks) / len(ranks))
            own.step()
            own.zero_grad()
        state = {"train": maker, "judge": judge, "both": both, "own": own}
        fabric.save(path := f"{run.layout}.ckpt", state)
        weights = [weights_of(maker), weights_of(judge), scale.detach()]
        nn.init.zeros_(judge.weight)
        assert set(fabric.load(path, {"judge": judge, "own": own})) == {"train", "both"}
        assert_identical(weights_of(judge), weights[1])
        return weights

    assert_matches_reference("2x2", scenario)


@pytest.mark.both_engines
def test_save_and_load_across_layouts_stock_fabric_and_the_trainer():
    def stage(start, stop, source=None):
        def scenario(run):
            fabric = launched(run)
            with fabric.init_module():
                model = Language()
            model = fabric.setup_module(model)
            optimizer = fabric.setup_optimizers(adamw(model))
            schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
            state = {"model": model, "optimizer": optimizer, "schedule": schedule, "step": 0}
            if source is not None:
                assert fabric.load(source, state) == {"note": "more"}
                assert state["step"] == start
            for step in range(start, stop):
                train(fabric, run, model, optimizer, tokens(12, seed=step))
                schedule.step()
            fabric.save(f"{run.layout}-{stop}.ckpt", state | {"step": stop, "note": "more"})
            return weights_of(model)

        return scenario

    reference(stage(0, 1))
    launch("2x2", stage(1, 2, "None-1.ckpt"))
    found = launch("2x1", stage(2, 3, "2x2-2.ckpt"))[0]
    assert_close(found, reference(stage(0, 3)))
    assert_identical(load_full_checkpoint("2x1-3.ckpt")["state_dict"], found)
    torch.save(found, "raw.pt")

    def other_readers(run):
        trainer, model = run.trainer(), Language()
        trainer.validate(model, run.loader(tokens(12)), ckpt_path="2x1-3.ckpt", verbose=False)
        trainer.save_checkpoint("trainer.ckpt")
        fabric, results = launched(run), [weights_of(model)]
        model = fabric.setup(Language())
        for load in (
            lambda: fabric.load_raw("raw.pt", model),
            lambda: fabric.load_raw("2x1-3.ckpt", model),
            lambda: fabric.load("trainer.ckpt", {"model": model}),
            lambda: model.load_state_dict(fabric.load("2x1-3.ckpt")["model"]),
        ):
            nn.init.zeros_(model.net.embed.weight)
            load()
            results.append(weights_of(model))
        with pytest.raises(KeyError, match="strict=False"):
            fabric.load("2x1-3.ckpt", {"model": model, "missing": 1})
        return results

    assert_identical(launch("1x2", other_readers)[0], [found] * 5)


def test_filter_meta_model_and_each_ranks_loader_state():
    def scenario(run):
        fabric = launched(run)
        with torch.device("meta"):
            model = MLP()
        model, optimizer = fabric.setup(model, sgd(model))
        before = weights_of(model)
        loader = StatefulDataLoader(vectors(), 2)
        for _, batch in zip(range(1 + run.rank), loader, strict=False):
            loss = model(batch).sum()
        fabric.backward(loss)
        optimizer.step()
        assert not torch.equal(weights_of(model)["up_proj.weight"], before["up_proj.weight"])
        state = {"model": model, "loader": loader}
        fabric.save("some.ckpt", state, filter={"model": lambda name, _: "bias" in name})
        fabric.load(
            "some.ckpt", state | {"loader": (new := StatefulDataLoader(vectors(), 2))}, strict=False
        )
        assert torch.equal(next(iter(new)), vectors()[2 + 2 * run.rank :][:2])

    launch("2x1", scenario)
    assert list(load_full_checkpoint("some.ckpt")["state_dict"]) == [
        "gate_proj.bias",
        "down_proj.bias",
    ]


@pytest.mark.both_engines
@pytest.mark.one_engine_will_do
@pytest.mark.parametrize("options", ["precision", "split activations"])
def test_options(options):
    def scenario(run):
        if options == "precision":
            scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18)  # The first steps overflow.
            fabric = launched(run, plugins=[MixedPrecision("16-mixed", "cpu", scaler)])
        else:
            fabric = launched(run, {"split_logits": True, "sequence_parallel": True})
        model = Net()
        model, optimizer = fabric.setup(model, sgd(model))
        train(fabric, run, model, optimizer, tokens())
        return weights_of(model)

    assert_matches_reference("1x2", scenario, 2e-3 if options == "precision" else 1e-5)


@compiles
def test_own_compile_applies_to_the_blocks():
    def scenario(run):
        fabric, model = launched(run), Net()
        optimizer = sgd(model)
        if run.layout:
            model = torch.compile(model, backend="aot_eager")
        counters.clear()
        model, optimizer = fabric.setup(model, optimizer)
        train(fabric, run, model, optimizer, tokens())
        assert counters["stats"]["calls_captured"] > 20 or not run.layout
        return list(weights_of(model).values())

    assert_matches_reference("2x1", scenario)


def test_pattern_that_fits_no_model_is_refused():
    def scenario(run):
        launched(run, {"activation_checkpointing": "layer.*"}).setup(Net())(tokens(2))

    assert_refused("2x1", scenario, 'pattern "layer.*" fits none of the models')


@pytest.mark.simulated
def test_to_device_moves_a_module_and_setup_only_its_shards():
    def scenario(run):
        fabric, sizes = launched(run), []
        assert fabric.to_device(nn.Linear(2, 2)).weight.device == run.device
        model = Net()
        model.to = lambda *_: sizes.append("whole")
        fabric.setup(model)
        assert not warnings_of(lambda: fabric.no_backward_sync(fabric.setup(MLP())))
        return sizes

    assert launch("2x1", scenario) == [[], []]


def trained_in_forked_ranks(fabric):
    model = Net()
    model, optimizer = fabric.setup(model, sgd(model))
    for batch in fabric.setup_dataloaders(DataLoader(tokens(24), 12 // fabric.world_size)):
        fabric.backward(cross_entropy(model(batch[:, :-1]), batch))
        optimizer.step()
    if fabric.is_global_zero:
        torch.save(model.state_dict(), f"{fabric.world_size}.pt")
    return model.state_dict()


def test_launch_of_a_function_by_name(monkeypatch):
    def scenario(_):
        for name in ("LOCAL_RANK", "RANK", "WORLD_SIZE"):
            monkeypatch.delenv(name)
        fabric = Fabric(accelerator="cpu", strategy="sharded2d_notebook", devices=2)
        return fabric.launch(trained_in_forked_ranks)

    expected = reference(lambda _: trained_in_forked_ranks(Fabric(accelerator="cpu")))
    assert_close(reference(scenario), expected)
    assert_close(torch.load(Path("2.pt")), expected)


def test_copy_of_a_wrapped_model_and_lazily_loaded_weights():
    def scenario(run):
        fabric, model = launched(run), Net()
        torch.save(model.state_dict(), file := f"{run.layout}-{run.rank}.pt")
        model, optimizer = fabric.setup(model, sgd(model))
        train(fabric, run, model, optimizer, tokens(24))
        trained = copy.deepcopy(model)
        model.load_state_dict(_lazy_load(file))  # as litgpt does
        with torch.no_grad():
            return trained(tokens(2)), model(tokens(2))

    assert_matches_reference("2x2", scenario)
