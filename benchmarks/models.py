"""The models and data that every side of a comparison runs."""

import math

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

from lightning_sharded.demos.llama import Llama, NextToken

SEQUENCES_PER_RANK, PROMPT, GENERATED = 2, 16, 8
MODELS = {
    "small": {"width": 256, "vocabulary": 2048, "heads": 4, "layers": 4, "tokens": 128},
    "large": {"width": 768, "vocabulary": 8192, "heads": 12, "layers": 4, "tokens": 256},
}
MODELS["hf"] = MODELS["small"] | {"hugging_face": True}
# Its head is tied, and has a fifth of the weights. `tokens` is the median length of a chat.
MODELS["chat"] = MODELS["hf"] | {"vocabulary": 5120, "layers": 6, "tokens": 96, "chats": 8}
MODELS["chat-lora"] = MODELS["chat"] | {"lora": True}
SPREAD_OF_LENGTHS, PROMPT_SHARE = 0.6, 0.4  # The first is that of their logarithm.


class Lion(torch.optim.Optimizer):
    """An elementwise optimizer as users write their own."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr / 10})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for weight in group["params"]:
                if not (state := self.state[weight]):
                    state["mean"] = torch.zeros_like(weight)
                weight.mul_(1 - 0.01 * group["lr"])
                weight.add_((0.9 * state["mean"] + 0.1 * weight.grad).sign_(), alpha=-group["lr"])
                state["mean"].mul_(0.99).add_(weight.grad, alpha=0.01)
        return loss


class Model(NextToken):
    """With no logging, so that a step is the strategy's work alone."""

    def __init__(
        self,
        width,
        vocabulary,
        heads,
        layers,
        tokens,
        hugging_face=False,
        chats=0,
        lora=False,
        lion=False,
    ):
        super().__init__(1e-3, 0)
        torch.manual_seed(0)
        self.optimizer_class = Lion if lion else torch.optim.AdamW
        if hugging_face:
            config = LlamaConfig(
                vocab_size=vocabulary,
                hidden_size=width,
                intermediate_size=3 * width,
                num_hidden_layers=layers,
                num_attention_heads=heads,
                use_cache=False,
                tie_word_embeddings=bool(chats),
            )
            self.net = LlamaForCausalLM(config)
            self.names = "model.embed_tokens", "model.layers", "lm_head"
            if lora:
                get_peft_model(self.net, LoraConfig(r=16, target_modules="all-linear"))  # in place
        else:
            self.net = Llama(vocabulary, width, layers, heads)
            self.names = "tok_embeddings", "layers", "output"

    def parts(self):
        """The embedding, the blocks and the output layer."""
        return [self.net.get_submodule(name) for name in self.names]

    def blocks(self):
        return self.parts()[1]

    def forward(self, tokens):
        output = self.net(tokens)
        return getattr(output, "logits", output)

    def loss(self, batch):
        if torch.is_tensor(batch):
            return super().loss(batch)
        return self.net(**{name: batch[name] for name in batch.keys() - {"share"}}).loss

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        return self.loss(batch)

    def predict_step(self, batch, batch_idx, forward=None):
        tokens = (batch if torch.is_tensor(batch) else batch["input_ids"])[:, :PROMPT]
        for _ in range(GENERATED):
            logits = (forward or self)(tokens)[:, -1]
            logits = logits.full_tensor() if hasattr(logits, "full_tensor") else logits
            tokens = torch.cat([tokens, logits.argmax(-1, keepdim=True)], 1)
        return tokens

    def configure_optimizers(self):
        return self.optimizer_class([p for p in self.parameters() if p.requires_grad], 1e-3)


def batches(sizes, dp, rank, count):
    """This data-parallel rank's."""
    if sizes.get("chats"):
        return torch.utils.data.DataLoader([own[rank] for own in chats(sizes, dp, count)], None)
    shape = (count, dp, SEQUENCES_PER_RANK, sizes["tokens"] + 1)
    tokens = torch.randint(sizes["vocabulary"], shape, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.DataLoader(tokens[:, rank].flatten(0, 1), SEQUENCES_PER_RANK)


def chats(sizes, dp, count):
    """Yield the batches of all ranks for each step. Each is padded to its own longest chat."""
    seeds = torch.Generator().manual_seed(0)
    for _ in range(count):
        lengths = torch.empty(dp, sizes["chats"], 1)
        lengths.log_normal_(math.log(sizes["tokens"]), SPREAD_OF_LENGTHS, generator=seeds)
        step = []
        for own in lengths.clamp(PROMPT, 8 * sizes["tokens"]).long():
            ids = torch.randint(sizes["vocabulary"], (len(own), int(own.max())), generator=seeds)
            positions = torch.arange(ids.shape[1])
            is_real, is_answer = positions < own, positions >= PROMPT_SHARE * own
            labels = ids.masked_fill(~(is_real & is_answer), -100)
            step.append({"input_ids": ids, "attention_mask": is_real.long(), "labels": labels})
        counts = torch.stack([(batch["labels"] >= 0).sum() for batch in step])
        # The peers multiply their loss by it, which gives them one device's gradient too.
        yield [b | {"share": n * dp / counts.sum()} for b, n in zip(step, counts, strict=True)]
