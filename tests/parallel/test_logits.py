"""Logits that are never built give one device's numbers, whatever is done with them."""

import copy
import io
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, LightningModule
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM

from lightning_sharded.parallel.logits import heads, recipe
from tests.harness import (
    LAYOUTS,
    CollectiveLog,
    assert_close,
    assert_matches_reference,
    count,
    in_tiers,
    launch,
    reference,
    weights_of,
    whole,
)
from tests.integrations.test_fabric import launched
from tests.models import VOCABULARY, Language, Net, sgd, tokens

aten = torch.ops.aten


@pytest.fixture
def _small_logits_too(monkeypatch):
    """The tiny models then get stand-ins and several chunks, as large ones do."""
    monkeypatch.setattr(heads, "LEAST_LOGITS", 0)
    monkeypatch.setattr(recipe, "LEAST_CHUNK_ROWS", 8)


class Largest(TorchDispatchMode):
    """The most rows that any tensor with values has had, among those as wide as the vocabulary."""

    def __init__(self, vocabulary=VOCABULARY):
        super().__init__()
        self.vocabulary, self.rows, self.flops = vocabulary, 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket in (aten.mm, aten.addmm, aten.addmm_):
            self.flops += 2 * args[-2].numel() * args[-1].shape[1]
        for tensor in tree_leaves(result):
            is_real = type(tensor) is torch.Tensor and not tensor.is_meta and any(tensor.stride())
            if is_real and tensor.is_floating_point() and not func.is_view:
                if tensor.shape[-1:] == (self.vocabulary,):
                    self.rows = max(self.rows, tensor.numel() // self.vocabulary)
        return result


class Watching(Callback):
    def __init__(self, mode):
        self.mode = mode

    def on_train_batch_start(self, *_):
        self.mode.__enter__()

    def on_train_batch_end(self, *_):
        self.mode.__exit__(None, None, None)

    on_validation_batch_start, on_validation_batch_end = on_train_batch_start, on_train_batch_end


def masked(target):
    return target.masked_fill(target < 15, -100)


def flat_loss(logits, target, **options):
    return F.cross_entropy(logits.flatten(0, 1), target.flatten(), **options)


def by_sample(logits, target):
    picked = logits.gather(-1, target[..., None]).squeeze(-1)
    return (torch.stack([row.logsumexp(-1) for row in logits]) - picked).mean()


def preferences(logits, target):
    scores = (logits / 0.7).log_softmax(-1).gather(2, target.unsqueeze(2)).squeeze(2)
    return -F.logsigmoid((scores * (target > 15)).sum(1) + 30).mean()


CLASS_WEIGHTS = torch.linspace(0.5, 2, VOCABULARY)
CHUNKED = {
    "ignored labels": lambda z, y: flat_loss(z.float(), masked(y)),
    "no label at all": lambda z, y: flat_loss(z, y * 0 - 100, reduction="sum") + flat_loss(z, y),
    "a shift": lambda z, y: F.cross_entropy(
        z[..., :-1, :].contiguous().view(-1, VOCABULARY), masked(y)[:, 1:].reshape(-1)
    ),
    "classes second": lambda z, y: F.cross_entropy(z.transpose(1, 2), y, label_smoothing=0.2),
    "a soft cap": lambda z, y: flat_loss(3 * torch.tanh(z / 3), masked(y)),
    "a scalar tensor": lambda z, y: flat_loss(torch.tensor(0.7) * z.tanh(), y),
    "double": lambda z, y: flat_loss(z.to(torch.float64) * -0.5, y).float(),
    "class weights": lambda z, y: flat_loss(z, masked(y), weight=CLASS_WEIGHTS.to(z.device)),
    "no reduction": lambda z, y: flat_loss(z, masked(y), reduction="none").square().mean(),
    "a mask": lambda z, y: F.cross_entropy(z[y > 4], y[y > 4]),
    "nll_loss": lambda z, y: F.nll_loss(F.log_softmax(z, -1).permute(0, 2, 1), masked(y)),
    "a z-loss": lambda z, y: flat_loss(z, y) + 0.1 * z.logsumexp(-1, keepdim=True).square().mean(),
    "an accuracy": lambda z, y: flat_loss(z, y) + (z.detach().argmax(-1) == y).float().mean(),
    "pieces": lambda z, y: sum(map(flat_loss, z.chunk(2, 1), y.chunk(2, 1))),
    "by sample": by_sample,
    "preferences": preferences,
}


class InPlace(torch.autograd.Function):
    """As a fused loss does, it overwrites the logits with their gradient."""

    @staticmethod
    def forward(ctx, logits, target):
        loss = F.cross_entropy(logits, target)
        logits.data.copy_((logits.softmax(-1) - F.one_hot(target, VOCABULARY)) / len(target))
        ctx.save_for_backward(logits.detach())
        return loss

    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0] * grad, None


