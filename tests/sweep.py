"""Every causal-LM family of the installed transformers, tiny, at a layout: python -m tests.sweep"""

import argparse
import re
import resource
import sys
from collections import defaultdict
from functools import partial

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from benchmarks.launch import Failure
from lightning_sharded.parallel.logits import heads
from lightning_sharded.parallel.tensor.plan import Style
from lightning_sharded.tensors.upstream import tree_leaves
from tests import conftest  # noqa: F401  (sets up this process for forking)
from tests.families import CausalLM, Supervised, without_dropout
from tests.harness import assert_close, outcomes
from tests.models import tokens
from tests.parallel.test_padding import Products, inputs, rows

SMALL = {
    32: "hidden_size d_model n_embd dim emb_dim embedding_size word_embed_proj_dim lru_width "
    "moe_shared_expert_intermediate_size",
    48: "intermediate_size ffn_dim n_inner d_ff dff decoder_ffn_dim encoder_ffn_dim "
    "ffn_hidden_size intermediate_size_mlp d_inner dense_intermediate_size",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "q_lora_rank kv_lora_rank expert_ffn_hidden_size",
    8: "head_dim d_head v_head_dim qk_nope_head_dim qk_rope_head_dim kv_channels state_size "
    "mamba_n_heads mamba_d_head mamba_d_state hidden_size_per_layer_input "
    "linear_key_head_dim linear_value_head_dim mamba_chunk_size chunk_size",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads num_experts "
    "encoder_attention_heads num_local_experts n_routed_experts moe_num_experts rotary_dim",
    2: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers "
    "num_key_value_heads num_experts_per_tok moe_k moe_topk",
    1: "n_group topk_group first_k_dense_replace pad_token_id bos_token_id eos_token_id",
    39: "vocab_size vocab_size_per_layer_input",
}
# Latent attention has a KV head for each query head. Some families insist on their own depth.
VARIANTS = (
    {},
    {"num_key_value_heads": 4, "head_dim": 8},
    {"num_hidden_layers": 4},
    {"num_hidden_layers": None, "num_layers": None},
)
MOST_PARAMETERS = 20_000_000


def shrunk(config, changes):
    defaults, given = config.to_dict(), {}
    for size, names in SMALL.items():
        given |= {name: size for name in names.split() if isinstance(defaults.get(name), int)}
    given |= {name: size for name, size in changes.items() if name in defaults}
    for name, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            given[name] = shrunk(value, changes)
    if "is_decoder" in defaults:
        given["is_decoder"] = True
    return without_dropout(type(config)(**{k: v for k, v in given.items() if v is not None}))


def train(run, family, changes, padding, precision="32-true"):
    transformers.logging.set_verbosity_error()
    run.slow_paths = [""]  # Any fallback will do here.
    resource.setrlimit(resource.RLIMIT_DATA, (6 * 2**30,) * 2)
    config = shrunk(AutoConfig.for_model(family), changes)
    with torch.device("meta"):
        if AutoModelForCausalLM.from_config(config).num_parameters() > MOST_PARAMETERS:
            raise ValueError("it did not shrink")
    model = CausalLM(net=AutoModelForCausalLM.from_config(config, dtype=torch.float32))
    if padding:
        return train_padded(run, model.net, padding, precision)
    record = run.fit(model, tokens(24), precision=precision)
    blocks = run.last_trainer.strategy.plan.blocks if run.layout else []
    # Beyond the vocabulary: a pair of layers, or a layer inside a stack.
    inside = (len(b.styles) > 1 or re.search(r"\.\d+\.", b.path) for b in blocks if not b.refusal)
    if any(Style.EXPERTS in b.styles.values() and not b.refusal for b in blocks):
        return record, "split, with its stacked experts"
    return record, "split" if any(inside) else "replicated"


def train_padded(run, net, side, precision):
    heads.LEAST_LOGITS, products = 0, Products()
    model = Supervised(net, partial(inputs, side=side))
    options = {"callbacks": [products], "strategy": {"skip_padding": True}, "precision": precision}
    record = run.fit(model, rows(36), **options)
    first, *later = products.by_batch
    return record, "skips" if sum(later) < 0.8 * first * len(later) else "right, but saves little"


def is_rounding(found, expected, scenario):
    """Some tiny models are so ill-conditioned that fp32 on one device is itself off by more."""
    (exact,) = outcomes(None, partial(scenario, precision="64-true"))
    if isinstance(exact, Failure):
        return False
    triples = zip(*map(tree_leaves, (found, expected, exact[0])), strict=True)
    print("  past 1e-5, so compared with fp64")
    return all((a - c).norm() <= 4 * (b - c).norm() + 1e-5 * c.norm() for a, b, c in triples)


def verdict(family, layout, padding):
    for changes in VARIANTS:
        scenario = partial(train, family=family, changes=changes, padding=padding)
        (expected,) = outcomes(None, scenario)
        if not isinstance(expected, Failure) and any(map(torch.isfinite, expected[0]["losses"])):
            break
    else:
        return "does not run at this size on one device", getattr(expected, "message", "no loss")
    found = outcomes(layout, scenario)
    for end in found:
        if isinstance(end, Failure):
            return "hangs" if end.kind == "hang" else "refused", f"{end.kind}: {end.message}"
        try:
            assert_close(end[0], expected[0])
        except AssertionError as error:
            if not is_rounding(end[0], expected[0], scenario):
                return "wrong", str(error)
    return found[0][1], ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*")
    parser.add_argument("--layout", default="1x2", help='"1x1c2" splits the tokens')
    parser.add_argument("--padding", choices=("left", "right"), help="to skip, with unbuilt logits")
    options, families = parser.parse_args(), defaultdict(list)
    for family in options.families or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        result, detail = verdict(family, options.layout, options.padding)
        families[result].append(family)
        print(f"{family}: {result} {' '.join(detail.split())[:300]}", flush=True)
    for result, names in families.items():
        print(f"\n{result} ({len(names)}): {', '.join(names)}")
    sys.exit("wrong" in families or "hangs" in families)


if __name__ == "__main__":
    main()
