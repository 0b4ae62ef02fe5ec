"""Losses, gradients and weights are those of one device."""

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelPruning, StochasticWeightAveraging
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities import grad_norm as lightning_grad_norm
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

from lightning_sharded import grad_norm
from tests.harness import (
    LAYOUTS,
    assert_close,
    assert_identical,
    assert_matches_reference,
    launch,
    reference,
    weights_of,
    whole,
)
from tests.models import (
    MLP,
    WIDTH,
    Language,
    Layer,
    Net,
    Regression,
    adamw,
    cross_entropy,
    grouped_with_schedule,
    sgd,
    tokens,
    vectors,
)

pytestmark = pytest.mark.both_engines

each_layout = pytest.mark.parametrize("layout", LAYOUTS)


class SignSGD(optim.Optimizer):
    """A user's own elementwise optimizer."""

    def __init__(self, params):
        super().__init__(params, {"lr": 1e-2})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure()
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                average = self.state[p].setdefault("average", torch.zeros_like(p))
                p.sub_(self.direction(average.lerp_(p.grad, 0.1)), alpha=group["lr"])
        return loss

    def direction(self, average):
        return torch.tanh(10 * average)


@pytest.mark.parametrize("layout", ["1x1", *LAYOUTS, "3x1"])
@pytest.mark.every_layout
def test_sgd(layout):
    assert_matches_reference(layout, lambda run: run.fit(Language(), tokens(), tokens(24, seed=2)))


@each_layout
def test_adamw_in_each_form(layout):
    forms = (
        grouped_with_schedule,
        lambda model: adamw(model, fused=True),
        lambda model: adamw(model, foreach=True),
        lambda model: adamw(model, foreach=False, amsgrad=True),
        lambda model: optim.SGD(model.parameters(), 0.1, 0.9, nesterov=True, fused=True),
    )
    assert_matches_reference(layout, lambda run: [run.fit(Language(f), tokens()) for f in forms])


@pytest.mark.extended
@pytest.mark.one_engine_will_do
def test_other_elementwise_optimizers():
    forms = (
        lambda model: optim.Adagrad(model.parameters(), eps=1e-3, initial_accumulator_value=0.1),
        lambda model: optim.RMSprop(model.parameters(), 1e-3, eps=1e-3, centered=True),
        lambda model: optim.NAdam(model.parameters(), eps=1e-3),
        lambda model: optim.ASGD(model.parameters()),
        lambda model: SignSGD(model.parameters()),
    )
    assert_matches_reference("2x2", lambda run: [run.fit(Language(f), tokens()) for f in forms])


@pytest.mark.one_engine_will_do
def test_any_optimizer_runs_on_one_rank():
    def adafactor(model):
        return optim.Adafactor(model.parameters(), eps=(1e-3, 1e-3))

    assert_matches_reference("1x1", lambda run: run.fit(Language(adafactor), tokens()))


@pytest.mark.one_engine_will_do
def test_step_is_fused_unless_the_user_chose():
    def scenario(run):
        found = []
        for make in (sgd, adamw, lambda model: adamw(model, foreach=True)):
            with torch.profiler.profile(
                activities=[torch.profiler.ProfilerActivity.CPU]
            ) as profile:
                run.fit(Language(make), tokens(24))
            fused = {e.key for e in profile.key_averages() if e.key.startswith("aten::_fused_")}
            setting = run.last_trainer.optimizers[0].param_groups[0]["fused"]
            found.append((fused - {"aten::_fused_sdp_choice"}, setting))
        return found

    expected = [({"aten::_fused_sgd_"}, None), ({"aten::_fused_adamw_"}, None), (set(), None)]
    assert launch("2x1", scenario)[0] == expected