def written(logits, target):
    flat, earlier = logits.flatten(0, 1), flat_loss(logits, target)
    logits[:, 2][:, 5] = 0.3
    return earlier + F.cross_entropy(flat, target.flatten())


def late_hook(logits, target):
    view = logits[:, 1:]
    loss = flat_loss(view * 2, target[:, 1:]) + view.sin().mean() + flat_loss(logits, target)
    view.register_hook(lambda grad: grad + grad.roll(1, -1))
    return loss


def slope(logits, target):
    normalized = logits.log_softmax(-1)
    loss = F.nll_loss(normalized.flatten(0, 1), target.flatten())
    found = torch.autograd.grad(loss, [logits, normalized], retain_graph=True)
    return loss + len(target) * (sum(found) * logits).square().sum()


def penalty(logits, target):
    loss = flat_loss(torch.tanh(logits), target, reduction="sum")
    (found,) = torch.autograd.grad(loss, logits, create_graph=True)
    return (loss + found.square().sum()) / target.numel()


def saved(logits, target):
    torch.save(logits.detach(), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))
    return flat_loss(logits + loaded * copy.deepcopy(logits.detach()), target)


def first_built_in_inference_mode(logits, target):
    with torch.inference_mode():
        logits.detach().topk(3), logits.amax()
    return flat_loss(logits, target)


def written_through_an_alias(logits, target):
    kept = logits[:, 1:].detach()
    logits.detach()[:, 2] = 0.5
    loss = flat_loss(logits, target)
    logits.mul_(2)
    return loss + (kept * logits[:, 1:]).mean()


def scripted(logits, target):
    if "scripted" not in vars(scripted):
        source = "def f(z):\n    z[:, :, 0] = -3.0\n    return z.mean()\n"
        scripted.scripted = torch.jit.CompilationUnit(source).f
    return scripted.scripted(logits) + flat_loss(logits, target)


def assigned(logits, target):
    (other := torch.empty(0)).data = logits.detach()
    return flat_loss(logits * other * nn.Parameter(logits.detach().clone()), target)


BUILT = {
    "inference mode": first_built_in_inference_mode,
    "an alias": written_through_an_alias,
    "TorchScript": scripted,
    "assigned": assigned,
    "vmap": lambda z, y: torch.vmap(lambda k: (z * k).sin().mean())(torch.tensor([1.0, 2])).sum(),
    "soft labels": lambda z, y: F.cross_entropy(z[:, 0], F.one_hot(y[:, 0], VOCABULARY).float()),
    "distillation": lambda z, y: flat_loss(z, y) + ((z / 2).log_softmax(-1) * z.cos()).mean(),
    "some classes": lambda z, y: flat_loss(z[..., :20], y % 20),
    "a cap and more": lambda z, y: (3 * torch.tanh(z / 3)).amax(-1).mean(),
    "a custom Function": lambda z, y: InPlace.apply(z.view(-1, VOCABULARY), y.flatten()),
    "a recomputed loss": lambda z, y: checkpoint(flat_loss, z, y, use_reentrant=False),
    "a reentrant one": lambda z, y: checkpoint(flat_loss, z * 2, y, use_reentrant=True),
    "a scale in place": lambda z, y: flat_loss(z.div_(2), y),
    "a write": written,
    "a late hook": late_hook,
    "autograd.grad": slope,
    "a second derivative": penalty,
    "saved and copied": saved,
}


