"""One program: a model, an optimizer, some idioms and a layout, all drawn from a seed."""

import random
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from benchmarks.launch import Failure
from lightning_sharded.tensors.upstream import tree_leaves
from tests import families, models
from tests.harness import (
    ENGINES,
    Recorder,
    Run,
    assert_close,
    assert_identical,
    launch,
    outcomes,
    reference,
    weights_of,
)
from tests.models import Language, tokens
from tests.programs import blocks
from tests.programs.data import Data
from tests.programs.idioms import IDIOMS
from tests.programs.optimizers import OPTIMIZERS

# Runs are in float64, so this is far above rounding and far below any mistake.
TOLERANCE = 1e-8
LAYOUTS = ("2x1", "1x2", "2x2", "2x2", "3x1", "4x1", "1x4")
CONTEXT_LAYOUTS = ("1x1c2", "2x1c2", "1x2c2")
ATTENTIONS = (
    *[blocks.Attention] * 3,
    partial(blocks.Attention, 2),
    partial(blocks.Attention, 1),
    models.Attention,
    families.FusedAttention,
    partial(families.GroupedFusedAttention, 2),
)
MLPS = (*[blocks.FeedForward] * 3, models.MLP, families.FusedGate, families.sequential_mlp)
PLACES = (
    *("on_fit_start", "on_train_batch_start", "on_after_backward", "on_before_optimizer_step"),
    *("on_train_batch_end", "on_validation_start", "on_validation_end"),
)


class InvalidProgram(Exception):
    """It fails on one device too, as when one idiom writes to a weight that another has saved."""


class Scripted(Language):
    """Runs the functions that idioms give it. In a training step, their results join the loss."""

    can_resume = True

    def __init__(self, optimizer, backward, data, monitor, **net_options):
        super().__init__(optimizer, **net_options)
        self.data, self.monitor = data, monitor
        self.automatic_optimization, self.how_backward = backward == "automatic", backward
        self.actions, self.seen, self.seen_by_first, self.widths = defaultdict(list), [], [], []
        self.step_number = 0
        for index, layer in enumerate(self.net.layers):
            layer.attn.layer_idx = layer.mlp.layer_idx = index

    def add_hooks(self):
        for place in PLACES:
            setattr(self, place, partial(self.run_hook, place))

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        if self.monitor is None:
            return optimizer
        # Each step that does not lower the value by a twentieth lowers the rate.
        plateau = ReduceLROnPlateau(optimizer, factor=0.7, patience=0, threshold=0.05)
        config = {"scheduler": plateau, "monitor": self.monitor, "interval": "step"}
        return [optimizer], [config | {"frequency": 2 if self.monitor == "val_loss" else 1}]

    def at(self, place, action, step=None):
        self.actions[place].append((action, step))

    def run_at(self, place):
        due = [
            action
            for action, step in self.actions.get(place, ())
            if step in (None, self.step_number)
        ]
        results = [action() for action in due]
        return sum(0.05 * result for result in results if isinstance(result, torch.Tensor))

    def run_hook(self, place, *_):
        self.run_at(place)
        self.step_number += place == "on_train_batch_end"

    def see(self, tensor, everywhere=True):
        plain = torch.tensor(tensor.tolist(), dtype=torch.float64)
        (self.seen if everywhere else self.seen_by_first).append(plain)

    def see_width(self, activation, everywhere=True):
        """Its values are those of this rank's batch."""
        if everywhere or self.global_rank == 0:
            (self.widths if everywhere else self.seen_by_first).append(activation.shape[-1])

    def train_too(self, *parameters):
        for optimizer in self.trainer.optimizers:
            if isinstance(optimizer, torch.optim.SGD | torch.optim.AdamW):
                optimizer.param_groups[0]["params"] += parameters

    def loss(self, batch):
        return self.data.loss_of(self(batch[:, :-1]), batch)

    def with_auxiliary(self, loss):
        loss = loss + 0.1 * sum(blocks.AUXILIARY)
        blocks.AUXILIARY.clear()
        return loss

    def training_step(self, batch, batch_idx):
        if self.actions:  # With this attribute, an idle rank runs its step.
            self.batch = batch
        blocks.AUXILIARY.clear()  # A recomputation appends to it again.
        loss = self.run_at("before_forward") + self.loss(batch) + self.run_at("after_forward")
        loss = self.with_auxiliary(loss)
        self.log("train_loss", loss, on_epoch=True)
        if not self.automatic_optimization:
            self.optimizers().zero_grad()
            loss.backward() if self.how_backward == "direct" else self.manual_backward(loss)
            self.optimizers().step()
        return loss

    def validation_step(self, batch, batch_idx):
        blocks.AUXILIARY.clear()
        self.run_at("in_validation")
        self.log("val_loss", self.with_auxiliary(self.loss(batch)))


