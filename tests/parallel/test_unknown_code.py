"""Modules that a guess splits keep their results, whatever else their code does."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.families import BuiltLate, FusedAttention, sequential_mlp
from tests.harness import assert_matches_reference, assert_refused, whole
from tests.models import WIDTH, Language, Net, Regression, tokens, vectors


class Branching(nn.Module):
    def __init__(self, act=F.gelu):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, 40), nn.Linear(40, WIDTH)
        self.act, self.calls = act, 0

    def forward(self, x, labels=None, with_hidden=False):
        hidden = F.dropout(self.act(self.first(x)), 0.2, self.training)
        self.calls += 1
        hidden = F.normalize(hidden) if self.calls > 2 else hidden
        output = self.second(hidden)
        output = output if labels is None else output + hidden.abs().sum(-1, keepdim=True) / 40
        return (output, hidden) if with_hidden else output


class UsesBranches(Regression):
    def training_step(self, batch, batch_idx):
        return self.net(batch, batch if batch_idx else None).square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("val_hidden", self.net(batch, with_hidden=True)[1].norm(dim=-1).mean())


@pytest.mark.slow_path("sum needs them whole")
def test_branches_that_no_probe_took_and_dropout():
    def scenario(run):
        model = UsesBranches(Branching())
        run.trainer(num_sanity_val_steps=0, limit_train_batches=0).fit(model, run.loader(vectors()))
        torch.manual_seed(1)
        batches = [model.training_step(vectors(4), index) for index in range(4)]
        sum(batches).backward()
        found = [whole(x) for x in (*batches, model.net.first.weight.grad)]
        assert not run.layout or model.net.first.weight.to_local().shape == (20, WIDTH)
        validated = run.trainer().validate(
            model, run.loader(vectors(12), shuffle=False), verbose=False
        )
        return found, validated

    assert_matches_reference("1x2", scenario)


@pytest.mark.slow_path("softmax needs them whole")
def test_attention_with_a_switch_a_returned_map_and_sizes_that_others_read():
    class Switched(FusedAttention):
        def __init__(self):
            super().__init__()
            self.mixes_heads = False

        def forward(self, x):
            heads = self.c_attn(x).unflatten(-1, (3, self.n_head, -1)).permute(2, 0, 3, 1, 4)
            mixed = F.scaled_dot_product_attention(*heads)
            mixed = mixed.softmax(1) if self.mixes_heads else mixed
            return self.c_proj(mixed.transpose(1, 2).flatten(2))

    class ShowsItsMap(FusedAttention):
        def forward(self, x):
            q, k, v = self.c_attn(x).unflatten(-1, (3, self.n_head, -1)).permute(2, 0, 3, 1, 4)
            weights = (q @ k.mT).softmax(-1)
            return self.c_proj((weights @ v).transpose(1, 2).flatten(2)), weights

    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.sized, self.switched, self.shown = FusedAttention(), Switched(), ShowsItsMap()

        def forward(self, x):
            x, weights = self.shown(x + self.switched(x + self.sized(x * self.sized.n_embd**-0.5)))
            if weights.requires_grad:
                weights.register_hook(lambda grad: 2 * grad)
            return x

    class Switching(Language):
        def on_train_batch_start(self, batch, batch_idx):
            self.net.layers[0].attn.switched.mixes_heads = batch_idx > 1

    def scenario(run):
        record = run.fit(Switching(layers=1, attn=Outer), tokens())
        split = run.last_trainer.strategy.plan.styles if run.layout else None
        assert split is None or {
            "net.layers.0.attn.sized.c_attn",
            "net.layers.0.attn.switched.c_attn",
        } <= set(split)
        return record

    assert_matches_reference("1x2", scenario)


def test_embeddings_activations_parametrizations_and_transforms():
    class Masked(nn.Embedding):
        def forward(self, ids):
            return super().forward((ids - 1).clamp(min=0)) * (ids != 0)[..., None]

    class Plain(nn.Module):
        def __init__(self, act):
            super().__init__()
            self.up_proj, self.down_proj, self.act = nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH), act

        def forward(self, x):
            return self.down_proj(self.act(self.up_proj(x)))

    class Transformed(Regression):
        def training_step(self, batch, batch_idx):
            _, slope = torch.func.jvp(self.net, (batch,), (batch.flip(-1),))
            return (torch.vmap(self.net)(batch) + slope).square().mean()

    def scenario(run):
        net = Net(layers=1, tied=False)
        net.embed = Masked(37, WIDTH)
        acts = partial(F.leaky_relu, negative_slope=0.1), partial(F.softmax, dim=-1)
        normed = sequential_mlp()
        nn.utils.parametrizations.weight_norm(normed[0])
        return [
            run.fit(Language(net=net), tokens(24)),
            run.fit(Regression(nn.Sequential(*map(Plain, acts), normed)), vectors(24)),
            run.fit(Transformed(sequential_mlp()), vectors(24)),
        ]

    assert_matches_reference("1x2", scenario)


def test_ways_to_copy_a_weight_in_configure_model():
    class Built(BuiltLate):
        def training_step(self, batch, batch_idx):
            return (self.net(batch.repeat(1, 6)) * self.net.copy[0]).square().mean()

    def build():
        net = nn.Sequential(*(nn.Linear(144, 144) for _ in range(4)))
        net.register_buffer("copy", torch.tensor(net[0].weight.data))
        plain = nn.Parameter(torch.empty(144, 144))
        plain.data = net[1].weight.data
        net[2].weight, net[3].weight = nn.Parameter(plain.clone()), nn.Parameter(net[3].weight)
        return net

    assert_matches_reference("2x1", lambda run: run.fit(Built(build), vectors(24)))


def test_meta_model_with_an_initializer_for_apply():
    class Applied(nn.Sequential):
        def init_weights(self, m):
            if isinstance(m, nn.Linear):
                nn.init.constant_(m.weight, 0.01)

    def scenario(run):
        with torch.device("meta" if run.layout else "cpu"):
            net = Applied(nn.Linear(WIDTH, WIDTH, bias=False))
        if not run.layout:
            net.apply(net.init_weights)
        return run.fit(Regression(net), vectors(24))

    assert_matches_reference("2x1", scenario)


class UsesLogits(Language):
    def training_step(self, batch, batch_idx):
        logits, target = self(batch[:, :-1]), batch[:, 1:]
        extra = 0
        if batch_idx == 0:
            with torch.no_grad():
                taught = logits[:, 1:], logits[torch.tensor([0, 2])]
            extra = (logits[:, :-1] * taught[0]).mean() + (logits[:2] * taught[1].cos()).mean()
        elif batch_idx == 1:
            logits.data.clamp_(-1, 1)
        elif batch_idx == 2:
            kept = logits[target > 5]
            logits.mul_(0.5)
            extra = kept.cos().mean()
        loss = F.cross_entropy(logits.transpose(1, 2), target) + extra
        if batch_idx == 3:
            (slope,) = torch.autograd.grad(loss, logits, retain_graph=True)
            logits.register_hook(lambda grad: grad + slope.roll(1, -1))
            logits.retain_grad()
            self.logits = logits
        return loss


@pytest.mark.slow_path("saves nothing here")
def test_split_logits_under_hooks_writes_and_no_grad():
    def scenario(run):
        model = UsesLogits()
        record = run.fit(
            model, tokens(), strategy={"split_logits": True, "sequence_parallel": True}
        )
        return record, whole(model.logits.grad)

    assert_matches_reference("1x2", scenario)


def test_split_logits_read_on_one_rank_are_an_error():
    class Logs(Language):
        def training_step(self, batch, batch_idx):
            logits = self(batch[:, :-1])
            if self.global_rank == 0:
                print(logits.argmax(-1))
            return F.cross_entropy(logits.transpose(1, 2), batch[:, 1:])

    def scenario(run):
        run.fit(Logs(), tokens(), strategy={"split_logits": True})

    assert_refused("1x2", scenario, "rank 0: an argmax of split logits", "is_global_zero")


def test_recomputation_updates_buffers_once():
    class Averaging(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH))
            self.register_buffer("average", torch.ones(WIDTH))

        def forward(self, x):
            self.average = self.average.lerp(x.detach().mean(0), 0.5)
            return self.layer(x * self.average).tanh()

    def scenario(run):
        model = Regression(nn.Sequential(Averaging(), Averaging()))
        return run.fit(model, vectors(), strategy={"activation_checkpointing": True})

    assert_matches_reference("1x2", scenario)
