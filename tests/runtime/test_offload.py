"""`activation_offload=True` frees the device's memory, and changes no result."""

import contextlib
import gc
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from lightning_sharded.demos.llama import Llama
from lightning_sharded.runtime.options import offload
from tests.families import Supervised, tiny_config, with_lora
from tests.harness import (
    assert_close,
    assert_identical,
    assert_matches_reference,
    assert_refused,
    in_tiers,
    launch,
    reference,
    warnings_of,
    whole,
)
from tests.integrations.test_fabric import launched
from tests.parallel.test_padding import inputs, rows
from tests.runtime.test_options import compiles

OFFLOAD = {"activation_offload": True}
RECOMPUTE = OFFLOAD | {"activation_checkpointing": True}
WIDTH, VOCABULARY = 32, 39


def causal(family="llama", inputs=inputs, **options):
    torch.manual_seed(0)
    config = tiny_config(family, num_hidden_layers=4, use_cache=False, **options)
    return Supervised(transformers.AutoModelForCausalLM.from_config(config), inputs)


class TwoCalls(Supervised):
    """As in preference tuning, two masks are at work before one backward pass."""

    def loss(self, batch):
        return super().loss(batch) + super().loss(batch.flip(1))


def llama(layers=4):
    torch.manual_seed(0)
    return Llama(VOCABULARY, WIDTH, layers, heads=4)


def ids(run, tokens, samples=1):
    seeded = torch.Generator().manual_seed(tokens)
    return torch.randint(VOCABULARY, (samples, tokens), generator=seeded).to(run.device)


def loss_of(model, batch):
    return F.cross_entropy(model(batch).flatten(0, 1), batch.flatten())