class Uses(Language):
    def __init__(self, use, bias=False):
        net = Net(layers=1, tied=not bias)
        net.head = nn.Linear(24, VOCABULARY) if bias else net.head
        super().__init__(net=net)
        self.use = use

    def loss(self, batch):
        return self.use(self(batch[:, :-1]), batch[:, 1:])  # after a learnt temperature


def fit_each(run, uses, is_chunked, **strategy):
    records = {}
    for index, (name, use) in enumerate(uses.items()):
        torch.manual_seed(0)
        largest, model = Largest(), Uses(use, bias=index % 2)
        watching = [Watching(largest)] if run.layout and is_chunked else []
        records[name] = run.fit(model, tokens(24), callbacks=watching, strategy=strategy)
        del records[name]["losses"]
        assert largest.rows <= 8, name
    return records


@pytest.mark.usefixtures("_small_logits_too")
@pytest.mark.parametrize(("layout", "splits"), [("1x1", False), ("2x2", False), ("1x2", True)])
def test_losses_that_need_no_logits(layout, splits):
    assert_matches_reference(layout, lambda run: fit_each(run, CHUNKED, True, split_logits=splits))


@pytest.mark.usefixtures("_small_logits_too")
@pytest.mark.slow_path("split_logits=True saves nothing")
@pytest.mark.parametrize(("layout", "splits"), [("1x1", False), ("1x2", False), ("1x2", True)])
def test_any_other_use_is_right(layout, splits):
    assert_matches_reference(layout, lambda run: fit_each(run, BUILT, False, split_logits=splits))


@pytest.mark.usefixtures("_small_logits_too")
@pytest.mark.slow_path("gathers the tokens")
@pytest.mark.parametrize("layout", in_tiers(["1x1c2", "1x2c2"], quick=1))
def test_logits_that_are_split_by_token(layout):
    names = "ignored labels", "classes second", "a soft cap", "no reduction"

    def scenario(run):
        chunked = fit_each(run, {name: CHUNKED[name] for name in names}, True)
        largest, model = Largest(), Tuning()
        record = run.fit(model, tokens(24), callbacks=[Watching(largest)] if run.layout else [])
        assert largest.rows <= 8
        return chunked, record, fit_each(run, CHUNKED | BUILT, False)

    assert_matches_reference(layout, scenario)


def random_step(rng, logits, target):
    """Both keep the shape (samples, tokens), and the logits their classes last."""
    if rng.random() < 0.5:
        cut = rng.choice([slice(1, None), slice(None, None, 2), slice(None)])
        choices = [
            lambda x: x[:, cut],
            lambda x: x.transpose(0, 1),
            lambda x: x.flatten(0, 1)[None],
            lambda x: x[torch.tensor([0, -1, 0])],
            lambda x: x.unsqueeze(1).squeeze(1),
            lambda x: x.split(3, 1)[0],
        ]
        change = rng.choice(choices) if min(target.shape) > 1 else choices[1]
        return change(logits), change(target)
    changes = [
        *(torch.tanh, torch.clone, torch.Tensor.contiguous, torch.Tensor.double, torch.cos),
        *(lambda x: x * 1.5, lambda x: x / 2, lambda x: x.log_softmax(-1), lambda x: x + x),
    ]
    return rng.choice(changes)(logits), target


