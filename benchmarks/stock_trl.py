"""TRL's SFTTrainer on the chats. It shards nothing: with several ranks, it is DDP."""

import os
import tempfile

import torch
from datasets import Dataset, disable_progress_bars
from huggingface_hub import constants
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast, PrinterCallback, TrainerCallback
from trl import SFTConfig, SFTTrainer

from benchmarks.contenders import silence, world_size
from benchmarks.models import Model, chats

constants.HF_HUB_DISABLE_TELEMETRY = True  # or each trainer would report itself to the hub

# These give the arithmetic of the other sides, in fp32 and with no recomputation or clipping.
SAME_WORK = {
    "bf16": False,
    "gradient_checkpointing": False,
    "max_grad_norm": 0,
    "lr_scheduler_type": "constant",
    "train_sampling_strategy": "sequential",
    "max_length": None,
    "dataset_kwargs": {"skip_prepare_dataset": True},
}
QUIET = {"report_to": "none", "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
# Without FlashAttention, chats that are joined in one row attend under one large mask. So pairs
# of chats are faster on a CPU than a whole batch in one row, and also than single or padded chats.
FASTEST = {
    "padding_free": True,
    "per_device_train_batch_size": 2,
    "ddp_find_unused_parameters": False,
}


class ReportingTrainer(SFTTrainer):
    """It keeps the loss of each batch, for `EndOfStep`."""

    def training_step(self, *args, **kwargs):
        loss = super().training_step(*args, **kwargs)
        self.losses.append(loss)
        return loss


class EndOfStep(TrainerCallback):
    def __init__(self, tick):
        self.tick, self.losses = tick, []

    def on_step_end(self, *_, **__):
        self.tick(sum(self.losses))
        self.losses.clear()


def unpadded_rows(sizes, dp, steps, batch_size):
    """Yield the chats in an order that gives each rank the rows that it has on the other sides."""
    for step in chats(sizes, dp, steps):
        for start in range(0, sizes["chats"], batch_size):
            for batch in step:
                for row in range(start, start + batch_size):
                    is_real = batch["attention_mask"][row].bool()
                    yield {
                        key: batch[key][row, is_real].tolist() for key in ("input_ids", "labels")
                    }


def train_with_trl(layout, sizes, options, steps, tick):
    """Call `tick(loss)` after each step. Batches that are smaller than a step are accumulated."""
    silence()
    disable_progress_bars()
    dp, settings = world_size(layout), SAME_WORK | QUIET | FASTEST | options.trl
    os.environ["LOCAL_WORLD_SIZE"] = str(dp)
    batch_size = settings["per_device_train_batch_size"]
    net, end_of_step = Model(**sizes).net, EndOfStep(tick)
    optimizer = torch.optim.AdamW(
        [p for p in net.parameters() if p.requires_grad], 1e-3, fused=True
    )
    padding_only = Tokenizer(WordLevel({"<pad>": 0}, unk_token="<pad>"))
    with tempfile.TemporaryDirectory() as folder:
        config = SFTConfig(
            folder,
            use_cpu=options.accelerator == "cpu",
            max_steps=steps,
            gradient_accumulation_steps=sizes["chats"] // batch_size,
            **settings,
        )
        trainer = ReportingTrainer(
            net,
            config,
            train_dataset=Dataset.from_list(list(unpadded_rows(sizes, dp, steps, batch_size))),
            processing_class=PreTrainedTokenizerFast(
                tokenizer_object=padding_only, pad_token="<pad>"
            ),
            optimizers=(optimizer, None),
            callbacks=[end_of_step],
        )
        trainer.losses = end_of_step.losses
        trainer.remove_callback(PrinterCallback)
        trainer.train()