def gradients(model):
    found = {name: whole(p.grad) for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return found


def set_up(run, net, options):
    fabric = launched(run, options)
    return fabric, fabric.setup(net)


CASES = {
    "alone": ("2x2", OFFLOAD),
    "recomputed": ("2x1", RECOMPUTE | {"resident_bytes": 0}),
    "sequence": ("1x2", RECOMPUTE | {"sequence_parallel": True}),
    "context": ("1x1c2", RECOMPUTE),
    "one rank": ("1x1", RECOMPUTE),
}


@pytest.mark.also_simulated
@pytest.mark.both_engines
@pytest.mark.parametrize("case", in_tiers(CASES, quick=1, in_ci=4))
def test_training_gives_one_devices_numbers(case):
    layout, strategy = CASES[case]

    def scenario(run):
        models = causal(), with_lora(causal("qwen3"), target_modules=["q_proj", "up_proj"])
        return [run.fit(model, rows(24), strategy=strategy) for model in models]

    assert_matches_reference(layout, scenario)


@pytest.mark.extended
@pytest.mark.also_simulated
def test_a_part_of_each_block_may_be_recomputed():
    strategy = OFFLOAD | {"activation_checkpointing": "net.model.layers.*.mlp"}
    assert_matches_reference("1x1", lambda run: run.fit(causal(), rows(24), strategy=strategy))


@pytest.mark.extended
@pytest.mark.also_simulated
def test_dropout_and_mixed_precision_give_the_same_bits_as_without_it():
    def scenario(run):
        def fit(**strategy):
            model = causal("gpt2", num_key_value_heads=4)
            for layer in model.modules():
                if isinstance(layer, nn.Dropout):
                    layer.p = 0.2
            return run.fit(model.train(), rows(24), strategy=strategy, precision="bf16-mixed")

        assert_identical(fit(**OFFLOAD), fit())
        assert_identical(fit(**RECOMPUTE), fit(activation_checkpointing=True))

    launch("2x1", scenario)


@pytest.mark.extended
def test_a_recomputation_skips_the_padding_of_its_own_call():
    def scenario(run):
        model = TwoCalls(causal().net, inputs)
        return run.fit(model, rows(36), strategy=RECOMPUTE | {"skip_padding": True})

    assert_matches_reference("2x1", scenario)


@compiles
@pytest.mark.extended
@pytest.mark.parametrize("strategy", [OFFLOAD, RECOMPUTE], ids=["alone", "recomputed"])
def test_compiled_blocks_give_one_devices_numbers(strategy):
    def scenario(run):
        torch.compiler.set_stance(force_backend="aot_eager")
        return run.fit(causal(), rows(36), strategy=strategy | {"compile": True})

    assert_matches_reference("2x1", scenario)


class Cubed(torch.autograd.Function):
    """Under tensor parallelism it saves a split activation."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


class Layer(nn.Module):
    def __init__(self, act):
        super().__init__()
        self.up, self.down, self.act = nn.Linear(WIDTH, 48), nn.Linear(48, WIDTH), act

    def forward(self, x):
        return self.down(self.act(self.up(x)))


class Residual(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(WIDTH), mlp

    def forward(self, x):
        return x + self.mlp(self.norm(x))


def negated(x):
    return -x if x.is_floating_point() else x


def stack(*layers):
    blocks = nn.Sequential(*map(Residual, layers))
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), blocks, nn.Linear(WIDTH, VOCABULARY))


@pytest.mark.also_simulated
@pytest.mark.slow_path("gathers its split activations")
@pytest.mark.parametrize("case", in_tiers(["recomputed", "alone"], quick=1))
def test_a_kept_graph_a_second_derivative_and_the_users_hooks(case):
    def scenario(run):
        net = stack(*[Layer(act) for act in (torch.tanh, Cubed.apply, F.gelu, torch.sigmoid)])
        fabric, model = set_up(run, net, CASES[case][1])
        batch, found = ids(run, 40), []

        loss = loss_of(model, batch)
        fabric.backward(loss, retain_graph=True)
        fabric.backward(loss)
        found.append(gradients(model))

        embedded = net[0](batch)
        (slope,) = torch.autograd.grad(net[1](embedded).sin().mean(), embedded, create_graph=True)
        fabric.backward(100 * slope.square().sum())
        found.append(gradients(model))

        # These give the right result only if each tensor passes through both.
        for hooks in ((negated, negated), (lambda x: [negated(x)], lambda x: negated(x[0]))):
            with torch.autograd.graph.saved_tensors_hooks(*hooks):
                loss = loss_of(model, batch)
            fabric.backward(loss)
            found.append(gradients(model))
        return found

    assert_matches_reference("1x2" if case == "alone" else "1x1", scenario)


def test_a_write_to_a_saved_tensor_raises_as_on_one_device():
    def scenario(run):
        overwriting = Layer(lambda x: x.sigmoid().mul_(2))
        fabric, model = set_up(run, stack(overwriting, Layer(F.gelu), Layer(F.gelu)), OFFLOAD)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            fabric.backward(loss_of(model, ids(run, 40)))
        model = fabric.setup(net := llama())
        loss = loss_of(model, ids(run, 40))
        with torch.no_grad():
            net.layers[1].attention.wq.weight.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            fabric.backward(loss)

    reference(scenario)
    launch("1x1", scenario)


@pytest.mark.extended
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_it_warns_of_a_checkpoint_around_a_block(is_reentrant):
    def scenario(run):
        set_up(run, net := llama(), OFFLOAD)
        hidden = net.tok_embeddings(ids(run, 40))
        return warnings_of(partial(checkpoint, net.layers[0], hidden, use_reentrant=is_reentrant))

    assert any("a model's own checkpointing" in text for text in launch("1x1", scenario)[0])


@pytest.mark.extended
@pytest.mark.slow_path("a model's own checkpointing")  # Older releases put it around the block.
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_hugging_faces_own_checkpointing_gives_one_devices_numbers(is_reentrant):
    def scenario(run):
        model = TwoCalls(causal().net, inputs).train()
        model.net.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        return run.fit(model, rows(36), strategy=OFFLOAD | {"skip_padding": True})

    assert_matches_reference("1x1", scenario)


def test_a_model_with_no_blocks_is_refused():
    def scenario(run):
        run.fit(Supervised(Layer(F.gelu), inputs), rows(12), strategy=OFFLOAD)

    assert_refused("1x1", scenario, "activation_offload=True found no blocks")


# What only a device can show.


class CopiesToHost(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.copy_.default and args[0].is_cpu and not args[1].is_cpu:
            self.sizes.append(args[0].nbytes)
        return func(*args, **(kwargs or {}))


@pytest.mark.extended
@pytest.mark.needs_device
@pytest.mark.parametrize("case", ["recomputed", "sequence", "context"])
def test_more_blocks_keep_no_more_on_the_device(case):
    layout, strategy = CASES[case]

    def scenario(run):
        allocated, kept = torch.get_device_module(run.device).memory_allocated, []
        for layers in (4, 7):
            fabric, model = set_up(run, llama(layers), strategy | {"resident_bytes": 0})
            batch = ids(run, 64, samples=4)
            fabric.backward(loss_of(model, batch))
            before = allocated()
            loss = loss_of(model, batch)
            kept.append(allocated() - before)
            fabric.backward(loss, retain_graph=True)
            kept.append(allocated() - before)
            del loss
        return kept

    one_input = 4 * 64 * WIDTH * 4 // 2
    for few, few_after, many, many_after in launch(layout, scenario):
        assert many - few < one_input
        assert many_after - few_after < one_input


@pytest.mark.extended
@pytest.mark.needs_device
@pytest.mark.parametrize(
    ("layout", "engine"),
    [("2x1", "fsdp2"), ("2x1", "zero3"), ("1x1", "fsdp2")],
    indirect=["engine"],
)
def test_no_weight_is_copied_or_kept(layout):
    def scenario(run):
        allocated = torch.get_device_module(run.device).memory_allocated
        net = Llama(VOCABULARY, 128, layers=4, heads=4)
        net.layers[0].attention.requires_grad_(False)
        fabric, model = set_up(run, net, OFFLOAD | {"resident_bytes": 0})
        batch, cast_weight = ids(run, 5), 128 * 128 * 2
        for is_mixed in (True, False):
            fabric.backward(loss_of(model, batch))
            before = allocated()
            with (
                CopiesToHost() as copies,
                torch.autocast(run.device.type, torch.bfloat16, is_mixed),
            ):
                loss = loss_of(model, batch)
            assert len(copies.sizes) > 10
            assert max(copies.sizes) < cast_weight
            kept = allocated() - before
            fabric.backward(loss)
        assert kept < 2 * 13 * 128 * 128 * 4  # the weights of two blocks

    launch(layout, scenario)


@pytest.mark.extended
@pytest.mark.simulated
def test_the_host_waits_for_no_copy_and_keeps_none():
    def scenario(run):
        from tests.simulated import device

        def pinned():
            torch.sim.synchronize()
            return device.native.pinned_blocks()

        def fail(*_):
            raise ZeroDivisionError

        fabric, model = set_up(run, net := llama(), OFFLOAD)
        batch = ids(run, 40)
        fabric.backward(loss_of(model, batch))
        gc.disable()
        before = pinned(), torch.sim.memory_allocated()
        with device.host_waits() as waits:
            fabric.backward(loss_of(model, batch))
        assert offload.__file__ not in {call.filename for _, calls in waits for call in calls}
        loss = loss_of(model, batch)
        assert pinned() > before[0]
        del loss
        loss_of(model, batch)  # Its graph goes while copies run.
        layer = net.layers[2].ffn_norm
        for register in (layer.register_forward_hook, layer.register_full_backward_hook):
            with register(fail), contextlib.suppress(ZeroDivisionError):
                fabric.backward(loss_of(model, batch))
        fabric.backward(loss_of(model, batch))
        assert (pinned(), torch.sim.memory_allocated()) == before

    launch("1x1", scenario)


@pytest.mark.extended
@pytest.mark.simulated
@pytest.mark.parametrize("wait", ["wait_before_copy", "wait_before_read", "wait_before_release"])
def test_each_wait_is_needed(wait, monkeypatch):
    def scenario(run):
        fabric, model = set_up(run, llama(), OFFLOAD)
        fabric.backward(loss_of(model, ids(run, 40)))

    monkeypatch.setattr(offload._Memory, wait, lambda self: None)
    race = "reused memory before" if wait == "wait_before_release" else "did not wait for"
    assert_refused("1x1", scenario, race)


# Tiles.


class LongestProduct(TorchDispatchMode):
    """The most rows of any product that widens a token, as a feed-forward layer's first does."""

    rows = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_product = func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm)
        if is_product and args[-1].shape in ((WIDTH, 48), (WIDTH, 24)):
            self.rows = max(self.rows, len(args[-2]))
        return func(*args, **(kwargs or {}))


