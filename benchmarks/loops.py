"""One rank's run of a workload, under a Trainer or in a Fabric loop."""

import os
from dataclasses import dataclass
from pathlib import Path

import lightning.fabric
import lightning.pytorch
import torch

import lightning_sharded.fabric
from benchmarks.contenders import quiet_trainer, silence, sizes_of
from benchmarks.measure import Stopwatch
from benchmarks.taught import Taught
from benchmarks.workloads import Workload


@dataclass
class Job:
    """`side` is "ours", "taught" or "ddp". Only the last two are stock Lightning."""

    side: str
    interface: str
    workload: type[Workload]
    layout: str
    sizes: dict
    folder: Path

    @property
    def checkpoint(self):
        return self.folder / f"{self.side}.ckpt"

    def run(self, turns, steps=1, save=False, resume=False):
        """Return the losses, the time to the end of the first step, and each turn's time."""
        silence()
        watch = TokenStopwatch(turns)
        dp, tp = sizes_of(self.layout)
        bases = (Taught, self.workload) if self.side == "taught" else (self.workload,)
        model = type(self.workload.__name__, bases, {})(self.sizes, self.folder)
        if tp > 1:  # The peer cannot take one norm over split and whole gradients.
            model.clip_norm = None
        loader = model.batches(dp, int(os.environ["RANK"]) // tp, steps)
        loop = self._with_trainer if self.interface == "Trainer" else self._with_fabric
        loop(model, loader, watch, save, resume)
        return {"losses": watch.losses, "first": watch.times[0], "times": watch.by_turn()}

    def _options(self, model, ours, stock, *stock_arguments):
        dp, tp = sizes_of(self.layout)
        mesh = {"data_parallel_size": dp, "tensor_parallel_size": tp}
        if self.side == "ddp":
            strategy = "ddp"
        else:
            strategy = ours(**mesh) if self.side == "ours" else stock(*stock_arguments, **mesh)
        return {
            "strategy": strategy,
            "accelerator": "cpu",
            "devices": dp * tp,
            "precision": model.precision,
        }

    def _with_trainer(self, model, loader, watch, save, resume):
        stock = lightning.pytorch.strategies.ModelParallelStrategy
        options = self._options(model, lightning_sharded.Sharded2DStrategy, stock)
        if model.logs:
            options["logger"] = lightning.pytorch.loggers.CSVLogger(self.folder, self.side)
        trainer = quiet_trainer(
            max_epochs=2 if resume else 1,  # The checkpoint is from the end of the first.
            gradient_clip_val=model.clip_norm,
            log_every_n_steps=1,
            callbacks=watch,
            **options,
        )
        if model.generates:
            trainer.predict(model, loader, return_predictions=False)
        else:
            trainer.fit(model, loader, ckpt_path=self.checkpoint if resume else None)
        if save:
            trainer.save_checkpoint(self.checkpoint)

    def _with_fabric(self, model, loader, watch, save, resume):
        options = self._options(
            model,
            lightning_sharded.fabric.Sharded2DStrategy,
            lightning.fabric.strategies.ModelParallelStrategy,
            lambda net, mesh: model.parallelize(mesh),
        )
        if model.logs:
            options["loggers"] = lightning.fabric.loggers.CSVLogger(self.folder, self.side)
        fabric = lightning.fabric.Fabric(**options)
        fabric.launch()
        model.net = fabric.setup_module(model.net)
        if model.generates:
            model.net.mark_forward_method("generate")
            model.eval()
            with torch.no_grad():
                for step, batch in enumerate(loader):
                    watch.tick(model.predict_step(batch, step))
            return
        optimizer = fabric.setup_optimizers(model.configure_optimizers())
        state = {"model": model.net, "optimizer_0": optimizer}
        if resume:
            fabric.load(self.checkpoint, state)
        for step, batch in enumerate(loader):
            loss = model.training_step(batch, step)
            fabric.backward(loss)
            if model.logs:
                fabric.log_dict(model.metrics(), step)
            if model.clip_norm:
                fabric.clip_gradients(model.net, optimizer, max_norm=model.clip_norm)
            optimizer.step()
            optimizer.zero_grad()
            watch.tick(loss)
        if save:
            fabric.save(self.checkpoint, state)


class TokenStopwatch(Stopwatch):
    """It keeps what a prediction returns as if that were a loss."""

    def on_predict_batch_end(self, trainer, pl_module, outputs, *_):
        self.tick(outputs)
