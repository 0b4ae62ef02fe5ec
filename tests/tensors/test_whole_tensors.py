"""What libraries do with parameters. tests/programs has what users' own code does."""

import ctypes
import gc
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.tensor import DTensor, Shard
from torch.nn.utils import parametrize
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.quantization import Float8WeightOnlyConfig, quantize_

from tests.families import CausalLM, GroupedFusedAttention, tiny, with_lora
from tests.harness import (
    assert_identical,
    assert_matches_reference,
    assert_refused,
    launch,
    warnings_of,
    weights_of,
    whole,
)
from tests.models import MLP, WIDTH, Language, Regression, cross_entropy, tokens, vectors
from tests.programs.idioms import Product
from tests.programs.optimizers import LARS, OPTIMIZERS

pytestmark = pytest.mark.both_engines


@pytest.mark.also_simulated
def test_peft_merges_its_adapter_and_turns_it_off_inside_a_step():
    class Preference(CausalLM):
        def training_step(self, batch, batch_idx):
            policy = self.net(batch[:, :-1]).logits
            with torch.no_grad(), self.net.disable_adapter():
                reference = self.net(batch[:, :-1]).logits
            return cross_entropy(policy, batch) + (policy - reference).square().mean()

        def on_validation_start(self):
            self.net.merge_adapter()

        def on_validation_end(self):
            self.net.unmerge_adapter()

    def scenario(run):
        model = Preference(net=with_lora(tiny("llama")).net)
        return run.fit(model, tokens(36), tokens(12), val_check_interval=2)

    found = assert_matches_reference("2x2", scenario)
    assert [len(grads) for grads in found["grads"]] == [2 * 7 * 2] * 3


def test_optimizer_of_parameters_that_are_distinct_by_address():
    def optimizer(model):
        named = model.named_parameters(remove_duplicate=False)
        return optim.SGD(list({p.data_ptr(): p for _, p in named}.values()), 0.1)

    found = assert_matches_reference("2x1", lambda run: run.fit(Language(optimizer), tokens(24)))
    assert found["grads"][0].keys() == dict(Language().named_parameters()).keys()


@pytest.mark.parametrize("layout", ["1x2", "2x2"])
def test_torchs_state_dicts_keep_the_rows_of_fused_weights_in_order(layout):
    def scenario(run):
        full = StateDictOptions(full_state_dict=True)
        gpt2 = tiny("gpt2", num_key_value_heads=4, vocab_size=40)
        for model in (gpt2, Language(attn=partial(GroupedFusedAttention, 2))):
            expected = run.fit(model, tokens(12))["weights"]
            assert_identical(dict(get_model_state_dict(model, options=full)), expected)
            dcp.save(model.state_dict(), checkpoint_id=type(model).__name__)
            for parameter in model.parameters():
                parameter.data.zero_()
            dcp.load(model.state_dict(), checkpoint_id=type(model).__name__)
            assert_identical(weights_of(model), expected)
            plain = {name: torch.empty_like(value) for name, value in expected.items()}
            dcp.load(plain, checkpoint_id=type(model).__name__)
            assert_identical(plain, expected)
        doubled = {name: 2 * value for name, value in weights_of(gpt2).items()}
        set_model_state_dict(gpt2, dict(doubled), options=full)
        assert_identical(weights_of(gpt2), doubled)
        fused = gpt2.net.transformer.h[0].attn.c_attn.weight.detach()
        assert fused.placements[1] != Shard(1)
        placed = fused.device_mesh, fused.placements
        again = DTensor.from_local(
            fused.to_local(), *placed, shape=fused.shape, stride=fused.stride()
        )
        assert_identical(again.full_tensor(), whole(fused))

    launch(layout, scenario)


def test_kernel_that_takes_a_pointer_and_a_fused_head_under_autocast():
    class ByPointer(Product):
        @staticmethod
        def forward(ctx, x, weight):
            copy = torch.empty(weight.shape)
            ctypes.memmove(copy.data_ptr(), weight.data_ptr(), copy.nbytes)
            ctx.save_for_backward(x, weight)
            return x @ copy.t()

    class Fused(Language):
        def training_step(self, batch, batch_idx):
            x = self.net.layers[0](self.net.embed(batch[:, :-1]))
            with torch.autocast("cpu", enabled=False):
                logits = ByPointer.apply(x.float(), self.net.head.weight)
            return cross_entropy(logits + self.net.head(x), batch)

    for precision, tolerance in (("32-true", 1e-5), ("bf16-mixed", 3e-2)):

        def scenario(run, precision=precision):
            return run.fit(Fused(tied=False), tokens(24), precision=precision)

        assert_matches_reference("2x2", scenario, tolerance, accelerator="cpu")


def test_update_from_autograd_grad_and_second_derivatives():
    class ByHand(Language):
        def training_step(self, batch, batch_idx):
            parameters = list(self.parameters())
            loss = self.loss(batch) + self.net.embed.weight.square().mean()
            if self.penalizes:
                grads = torch.autograd.grad(loss, parameters, create_graph=True)
                loss = loss + 0.1 * sum(grad.square().sum() for grad in grads)
            for parameter, grad in zip(
                parameters, torch.autograd.grad(loss, parameters), strict=True
            ):
                if batch_idx:
                    parameter.grad = 0.5 * grad
                else:
                    parameter.data.sub_(grad, alpha=0.05)
            self.optimizers().step()

    def scenario(run, penalizes):
        model = ByHand()
        model.automatic_optimization, model.penalizes = False, penalizes
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            return run.fit(model, tokens(24))

    assert_matches_reference("2x1", partial(scenario, penalizes=False))
    assert_matches_reference("1x2", partial(scenario, penalizes=True))