def random_loss(seed, logits, target):
    rng, made, loss = random.Random(seed), [(logits, target)], 0
    for _ in range(6):
        made.append(random_step(rng, *rng.choice(made)))
        logits, target = rng.choice(made)
        if rng.random() < 0.1:
            logits.register_hook(lambda grad: None if grad is None else grad * 1.5)
        use = rng.choice(
            [flat_loss, flat_loss, by_sample, preferences, lambda z, _: z.sin().mean()]
        )
        loss = loss + use(*rng.choice(made)).float()
    return loss


@pytest.mark.usefixtures("_small_logits_too")
@pytest.mark.parametrize("layout", ["1x1", "1x2"])
def test_random_chains_of_operations(layout):
    class Random(Uses):
        def training_step(self, batch, batch_idx):
            return random_loss(batch_idx, self.net(batch[:, :-1]), batch[:, 1:])

    def scenario(run):
        model = Random(None, bias=True)
        model.make_optimizer = lambda model: torch.optim.SGD(model.parameters(), lr=1e-3)
        return run.fit(model, tokens(12 * 80))

    assert_matches_reference(layout, scenario)


class Tuning(LightningModule):
    def __init__(self, family="llama", vocabulary=VOCABULARY, adapted=(), **options):
        super().__init__()
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 4}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0}
        config = AutoConfig.for_model(family, vocab_size=vocabulary, **sizes, **heads, **options)
        self.net = AutoModelForCausalLM.from_config(config)
        if adapted:
            lora = LoraConfig(r=2, target_modules=list(adapted), init_lora_weights=False)
            self.net = get_peft_model(self.net, lora)

    def training_step(self, batch, batch_idx):
        return self.net(input_ids=batch, labels=masked(batch)).loss

    def validation_step(self, batch, batch_idx):
        output = self.net(input_ids=batch, labels=masked(batch))
        self.log("val_loss", output.loss)
        self.log("val_accuracy", (output.logits.argmax(-1) == batch).float().mean())

    configure_optimizers = sgd


@pytest.mark.usefixtures("_small_logits_too")
@pytest.mark.both_engines
@pytest.mark.every_layout
@pytest.mark.parametrize("layout", LAYOUTS)
def test_hugging_face_heads_tied_capped_and_adapted(layout):
    kinds = [
        {"tie_word_embeddings": True},
        {"family": "gemma2", "final_logit_softcapping": 0.5},
        {"adapted": ["q_proj"]},
        {"adapted": ["lm_head"]},
    ]

    def scenario(run):
        records = []
        for kind in kinds:
            torch.manual_seed(0)
            largest, model = Largest(), Tuning(**kind)
            watching = [Watching(largest)] if run.layout else []
            options = {"callbacks": watching, "num_sanity_val_steps": 0}
            records.append(run.fit(model, tokens(24), tokens(12), **options))
            assert largest.rows <= 8, kind
        return records

    assert_matches_reference(layout, scenario)


@pytest.mark.usefixtures("_small_logits_too")
@pytest.mark.needs_device
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_lower_precision_is_as_close_to_fp32_as_one_device_is(precision):
    def gradients(run, precision=precision):
        return run.fit(Tuning(), tokens(12), precision=precision)["grads"][0]

    exact = reference(lambda run: gradients(run, "32-true"))

    def error(found):
        return sum((found[name].float() - exact[name]).square().sum() for name in exact).sqrt()

    assert error(launch("1x2", gradients)[0]) < 1.5 * error(reference(gradients))


@pytest.mark.usefixtures("_small_logits_too")
def test_one_rank_alone_may_use_them_even_after_the_update():
    class Keeps(Uses):
        def training_step(self, batch, batch_idx):
            logits, target = self.net(batch[:, :-1]), batch[:, 1:]
            if self.global_rank == 0:
                seen.extend([logits.argmax(-1), flat_loss(logits, target).detach()])
                seen.append(logits.detach() * 2)
            self.trainer.strategy.barrier()
            return flat_loss(logits, target)

    def scenario(run):
        record = run.fit(Keeps(None), tokens(36))
        return record, [whole(each) for each in seen]

    seen = []
    assert_close(launch("1x2", scenario)[0], reference(scenario))


