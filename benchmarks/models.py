"""The models and data that every side of a comparison runs."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from lightning_sharded.demos.llama import Llama, NextToken

SEQUENCES_PER_RANK, PROMPT, GENERATED = 2, 16, 8
MODELS = {
    "small": {"width": 256, "vocabulary": 2048, "heads": 4, "layers": 4, "tokens": 128},
    "large": {"width": 768, "vocabulary": 8192, "heads": 12, "layers": 4, "tokens": 256},
}
MODELS["hf"] = MODELS["small"] | {"hugging_face": True}
COLWISE = ("wq", "wk", "wv", "w1", "w3", "q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
ROWWISE = ("wo", "w2", "o_proj", "down_proj")


class Model(NextToken):
    """With no logging, so that a step is the strategy's work alone."""

    def __init__(self, width, vocabulary, heads, layers, tokens, hugging_face=False):
        super().__init__(1e-3, 0)
        torch.manual_seed(0)
        if hugging_face:
            config = LlamaConfig(
                vocab_size=vocabulary,
                hidden_size=width,
                intermediate_size=3 * width,
                num_hidden_layers=layers,
                num_attention_heads=heads,
                use_cache=False,
            )
            self.net = LlamaForCausalLM(config)
            self.names = "model.embed_tokens", "model.layers", "lm_head"
        else:
            self.net = Llama(vocabulary, width, layers, heads)
            self.names = "tok_embeddings", "layers", "output"

    def parts(self):
        """The embedding, the blocks and the output layer."""
        return [self.net.get_submodule(name) for name in self.names]

    def forward(self, tokens):
        output = self.net(tokens)
        return getattr(output, "logits", output)

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        return self.loss(batch)

    def predict_step(self, batch, batch_idx, forward=None):
        tokens = batch[:, :PROMPT]
        for _ in range(GENERATED):
            logits = (forward or self)(tokens)[:, -1]
            logits = logits.full_tensor() if hasattr(logits, "full_tensor") else logits
            tokens = torch.cat([tokens, logits.argmax(-1, keepdim=True)], 1)
        return tokens

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3)


def batches(sizes, dp, rank, count):
    """This data-parallel rank's."""
    shape = (count, dp, SEQUENCES_PER_RANK, sizes["tokens"] + 1)
    tokens = torch.randint(sizes["vocabulary"], shape, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.DataLoader(tokens[:, rank].flatten(0, 1), SEQUENCES_PER_RANK)
