"""Runs whose parameters are pruned, parametrized or renamed train and resume as on one device."""

from functools import partial

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint, ModelPruning
from torch import nn
from torch.nn.utils import parametrizations, prune

from lightning_sharded import ShardedCheckpointIO
from tests.harness import assert_matches_reference, in_tiers, weights_of
from tests.integrations.test_fabric import launched, train
from tests.models import WIDTH, Language, Net, Regression, adamw, sgd, tokens, vectors


def some_layers(net):
    mlp = net.layers[0].mlp
    return [net.embed, net.layers[0].attn.q_proj, mlp.up_proj, mlp.down_proj, net.head]


class InSetup(Callback):
    def __init__(self, change):
        self.change = change

    def setup(self, trainer, module, stage):
        for layer in some_layers(module.net):
            self.change(layer)


def fit_and_resume(run, make_model, make_callback, data, **options):
    saving = ModelCheckpoint(str(run.layout), filename="pruned")
    callbacks = [make_callback(), saving]
    first = run.fit(make_model(), data, None, callbacks, enable_checkpointing=True, **options)
    path = f"{run.layout}/pruned.ckpt"
    return first, run.fit(make_model(), data, None, [make_callback()], path, max_epochs=3)


pruning = partial(ModelPruning, "l1_unstructured", amount=0.2)
CALLBACKS = {
    "lottery ticket": pruning,
    "weight norm": partial(InSetup, parametrizations.weight_norm),
    "layer by layer": partial(
        pruning, use_global_unstructured=False, use_lottery_ticket_hypothesis=False
    ),
    "masks from the start": partial(
        InSetup, partial(prune.l1_unstructured, name="weight", amount=0.3)
    ),
}


@pytest.mark.both_engines
@pytest.mark.one_engine_will_do
@pytest.mark.parametrize("case", in_tiers(CALLBACKS, quick=1, in_ci=2))
def test_callback_that_renames_parameters(case):
    def scenario(run):
        make_model = partial(Language, adamw, layers=1, tied=False)
        return fit_and_resume(run, make_model, CALLBACKS[case], tokens(24))

    assert_matches_reference("2x2", scenario)


def test_single_file_whose_weights_pruning_has_reordered():
    """The layers have one shape, so state that went to the wrong one would raise no error."""

    def make_model():
        return Regression(nn.Sequential(*(nn.Linear(WIDTH, WIDTH, False) for _ in range(3))), adamw)

    class PrunesFirst(ModelPruning):
        def filter_parameters_to_prune(self, parameters_to_prune=()):
            return parameters_to_prune[:1]

    def scenario(run):
        plugins = [ShardedCheckpointIO(single_file=True)] if run.layout else []
        callback = partial(PrunesFirst, "l1_unstructured", amount=0.2)
        return fit_and_resume(run, make_model, callback, vectors(24), plugins=plugins)

    assert_matches_reference("2x1", scenario)


@pytest.mark.extended
def test_masks_that_are_saved_and_a_weight_that_a_hook_renames():
    class Renamed(Regression):
        def on_load_checkpoint(self, checkpoint):
            state = checkpoint["state_dict"]
            checkpoint["state_dict"] = {k.replace(".0.", ".first."): v for k, v in state.items()}
            prune.identity(self.net.first, "weight")

    def scenario(run):
        layers = [nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2)]
        masks = pruning([(layers[0], "weight")], make_pruning_permanent=False)
        run.fit(Regression(nn.Sequential(layers[0]), adamw), vectors(24), callbacks=[masks])
        run.last_trainer.save_checkpoint(path := f"{run.layout}.ckpt")
        model = Renamed(nn.Sequential(), adamw)
        model.net.add_module("first", layers[1])
        return run.fit(model, vectors(24), ckpt_path=path, max_epochs=2)

    assert_matches_reference("2x1", scenario)


@pytest.mark.extended
def test_fabric_resumes_across_pruning():
    def scenario(run):
        fabric, path = launched(run), f"{run.layout}.ckpt"
        for is_resumed in (False, True):
            net = Net(layers=1, tied=False)
            model, optimizer = fabric.setup(net, sgd(net))
            state = {"model": model, "optimizer": optimizer}
            train(fabric, run, model, optimizer, tokens(12))
            for layer in some_layers(net):
                prune.l1_unstructured(layer, "weight", 0.3)
            if is_resumed:
                fabric.load(path, state)
            train(fabric, run, model, optimizer, tokens(24))
            fabric.save(path, state)
        with torch.no_grad():
            for layer in some_layers(net):
                prune.remove(layer, "weight")
        return weights_of(model)

    assert_matches_reference("2x2", scenario)
