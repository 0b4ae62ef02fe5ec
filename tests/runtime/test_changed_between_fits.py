"""A sharded model whose weights are resized or replaced trains on, saves and resumes."""

from functools import partial

import pytest
import torch
from torch import nn

from tests.families import tiny, with_lora
from tests.harness import assert_matches_reference, assert_refused, in_tiers, weights_of
from tests.integrations.test_fabric import launched
from tests.models import MLP, WIDTH, Language, Layer, cross_entropy, sgd, tokens


def fit_change_and_resume(run, make, change, vocabulary=19, **options):
    data, path = tokens(24, vocabulary=vocabulary), f"{run.layout}.ckpt"
    model = make()
    records = [run.fit(model, tokens(12), **options)]
    change(model)
    records.append(run.fit(model, data, data[:12], **options))
    run.last_trainer.save_checkpoint(path)
    change(fresh := make())
    for each in (model, fresh):
        records.append(run.fit(each, data, ckpt_path=path, max_epochs=2, **options))
    return records


def llama(tied, **options):
    return partial(tiny, "llama", tie_word_embeddings=tied, num_hidden_layers=1, **options)


RESIZES = {
    "tied, grown": (llama(True), 45, {}),
    "tied, shrunk to one peer's rows": (llama(True), 20, {"split_logits": True}),
    "untied, grown": (llama(False), 45, {"sequence_parallel": True}),
    "untied, shrunk": (llama(False), 30, {"cpu_offload": True}),
    "with a bias": (partial(tiny, "phi", tie_word_embeddings=True), 45, {}),
    "gpt2": (partial(tiny, "gpt2"), 64, {"activation_checkpointing": True}),
}


@pytest.mark.both_engines
@pytest.mark.parametrize("layout", ["2x2", "2x1", "1x2c2"])
@pytest.mark.parametrize("case", in_tiers(RESIZES, quick=1, in_ci=1))
def test_resize_token_embeddings(case, layout):
    make, size, strategy = RESIZES[case]
    if "c" in layout:
        strategy = {}

    def resize(model):
        torch.manual_seed(1)
        model.net.resize_token_embeddings(size, mean_resizing=case == "tied, grown")

    def scenario(run):
        return fit_change_and_resume(run, make, resize, size, strategy=strategy)

    assert_matches_reference(layout, scenario)


def keep_rows(layer, rows):
    for name, parameter in list(layer.named_parameters()):
        setattr(layer, name, nn.Parameter(parameter.detach()[:rows].clone()))


def narrow(mlp, rows):
    keep_rows(mlp.gate_proj, rows)
    keep_rows(mlp.up_proj, rows)
    mlp.down_proj.weight.data = mlp.down_proj.weight.data[:, :rows].clone()


def shrink_by_hand(model):
    """Each new length is that of a rank's part, and no layer is told of it."""
    stack = model.net.model
    keep_rows(stack.embed_tokens, 20)
    stack.embed_tokens.padding_idx = None
    model.net.lm_head.weight = stack.embed_tokens.weight
    narrow(stack.layers[0].mlp, 24)


def replace_layers(model):
    net = model.net
    net.head, net.layers[0].mlp.up_proj = nn.Linear(WIDTH, 50), nn.Linear(WIDTH, 42)
    net.layers[0].attn.q_norm.weight = nn.Parameter(torch.rand(6))
    net.layers[1].mlp = MLP(hidden=10)
    net.layers.append(Layer())


def drop_a_block(model):
    del model.net.layers[0]


CHANGES = {
    "parameters of other sizes": (llama(True), shrink_by_hand, {}),
    "new layers": (Language, replace_layers, {"activation_checkpointing": True}),
    "a narrower block of one's own": (Language, lambda m: narrow(m.net.layers[0].mlp, 21), {}),
    "fewer blocks": (Language, drop_a_block, {}),
    "adapters": (llama(True), with_lora, {}),
}


@pytest.mark.both_engines
@pytest.mark.one_engine_will_do
@pytest.mark.parametrize("case", in_tiers(CHANGES, quick=1, in_ci=1))
@pytest.mark.slow_path("was replaced or resized")
def test_replaced_parameters_and_layers(case):
    make, change, strategy = CHANGES[case]

    def seeded_change(model):
        torch.manual_seed(1)
        change(model)

    def scenario(run):
        return fit_change_and_resume(run, make, seeded_change, strategy=strategy)

    assert_matches_reference("2x2", scenario)


@pytest.mark.extended
def test_cutting_heads_from_a_block_that_stores_their_number_is_refused():
    def scenario(run):
        model = tiny("opt", ffn_dim=48, word_embed_proj_dim=32, num_hidden_layers=1)
        run.fit(model, tokens(12))
        attention = model.net.model.decoder.layers[0].self_attn
        for layer in (attention.q_proj, attention.k_proj, attention.v_proj):
            keep_rows(layer, 24)
        attention.out_proj.weight.data = attention.out_proj.weight.data[:, :24].clone()
        attention.num_heads = 3
        run.fit(model, tokens(12))

    assert_refused("1x2", scenario, "was resized after the block was split", '"replicate"')


@pytest.mark.extended
@pytest.mark.both_engines
@pytest.mark.one_engine_will_do
def test_under_fabric_the_first_ranks_new_rows_win():
    def scenario(run):
        fabric, path = launched(run), f"{run.layout}.ckpt"
        net = llama(tied=True)().net
        model = fabric.setup_module(net)
        for size in (39, 45):
            torch.manual_seed(run.rank)
            net.resize_token_embeddings(size, mean_resizing=False)
            optimizer = fabric.setup_optimizers(sgd(net))
            for batches in tokens(24, vocabulary=size).view(2, run.dp, 12 // run.dp, -1):
                batch = batches[run.dp_rank]
                fabric.backward(cross_entropy(model(batch[:, :-1]).logits, batch))
                optimizer.step()
                optimizer.zero_grad()
                fabric.save(path, state := {"model": model, "optimizer": optimizer})
                fabric.load(path, state)
        return weights_of(model)

    assert_matches_reference("2x2", scenario)
