"""The LightningModules of `benchmarks.features`. Fabric's loop calls their methods too."""

import math

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import grad_norm
from peft import LoraConfig, get_peft_model
from transformers import (
    BitsAndBytesConfig,
    LlamaConfig,
    LlamaForCausalLM,
    MixtralConfig,
    MixtralForCausalLM,
    ViTConfig,
    ViTForImageClassification,
)

from benchmarks.models import GENERATED, PROMPT, SEQUENCES_PER_RANK, Lion, batches
from benchmarks.taught import Taught

CLASSES, PATCH = 10, 8


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def transformer_options(sizes):
    return {
        "hidden_size": sizes["width"],
        "intermediate_size": 3 * sizes["width"],
        "num_hidden_layers": sizes["layers"],
        "num_attention_heads": sizes["heads"],
    }


def decoder_options(sizes):
    return transformer_options(sizes) | {
        "vocab_size": sizes["vocabulary"],
        "num_key_value_heads": sizes["heads"],
        "use_cache": False,
        "eos_token_id": None,  # so that all ranks generate equally many tokens
    }


class Workload(LightningModule):
    """A Hugging Face Llama with AdamW. Each subclass changes one thing."""

    precision, clip_norm, logs, generates = "32-true", None, False, False
    tolerance = 1e-3  # for the losses of two sides

    def __init__(self, sizes, folder):
        super().__init__()
        torch.manual_seed(0)
        self.sizes, self.folder = sizes, folder
        self.net = self.make_net()

    @classmethod
    def prepare(cls, sizes, folder):
        """Write the files that `make_net` reads. One process calls it before any side starts."""

    def make_net(self):
        return LlamaForCausalLM(LlamaConfig(**decoder_options(self.sizes)))

    def blocks(self):
        return self.net.base_model.layers

    def batches(self, dp, rank, count):
        return batches(self.sizes, dp, rank, count)

    def training_step(self, batch, batch_idx):
        return self.net(input_ids=batch[:, 1:], labels=batch[:, 1:]).loss

    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], 1e-3)


class WithSGD(Workload):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-2, momentum=0.9)


class WithAdafactor(Workload):
    def configure_optimizers(self):
        return torch.optim.Adafactor(self.parameters(), 1e-2)


class WithLion(Workload):
    def configure_optimizers(self):
        return Lion(self.parameters(), 1e-3)


class GradientNorms(Workload):
    clip_norm, logs = 1.0, True

    def metrics(self):
        if not isinstance(self, Taught):
            return grad_norm(self, 2)
        # Lightning's utility fails on stock DTensors, so the peer computes the same by hand.
        norms = {name: whole(p.grad.norm()) for name, p in self.named_parameters()}
        return norms | {"total": torch.stack(list(norms.values())).norm()}

    def on_before_optimizer_step(self, optimizer):
        self.log_dict(self.metrics())


class MixedPrecision(Workload):
    precision, tolerance = "bf16-mixed", 2e-2


class QLoRA(Workload):
    @classmethod
    def prepare(cls, sizes, folder):
        Workload(sizes, folder).net.save_pretrained(folder / "pretrained")

    def make_net(self):
        four_bit = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        net = LlamaForCausalLM.from_pretrained(
            self.folder / "pretrained", dtype=torch.float32, quantization_config=four_bit
        )
        get_peft_model(net, LoraConfig(r=16, target_modules="all-linear"))  # in place
        return net.train()


class Experts(Workload):
    def make_net(self):
        options = decoder_options(self.sizes) | {"intermediate_size": self.sizes["width"]}
        config = MixtralConfig(num_local_experts=4, num_experts_per_tok=2, **options)
        return MixtralForCausalLM(config)


class Vision(Workload):
    """An image has about as many patches as a sequence has tokens."""

    def make_net(self):
        self.image_size = PATCH * round(math.sqrt(self.sizes["tokens"]))
        config = ViTConfig(
            image_size=self.image_size,
            patch_size=PATCH,
            num_labels=CLASSES,
            **transformer_options(self.sizes),
        )
        return ViTForImageClassification(config)

    def batches(self, dp, rank, count):
        seeds, shape = torch.Generator().manual_seed(rank), (count, SEQUENCES_PER_RANK)
        images = torch.randn(*shape, 3, self.image_size, self.image_size, generator=seeds)
        labels = torch.randint(CLASSES, shape, generator=seeds)
        return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(images, labels), None)

    def training_step(self, batch, batch_idx):
        return self.net(pixel_values=batch[0], labels=batch[1]).loss


class Generation(Workload):
    generates = True

    def predict_step(self, batch, batch_idx):
        """Return the mean of the tokens, which the sides compare in place of a loss."""
        prompts = batch[:, :PROMPT]
        tokens = self.net.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=GENERATED,
            do_sample=False,
            use_cache=True,
        )
        return tokens.float().mean()