@each_layout
@pytest.mark.every_layout
def test_clipping_and_accumulation_with_a_short_last_window(layout):
    def scenario(run):
        by_value = {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"}
        return [
            run.fit(Language(), tokens(), gradient_clip_val=0.2),
            run.fit(Language(), tokens(), **by_value),
            run.fit(Language(), tokens(60), accumulate_grad_batches=3, gradient_clip_val=0.2),
        ]

    by_norm, by_value, accumulated = assert_matches_reference(layout, scenario)
    assert sum(g.square().sum() for g in by_norm["grads"][0].values()).sqrt() > 0.2
    assert max(g.abs().max() for g in by_value["grads"][0].values()) > 0.01
    assert len(accumulated["grads"]) == 2


@each_layout
def test_manual_clipping_and_gradient_norms(layout):
    class Manual(Language):
        def training_step(self, batch, batch_idx):
            optimizer = self.optimizers()
            optimizer.zero_grad()
            loss = self.loss(batch)
            loss.backward() if batch_idx % 2 else self.manual_backward(loss)
            ours = grad_norm if self.sharded else lightning_grad_norm
            norms = [
                ours(self, 2),
                ours(self.net, "inf"),
                ours(self, 1),
                lightning_grad_norm(self, 2),
            ]
            self.norms.append([{key: whole(v) for key, v in each.items()} for each in norms])
            if batch_idx < 2:
                self.clip_gradients(optimizer, 0.2, "norm")
            else:
                self.norms.append(whole(nn.utils.clip_grad_norm_(self.parameters(), 0.2)))
            optimizer.step()

    def scenario(run):
        model = Manual()
        model.automatic_optimization, model.norms, model.sharded = False, [], bool(run.layout)
        return run.fit(model, tokens()), model.norms

    assert_matches_reference(layout, scenario)


@each_layout
def test_frozen_weights_that_thaw_later(layout):
    class Thawing(Language):
        def on_train_batch_start(self, batch, batch_idx):
            for module in (self.net.layers[0], self.net.layers[1].attn.q_norm, self.net.embed):
                module.requires_grad_(batch_idx >= 2)

    def scenario(run):
        model = Thawing()
        model.net.layers[0].requires_grad_(False)
        model.net.layers[1].mlp.up_proj.requires_grad_(False)
        return run.fit(model, tokens())

    grads = assert_matches_reference(layout, scenario)["grads"]
    assert ["net.layers.0.attn.q_norm.weight" in step for step in grads] == [False] * 2 + [True] * 2


@each_layout
def test_rank_zero_wins_where_ranks_were_never_seeded(layout):
    def scenario(run):
        torch.manual_seed(100 + run.rank)
        return run.fit(Language(), tokens())

    assert_matches_reference(layout, scenario)


@each_layout
@pytest.mark.every_layout
@pytest.mark.also_simulated
def test_weights_used_outside_their_layers(layout):
    class Outside(Language):
        def __init__(self):
            super().__init__(tied=False)
            self.penalized = list(self.net.parameters())
            self.extra = nn.ParameterList([torch.randn(WIDTH, WIDTH) * 0.1])

        def training_step(self, batch, batch_idx):
            layer = self.net.layers[0]
            x = layer.mlp(layer.mlp_norm(self.net.embed(batch[:, :-1]))) @ self.extra[0].T
            bias = torch.ones(37, device=self.device)
            logits = F.linear(self.net.layers[1](x), self.net.embed.weight, bias)
            logits += self.net.head(x)
            penalty = sum(p.square().sum() for p in self.penalized)
            return cross_entropy(logits, batch) + 1e-3 * penalty

        def on_train_batch_end(self, *_):
            self.temperature.data.clamp_(max=1.0)
            self.net.layers[1].attn.k_proj.weight.data[-1].zero_()
            with torch.no_grad():
                self.net.layers[1].mlp.gate_proj.weight.mul_(0.9)
                self.net.layers[1].mlp.down_proj.weight[3] = 0.5

    assert_matches_reference(layout, lambda run: run.fit(Outside(), tokens()))


def test_write_through_a_view_that_was_kept():
    class ThroughView(Language):
        def on_train_batch_end(self, *_):
            row = self.net.embed.weight.data[0]
            self.net.head.weight.sum()
            row.zero_()

    found = assert_matches_reference("2x1", lambda run: run.fit(ThroughView(), tokens()))
    assert not found["weights"]["net.embed.weight"][0].any()


@each_layout
@pytest.mark.also_simulated
def test_writes_to_weights(layout):
    class Constrained(nn.Linear):
        how = None

        def forward(self, x):
            if self.how == "assign":
                self.weight.data = torch.renorm(self.weight.data, 2, 0, 0.4)
            elif self.how == "data":
                self.weight.data.clamp_(-0.1, 0.1)
            else:
                with torch.no_grad():
                    self.weight.mul_(0.9)
            return super().forward(x)

    class Momentum(Regression):
        def on_train_batch_end(self, *_):
            key, query = self.net[3].up_proj.weight, self.net[3].gate_proj.weight
            key.data = key.data * 0.9 + query.data * 0.1
            key.data, query.data = query.data, key.data

    def scenario(run):
        net = nn.Sequential(*(Constrained(WIDTH, WIDTH) for _ in range(3)), MLP())
        net[0].how, net[1].how = "assign", "data"
        return run.fit(Momentum(net), vectors())

    assert_matches_reference(layout, scenario)


@each_layout
def test_parameters_as_inputs_of_autograd(layout):
    class Selective(Language):
        def training_step(self, batch, batch_idx):
            loss, attention = self.loss(batch), self.net.layers[1].attn
            asked = [attention.q_proj.weight, attention.q_norm.weight, self.temperature]
            for grad in torch.autograd.grad(loss, asked, retain_graph=True):
                self.found.append(whole(self.all_gather(grad).view(-1, *grad.shape).mean(0)))
            self.zero_grad()
            self.manual_backward(loss, inputs=list(self.net.layers[0].parameters()))
            self.optimizers().step()

    def scenario(run):
        model = Selective()
        model.automatic_optimization, model.found = False, []
        return run.fit(model, tokens(24)), model.found

    assert_matches_reference(layout, scenario)


def test_losses_on_what_hooks_and_layers_store():
    class Storing(MLP):
        def forward(self, x):
            hidden = self.up_proj(x) * self.gate_proj(x)
            output = self.down_proj(hidden)
            self.extras = {"activity": F.linear(x, self.up_proj.weight).abs().mean()}
            return output

    class Featured(Language):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch) + self.net.layers[1].mlp.extras["activity"]
            return loss + self.features.pop().square().mean()

    def scenario(run):
        model = Featured(layers=3)
        model.features, model.net.layers[1].mlp = [], Storing()
        hooked = model.net.layers[0].attn.v_proj
        hooked.register_forward_hook(lambda *call: model.features.append(call[2]))
        record = run.fit(model, tokens())
        assert model.features == []
        return record

    assert_matches_reference("2x2", scenario)


