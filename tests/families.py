"""Tiny Hugging Face models with random weights, and blocks as people write them."""

import math

import torch
import torch.nn.functional as F
import transformers
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from tests.models import VOCABULARY, WIDTH, Language, cross_entropy


class CausalLM(Language):
    def loss(self, batch):
        return cross_entropy(self.net(batch[:, :-1]).logits, batch)


def tiny_config(family, **options):
    sizes = {"vocab_size": 39, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    ids = {"pad_token_id": 20, "bos_token_id": 1, "eos_token_id": 2}
    return without_dropout(AutoConfig.for_model(family, **sizes | heads | ids | options))


def without_dropout(config):
    for name, value in vars(config).items():
        if ("drop" in name or "jitter" in name) and isinstance(value, float):
            setattr(config, name, 0.0)
    return config


def tiny(family, **options):
    return CausalLM(net=AutoModelForCausalLM.from_config(tiny_config(family, **options)))


class Supervised(Language):
    """For a model that computes its own loss from `inputs(batch)`."""

    def __init__(self, net, inputs, **options):
        super().__init__(net=net, **options)
        self.inputs = inputs

    def loss(self, batch):
        return self.net(**self.inputs(batch)).loss


def padded(batch):
    mask = torch.arange(batch.shape[1], device=batch.device) < 5 + batch[:, :1] % 4
    return {"input_ids": batch, "attention_mask": mask.long(), "labels": batch.flip(1)}


def waves(batch, *shape):
    steps = torch.arange(math.prod(shape), device=batch.device)
    return torch.sin(steps * (1 + batch[:, :1]) / 7).view(-1, *shape)


def masked_lm(family):
    config = tiny_config(family, num_key_value_heads=4)
    return Supervised(transformers.AutoModelForMaskedLM.from_config(config), padded)


def vit():
    config = tiny_config("vit", num_key_value_heads=4, image_size=8, patch_size=4, num_labels=5)
    config.problem_type = "single_label_classification"  # A forward pass would set it.
    net = transformers.ViTForImageClassification(config)
    return Supervised(net, lambda b: {"pixel_values": waves(b, 3, 8, 8), "labels": b[:, 1] % 5})


def t5():
    sizes = {"d_model": 32, "d_kv": 6, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    config = transformers.T5Config(
        vocab_size=39, dropout_rate=0.0, decoder_start_token_id=0, **sizes
    )
    return Supervised(transformers.T5ForConditionalGeneration(config), padded)


def whisper():
    sizes = {"vocab_size": 39, "d_model": 32, "num_mel_bins": 4, "max_source_positions": 5}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 2, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 48}
    ids = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
    config = transformers.WhisperConfig(max_target_positions=9, **sizes, **ids)
    net = transformers.WhisperForConditionalGeneration(config)
    return Supervised(net, lambda b: {"input_features": waves(b, 4, 10), "labels": b})


def with_lora(model, **options):
    config = LoraConfig(
        **{"r": 3, "target_modules": "all-linear", "init_lora_weights": False} | options
    )
    model.net = get_peft_model(model.net, config)
    return model


class FusedAttention(nn.Module):
    """In nanoGPT's manner: one layer for q, k and v, and widths taken from the input's shape."""

    def __init__(self):
        super().__init__()
        self.n_head, self.n_embd = 4, WIDTH
        self.c_attn, self.c_proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        batch, length, width = x.size()
        shape = (batch, length, self.n_head, width // self.n_head)
        q, k, v = (t.view(shape).transpose(1, 2) for t in self.c_attn(x).split(self.n_embd, 2))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.c_proj(mixed.transpose(1, 2).contiguous().view(batch, length, width))


class GroupedFusedAttention(nn.Module):
    def __init__(self, kv_heads):
        super().__init__()
        self.n_heads, self.n_kv_heads = 4, kv_heads
        self.alpha, self.omega = nn.Linear(WIDTH, (4 + 2 * kv_heads) * 5), nn.Linear(20, WIDTH)

    def forward(self, x):
        heads = self.alpha(x).unflatten(-1, (-1, 5)).transpose(1, 2)
        q, k, v = heads.split([self.n_heads, self.n_kv_heads, self.n_kv_heads], 1)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.omega(mixed.transpose(1, 2).flatten(2))


class FusedGate(nn.Module):
    def __init__(self):
        super().__init__()
        self.both, self.back = nn.Linear(WIDTH, 2 * 42), nn.Linear(42, WIDTH)

    def forward(self, x):
        gate, value = self.both(x).chunk(2, -1)
        return self.back(F.silu(gate) * value)


def sequential_mlp():
    return nn.Sequential(nn.Linear(WIDTH, 40), nn.GELU(), nn.Linear(40, WIDTH))


class TorchTransformer(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.batch_first = batch_first
        options = {"dim_feedforward": 40, "dropout": 0.0, "batch_first": batch_first}
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.encoder = nn.TransformerEncoderLayer(WIDTH, 4, **options)
        self.decoder = nn.TransformerDecoderLayer(WIDTH, 4, norm_first=True, **options)
        self.pool = nn.MultiheadAttention(WIDTH, 2, kdim=5, vdim=7, batch_first=batch_first)
        self.slopes = nn.Parameter(torch.randn(2, 1, 1))

    def forward(self, ids):
        length, x = ids.shape[1], self.embed(ids if self.batch_first else ids.T)
        causal = torch.ones(length, length, dtype=torch.bool, device=ids.device).triu(1)
        padding = torch.arange(length, device=ids.device) > 3 + ids[:, :1] % 4
        memory = self.encoder(x, src_key_padding_mask=padding)
        x = self.decoder(x, memory, causal, memory_key_padding_mask=padding, tgt_is_causal=True)
        bias = (self.slopes * causal).repeat(len(ids), 1, 1)
        pooled, weights = self.pool(x, x[..., :5], memory[..., :7], attn_mask=bias)
        logits = self.head(x + pooled)
        return (logits if self.batch_first else logits.transpose(0, 1)) * (1 + weights[..., :1])


class BuiltLate(CausalLM):
    def __init__(self, build, **options):
        super().__init__(net=nn.Identity(), **options)
        self.build = build

    def configure_model(self):
        if isinstance(self.net, nn.Identity):
            self.net = self.build()


def mixture(family, kernel=None, **options):
    """With experts that hold most of the weights, as real ones do."""
    counts = {"mixtral": "num_local_experts", "gpt_oss": "num_local_experts"}
    counts |= {"llama4_text": "num_local_experts", "deepseek_v3": "n_routed_experts"}
    sizes = {counts.get(family, "num_experts"): 4, "num_experts_per_tok": 2}
    sizes |= {"moe_intermediate_size": 48, "experts_implementation": kernel}
    if family == "deepseek_v3":
        sizes |= {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
        sizes |= {"num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16}
        sizes |= dict.fromkeys(("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"), 8)
    return tiny(family, **sizes | options)
