"""Activation bytes at long sequences, and bytes sent: `python -m benchmarks.context`.

The profiler records each allocation of torch's. The peak is that of one training step, above what
a rank holds before it, and so counts the gathered weights and their gradients too.
"""

import argparse
import itertools
import statistics
import time

import torch
import torch.distributed as dist
import transformers

from benchmarks.launch import results_of
from benchmarks.measure import sent_bytes
from lightning_sharded.comm.mesh import Mesh
from lightning_sharded.runtime.options.settings import Settings
from lightning_sharded.runtime.parallelize import parallelize


def llama(width: int, layers: int, vocabulary: int) -> torch.nn.Module:
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "vocab_size": vocabulary}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4}
    config = transformers.LlamaConfig(num_hidden_layers=layers, use_cache=False, **sizes, **heads)
    return transformers.LlamaForCausalLM(config)


def peak_bytes(step) -> int:
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def measure(settings: dict, model: torch.nn.Module, tokens: int) -> tuple[int, int, float]:
    """Returns this rank's peak, the bytes that all ranks send in a step, and the loss."""
    dist.init_process_group("gloo")
    checked, ranks = Settings.checked(dp=1, **settings), dist.get_world_size()
    sharded = parallelize(model, Mesh(checked.layout(ranks, ranks), torch.device("cpu")), checked)
    ids = torch.randint(model.config.vocab_size, (1, tokens))
    losses = []

    def step():
        with sharded.step(ids):
            loss = model(ids, labels=ids).loss
        sharded.backward(loss)
        losses.append(loss.item())

    step()  # The gradients' shards exist from here on.
    dist.barrier()
    before = sent_bytes()
    peak = peak_bytes(step)
    dist.barrier()
    return peak, sent_bytes() - before, losses[-1]


def step_seconds(settings: dict, model: torch.nn.Module, tokens: int) -> float:
    """Returns the median of five steps, after an eager one and one that may compile."""
    dist.init_process_group("gloo")
    checked, ranks = Settings.checked(dp=1, **settings), dist.get_world_size()
    sharded = parallelize(model, Mesh(checked.layout(ranks, ranks), torch.device("cpu")), checked)
    ids, times = torch.randint(model.config.vocab_size, (1, tokens)), []
    for _ in range(7):
        start = time.perf_counter()
        with sharded.step(ids):
            loss = model(ids, labels=ids).loss
        sharded.backward(loss)
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])


def compare_compiled(options: argparse.Namespace, common: dict) -> None:
    print("| side | eager | compiled |\n|---|---|---|")
    sides = {
        "context_parallel_size": {"cp": 2},
        "sequence_parallel": {"tp": 2, "sequence_parallel": True},
    }
    for name, settings in sides.items():
        cells = []
        for compiles in (False, True):

            def work(settings=settings | {"compile": compiles}):
                model = llama(options.width, options.layers, options.vocabulary)
                return step_seconds(common | settings, model, options.tokens)

            cells.append(f"{max(results_of(2, work, seconds=1800)) * 1e3:.0f} ms")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"tokens": 8192, "width": 128, "layers": 4, "vocabulary": 2048}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--engine", default="fsdp2")
    parser.add_argument("--recompute", action="store_true")
    parser.add_argument("--compile", action="store_true", help="time a step with it and without")
    options = parser.parse_args()
    common = {"engine": options.engine, "activation_checkpointing": options.recompute}
    if options.compile:
        return compare_compiled(options, common)
    by_sequence = {"sequence_parallel": True, "split_logits": True}
    sides = [("one device", 1, {})]
    for ranks in (2, 4):
        sides.append(("context_parallel_size", ranks, {"cp": ranks}))
        sides.append(("sequence_parallel", ranks, {"tp": ranks, "sequence_parallel": True}))
        sides.append(("and split_logits", ranks, {"tp": ranks} | by_sequence))
    print(
        "| side | ranks | peak | of one device | sent by a rank | loss |\n|---|---|---|---|---|---|"
    )
    alone = None
    for name, ranks, settings in sides:

        def work(settings=settings):
            model = llama(options.width, options.layers, options.vocabulary)
            return measure(common | settings, model, options.tokens)

        peaks, sent, losses = zip(*results_of(ranks, work, seconds=1800), strict=True)
        alone = alone or max(peaks)
        peak, each_sends = max(peaks), max(sent) / ranks
        cells = f"{peak / 1e6:.0f} MB | {peak / alone:.1%} | {each_sends / 1e6:.1f} MB"
        print(f"| {name} | {ranks} | {cells} | {losses[0]:.6f} |", flush=True)


if __name__ == "__main__":
    main()
