"""`skip_padding=True` does less work, and gives one device's numbers."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from lightning.pytorch import Callback
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tests.families import FusedAttention, Supervised, t5, tiny_config, with_lora
from tests.harness import (
    LAYOUTS,
    assert_matches_reference,
    assert_refused,
    in_tiers,
    launch,
    warnings_of,
    weights_of,
)
from tests.integrations.test_fabric import launched
from tests.models import MLP, Language, Layer, sgd

aten = torch.ops.aten
SKIP = {"skip_padding": True}
LENGTH = 24


def rows(samples=48, seed=1):
    """The first token of a row tells its length."""
    return torch.randint(3, 19, (samples, LENGTH), generator=torch.Generator().manual_seed(seed))


def inputs(batch, side="right", prompt=2):
    positions = torch.arange(LENGTH, device=batch.device).expand_as(batch)
    positions = positions.flip(1) if side == "left" else positions
    mask = positions < batch[:, :1]
    labels = batch.masked_fill(~mask | (mask.cumsum(1) <= prompt), -100)
    return {"input_ids": batch, "attention_mask": mask.long(), "labels": labels}


def causal(family, inputs=inputs, **options):
    config = tiny_config(family, **options)
    return Supervised(transformers.AutoModelForCausalLM.from_config(config), inputs)


def encoder(family, **options):
    config = tiny_config(family, num_key_value_heads=4, **options)
    return Supervised(transformers.AutoModelForMaskedLM.from_config(config), inputs)


def translator():
    """Its decoder has as many positions as its encoder, and no mask."""
    model = t5()
    model.inputs = lambda batch: inputs(batch) | {"labels": batch.flip(1)}
    return model


def recomputed(model, **options):
    model.net.gradient_checkpointing_enable(options)
    return model


class Products(TorchDispatchMode, Callback):
    """The rows of each training batch's matrix products, times their other two sizes."""

    def __init__(self):
        super().__init__()
        self.by_batch = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (aten.mm, aten.addmm):
            self.by_batch[-1] += args[-2].numel() * args[-1].shape[1]
        return func(*args, **(kwargs or {}))

    def on_train_batch_start(self, *_):
        self.by_batch.append(0)
        self.__enter__()

    def on_train_batch_end(self, *_):
        self.__exit__(None, None, None)


LEFT = partial(inputs, side="left", prompt=0)  # So the last padded position has a label.
EXPERTS = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.0}
WIDE_HEADS = {"num_key_value_heads": 4}
MODELS = {
    "llama": partial(causal, "llama"),
    "left": partial(causal, "llama", LEFT),
    "lora": lambda: with_lora(causal("qwen3"), target_modules=["q_proj", "v_proj", "up_proj"]),
    "bert": partial(encoder, "bert"),
    "sliding window": partial(causal, "gemma2", sliding_window=4),
    "experts": partial(causal, "mixtral", **EXPERTS),
    "recomputed": lambda: recomputed(causal("llama"), use_reentrant=False),
    "reentrant": lambda: recomputed(causal("llama"), use_reentrant=True),
    "eager": partial(causal, "llama", attn_implementation="eager"),
    "gpt2": partial(causal, "gpt2", **WIDE_HEADS),
    "fused": partial(causal, "phi3"),
}


def fit_each(run, makers, most=0.75, **strategy):
    """The first batch probes. The later ones must do at most this share of its products."""
    records = {}
    for name, make in makers.items():
        torch.manual_seed(0)
        products = Products()
        options = {"callbacks": [products], "strategy": SKIP | strategy, "num_sanity_val_steps": 0}
        records[name] = run.fit(make(), rows(), rows(12), **options)
        first, *later = products.by_batch
        assert not run.layout or sum(later) < most * first * len(later), (name, first, later)
    return records


@pytest.mark.both_engines
@pytest.mark.every_layout
@pytest.mark.also_simulated
@pytest.mark.parametrize("layout", [*LAYOUTS, "1x1"])
def test_models_give_one_devices_numbers_with_less_work(layout):
    names = list(MODELS)[:: 1 if layout != "2x2" else 3]
    assert_matches_reference(layout, lambda run: fit_each(run, {n: MODELS[n] for n in names}))


@pytest.mark.parametrize("layout", in_tiers(["1x2", "2x1"], quick=1))
def test_the_routers_loss_and_our_recomputation(layout):
    weight = 0.5 if layout == "1x2" else 0.0  # That loss depends on how a batch is divided.
    mixture = partial(causal, "mixtral", **EXPERTS | {"router_aux_loss_coef": weight})

    def scenario(run):
        return [
            fit_each(run, {"mixture": mixture}),
            fit_each(run, {"blocks": MODELS["left"]}, activation_checkpointing=True),
            fit_each(run, {"parts": MODELS["llama"]}, activation_checkpointing=["*.*.*.*.mlp"]),
        ]

    assert_matches_reference(layout, scenario)