def test_collectives_on_gradients_as_written_for_ddp():
    class Averages(Language):
        def on_after_backward(self):
            for parameter in self.net.layers[0].parameters() if dist.is_initialized() else ():
                dist.all_reduce(parameter.grad.data)
                parameter.grad /= dist.get_world_size()
                dist.broadcast(parameter.data, 0)

    assert_matches_reference("2x1", lambda run: run.fit(Averages(), tokens(24)))


def test_vocabulary_that_grows_in_mid_run():
    def scenario(run):
        model = tiny("llama")
        first = run.fit(model, tokens(12))
        model.net.resize_token_embeddings(45, mean_resizing=False)
        return first, run.fit(model, tokens(24, vocabulary=45))

    found = assert_matches_reference("2x2", scenario)
    assert found[1]["weights"]["net.model.embed_tokens.weight"].shape == (45, 32)


def test_weights_under_inference_mode_and_in_logs():
    class Logs(Language):
        def validation_step(self, batch, batch_idx):
            self.log("val_temperature", self.temperature, sync_dist=True)
            with torch.inference_mode():
                weight = self.net.layers[0].mlp.up_proj.weight
                found = weight.reshape(-1)[3:].contiguous().to(torch.float64).norm()
                self.log("val_weight", found + weight.T.softmax(0).sum() + self(batch).mean() * 0)

    assert_matches_reference("2x2", lambda run: run.fit(Logs(), tokens(24), tokens(12)))


def test_copies_and_optimizer_state_stay_sharded():
    def held(tensor):
        return tensor.to_local().numel() / tensor.numel()

    def scenario(run):
        shares = []
        for make in (OPTIMIZERS["muon"], OPTIMIZERS["lion"], lambda m: LARS(m.parameters())):
            run.fit(model := Language(make), tokens(24))
            weight = model.net.layers[0].attn.q_proj.weight
            shares += map(held, run.last_trainer.optimizers[0].state[weight].values())
        average = torch.zeros_like(weight).lerp_(weight.detach(), 0.5)
        weight.data = weight.data * 2
        return [*shares, held(average), held(weight)]

    assert launch("2x2", scenario) == [[0.25] * 5] * 4


@pytest.mark.one_engine_will_do
def test_model_is_freed():
    def scenario(run):
        model = Language()
        alive = weakref.ref(model)
        model.on_before_backward = lambda _: alive().net.embed.weight.sum().backward()
        run.fit(model, tokens(24))
        shard = weakref.ref(model.net.embed.weight.detach().to_local())
        del model, run.last_trainer
        for _ in range(3):
            gc.collect()
        return shard() is None

    assert launch("2x2", scenario) == [True] * 4


@pytest.mark.also_simulated
def test_float8_parameters_stay_whole_and_train():
    def make():
        net = nn.Sequential(*(nn.Linear(*sizes) for sizes in ((WIDTH, 32), (32, 32), (32, 32))))
        net.extend([nn.Linear(32, WIDTH), MLP()])
        quantize_(net[1], Float8WeightOnlyConfig())
        config = Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=True)
        net[2] = convert_to_float8_training(net[2], config=config)
        return Regression(
            net, lambda m: optim.SGD([p for p in m.parameters() if p.requires_grad], 0.1)
        )

    def scenario(run):
        losses, path = [], f"{run.layout}.ckpt"
        # Stock Lightning cannot load these tensors.
        for epochs, start in ((1, None), (2, path)) if run.layout else [(2, None)]:
            model = make()
            model.on_before_backward = lambda loss, m=model: losses.append(
                m.all_gather(loss).mean()
            )
            trainer = run.trainer(max_epochs=epochs)
            fit = partial(trainer.fit, model, run.loader(vectors(24)), ckpt_path=start)
            messages = warnings_of(fit)
            assert any("stay whole" in m for m in messages) == bool(run.layout and not run.rank)
            trainer.save_checkpoint(path)
        return losses

    assert_matches_reference("1x2", scenario)
    # The scale of an activation is taken over each rank's own batch.
    assert_matches_reference("2x1", scenario, 1e-2)


@pytest.mark.one_engine_will_do
def test_change_of_shape_in_place_is_refused():
    class Transposes(Language):
        def on_train_batch_end(self, *_):
            self.net.embed.weight.data.t_()

    assert_refused("2x1", lambda run: run.fit(Transposes(), tokens()), "weight.data.t()")


def test_parametrization_that_is_made_permanent():
    class Doubled(nn.Module):
        def forward(self, weight):
            return 2 * weight

    def scenario(run):
        model = Language()
        layer = model.net.layers[0].mlp.up_proj
        parametrize.register_parametrization(layer, "weight", Doubled())
        record = run.fit(model, tokens(24))
        parametrize.remove_parametrizations(layer, "weight")
        return record, whole(layer.weight), whole(model(tokens(2).to(model.device)))

    assert_matches_reference("2x1", scenario)
