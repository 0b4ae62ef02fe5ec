"""Each option for large models matches the reference, alone and with the others."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters

from lightning_sharded import Sharded2DStrategy
from tests import families
from tests.families import Supervised, padded, tiny
from tests.harness import (
    CollectiveLog,
    assert_identical,
    assert_matches_reference,
    in_tiers,
    launch,
    reference,
    warnings_of,
)
from tests.models import MLP, TOKENS, Attention, Language, Regression, adamw, tokens, vectors

EAGER = {"activation_checkpointing": True, "sequence_parallel": True, "split_logits": True}
CAN_COMPILE = torch.__version__ >= "2.12"
compiles = pytest.mark.skipif(not CAN_COMPILE, reason="compile=True needs torch 2.12")


def hugging_face():
    """With its default cache, and its own loss."""
    return Supervised(tiny("llama").net, padded)


@pytest.mark.both_engines
@pytest.mark.also_simulated
def test_options_compose_and_resume_without_them():
    def scenario(run):
        everything = EAGER | {"cpu_offload": True, "replicate_size": 2}
        options = {"gradient_clip_val": 0.2, "accumulate_grad_batches": 2}
        record = run.fit(Language(adamw), tokens(), tokens(12), strategy=everything, **options)
        run.last_trainer.save_checkpoint(path := f"{run.layout}.ckpt")
        return record, run.fit(Language(adamw), tokens(), ckpt_path=path, max_epochs=2)

    assert_matches_reference("2x2", scenario)


@pytest.mark.slow
def test_options_with_other_models():
    makers = (hugging_face, families.t5, lambda: Language(net=families.TorchTransformer(True)))

    def scenario(run):
        models = [make() for make in makers]
        patterns = (True, True, ["net.*coder"])
        return [
            run.fit(model, tokens(24), strategy=EAGER | {"activation_checkpointing": pattern})
            for model, pattern in zip(models, patterns, strict=True)
        ]

    assert_matches_reference("1x2", scenario)


@pytest.mark.both_engines
def test_replicas_hold_a_larger_share_and_gather_among_fewer():
    class ByData(Language):
        def training_step(self, batch, batch_idx):
            routes = [[0, 1], [1], [0, 0]]
            return sum(self.loss(row[None], route=routes[row[0] % 3]) for row in batch) / len(batch)

    def scenario(run):
        model, options = ByData(adamw), {"accumulate_grad_batches": 2, "gradient_clip_val": 0.2}
        record = run.fit(model, tokens(), strategy={"replicate_size": 2}, **options)
        weight = model.net.layers[0].attn.q_proj.weight
        if run.layout:
            assert weight.to_local().numel() * 2 == weight.numel()
            assert model.device_mesh["data_parallel"].size() == 4
        run.last_trainer.save_checkpoint(path := f"{run.layout}.ckpt")
        return record, run.fit(Language(adamw), tokens(), ckpt_path=path, max_epochs=2)["weights"]

    assert_matches_reference("4x1", scenario)


def saved_bytes(run, model, batch, **strategy):
    """What autograd keeps for backward, apart from weights."""
    run.fit(model, tokens(12), strategy=strategy)
    kept = {}

    def note(tensor):
        if tensor.ndim > 1 and tensor.shape[0] in (len(batch), len(batch) * TOKENS):
            kept[id(tensor)] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model.loss(batch.to(model.device))
    return sum(getattr(tensor, "part", tensor).nbytes for tensor in kept.values())


def test_each_option_keeps_fewer_activations():
    def scenario(run):
        keys = ("activation_checkpointing", "sequence_parallel")
        sizes = {"": saved_bytes(run, Language(), tokens(50))}
        return sizes | {
            key: saved_bytes(run, Language(), tokens(50), **{key: True}) for key in keys
        }

    sizes = launch("1x2", scenario)[0]
    assert sizes["activation_checkpointing"] < 0.4 * sizes[""]
    assert sizes["sequence_parallel"] < 0.95 * sizes[""]


def test_recomputation_repeats_dropout_and_counts_batch_statistics_once():
    def scenario(run):
        records = []
        for recompute in (False, True, "net.layers.*.mlp"):
            torch.manual_seed(0)
            model = Language(
                attn=partial(Attention, dropout=0.2),
                mlp=lambda: nn.Sequential(MLP(between=nn.Dropout()), nn.BatchNorm1d(TOKENS)),
                dropout=0.2,
            )
            strategy = {"activation_checkpointing": recompute, "sequence_parallel": True}
            records.append(run.fit(model, tokens(24), strategy=strategy))
        return records

    (plain, *recomputed), peer = launch("1x2", scenario)
    assert_identical(recomputed, [plain] * 2)
    assert_identical(peer[0], plain)


def test_sequence_parallel_at_any_length():
    class Growing(Language):
        def training_step(self, batch, batch_idx):
            return self.loss(batch[:, : [2, 3, 5, 6, 8][batch_idx]])

    def scenario(run):
        model = Growing(attn=partial(Attention, 3, 3))
        return run.fit(model, tokens(60), strategy={"sequence_parallel": True})

    assert_matches_reference("1x3", scenario)


def test_split_logits_are_never_gathered_for_cross_entropy():
    class Losses(Language):
        def training_step(self, batch, batch_idx):
            logits, target = self(batch[:, :-1]), batch[:, 1:]
            capped, ignored = 3 * torch.tanh(logits / 3), target.masked_fill(target < 9, -100)
            shifted = logits[..., :-1, :].contiguous().view(-1, 37)
            return (
                F.cross_entropy(capped.transpose(1, 2), ignored, label_smoothing=0.1)
                + nn.CrossEntropyLoss(reduction="none")(logits[:, -1], target[:, -1])
                .square()
                .mean()
                + F.cross_entropy(shifted, target[:, 1:].flatten(), reduction="sum") / len(shifted)
            )

    def scenario(run):
        records = []
        for model in (Losses(), hugging_face()):
            log = CollectiveLog()
            options = {"callbacks": [log] if run.layout else [], "strategy": {"split_logits": True}}
            records.append(run.fit(model, tokens(24), **options))
            calls = [call for batch in log.training for call in batch]
            gathered = [size for name, _, _, size in calls if name == "all_gather"]
            assert max(gathered, default=0) <= 2 * tokens(12).numel()  # two numbers for a token
        return records

    assert_matches_reference("1x2", scenario)


def test_any_other_use_of_split_logits_is_right_and_warns():
    class Doubles(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad

    class Unusual(Language):
        def training_step(self, batch, batch_idx):
            logits, target = self(batch[:, :-1]), batch[:, 1:]
            flat, custom = logits.flatten(0, 1), Doubles.apply(logits).square().mean()
            logits[:, 2][:, 5] = 0.3
            soft = F.cross_entropy(self(batch)[:, 0], F.one_hot(batch[:, 0], 37).float())
            return F.cross_entropy(flat, target.flatten()) + soft + logits.amax(-1).mean() + custom

    def scenario(run):
        model, trainer, results = Unusual(), run.trainer({"split_logits": True}), []
        messages = warnings_of(
            lambda: results.append(run.fit(model, tokens(24), strategy={"split_logits": True}))
        )
        assert any("saves nothing here" in message for message in messages) == bool(run.layout)
        return results, trainer.predict(model, torch.utils.data.DataLoader(tokens(2), 2))

    assert_matches_reference("1x2", scenario)


def compiles_as_the_reference(layout, makers, backend, **strategy):
    def scenario(run):
        torch.compiler.set_stance(force_backend=backend)
        records = []
        for make in makers:
            counters.clear()
            torch.manual_seed(0)  # The compiler draws random numbers.
            records.append(
                run.fit(make(), tokens(36), tokens(12), strategy={"compile": True} | strategy)
            )
            if run.layout:
                assert dict(counters["graph_break"]) == {}
                # One for all blocks. An unsharded model compiles another for evaluation.
                assert counters["stats"]["unique_graphs"] == (2 if layout == "1x1" else 1)
        return records

    assert_matches_reference(layout, scenario)


class Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.empty_like(x).copy_(x)

    @staticmethod
    def backward(ctx, grad):
        return grad


def test_compile_is_refused_just_where_torch_loses_the_gradient_of_a_result_written_in_place():
    def scenario(run):
        x = torch.ones(1, requires_grad=True)
        torch.compile(lambda x: 3 * Copy.apply(2 * x), backend="aot_eager")(x).backward()
        return x.grad.item()

    assert reference(scenario) == (6 if CAN_COMPILE else 0)
    if not CAN_COMPILE:
        with pytest.raises(ValueError, match="zero gradient"):
            Sharded2DStrategy(compile=True)


@compiles
@pytest.mark.both_engines
@pytest.mark.also_simulated
def test_compile_has_no_graph_break():
    others = {"activation_checkpointing": True, "split_logits": True}
    compiles_as_the_reference("2x2", [Language], "aot_eager", **others)


@compiles
@pytest.mark.parametrize("layout", in_tiers(["2x2", "2x1", "1x1"], quick=0, in_ci=1))
def test_compile_with_inductor(layout):
    def llama():
        return tiny("llama", use_cache=False)

    compiles_as_the_reference(layout, [Language, llama], None)


@compiles
def test_blocks_with_dropout_on_split_activations_stay_eager():
    def scenario(run):
        torch.compiler.set_stance(force_backend=lambda *_: 1 / 0)
        model = Language(attn=partial(Attention, dropout=0.2))
        messages = warnings_of(lambda: run.fit(model, tokens(), strategy={"compile": True}))
        assert any("leaves 2 of 2 blocks eager" in m for m in messages) == (run.rank == 0)

    launch("1x2", scenario)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compile": "yes"}, "not a switch"),
        ({"activation_checkpointing": [nn.Linear]}, "names no modules"),
        ({"replicate_size": 0}, "not a size"),
    ],
)
def test_bad_option_is_refused_at_once(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Sharded2DStrategy(**options)


@compiles
def test_option_that_finds_nothing_to_act_on_is_refused():
    cases = [
        ({"activation_checkpointing": True}, "found no blocks"),
        ({"activation_checkpointing": ["net.up"]}, 'Did you mean "net.up_proj"'),
        ({"compile": True}, "found no blocks"),
        ({"split_logits": True}, "no output layer"),
        ({"replicate_size": 2}, "does not divide the 1 data-parallel"),
    ]

    def scenario(run):
        for strategy, message in cases:
            with pytest.raises(ValueError, match=message):
                run.fit(Regression(MLP()), vectors(), strategy=strategy)
        inside = {"compile": True, "activation_checkpointing": ["net.layers.*.mlp"]}
        with pytest.raises(ValueError, match="a part of a compiled block"):
            run.fit(Language(), tokens(), strategy=inside)

    launch("1x2", scenario)