@dataclass
class Program:
    seed: int
    idioms: list
    optimizer: str = "sgd"
    layouts: tuple = ("2x2",)  # With two, it is saved half way, and resumed at the second.
    backward: str = "automatic"
    strategy: dict = field(default_factory=dict)
    trainer: dict = field(default_factory=dict)
    usual_blocks: bool = True
    data: Data = field(default_factory=Data)
    monitor: str | None = None  # by a scheduler

    @classmethod
    def drawn(cls, seed):
        draw = random.Random(seed)
        program = cls(seed, draw.sample(sorted(IDIOMS), draw.randint(2, 6)), usual_blocks=False)
        program.optimizer = draw.choice(["sgd", "adamw", *draw.choices(sorted(OPTIMIZERS), k=2)])
        program.layouts = tuple(draw.choices(LAYOUTS, k=draw.choice([1, 1, 2])))
        if program.optimizer != "lbfgs":
            program.backward = draw.choice(["automatic"] * 3 + ["manual", "direct"])
        switches = ("sequence_parallel", "activation_checkpointing", "cpu_offload", "split_logits")
        program.strategy = {name: True for name in switches if draw.random() < 0.15}
        if "own_layer: with_state_on_the_weight" in program.idioms:  # It reads `.grad` in forward.
            program.strategy.pop("activation_checkpointing", None)
        program.strategy["engine"] = draw.choice(ENGINES)
        program.strategy["resident_bytes"] = draw.choice([0, 20_000, 10**7, "auto"])
        if all(layout[0] in "24" for layout in program.layouts) and draw.random() < 0.25:
            program.strategy["replicate_size"] = 2
        if program.backward == "automatic" and program.optimizer != "lbfgs":
            program.trainer["accumulate_grad_batches"] = draw.choice([1, 1, 2])
            program.trainer["gradient_clip_val"] = draw.choice([None, 0.3])
            program.monitor = draw.choice([None, "train_loss", "val_loss"])
        program.data = Data.drawn(seed)
        if random.Random(f"offload {seed}").random() < 0.25:  # Each seed keeps its other draws.
            program.strategy["activation_offload"] = True
        if draw.random() < 0.3:  # all of the strategy's arguments at their defaults
            program.strategy = {}
        if draw.random() < 0.15:  # no hook either, so that steps take their short cuts
            program.idioms = []
        reads_gradient = "own_layer: with_state_on_the_weight" in program.idioms
        if program.strategy and not reads_gradient and draw.random() < 0.25:
            program.strategy["activation_checkpointing"] = "auto"
        return program

    def with_context_parallelism(self):
        draw = random.Random(self.seed)
        self.layouts = (draw.choice(CONTEXT_LAYOUTS), *self.layouts[1:])
        for name in ("sequence_parallel", "replicate_size"):
            self.strategy.pop(name, None)
        return self

    def with_compilation(self):
        """Its blocks are compiled, with tokens that the context or the sequence option splits."""
        self.strategy["compile"] = True
        if not any("c" in layout for layout in self.layouts):
            self.strategy["sequence_parallel"] = True
        return self

    def build(self):
        draw = random.Random(self.seed)
        torch.manual_seed(self.seed)
        options = {"attn": blocks.Attention, "mlp": blocks.FeedForward, "tied": draw.random() < 0.5}
        if not self.usual_blocks:
            options |= {"attn": draw.choice(ATTENTIONS), "mlp": draw.choice(MLPS)}
        model = Scripted(
            OPTIMIZERS[self.optimizer], self.backward, self.data, self.monitor, **options
        ).double()
        if self.idioms:
            model.add_hooks()
        for name in self.idioms:
            IDIOMS[name](model, draw)
        return model.double()  # Stock Lightning would round a resumed layer that is in float32.

    def fit(self, run, epochs, name, ranks):
        """The first epoch, the second after a resume, or (with `epochs` None) just one."""
        model = self.build()
        path = f"{name}.ckpt"
        options = {"strategy": self.strategy, "precision": "64-true", **self.trainer}
        recorder = Recorder()
        trainer = run.trainer(
            callbacks=[recorder] if self.idioms else [],
            max_epochs=epochs or 1,
            val_check_interval=2,
            num_sanity_val_steps=0,
            **options,
        )
        loader = self.data.loader(run, self.seed, ranks)
        validation = run.loader(tokens(self.data.validation_rows), shuffle=False)
        trainer.fit(model, loader, validation, ckpt_path=path if epochs == 2 else None)
        record = recorder.record | {"weights": weights_of(model)}
        model.run_at("after_fit")
        if epochs == 1:
            trainer.save_checkpoint(path)
        trainer.strategy.barrier()
        # Lightning logs in float32. Only the outputs of automatic optimization have a global loss.
        rounded = [
            record.pop("validation"),
            {k: v.float() for k, v in trainer.callback_metrics.items()},
        ]
        losses = record.pop("losses")
        rounded += losses if self.backward == "automatic" else []
        return [record, model.seen, model.widths], model.seen_by_first, rounded

    def check(self):
        can_resume = len(self.layouts) > 1 and reference(lambda _: self.build().can_resume)
        for layout, epochs in zip(self.layouts, (1, 2) if can_resume else (None,), strict=False):
            ranks = Run(layout).dp
            (expected,) = outcomes(
                None, partial(self.fit, epochs=epochs, name="reference", ranks=ranks)
            )
            if isinstance(expected, Failure):
                raise InvalidProgram(expected.trace)
            if not all(torch.as_tensor(leaf).isfinite().all() for leaf in tree_leaves(expected)):
                raise InvalidProgram("It gives NaN or infinity.")
            found = launch(
                layout, partial(self.fit, epochs=epochs, name="sharded", ranks=ranks), seconds=90
            )
            assert_same_results(found, expected)
        Path("sharded.ckpt").unlink(missing_ok=True)


def assert_same_results(by_rank, expected):
    (exact, seen_by_first, rounded), *others = by_rank
    assert_close([exact, seen_by_first], list(expected[:2]), TOLERANCE)
    assert_close(rounded, expected[2])
    for other, _, _ in others:
        assert_identical(other, exact)