def unpadded(batch):
    return {"input_ids": batch, "labels": batch}


def padded_at_the_end(batch):
    mask = torch.arange(batch.shape[1], device=batch.device).expand_as(batch) < 1600
    labels = batch.masked_fill(~mask, -100)
    return {"input_ids": batch, "attention_mask": mask.long(), "labels": labels}


TILED = {
    "context": ("1x1c2", {}, unpadded, 515),
    "sequence": ("1x2", {"sequence_parallel": True}, unpadded, 1029),
    "padding": ("2x1", {"skip_padding": True, "resident_bytes": 0}, padded_at_the_end, 534),
    "tensor": ("1x2", {}, unpadded, 515),
    "context and tensor": ("1x2c2", {}, unpadded, 515),
    "one rank": ("1x1", {}, unpadded, 515),
}


@pytest.mark.parametrize("case", in_tiers(TILED, quick=1, in_ci=3))
def test_long_rows_go_through_feed_forward_layers_in_tiles(case):
    layout, strategy, inputs, longest_tile = TILED[case]

    def scenario(run):
        config = tiny_config("llama", num_hidden_layers=3, use_cache=False)
        net = transformers.AutoModelForCausalLM.from_config(config)
        fabric = launched(run, RECOMPUTE | strategy)
        model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), 0.1))
        for _ in range(2):  # skip_padding starts with the second.
            with LongestProduct() as product:
                loss = model(**inputs(ids(run, 2051))).loss
            fabric.backward(loss)
            optimizer.step()
            found = gradients(model)
        assert product.rows == 2051 if run.layout is None else product.rows <= longest_tile
        return found

    assert_matches_reference(layout, scenario)