@pytest.mark.extended
@pytest.mark.one_engine_will_do
def test_callbacks_that_hold_prune_and_average_weights():
    class Holds(Callback):
        def setup(self, trainer, module, stage):
            self.held = list(module.net.layers[0].parameters())

        def on_train_epoch_start(self, trainer, module):
            for parameter in self.held:
                parameter.requires_grad = trainer.current_epoch == 1

    def scenario(run):
        averaging = StochasticWeightAveraging(
            0.05, swa_epoch_start=2, annealing_epochs=1, device=None
        )
        pruning = ModelPruning(
            "l1_unstructured",
            parameter_names=["weight"],
            amount=0.2,
            use_global_unstructured=False,
            use_lottery_ticket_hypothesis=False,
        )
        return [
            run.fit(Language(tied=False), tokens(24), callbacks=[each], max_epochs=3)["losses"]
            for each in (Holds(), averaging, pruning)
        ]

    assert_matches_reference("2x2", scenario)


def test_layers_of_many_kinds():
    class Table(nn.Module):
        def __init__(self):
            super().__init__()
            self.rows = nn.Parameter(torch.randn(9, 8))

        def forward(self, count):
            return self.rows[:count]

    class Stochastic(nn.Linear):
        def forward(self, x):
            mean = super().forward(x)
            self.penalty = F.linear(x, self.weight).square().mean()
            return torch.distributions.Normal(mean, 1.0)

    class Zoo(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.lstm = Table(), nn.LSTM(8, 8, batch_first=True)
            self.encoder = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
            self.stack = nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Conv1d(3, 3, 1))
            self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
            self.stochastic, self.one_row = Stochastic(WIDTH, WIDTH), nn.Linear(WIDTH, 1)

        def forward(self, x):
            x = self.lstm(x.view(-1, 3, 8) + self.table(3))[0]
            x = self.normed(self.stack(self.encoder(x))).flatten(1)
            return self.stochastic(x).log_prob(x) + self.one_row(x) + 0 * x

    class Penalized(Regression):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) + self.net.stochastic.penalty

    def scenario(run):
        torch.backends.cudnn.allow_tf32 = False
        return run.fit(Penalized(Zoo(), lambda m: optim.SGD(m.parameters(), 0.02)), vectors())

    assert_matches_reference("2x2", scenario)


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_users_own_activation_checkpointing(reentrant):
    class Inner(Layer):
        def forward(self, x):
            x = x + self.attn(self.attn_norm(x))
            return x + checkpoint(lambda y: self.mlp(self.mlp_norm(y)), x, use_reentrant=reentrant)

    class Recomputing(Net):
        def forward(self, ids):
            x = checkpoint(self.layers[0], self.embed(ids), use_reentrant=reentrant)
            x = checkpoint(lambda y: self.layers[2](self.layers[1](y)), x, use_reentrant=reentrant)
            return self.head(self.norm(self.layers[3](x)))

    def scenario(run):
        net = Recomputing(layers=3)
        net.layers.append(Inner())
        return run.fit(Language(net=net), tokens())

    assert_matches_reference("2x2", scenario)


