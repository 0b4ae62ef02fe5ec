"""Throughput counts each token once, whatever the layout."""

import logging.handlers
import math
import socket
import time

import pytest
from lightning.pytorch.callbacks import ThroughputMonitor
from lightning.pytorch.loggers import CSVLogger
from lightning_utilities.core import rank_zero
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from lightning_sharded import ShardedThroughputMonitor
from lightning_sharded.runtime.work import ModelFlops
from tests.families import CausalLM, padded, tiny
from tests.harness import GLOBAL_BATCH, assert_close, launch
from tests.models import Language, tokens


class Rows(CSVLogger):
    def __init__(self):
        super().__init__("logs")
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append(metrics)


class Padded(CausalLM):
    def loss(self, batch):
        return self.net(**batch).loss

    def validation_step(self, batch, batch_idx):
        time.sleep(1)


def padded_rows(count):
    columns = padded(tokens(count))
    return [{name: column[i] for name, column in columns.items()} for i in range(count)]


@pytest.mark.both_engines
@pytest.mark.also_simulated
def test_tokens_count_once_and_padding_not_at_all(accelerator):
    data = padded_rows(4 * GLOBAL_BATCH)

    def scenario(run):
        logger, model = Rows(), Padded(net=tiny("llama").net)
        per_token = ModelFlops(model).per_token(len(data[0]["input_ids"]))
        trainer = run.trainer(
            callbacks=[ShardedThroughputMonitor()],
            logger=logger,
            log_every_n_steps=2,
            accumulate_grad_batches=2,
            val_check_interval=1,
            limit_val_batches=1,
        )
        start = time.perf_counter()
        trainer.fit(model, run.loader(data), run.loader(data, shuffle=False))
        (row,) = [row for row in logger.rows if "train/mfu" in row]
        assert "train/mfu" in trainer.callback_metrics
        return row, per_token, time.perf_counter() - start

    row, per_token, duration = launch("2x2", scenario)[0]
    seconds = len(data) / row["train/samples_per_sec"]
    assert seconds < duration - 4  # Validation is left out.
    expected = sum(each["attention_mask"].sum().item() for each in data)
    assert row["train/tokens_per_sec"] * seconds == pytest.approx(expected)
    assert row["train/flops_per_sec"] * seconds == pytest.approx(expected * per_token)
    assert 0 < row["train/mfu"] < 1
    if accelerator != "simulated":  # Its events keep no time.
        assert 0 < row["train/communication_wait_fraction"] < 1
    assert row["train/peak_memory_bytes"] > 10**8


def test_waiting_for_a_slow_rank_is_communication():
    class Slow(Language):
        def training_step(self, batch, batch_idx):
            time.sleep(0.5 * self.global_rank)
            return super().training_step(batch, batch_idx)

    def scenario(run):
        run.fit(Slow(), tokens(48), callbacks=[ShardedThroughputMonitor()], log_every_n_steps=2)
        metrics = run.last_trainer.callback_metrics
        waited = metrics["train/communication_wait_seconds"].item()
        return waited, GLOBAL_BATCH / metrics["train/samples_per_sec"].item()

    # One of the two ranks waits. The other's sleep is no wait, however busy the machine is.
    waited, step = launch("2x1", scenario)[0]
    assert 0.2 < waited <= step - 0.25
    assert launch("1x1", scenario)[0][0] < 0.01


def test_slowest_rank_and_first_loss_that_is_not_finite_are_named():
    class Faulty(Language):
        def training_step(self, batch, batch_idx):
            time.sleep(0.5 * (self.global_rank == 1))
            is_struck = (self.global_rank, self.global_step) == (2, 1)
            return self.loss(batch) * (math.nan if is_struck else 1)

    def scenario(run):
        logging.disable(logging.NOTSET)
        said = logging.handlers.BufferingHandler(1000)
        # Whichever of Lightning's packages was imported last has set the first.
        for logger in (rank_zero.log, logging.getLogger("lightning_sharded")):
            logger.setLevel(logging.INFO)
            logger.addHandler(said)
        trainer = run.trainer(callbacks=[ShardedThroughputMonitor()], log_every_n_steps=2)
        trainer.fit(Faulty(), run.loader(tokens(48)))
        text = "\n".join(record.getMessage() for record in said.buffer)
        return trainer.callback_metrics["train/slowest_rank"].item(), text

    slowest, texts = zip(*launch("3x1", scenario), strict=True)
    assert slowest == (1, 1, 1)
    assert texts[0].count(f"Rank 1, on {socket.gethostname()}, is the slowest") == 1
    assert [text.count("first not finite") for text in texts] == [0, 0, 1]
    assert "global_step 1, on rank 2" in texts[2]


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_estimate_is_what_torch_counts(family):
    net, ids = tiny(family).net, tokens(2)
    if family == "mixtral":
        net.set_experts_implementation("eager")
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        net(ids).logits.sum().backward()
    estimate = ModelFlops(net).per_token(ids.shape[1]) * ids.numel()
    assert estimate == pytest.approx(counter.get_total_flops(), rel=0.01)


def test_lightnings_monitor_counts_peers_once():
    def scenario(run):
        logger, model = Rows(), Language()
        model.flops_per_batch = 1000
        monitor = ThroughputMonitor(batch_size_fn=len, window_size=2)
        run.fit(model, tokens(24), callbacks=[monitor], logger=logger, log_every_n_steps=1)
        return [row for row in logger.rows if "train/time" in row]

    first, second = launch("2x2", scenario)[0]
    seconds = second["train/time"] - first["train/time"]
    assert_close(second["train/samples_per_sec"] * seconds, float(GLOBAL_BATCH))
    assert_close(second["train/device/flops_per_sec"] * seconds, 500.0)