@pytest.mark.extended
@pytest.mark.also_simulated
@pytest.mark.parametrize("engine", ["fsdp2", "zero3"], indirect=True)
def test_ranks_may_have_different_numbers_of_tiles():
    def scenario(run):
        options = RECOMPUTE | {"resident_bytes": 0, "loss_weight": False}
        fabric, model = set_up(run, stack(*[Layer(F.gelu) for _ in range(4)]), options)
        lengths = [1600, 100] if run.layout is None else [(1600, 100)[run.rank]]
        losses = [loss_of(model, ids(run, length)) for length in lengths]
        fabric.backward(sum(losses) / len(losses))
        return gradients(model)

    assert_matches_reference("2x1", scenario)


@pytest.mark.extended
@pytest.mark.parametrize("family", ["gpt2", "gemma2", "phi3", "gpt_neox", "mixtral"])
def test_other_families_give_one_devices_numbers_on_several_long_rows(family):
    def scenario(run):
        net = causal(family, max_position_embeddings=1100, num_key_value_heads=4).net
        fabric, model = set_up(run, net, RECOMPUTE)
        fabric.backward(model(**unpadded(ids(run, 1100, samples=2))).loss)
        return gradients(model)

    assert_matches_reference("1x1", scenario)


class Storing(Layer):
    def forward(self, x):
        self.hidden = self.up(x)
        return self.down(self.hidden)


SEEN = []


class Collecting(Layer):
    def forward(self, x):
        SEEN.append(hidden := self.up(x))
        return self.down(hidden)


@pytest.mark.also_simulated
def test_only_layers_that_treat_each_token_alone_are_tiled():
    untiled = [
        lambda x: x.cumsum(1) / 100,
        lambda x: x - x.mean(1, keepdim=True),
        lambda x: x * 1000 / x.shape[1],
        lambda x: x * torch.rand(()).item(),
        partial(F.dropout, p=0.3),
        nn.Dropout(0.3),
    ]

    def scenario(run):
        fabric, found = launched(run, RECOMPUTE), []
        tiled = [Layer(nn.Sequential(nn.GELU(), nn.Dropout(0.0))), Layer(F.silu)]
        for layer in [*tiled, Storing(None), Collecting(None), *map(Layer, untiled)]:
            model = fabric.setup(stack(layer))
            torch.manual_seed(1)
            with LongestProduct() as product:
                loss = loss_of(model, ids(run, 1024))
            fabric.backward(loss)
            assert product.rows == (512 if run.layout and layer in tiled else 1024)
            found.append(gradients(model))
        return found, whole(SEEN[0])

    assert_close(launch("1x1", scenario)[0], reference(scenario))