@pytest.mark.usefixtures("_small_logits_too")
def test_what_is_kept_holds_neither_the_graph_nor_more_than_the_logits():
    class Keeps(Uses):
        def training_step(self, batch, batch_idx):
            hidden = self.net.embed(batch).exp()
            self.storage = weakref.ref(hidden.untyped_storage())
            self.unused = self.net.head(hidden + 1).detach()
            logits = self(batch)
            self.few = logits[:, -1].clone().detach()
            return flat_loss(logits, batch)

    def scenario(run):
        run.fit(model := Keeps(None), tokens(12))
        return model.storage() is None, type(model.few), type(model.unused).__name__

    assert launch("1x1", scenario) == [(True, torch.Tensor, "Logits")]


@pytest.mark.usefixtures("_small_logits_too")
@pytest.mark.parametrize("layout", ["1x1", "1x2"])
def test_fabric(layout):
    def scenario(run):
        fabric, net, batch = launched(run), Tuning().net, tokens(12)
        model, optimizer = fabric.setup(net, sgd(net))
        with Largest() as largest:
            logits = model(batch).logits
            fabric.backward(flat_loss(logits, batch))
        optimizer.step()
        assert not run.layout or largest.rows <= 8
        return weights_of(net), whole(logits)

    assert_matches_reference(layout, scenario)


def test_at_real_sizes_ignored_rows_cost_nothing_and_the_head_is_gathered_once():
    vocabulary, rows = 8192, 12 * 64
    data = torch.randint(vocabulary, (12, 64), generator=torch.Generator().manual_seed(0))
    data[:, 16:] %= 15  # These get no label.

    def scenario(run):
        model, log = Tuning(vocabulary=vocabulary), CollectiveLog()
        largest = Largest(vocabulary)
        callbacks = [Watching(largest), log] if run.layout else []
        record = run.fit(model, data, callbacks=callbacks, strategy={"resident_bytes": 0})
        if run.layout:
            labelled = (masked(data)[:, 1:] >= 0).sum() / 2
            assert largest.rows <= 128 < rows / 2
            assert largest.flops < 1.2 * 3 * 2 * labelled * 16 * vocabulary
            of_head = [call for call in log.training[0] if call[3] == vocabulary * 16 // 2]
            assert count(of_head, "all_gather") == 2  # with the embedding's
        return record

    assert_matches_reference("2x1", scenario)


@pytest.mark.usefixtures("_small_logits_too")
def test_a_label_outside_the_vocabulary_is_an_error():
    def scenario(run):
        with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
            run.fit(Uses(lambda z, y: flat_loss(z, y + VOCABULARY)), tokens(12))

    launch("1x1", scenario)


@pytest.mark.usefixtures("_small_logits_too")
def test_compiled_losses_and_models():
    def scenario(run):
        loss = torch.compile(flat_loss, backend="aot_eager", fullgraph=True)
        models = [Uses(loss), Uses(lambda z, y: loss(z[:, 1:], y[:, 1:])), Uses(flat_loss)]
        models[-1].net.compile(backend="aot_eager", fullgraph=True)
        models.append(Uses(torch.compile(BUILT["a scale in place"], backend="aot_eager")))
        return [run.fit(model, tokens(36), tokens(12)) for model in models]

    assert_matches_reference("1x1", scenario)


@pytest.mark.usefixtures("_small_logits_too")
def test_outside_steps_a_model_on_one_rank_is_a_plain_one():
    def scenario(run):
        model = Uses(flat_loss)
        run.fit(model, tokens(12))
        assert type(model.net(tokens(12))) is torch.Tensor
        return torch.jit.script(model.net.head)(torch.ones(24)).detach()

    assert_matches_reference("1x1", scenario)
