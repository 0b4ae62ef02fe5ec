"""Throughput in which the batch that tensor-parallel peers share counts once."""

import resource
import sys
import time
from typing import Any

import torch
from lightning.fabric.utilities.throughput import Throughput
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ThroughputMonitor
from torch import Tensor
from typing_extensions import override

from lightning_sharded.comm.waiting import WaitTimer
from lightning_sharded.init.errors import CheckpointError
from lightning_sharded.integrations.trainer import upstream
from lightning_sharded.integrations.trainer.logs.culprits import Culprits
from lightning_sharded.runtime import work
from lightning_sharded.runtime.sharded_model import sharded_model_of


class ShardedThroughputMonitor(ThroughputMonitor):
    """A callback that logs tokens a second, utilization, memory and the wait for communication.

    Pass it on every rank, as in `Trainer(callbacks=[ShardedThroughputMonitor()])`. Every
    `log_every_n_steps` optimizer steps, it gives these to the loggers and to
    `trainer.callback_metrics`. Validation, test and predict get the keys of Lightning's
    `ThroughputMonitor`.

    - `train/tokens_per_sec`, `train/samples_per_sec` and `train/flops_per_sec`: rates over all
      ranks. A batch that several ranks share counts once.
    - `train/mfu`: model FLOPs utilization, the share of all devices' peak that the model uses.
    - `train/peak_memory_bytes`: the highest peak of any data-parallel rank.
    - `train/communication_wait_seconds` and `train/communication_wait_fraction`: the time that a
      rank waits in collectives, for each optimizer step and as a share of all time.
    - `train/slowest_rank`: the global rank that has waited least, and so sets the pace.

    It also prints the host of a rank that holds the others up, and the first step and rank whose
    loss was not finite.

    Args:
        available_flops: The peak FLOPs a second of one device, for `train/mfu`. The default,
            `None`, takes Lightning's figure for the GPU, or else times a matrix product at
            start-up.
    """

    def __init__(self, available_flops: float | None = None) -> None:
        super().__init__(batch_size_fn=work.count_samples, window_size=10)
        self._given_flops = available_flops
        self._culprits: Culprits | None = None  # under our strategy

    @override
    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        super().on_train_start(trainer)
        device, dtype = trainer.strategy.root_device, upstream.compute_dtype(trainer)
        self._peak_flops = (
            self._given_flops or self.available_flops or work.measure_peak_flops(device, dtype)
        )
        if device.type == "cuda":  # Loading may have taken more than training does.
            torch.cuda.reset_peak_memory_stats(device)
        self._flops = work.ModelFlops(trainer.lightning_module)
        self._timer = WaitTimer.running = WaitTimer(device)
        sharded = sharded_model_of(trainer.lightning_module)
        self._culprits = None if sharded is None else Culprits(sharded)
        self._begin_interval(trainer)

    def _begin_interval(self, trainer: Trainer) -> None:
        self._first_step = self._step_of_batch = trainer.global_step
        self._counts: list[Tensor | float] = [0, 0, 0]  # samples, tokens and FLOPs
        self._started, self._waited_before = _now(trainer), self._timer.seconds()

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, *_: Any
    ) -> None:
        ids, tokens = work.token_ids(batch), work.count_tokens(batch)
        flops = getattr(pl_module, "flops_per_batch", None)
        if flops is None:
            flops = 0 if ids is None else tokens * self._flops.per_token(ids.shape[-1])
        new = work.count_samples(batch), tokens, flops
        self._counts = [total + count for total, count in zip(self._counts, new, strict=True)]
        if self._culprits is not None:
            self._culprits.note_loss(outputs, self._step_of_batch)
        self._step_of_batch = trainer.global_step
        self._timer.seconds()  # This lets go of finished events.
        every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if every and trainer.global_step // every > self._first_step // every:
            self._report(trainer)
            self._begin_interval(trainer)

    def _report(self, trainer: Trainer) -> None:
        device = trainer.strategy.root_device
        elapsed = _now(trainer) - self._started
        waited = self._timer.seconds() - self._waited_before
        own = [*map(float, self._counts), elapsed, waited, _peak_memory(device)]
        slowest = {}
        if self._culprits is not None:
            slowest = {"slowest_rank": float(self._culprits.slowest_rank(elapsed, waited))}
            self._culprits.report_loss()
        # One row for each rank with a distinct batch.
        rows = trainer.strategy.all_gather(torch.tensor(own, dtype=torch.float64, device=device))
        rows = rows.cpu().view(-1, len(own))
        samples, tokens, flops = rows[:, :3].sum(0).tolist()
        elapsed, waited = rows[:, 3:5].mean(0).tolist()
        metrics = {
            "samples_per_sec": samples / elapsed,
            "peak_memory_bytes": rows[:, 5].max().item(),
            "communication_wait_seconds": waited / (trainer.global_step - self._first_step),
            "communication_wait_fraction": waited / elapsed,
            **slowest,
        }
        if tokens:
            metrics["tokens_per_sec"] = tokens / elapsed
        if flops:
            metrics["flops_per_sec"] = flops / elapsed
            metrics["mfu"] = flops / elapsed / (self._peak_flops * trainer.world_size)
        metrics = {f"train/{name}": value for name, value in metrics.items()}
        trainer.callback_metrics.update({k: torch.tensor(v) for k, v in metrics.items()})
        for logger in trainer.loggers:
            logger.log_metrics(metrics, step=trainer.global_step - 1)

    @override
    def on_validation_start(self, trainer: Trainer, *_: Any) -> None:
        super().on_validation_start(trainer)
        WaitTimer.running, self._paused = None, _now(trainer)

    @override
    def on_validation_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            WaitTimer.running = self._timer
            self._started += _now(trainer) - self._paused

    @override
    def on_train_end(self, *_: Any) -> None:
        WaitTimer.running, culprits, self._culprits = None, self._culprits, None
        if culprits is not None:
            culprits.report_loss()

    @override
    def on_exception(self, _: Trainer, __: LightningModule, exception: BaseException) -> None:
        if not isinstance(exception, CheckpointError):  # After others, the device may hang.
            self._culprits = None
        self.on_train_end()


def _now(trainer: Trainer) -> float:
    """The time at which the device has done all that it was given."""
    if (device := trainer.strategy.root_device).type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


class _CountingPeersOnce(Throughput):
    """Lightning takes rank 0's rates for each rank's. Here `peers` ranks share that work."""

    peers = 1

    @override
    def compute(self) -> dict[str, int | float]:
        return {
            name: value / self.peers if name.endswith(("per_sec", "mfu")) else value
            for name, value in super().compute().items()
        }


def count_peers_once(trainer: Trainer, peers: int) -> None:
    """Correct the rates of the Trainer's throughput monitors. Call it after their `setup`."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, ThroughputMonitor):
            throughputs = upstream.throughputs_of(callback)
            for stage, stock in throughputs.items():
                own = throughputs[stage] = _CountingPeersOnce()
                vars(own).update(vars(stock), peers=peers)