def test_model_that_was_given_other_storage_between_fits():
    def scenario(run):
        model = Language()
        run.fit(model, tokens(24))
        return run.fit(model.double().float(), tokens(24))

    assert_matches_reference("2x2", scenario)


def test_gradient_penalty():
    class Penalty(Regression):
        def training_step(self, batch, batch_idx):
            x = batch.clone().requires_grad_()
            (slope,) = torch.autograd.grad(self(x).square().sum(), x, create_graph=True)
            return super().training_step(batch, batch_idx) + slope.square().mean()

    assert_matches_reference(
        "2x2", lambda run: run.fit(Penalty(nn.Sequential(MLP(), MLP(), MLP())), vectors())
    )


def test_optimizer_made_in_init_and_tensor_outside_the_model():
    def scenario(run):
        class Early(Language):
            def training_step(self, batch, batch_idx):
                return self.loss(batch) * self.loose.exp() - 4 * self.loose

        model = Early()
        model.loose = torch.zeros((), requires_grad=True, device=run.device.type)
        optimizer = optim.SGD([*model.parameters(), model.loose], 0.1)
        model.make_optimizer = lambda _: optimizer
        return run.fit(model, tokens()), whole(model.loose)

    assert assert_matches_reference("2x2", scenario)[1] != 0


def distance(a, b):
    return sum((a[name].float() - b[name].float()).square().sum() for name in a).sqrt()


@each_layout
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
@pytest.mark.also_simulated
def test_bfloat16_is_as_near_the_reference_as_rounding_allows(layout, precision):
    def scenario(run, precision=precision):
        return run.fit(Language(), tokens(), tokens(12), precision=precision)

    first, *others = launch(layout, scenario)
    expected, exact = reference(scenario), reference(lambda run: scenario(run, "32-true"))
    for other in others:
        assert_identical(other, first)
    stored = torch.float32 if precision == "bf16-mixed" else torch.bfloat16
    assert {t.dtype for t in (*first["weights"].values(), *first["grads"][0].values())} == {stored}
    assert_close(first["losses"], expected["losses"], 1e-2)
    for part in (lambda r: r["grads"][0], lambda r: r["weights"]):
        assert distance(part(first), part(exact)) < 1.5 * distance(part(expected), part(exact))


def test_mixed_precision_model_runs_outside_autocast_with_its_master_weights():
    def scenario(run):
        model = Language()
        trained = run.fit(model, tokens(), precision="bf16-mixed")["weights"]
        plain = Language()
        plain.load_state_dict(trained)
        with torch.no_grad():
            return model(tokens(2).to(model.device)).cpu(), plain(tokens(2))

    assert_close(*launch("2x2", scenario)[0])


@each_layout
@pytest.mark.also_simulated
def test_one_overflow_decision_for_all_ranks(layout):
    class Overflowing(Language):
        def on_after_backward(self):
            if self.global_step == 1:  # in an element that one rank alone holds
                self.net.layers[0].mlp.gate_proj.weight.grad[-1, 0] = float("inf")

        def on_train_batch_end(self, *_):
            self.history.append(
                (self.trainer.precision_plugin.scaler.get_scale(), weights_of(self))
            )

    def scenario(run):
        histories = []
        for make, clip in ((sgd, 0.5), (lambda model: adamw(model, fused=True), None)):
            model = Overflowing(make)
            model.history = []
            scaler = torch.amp.GradScaler(run.device.type, init_scale=256.0)
            plugin = MixedPrecision("16-mixed", run.device.type, scaler)
            run.fit(model, tokens(), plugins=[plugin], gradient_clip_val=clip)
            histories.append(model.history)
        return histories

    for history in assert_matches_reference(layout, scenario, tolerance=5e-3):
        assert [scale for scale, _ in history] == [256, 128, 128, 128]
        assert_identical(history[1][1], history[0][1])
        assert distance(history[2][1], history[1][1]) > 0
