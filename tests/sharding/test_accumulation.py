"""A window of micro-batches reduces what it can once, and its gradients are right at any time."""

import pytest
import torch
from lightning.pytorch import Callback

from lightning_sharded.comm.layout import Role
from tests.harness import (
    assert_close,
    assert_matches_reference,
    collectives_on,
    in_tiers,
    launch,
    reference,
    weights_of,
    whole,
)
from tests.integrations.test_fabric import batches, launched
from tests.models import Language, Net, cross_entropy, sgd, tokens

AMPLE = {"resident_bytes": "1GB"}
WINDOW = {"accumulate_grad_batches": 3}


class Sent(Callback):
    """The elements that each batch puts into collectives on one axis of the mesh."""

    def __init__(self, axis):
        self.axis, self.batches = axis, []

    def on_train_batch_start(self, trainer, *_):
        self.watch = collectives_on(trainer.strategy._mesh.axis(self.axis).group)
        self.calls = self.watch.__enter__()

    def on_train_batch_end(self, *_):
        self.watch.__exit__(None, None, None)
        self.batches.append(sum(call[3] for call in self.calls))


def sent_in_windows(run, axis, strategy, **options):
    sent, model = Sent(axis), Language(layers=4, tied=False)
    trainer = run.trainer(
        strategy, callbacks=[sent] if run.layout else [], accumulate_grad_batches=4, **options
    )
    trainer.fit(model, run.loader(tokens(144)))
    return sent.batches[-4:], weights_of(model)


@pytest.mark.both_engines
def test_a_budget_sends_a_quarter_and_a_smaller_one_sends_more():
    def scenario(run):
        budgets = (0, 110_000, "1GB")  # The model has 90 kB.
        runs = []
        for budget in budgets:
            torch.manual_seed(0)
            runs.append(sent_in_windows(run, Role.WEIGHT_SHARDS, {"resident_bytes": budget}))
        if run.layout:
            none, some, ample = (sent for sent, _ in runs)
            assert ample[1:3] == [0, 0]
            assert sum(ample) <= sum(none) / 4
            assert 0 < some[1] < some[3] == ample[3]
        return [weights for _, weights in runs]

    assert_matches_reference("2x1", scenario, accelerator="cpu")


@pytest.mark.both_engines
@pytest.mark.parametrize("layout", ["4x1", "2x1"])
def test_replicas_reduce_once_for_each_update(layout):
    def scenario(run):
        options = {"gradient_clip_val": 0.2}
        axis = Role.WEIGHT_REPLICAS if run.dp > 2 else Role.GRADIENT_AVERAGE  # with no shards
        sent, weights = sent_in_windows(run, axis, {"replicate_size": 2}, **options)
        if run.layout:
            assert sent[:3] == [0, 0, 0]
            assert sent[3] > 0
        return weights

    assert_matches_reference(layout, scenario, accelerator="cpu")


class Meddles(Language):
    """Each window of three micro-batches gets another treatment after its first or second."""

    def __init__(self):
        super().__init__(tied=False)
        self.seen = []

    def training_step(self, batch, batch_idx):
        if batch_idx > 1:
            return self.loss(batch)
        routes = [[0, 1], [1], [1, 1]]
        return sum(self.loss(row[None], route=routes[row[0] % 3]) for row in batch) / len(batch)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        mlp = self.net.layers[1].mlp
        if batch_idx == 1 and self.trainer.is_global_zero:
            self.seen += [whole(p.grad) for p in (mlp.up_proj.weight, self.temperature)]
        elif batch_idx == 3:
            torch.nn.utils.clip_grad_norm_(self.net.layers[1].parameters(), 0.01)
            self.held = self.net.head.weight.grad
        elif batch_idx == 4 and self.trainer.is_global_zero:
            self.seen.append(whole(self.held))
        elif batch_idx == 6:
            mlp.gate_proj.weight.register_hook(lambda grad: grad * 2)
            mlp.down_proj.requires_grad_(False)
            del self.net.embed.weight.grad
        elif batch_idx == 10:
            self.zero_grad()


@pytest.mark.both_engines
@pytest.mark.also_simulated
@pytest.mark.parametrize(
    "case",
    in_tiers(
        [
            ("2x2", AMPLE),
            ("4x1", AMPLE | {"replicate_size": 2}),
            ("2x2", {"replicate_size": 2}),
            ("2x1", AMPLE | {"cpu_offload": True}),
            ("1x2c2", AMPLE),
        ],
        quick=2,
        in_ci=2,
    ),
)
def test_code_in_the_middle_of_a_window_finds_the_gradients_of_one_device(case):
    layout, strategy = case

    def scenario(run):
        model = Meddles()
        options = {"strategy": strategy, "val_check_interval": 8, "limit_val_batches": 1}
        run.trainer(**options, **WINDOW).fit(
            model, run.loader(tokens(13 * 12)), run.loader(tokens(12), shuffle=False)
        )
        return weights_of(model), model.seen

    first, *others = launch(layout, scenario)
    assert len(first[1]) == 3
    assert_close(first, reference(scenario))
    for other in others:
        assert_close(other[0], first[0], tolerance=0)


@pytest.mark.both_engines
@pytest.mark.also_simulated
def test_kept_gradients_add_up_in_fp32_and_follow_the_loss_weights():
    def scenario(run):
        records = []
        for budget in (AMPLE, {}):
            torch.manual_seed(0)
            strategy = budget | {"loss_weight": lambda batch: batch[:, 0].sum()}
            options = {"precision": "bf16-mixed", "strategy": strategy}
            records.append(run.fit(Language(), tokens(36), **options, **WINDOW)["grads"])
        return records

    kept, reduced_at_once = launch("2x1", scenario)[0]
    assert_close(kept, reduced_at_once, tolerance=1e-6)


def test_fabric_postpones_under_no_backward_sync_and_completes_for_a_step():
    def scenario(run):
        fabric, net = launched(run, AMPLE), Net()
        model, optimizer = fabric.setup(net, sgd(net))
        for step, batch in enumerate(batches(fabric, run, tokens(48))):
            loss = cross_entropy(model(batch[:, :-1]), batch)
            group = fabric.strategy.device_mesh.get_group("data_parallel") if run.layout else None
            with fabric.no_backward_sync(model, enabled=step != 1), collectives_on(group) as calls:
                fabric.backward(loss)
            assert not run.layout or bool(calls) == (step == 1)
            if step % 2:
                optimizer.step()
                optimizer.zero_grad()
        return weights_of(net)

    assert_matches_reference("2x1", scenario, accelerator="cpu")