@pytest.mark.parametrize("layout", ["1x1", "1x1c2"])
def test_products_are_within_a_tenth_of_what_the_real_tokens_need(layout):
    def scenario(run):
        products, data = Products(), rows(12).repeat(2, 1)
        model = causal("llama", hidden_size=128, intermediate_size=384, head_dim=32)
        run.fit(model, data, callbacks=[products], strategy=SKIP, max_epochs=2)
        return sum(products.by_batch[2:]) / (2 * products.by_batch[0])

    real = inputs(rows(12))["attention_mask"].float().mean()
    shares = torch.tensor(launch(layout, scenario))
    assert real < shares.mean() and shares.max() < 1.1 * real


class Own(Language):
    """The mask is in the batch, and the model never sees it."""

    def __init__(self, label_of_padding=lambda step: -100, **options):
        super().__init__(**options)
        self.label_of_padding = label_of_padding

    def on_before_batch_transfer(self, batch, _):
        return inputs(batch)

    def loss(self, batch):
        hidden = batch["attention_mask"] == 0
        labels = batch["labels"].masked_fill(hidden, self.label_of_padding(self.global_step))
        logits = self(batch["input_ids"])[:, :-1]
        return F.cross_entropy(logits.transpose(1, 2), labels[:, 1:])


class ShiftingMLP(nn.Module):
    """It never reads padding, but with the samples side by side it would read the one before."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(24, 48), nn.Linear(48, 24)

    def forward(self, x):
        return self.down(self.up(x + F.pad(x, (0, 0, 1, -1))).relu())


@pytest.mark.parametrize("layout", ["1x2"])
def test_the_users_own_blocks(layout):
    makers = {"split": Own, "fused": partial(Own, attn=FusedAttention, mlp=ShiftingMLP)}
    assert_matches_reference(layout, lambda run: fit_each(run, makers))


def test_attention_of_split_heads_runs_on_each_rows_own_tokens():
    class Lengths(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "scaled_dot_product" in func.name() and "backward" not in func.name():
                lengths.append(args[0].shape[2])
            return func(*args, **(kwargs or {}))

    def scenario(run):
        with Lengths():
            run.fit(Own(), rows(24), strategy=SKIP)
        return lengths[-12:]

    lengths = []
    last_layer = launch("1x2", scenario)[0]
    assert len(set(last_layer)) > 1 and set(last_layer) <= set(rows(24)[:, 0].tolist())


class KeepingMLP(MLP):
    def forward(self, x):
        self.kept = self.up_proj(x)
        return self.down_proj(self.kept)


class ReadsMore(Own):
    """It reads an inner activation, and passes other text to the model with no gradient."""

    def loss(self, batch):
        with torch.no_grad():
            target = self(batch["input_ids"].flip(1)).square().mean()
        loss = super().loss(batch) * target
        return loss + self.net.layers[0].mlp.kept[batch["attention_mask"] > 0].square().mean()


def test_stored_activations_and_other_text():
    makers = {"": partial(ReadsMore, mlp=KeepingMLP)}
    assert_matches_reference("1x1", lambda run: fit_each(run, makers, most=0.9))


def test_a_division_by_the_zeros_is_refused():
    def scenario(run):
        model = Own()
        model.net.norm = nn.Identity()
        model.net.norm.forward = lambda x: x / x.norm(dim=-1, keepdim=True)
        run.fit(model, rows(), strategy=SKIP)

    assert_refused("1x1", scenario, "do not divide by their outputs")


class PoolingLayer(Layer):
    def forward(self, x):
        x = super().forward(x)
        return x + x.mean(1, keepdim=True)


def pooling():
    model = Own()
    model.net.layers[0] = PoolingLayer()
    return model


@pytest.mark.slow_path("leaves the padding in")
def test_what_depends_on_the_padding_sees_it():
    makers = {"labels": partial(Own, lambda step: 0), "pooling": pooling, "decoder": translator}

    def scenario(run):
        records = []
        messages = warnings_of(lambda: records.append(fit_each(run, makers, most=1.01)))
        warned = sum("leaves the padding in" in message for message in messages)
        assert not run.layout or run.rank > 0 or warned >= 2, messages
        return records

    assert_matches_reference("2x1", scenario)


def test_a_later_batch_that_depends_on_the_padding_is_refused_before_the_update():
    def scenario(run):
        model = Own(lambda step: 0 if step == 2 and run.rank == 1 else -100)
        before = {}
        model.on_train_batch_start = lambda *_: before.update(weights_of(model))
        try:
            run.fit(model, rows(), strategy=SKIP)
        finally:
            torch.testing.assert_close(weights_of(model), before, atol=0, rtol=0)

    assert_refused("2x1", scenario, "left out positions that the loss depends on", "net.layers.*")


def test_fabric_with_two_calls_before_a_backward_pass():
    def scenario(run):
        fabric = launched(run, SKIP | {"activation_checkpointing": True})
        net = causal("llama").net
        model, optimizer = fabric.setup(net, sgd(net))
        for batch in rows(24).chunk(4):
            first, second = (model(**inputs(half)).loss for half in batch.chunk(2))
            fabric.backward(first + second)
            optimizer.step()
            optimizer.zero_grad()
        output = model(**inputs(batch), output_hidden_states=True)
        is_real = inputs(batch)["attention_mask"].bool()
        assert not run.layout or not output.hidden_states[-1][~is_real].any()
        return weights_of(net), output.logits[is_real].detach()

    assert_matches_reference("1x2", scenario)


@pytest.mark.parametrize("front", ["trainer", "fabric"])
def test_without_the_option_the_saving_is_named_once(monkeypatch, front):
    said = []
    monkeypatch.setattr(
        f"lightning_sharded.integrations.{front}.strategy.rank_zero_info", said.append
    )

    def scenario(run):
        if front == "trainer":
            run.fit(Own(), rows(), max_epochs=2)
        else:
            fabric = launched(run)
            model = fabric.setup(causal("llama").net)
            for batch in rows(24).chunk(2):
                fabric.backward(model(**inputs(batch)).loss)
        return [line for line in said if "skip_padding=True" in line]

    ((advice,),) = launch("1x1", scenario)
    assert "% of the first batch is padding" in advice


@pytest.mark.parametrize("layout", in_tiers(["1x1c2", "1x2"], quick=1))
@pytest.mark.slow_path("gathers the tokens")  # for a router, or for a shift along them
def test_models_with_the_tokens_split(layout):
    makers = MODELS | {"own": Own, "shifting": partial(Own, attn=FusedAttention, mlp=ShiftingMLP)}
    options = {"sequence_parallel": layout == "1x2"}
    assert_matches_reference(layout, lambda run: fit_each(run, makers, **options))


@pytest.mark.also_simulated
@pytest.mark.parametrize("layout", in_tiers(["1x2", "1x2c2", "1x1c4"], quick=1))
def test_split_tokens_with_our_recomputation(layout):
    options = {"sequence_parallel": layout == "1x2", "activation_checkpointing": True}
    assert_matches_reference(layout, lambda run: fit_each(run, {"": MODELS["left"]}, **options))


@pytest.mark.parametrize("layout", in_tiers(["1x2", "1x1", "2x1"], quick=1))
def test_compiled_graphs_serve_every_length(layout):
    def of_own_length(batch):
        given = inputs(batch)
        length = int(batch[:, 0].max()) + int(batch[0, 1]) % 4
        return {name: value[:, :length] for name, value in given.items()}

    class Graphs(Callback):
        def on_train_batch_end(self, *_):
            graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])

    def scenario(run):
        model, options = causal("llama", of_own_length), SKIP | {"compile": True}
        record = run.fit(model, rows(96), callbacks=[Graphs()], strategy=options)
        assert not run.layout or 0 == graphs[0] < graphs[2] == graphs[-1] <= 4, graphs
        return record

    graphs = []
    assert_matches_reference(layout, scenario)


@pytest.mark.extended
@pytest.mark.both_engines
def test_compiled_with_adapters_own_blocks_and_recomputation():
    def scenario(run):
        options, records = SKIP | {"compile": True, "activation_checkpointing": True}, []
        for make in (MODELS["lora"], Own, partial(causal, "mixtral", num_local_experts=4)):
            torch.manual_seed(0)
            records.append(run.fit(make(), rows(), strategy=options))
        return records

    assert_matches_reference("1x2", scenario)


@pytest.mark.slow_path("recomputes itself runs eagerly")
@pytest.mark.parametrize(
    ("layout", "options", "is_reentrant"),
    [
        ("1x2", SKIP, True),
        ("1x1c2", SKIP, False),
        pytest.param("1x2", SKIP | {"compile": True}, False, marks=pytest.mark.extended),
        pytest.param(
            "1x2",
            {"compile": True, "activation_checkpointing": True},
            None,
            marks=pytest.mark.extended,
        ),
    ],
)
def test_each_of_several_calls_is_recomputed_as_it_ran(layout, options, is_reentrant):
    def scenario(run):
        fabric, model = launched(run, options), causal("llama")
        net = (model if is_reentrant is None else recomputed(model, use_reentrant=is_reentrant)).net
        model, optimizer = fabric.setup(net, sgd(net))
        for batch in rows(18).chunk(3):
            unpadded = batch[:2].index_fill(1, torch.tensor([0]), LENGTH)
            parts = unpadded, *batch.chunk(2)
            fabric.backward(sum(model(**inputs(part)).loss for part in parts))
            optimizer.step()
            optimizer.zero_grad()
        return weights_of(net)

    assert_matches_reference(layout, scenario)
