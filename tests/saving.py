"""Models and runs that the tests of checkpoints share."""

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn, optim
from torch.distributed.fsdp import fully_shard

from lightning_sharded import ShardedCheckpointIO, load_full_checkpoint
from tests.models import WIDTH, Language, Regression, adamw, tokens, vectors

QUIET = {"enable_progress_bar": False, "logger": False, "enable_checkpointing": False}


def save_after(run, model, steps, path="saved.ckpt", **options):
    record = run.fit(model, tokens(), max_steps=steps, max_epochs=-1, **options)
    run.last_trainer.save_checkpoint(path)
    return record


class Everything(Language):
    def __init__(self, note="first"):
        super().__init__()
        self.save_hyperparameters()
        self.automatic_optimization = False
        self.register_buffer("steps", torch.zeros(2, dtype=torch.long))
        self.unused = nn.Linear(WIDTH, 3)
        self.extra = None

    def training_step(self, batch, batch_idx):
        self.steps += 1
        self.zero_grad()
        self.manual_backward(self.loss(batch))
        for optimizer in self.optimizers():
            optimizer.step()
        self.lr_schedulers().step()

    def configure_optimizers(self):
        rest = [self.temperature, self.net.embed.weight, *self.unused.parameters()]
        groups = [
            {"params": self.net.layers.parameters(), "tag": self.hparams.note},
            {"params": []},
        ]
        first = optim.AdamW(groups, 1e-2, eps=1e-3)
        return [first, optim.SGD(rest, 0.1, 0.9)], [optim.lr_scheduler.ExponentialLR(first, 0.8)]

    def on_save_checkpoint(self, checkpoint):
        checkpoint["extra"] = {"copy": self.net.embed.weight.detach().clone(), "number": 7}

    def on_load_checkpoint(self, checkpoint):
        self.extra = checkpoint["extra"]
        weights = checkpoint["state_dict"]
        weights["net.layers.0.mlp.up_proj.weight"] *= 0.5
        weights["net.layers.1.mlp.down_proj.weight"][2] = 0.1
        weights["net.norm.bias"] = torch.full((WIDTH,), 0.1)
        checkpoint["optimizer_states"][1]["param_groups"][0]["lr"] = 0.05


class Pair(Regression):
    def __init__(self, order="ab", optimizer=adamw):
        super().__init__(nn.Identity(), optimizer)
        for name in order:
            self.add_module(name, nn.Linear(WIDTH, WIDTH))

    def forward(self, x):
        return self.b(self.a(x).tanh())


class Sharded(Pair):
    def configure_model(self):
        for layer in (self.a, self.b):
            fully_shard(layer, mesh=self.device_mesh["data_parallel"])


def save_with(run, strategy, model, accelerator="cpu", **options):
    trainer = Trainer(
        strategy=strategy,
        accelerator=accelerator,
        devices=2 if accelerator == "cpu" else "auto",
        max_epochs=1,
        **QUIET,
        **options,
    )
    trainer.fit(model, run.loader(vectors()))
    trainer.save_checkpoint("theirs.ckpt")


class Stamped(Regression):
    """After step n, every weight is n. A mix of two steps shows."""

    def __init__(self, width=WIDTH):
        super().__init__(nn.Sequential(nn.Linear(WIDTH, width), nn.Linear(width, WIDTH)), adamw)

    def optimizer_step(self, *args, **kwargs):
        super().optimizer_step(*args, **kwargs)
        with torch.no_grad():
            for parameter in self.parameters():
                parameter.fill_((self.global_step + 1) / 1024)


def whole_step(path, **options):
    checkpoint = load_full_checkpoint(path, **options)
    step = checkpoint["global_step"]
    assert all((weight == step / 1024).all() for weight in checkpoint["state_dict"].values())
    assert {s["step"].item() for s in checkpoint["optimizer_states"][0]["state"].values()} == {step}
    return step


def train_stamped(run, steps, callbacks=(), ckpt_path=None, width=WIDTH, **io):
    last = ModelCheckpoint(
        "saves", save_top_k=0, save_last=True, every_n_train_steps=1, enable_version_counter=False
    )
    callbacks = (
        list(callbacks)
        if any(isinstance(c, ModelCheckpoint) for c in callbacks)
        else [*callbacks, last]
    )
    plugins = [ShardedCheckpointIO(**io)] if run.layout else []
    trainer = run.trainer(
        callbacks=callbacks,
        plugins=plugins,
        max_steps=steps,
        max_epochs=-1,
        enable_checkpointing=True,
    )
    trainer.fit(Stamped(width), run.loader(vectors()), ckpt_path=ckpt_path)
    run.last_trainer = trainer
    return trainer.global_step
