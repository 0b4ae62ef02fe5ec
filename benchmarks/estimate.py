"""`plan --batch` beside the peak of live tensor bytes in a real run: python -m benchmarks.estimate

The profiler records each of torch's allocations on the first rank, from before the model is built.
The peak is that of the second optimizer step, when the optimizer's state exists.
"""

import argparse
import contextlib
import io
import itertools
import json
import logging
import os
import re
import warnings
from dataclasses import dataclass, field

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.launch import results_of
from lightning_sharded import Sharded2DStrategy
from lightning_sharded.cli import plan
from lightning_sharded.runtime.options.quantities import parse_bytes

os.environ["KINETO_LOG_LEVEL"] = "6"  # The profiler would announce each start and stop.
VOCABULARY, MARK = 1024, "the second step"
COMMON = {"vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 5}
COMMON |= {"num_attention_heads": 4, "bos_token_id": 0, "eos_token_id": 0}
FAMILIES = {
    "llama": {"intermediate_size": 192, "num_key_value_heads": 2},
    "gpt2": {},  # with dropout, fused projections and tied embeddings
    "mixtral": {"intermediate_size": 96, "num_key_value_heads": 4, "num_local_experts": 4},
}


class CausalLM(LightningModule):
    def __init__(self, family: str, width: int = 64) -> None:
        super().__init__()
        sizes = COMMON | FAMILIES[family] | {"hidden_size": width}
        self.net = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes))

    def training_step(self, batch, batch_idx):
        return self.net(**batch, use_cache=False).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


@dataclass
class Case:
    dp: int
    tp: int
    strategy: dict = field(default_factory=dict)
    precision: str = "32-true"
    accumulation: int = 1
    batch: tuple[int, int] = (2, 128)
    width: int = 64

    @property
    def ranks(self):
        return self.dp * self.tp * self.strategy.get("context_parallel_size", 1)

    @property
    def arguments(self):
        return {"data_parallel_size": self.dp, "tensor_parallel_size": self.tp} | self.strategy


CASES = {
    "2x1": Case(2, 1),
    "1x2": Case(1, 2),
    "2x2, bf16-mixed": Case(2, 2, precision="bf16-mixed"),
    "2x1, checkpointing": Case(2, 1, {"activation_checkpointing": True}),
    "1x2, sequence_parallel, split_logits": Case(
        1, 2, {"sequence_parallel": True, "split_logits": True}
    ),
    "1x1, context 2": Case(1, 1, {"context_parallel_size": 2}),
    "1x2, checkpointing, split_logits, bf16-mixed": Case(
        1, 2, {"activation_checkpointing": True, "split_logits": True}, "bf16-mixed"
    ),
    "2x1, zero3, accumulation": Case(2, 1, {"engine": "zero3"}, accumulation=2),
    "2x1, mostly weights": Case(2, 1, batch=(1, 16), width=256),
    "2x1, mostly weights, resident": Case(
        2, 1, {"resident_bytes": "1GB"}, batch=(1, 16), width=256
    ),
    "2x1, mostly weights, resident, accumulation": Case(
        2, 1, {"resident_bytes": "1GB"}, accumulation=2, batch=(1, 16), width=256
    ),
}


def estimated_peak(family: str, case: Case) -> int:
    """What the command prints."""
    arguments = ["--model=benchmarks.estimate.CausalLM", f"--model.family={family}"]
    arguments += [f"--model.width={case.width}", "--trainer.accelerator=cpu", "--seed_everything=0"]
    arguments += [f"--world_size={case.ranks}", "--batch={}x{}".format(*case.batch)]
    arguments += [f"--trainer.precision={case.precision}"]
    arguments += [f"--trainer.accumulate_grad_batches={case.accumulation}"]
    strategy = {"class_path": "lightning_sharded.Sharded2DStrategy", "init_args": case.arguments}
    arguments += [f"--trainer.strategy={json.dumps(strategy)}"]

    def work():
        logging.disable(logging.WARNING)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            plan.run(arguments)
        return printed.getvalue()

    return parse_bytes("peak", re.search(r"peak is (\S+ \w+):", results_of(1, work)[0])[1])


class MarkSecondStep(Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx + 1 == trainer.accumulate_grad_batches:
            with torch.profiler.record_function(MARK):
                pass


def train(family: str, case: Case) -> None:
    samples, tokens = case.batch
    ids = torch.randint(1, VOCABULARY, (2 * case.accumulation * case.dp * samples, tokens))
    trainer = Trainer(
        accelerator="cpu",
        devices=case.ranks,
        strategy=Sharded2DStrategy(**case.arguments),
        precision=case.precision,
        accumulate_grad_batches=case.accumulation,
        max_epochs=1,
        callbacks=MarkSecondStep(),
        barebones=True,
    )
    rows = [{"input_ids": row, "labels": row} for row in ids]
    trainer.fit(CausalLM(family, case.width), DataLoader(rows, samples))


def measured_peak(family: str, case: Case) -> int:
    def work():
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
        torch.manual_seed(0)
        if os.environ["RANK"] != "0":
            return train(family, case)
        with torch.profiler.profile(profile_memory=True) as profile:
            train(family, case)
        events = sorted(profile.profiler.kineto_results.events(), key=lambda e: e.start_ns())
        start = next(i for i, event in enumerate(events) if event.name() == MARK)
        changes = (event.nbytes() if event.name() == "[memory]" else 0 for event in events)
        return max(list(itertools.accumulate(changes))[start:])

    return results_of(case.ranks, work)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    print("| family | case | estimated | measured | error |\n|---|---|---|---|---|")
    for family, name in itertools.product(options.families, options.cases):
        CausalLM(family)  # so that no rank imports its code again
        estimated, measured = (
            find(family, CASES[name]) for find in (estimated_peak, measured_peak)
        )
        cells = f"{estimated / 1e6:.2f} MB | {measured / 1e6:.2f} MB"
        print(f"| {family} | {name} | {cells} | {estimated / measured - 1:+.1%} |", flush=True)


if __name__ == "__main__":
    main()
