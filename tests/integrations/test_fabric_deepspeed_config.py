"""Under Fabric, a DeepSpeed config's clipping is applied, and its other settings are checked."""

import pytest
import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision
from torch.utils.data import DataLoader

from lightning_sharded.fabric import Sharded2DStrategy
from tests.harness import assert_matches_reference, assert_refused, in_tiers, weights_of
from tests.integrations.test_fabric import batches, launched, train
from tests.models import Net, cross_entropy, sgd, tokens
from tests.sharding.test_zero3 import configured


def scaled():
    """It scales the loss but computes in fp32, so that layouts round alike."""
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**10))
    plugin.forward_context = torch.enable_grad
    plugin.convert_input = plugin.convert_output = lambda value: value
    return plugin


@pytest.mark.parametrize("case", in_tiers(["plain", "with a scaler"], quick=1))
def test_clipping(case):
    def scenario(run):
        config = configured(gradient_clipping=0.1, train_batch_size=12)
        if case == "with a scaler":  # So no weight is gathered in fp16.
            config["deepspeed_config"]["zero_optimization"]["param_persistence_threshold"] = 1e9
        fabric = launched(run, config, plugins=[scaled()] if case == "with a scaler" else [])
        model = Net()
        model, optimizer = fabric.setup(model, sgd(model))
        fabric.setup_dataloaders(DataLoader(tokens(), 5))  # as for validation

        for step, batch in enumerate(batches(fabric, run, tokens())):

            def closure(batch=batch, step=step):
                optimizer.zero_grad()
                fabric.backward(cross_entropy(model(batch[:, :-1]), batch))
                if run.layout is None:
                    fabric.clip_gradients(model, optimizer, max_norm=0.1)
                elif step == 1:  # The loop's own clipping has then unscaled the gradients.
                    fabric.clip_gradients(model, optimizer, max_norm=0.2)

            if step == 2 and case == "plain":
                optimizer.step(closure)
            else:
                closure()
                optimizer.step()
        return weights_of(model)

    assert_matches_reference("2x2" if case == "plain" else "2x1", scenario)


@pytest.mark.parametrize(
    ("keys", "precision", "message"),
    [
        ({"bf16": {"enabled": True}}, "32-true", r'"bf16.enabled": true.*Fabric\(precision="32'),
        ({"fp16": {"enabled": True}}, "bf16-mixed", r'"fp16.enabled": true.*"bf16-mixed"'),
        ({"bf16": {"enabled": False}}, "bf16-true", r'"bf16.enabled": false.*"bf16-true"'),
        ({"tensor_parallel": {"autotp_size": 2}}, "32-true", "tensor_parallel_size=1"),
        ({"gradient_accumulation_steps": 4}, "32-true", 'steps": 4.*your loop accumulates'),
        ({"gradient_clipping": "1.0"}, "32-true", "no limit for a norm"),
    ],
)
def test_conflict_is_refused_before_any_rank_starts(keys, precision, message):
    with pytest.raises(ValueError, match=message):
        strategy = Sharded2DStrategy(**configured(**keys))
        Fabric(accelerator="cpu", devices=2, strategy=strategy, precision=precision)


@pytest.mark.extended
def test_batch_size_that_no_loader_has_is_refused():
    def scenario(run):
        fabric = launched(run, configured(train_micro_batch_size_per_gpu=6, train_batch_size=24))
        model = Net()
        train(fabric, run, *fabric.setup(model, sgd(model)), tokens())

    assert_refused("2x1", scenario, '"train_batch_size": 24', "batch_size=6 x 2")
