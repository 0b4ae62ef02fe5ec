"""A short job that meets one fault. As a script, it runs the job that is pickled in job.pkl."""

import errno
import pickle
import signal
import sys
import traceback
from pathlib import Path

import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_sharded import ShardedCheckpointIO
from tests.harness import Run
from tests.models import MLP, Regression, adamw, vectors

FAULTS = ("kill", "kill in a save", "storage", "error", "nan", "SIGTERM", "requeue")
FILE_EVENTS = ("open", "os.rename", "os.remove", "os.mkdir", "os.listdir")
STEPS = 7  # of three epochs, whose last batches are short


class Strikes(Callback):
    """One fault on one rank, some batches after the start."""

    def __init__(self, kind, rank, batches, file_events):
        self.kind, self.rank, self.batches, self.file_events = kind, rank, batches, file_events

    def on_before_backward(self, trainer, module, loss):
        self.batches -= 1
        if self.batches or trainer.global_rank != self.rank % trainer.world_size:
            return
        if self.kind == "kill":
            signal.raise_signal(signal.SIGKILL)
        elif self.kind in ("SIGTERM", "requeue") and trainer.world_size > 1:
            signal.raise_signal(signal.SIGTERM if self.kind == "SIGTERM" else signal.SIGUSR1)
        elif self.kind == "nan":
            loss.register_hook(lambda grad: grad * torch.nan)
        elif self.kind in ("kill in a save", "storage"):
            sys.addaudithook(self.on_file_event)
        else:
            raise ArithmeticError

    def on_file_event(self, event, arguments):
        if event in FILE_EVENTS and "saves" in str(arguments[0]):
            self.file_events -= 1
            if self.file_events == 0 and self.kind == "storage":
                raise OSError(errno.EIO, "Input/output error")
            if self.file_events == 0:
                signal.raise_signal(signal.SIGKILL)


def job(run, io=None, every=1, fault=None):
    model, options = Regression(MLP(), adamw), {"max_steps": STEPS, "max_epochs": -1}
    if run.layout:
        saver = ModelCheckpoint("saves", every_n_train_steps=every, save_last=True)
        options |= {"callbacks": [saver, *([fault] if fault else ())], "enable_checkpointing": True}
        options["plugins"] = [ShardedCheckpointIO(**io)]
    run.trainer(**options).fit(model, run.loader(vectors(29)), ckpt_path=run.layout and "last")
    return model


def main():
    layout, options, catches = pickle.loads(Path("job.pkl").read_bytes())
    torch.manual_seed(0)
    try:
        model = job(Run(layout), **options)
    except Exception:
        if not catches:
            raise
        traceback.print_exc()
        sys.exit(1)  # as Hydra does
    if model.global_rank == 0:  # The other ranks have left the script by now.
        torch.save(model.state_dict(), "weights.pt")


if __name__ == "__main__":
    main()
